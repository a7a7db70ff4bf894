"""The sidecar: a safetensors file whose metadata describes the run. docs/djl-sidecar.md specifies it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from crossckpt.containers import safetensors
from crossckpt.core.description import Description
from crossckpt.core.errors import UnreadableError, UnsupportedError
from crossckpt.core.files import Buffer
from crossckpt.core.limits import json_within_limits
from crossckpt.core.record import Count, Record
from crossckpt.core.tensor import Tensor

FORMAT = "crossckpt-djl-sidecar"
VERSION = "1"
# The field in which a generated block, loss or optimizer says what it is. The helper copies it into a sidecar.
RECORD_FIELD = "crossckpt"

T = TypeVar("T")


class Unrunnable(Exception):
    """The sidecar is sound, but describes something that has no counterpart in the core."""


class Member(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """Unlike a Record it ignores unknown fields, as the specification asks."""


class Described(Member, frozen=True):
    """A Java object: its class, and its fields."""

    java_class: str = msgspec.field(name="class")
    settings: dict[str, Any] | None = None

    def name_in(self, package: str) -> str:
        """The simple name of one of DJL's classes, and the full name of any other."""
        return self.java_class.removeprefix(f"{package}.")

    @property
    def is_generated(self) -> bool:
        return isinstance((self.settings or {}).get(RECORD_FIELD), str)

    def record(self, kind: type[T]) -> T:
        """What an object of a class that crossckpt generated says of itself."""
        try:
            return msgspec.json.decode(self.setting(RECORD_FIELD, str), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise Unrunnable(f"{self.java_class} describes itself in an unknown way ({error})") from None

    def setting(self, key: str, kind: type[T]) -> T:
        try:
            return msgspec.convert((self.settings or {})[key], kind)
        except (KeyError, msgspec.ValidationError):
            raise Unrunnable(f"{self.java_class} has no usable setting {key!r}") from None


class Sample(Member, frozen=True):
    inputs: list[list[str]]
    outputs: list[str]
    reduced: bool | None = None


class Function(Member, frozen=True):
    java_class: str | None = msgspec.field(name="class", default=None)
    name: str | None = None
    captured: list[Any] | None = None
    may_stop_gradient: bool | None = None
    sample: Sample | None = None
    sample_error: str | None = None


class Block(Described, frozen=True):
    kind: str | None = None
    own_forward: bool | None = None
    key: str | None = None
    input_shapes: list[list[int]] | None = None
    parameters: list[str] | None = None
    children: "list[Block] | None" = None
    function: Function | None = None


class Parameter(Member, frozen=True):
    name: str
    frozen: bool | None = None
    same_as: str | None = None


class SavedOptimizer(Described, frozen=True, kw_only=True):
    num_update: Count
    begin_num_update: Count | None = None
    update_counts: dict[str, Count] | None = None
    state: dict[str, dict[str, str]] | None = None


class Probe(Member, frozen=True):
    inputs: list[str]
    outputs: list[str]


class Original(Record, frozen=True):
    """The `crossckpt` member: the run as it was before it was fitted to DJL.

    tensors: in the run's order, each with the sidecar tensor that holds it, or None if the .params does.
    """

    description: Description
    tensors: tuple[tuple[str, str | None], ...]
    slots: dict[str, dict[str, str]]
    loss_holds_head: bool


class Contents(Member, frozen=True):
    params_sha256: str
    parameters: list[Parameter]
    engine: str | None = None
    devices: int | None = None
    network: Block | None = None
    loss: Described | None = None
    optimizer: SavedOptimizer | None = None
    exact_optimizer: SavedOptimizer | None = None
    probe: Probe | None = None
    crossckpt: Original | None = None


@dataclass(frozen=True)
class Sidecar:
    path: Path
    contents: Contents
    tensors: Mapping[str, Tensor]

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise damaged(self.path, f"it refers to a tensor {name!r} that it does not hold")
        return self.tensors[name]

    def belongs_to(self, params: Buffer) -> bool:
        return self.contents.params_sha256 == hashlib.sha256(params).hexdigest()


def read_sidecar(path: Path) -> Sidecar:
    try:
        tensors, metadata = safetensors.read(path)
    except UnreadableError as error:
        if error.__cause__ is None:
            raise
        raise damaged(path, f"it is not a whole safetensors file ({error.__cause__})") from error
    if metadata.get("format") != FORMAT:
        raise damaged(path, "it is some other safetensors file")
    if metadata.get("version") != VERSION:
        raise UnsupportedError(
            f"{path}: expected sidecar version {VERSION}, found {metadata.get('version')}. Upgrade crossckpt."
        )
    description = json_within_limits(path, metadata.get("description", "").encode())
    try:
        return Sidecar(path, msgspec.json.decode(description, type=Contents), tensors)
    except msgspec.DecodeError as error:
        raise damaged(path, f"its description is not valid ({error})") from error


def place_sidecar(contents: Contents, tensors: Mapping[str, Tensor]) -> safetensors.Placement:
    metadata = {"format": FORMAT, "version": VERSION, "description": msgspec.json.encode(contents).decode()}
    return safetensors.Placement(tensors, metadata)


def is_sidecar(content: bytes) -> bool:
    return FORMAT.encode() in content[: 8 + int.from_bytes(content[:8], "little")]


def damaged(path: Path, problem: str) -> UnreadableError:
    return UnreadableError(
        f"{path}: this sidecar is damaged: {problem}. Copy it again, or delete it to read the weights alone."
    )
