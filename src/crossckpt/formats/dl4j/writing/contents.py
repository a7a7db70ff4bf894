"""What a zip will hold."""

from dataclasses import dataclass, field

from crossckpt.core.findings import Finding
from crossckpt.core.tensor import DType, Tensor
from crossckpt.formats.dl4j.writing.java import Json


@dataclass(frozen=True)
class Contents:
    """The tensors are in storage order and layout. `headers` has the bytes that began an entry of the source zip."""

    configuration: Json
    dtype: DType
    coefficients: list[Tensor]
    state: list[Tensor]
    findings: list[Finding] = field(default_factory=list)
    headers: dict[str, bytes] = field(default_factory=dict)
