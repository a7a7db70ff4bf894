"""What the spelling of a layer is given, and how it declines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from crossckpt.core.shapes import Shape

Helper = Callable[[str], str]


class InexpressibleError(ValueError):
    """Says what torch lacks for a layer."""


@dataclass(frozen=True)
class Site:
    """A layer's place in `forward`, as source text. `helper` asks for a helper's definition and returns its name."""

    inputs: Sequence[str]
    shape: Shape
    module: str | None
    tensors: Mapping[str, str]
    helper: Helper

    @property
    def x(self) -> str:
        return self.inputs[0]

    @property
    def mask(self) -> list[str]:
        """The argument that hands a helper the layer's mask, if it has one."""
        return [f"mask={each}" for each in self.inputs[1:]]
