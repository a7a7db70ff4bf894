"""A folder from torch.distributed.checkpoint: `.metadata`, a plain pickle, locates each piece of each tensor."""

import functools
import io
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import numpy as np

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.files import map_file, named_by
from crossckpt.core.limits import MOST_PICKLE_BYTES
from crossckpt.core.tensor import Array, DType, Tensor, numpy_dtype
from crossckpt.formats.pytorch import container
from crossckpt.formats.pytorch.entries import listed
from crossckpt.formats.pytorch.layouts.source import Source
from crossckpt.formats.pytorch.stored import StoredTensor, rebuild
from crossckpt.formats.pytorch.unpickler import DamageError, Placeholder, unpickle

_METADATA = ".metadata"
_MOST_DEPTH = 24
Shape = tuple[int, ...]
# A piece of a tensor: where it starts, and its shape.
Box = tuple[Shape, Shape]


def recognizes(folder: Path) -> bool:
    return (folder / _METADATA).is_file() or any(folder.glob("*.distcp"))


def open_folder(folder: Path) -> Source:
    if not (folder / _METADATA).is_file():
        raise DamageError(f"expected {_METADATA} beside the .distcp files, found none (a copy can miss a hidden file)")
    stream = io.BytesIO(map_file(folder / _METADATA)[:MOST_PICKLE_BYTES])
    metadata: Any = unpickle(stream, rebuild, lambda identifier: Placeholder("persistent object"))
    try:
        items, paths = metadata.state["state_dict_metadata"], metadata.state.get("planner_data") or {}
        pieces = _pieces(folder, metadata.state["storage_data"])
        tree: dict[Any, Any] = {}
        for name, item in items.items():
            *parents, last = paths.get(name, (name,))
            if len(parents) > _MOST_DEPTH:
                raise ValueError(name)
            branch = functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)
            branch[last] = _tensor(folder, name, item.state, pieces) if item.state else pieces[name, None]()
        ranks = {each.state["relative_path"].rpartition("_")[0] for each in metadata.state["storage_data"].values()}
        # Several ranks each save a share of the entries, which are then listed rank by rank.
        return Source(_as_saved(tree), is_sorted=len(ranks) > 1)
    except DamageError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamageError(f"expected a list of tensors and their pieces in {_METADATA}, found another") from error


def _shape(size: Any) -> Shape:
    sizes = tuple(size.arguments[0] if hasattr(size, "arguments") else size)
    if not all(type(each) is int and each >= 0 for each in sizes):
        raise ValueError(size)
    return sizes


def _pieces(folder: Path, places: dict[Any, Any]) -> dict[tuple[str, Shape | None], Callable[[], object]]:
    """Each piece is a torch.save file of its own, somewhere in a larger one."""

    @functools.cache
    def mapped(name: str) -> memoryview:
        if not (path := named_by(folder / _METADATA, name)).is_file():
            raise DamageError(f"expected the file {listed([name])} in the folder, found none")
        return memoryview(map_file(path))

    pieces: dict[tuple[str, Shape | None], Callable[[], object]] = {}
    for index, place in places.items():
        name, start, length = (place.state[key] for key in ("relative_path", "offset", "length"))
        if place.state.get("transform_descriptors") or name.endswith(".safetensors"):
            raise UnsupportedError(
                f"{folder}: expected pieces from torch.save, found compressed ones or safetensors. "
                "Join them with torch.distributed.checkpoint.format_utils, and convert that file."
            )
        if not 0 <= start <= start + length <= len(mapped(name)):
            raise DamageError(f"expected {start + length} bytes in {listed([name])}, found {len(mapped(name))}")
        offset = None if index.state.get("offset") is None else _shape(index.state["offset"])
        content = mapped(name)[start : start + length]
        pieces[index.state["fqn"], offset] = functools.partial(container.load, folder / name, content)
    return pieces


def _tensor(
    folder: Path, name: str, item: dict[str, Any], pieces: dict[tuple[str, Shape | None], Callable[[], object]]
) -> object:
    properties, shape = item["properties"].state, _shape(item["size"])
    dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name.removeprefix("torch.")
    if dtype not in get_args(DType):
        return Placeholder(f"tensor of {dtype}")
    boxes = [(_shape(chunk.state["offsets"]), _shape(chunk.state["sizes"])) for chunk in item["chunks"]]
    boxes = [box for box in boxes if 0 not in box[1]]
    if not _tile(boxes, shape):
        raise DamageError(f"expected the pieces of {listed([name])} to make up the shape {list(shape)}, found gaps")
    parts: list[tuple[Shape, StoredTensor]] = []
    for start, sizes in boxes:
        part = pieces[name, start]()
        if not isinstance(part, StoredTensor) or (part.shape, part.dtype) != (sizes, dtype):
            raise DamageError(f"expected a piece of {listed([name])} of shape {list(sizes)}, found another")
        parts.append((start, part))

    def joined() -> Array:
        whole = np.empty(shape, numpy_dtype(dtype))
        for start, part in parts:
            whole[tuple(slice(at, at + size) for at, size in zip(start, part.shape, strict=True))] = part.lazy().load()
        return whole

    return parts[0][1] if len(parts) == 1 else StoredTensor.of(Tensor(shape, dtype, joined))


def _tile(boxes: list[Box], shape: Shape) -> bool:
    """Whether the boxes lie inside the shape and fill it, without overlapping."""
    spans = sorted([(at, at + size) for at, size in zip(*box, strict=True)] for box in boxes)
    if any(end > size for span in spans for (_, end), size in zip(span, shape, strict=True)):
        return False
    for index, span in enumerate(spans):
        for other in itertools.islice(spans, index + 1, None):
            if span and other[0][0] >= span[0][1]:
                break
            if all(a < d and c < b for (a, b), (c, d) in zip(span, other, strict=True)):
                return False
    return sum(math.prod(sizes) for _, sizes in boxes) == math.prod(shape)


def _as_saved(node: Any) -> Any:
    """Flattening turned a list's indices into keys, an optimizer's ids into strings, and left out what was empty."""
    if type(node) is not dict or not node:
        return node
    entries = {key: _as_saved(value) for key, value in node.items()}
    if set(entries) == set(range(len(entries))):
        return [entries[index] for index in range(len(entries))]
    if isinstance(groups := entries.get("param_groups"), list):
        ids = {str(each): each for group in groups for each in group.setdefault("params", [])}
        entries["state"] = {ids.get(key, key): value for key, value in entries.get("state", {}).items()}
    return entries
