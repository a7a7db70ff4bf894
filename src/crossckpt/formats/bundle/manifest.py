"""The bundle's manifest. `manifest.schema.json` beside this file is generated from it."""

from typing import Annotated, Any, Literal

import msgspec
import xxhash

from crossckpt.core.description import Description
from crossckpt.core.recipe import Progress, Recipe
from crossckpt.core.record import Count, Record
from crossckpt.core.tensor import DType

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"
KEPT = "kept.safetensors"
MODEL = "model.onnx"

Checksum = Annotated[str, msgspec.Meta(pattern="^xxh3-128:[0-9a-f]{32}$")]
FileName = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")]


class TensorEntry(Record, frozen=True):
    """A tensor. The checksum covers its little-endian, row-major bytes."""

    name: str
    shape: tuple[Count, ...]
    dtype: DType
    checksum: Checksum


class FileEntry(Record, frozen=True):
    """A file of the bundle. The safetensors files have no checksum of their own, since each tensor has one."""

    name: FileName
    checksum: Checksum | None = None


class Manifest(Description, frozen=True, kw_only=True):
    """manifest.json. `tensors` is in the source's order; each of `slots` is named "<parameter>/<slot>".

    `recipe`, `progress` and `kept` are what crossckpt's own Trainer adds to a run.
    """

    format_version: Literal[1]
    files: tuple[FileEntry, ...]
    tensors: tuple[TensorEntry, ...]
    slots: tuple[TensorEntry, ...]
    recipe: Recipe = Recipe()
    progress: Progress = msgspec.field(default_factory=Progress)
    kept: tuple[TensorEntry, ...] = ()


def checksum(content: Any) -> str:
    """Of any buffer. It guards against damage, not against tampering, and so can be as fast as the disk."""
    return f"xxh3-128:{xxhash.xxh3_128_hexdigest(content)}"


def encode(manifest: Manifest) -> bytes:
    """Equal manifests give equal bytes: maps are sorted, and converting turns an int in a float field into a float."""
    plain = msgspec.to_builtins(msgspec.convert(msgspec.to_builtins(manifest), Manifest), order="deterministic")
    return _pretty({"format_version": plain.pop("format_version"), **plain})


def schema() -> bytes:
    return _pretty({"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Manifest)})


def _pretty(plain: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(plain), indent=1) + b"\n"
