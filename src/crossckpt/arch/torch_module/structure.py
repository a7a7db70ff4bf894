"""Operations that rearrange a tensor, index it, or ask about it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from crossckpt.arch.torch_module.builder import (
    BATCH,
    UNKNOWN,
    Builder,
    FinalStates,
    Flow,
    Free,
    RefusedError,
    SkippedError,
    Unusable,
    Zeros,
    fixed,
)
from crossckpt.arch.torch_module.operations import Handler
from crossckpt.core.layers import Concat, Flatten, Permute, Reshape, Select, Slice, StopGradient
from crossckpt.core.shapes import ShapeError, element_count, show

_EVERYTHING = slice(None)


def _same(flow: Flow) -> Flow:
    """May be the tensor itself or a copy, so a write to either leaves the other in doubt."""
    return Flow(flow.node, flow.shape, flow.batch_at, flow.views)


def _spread(arguments: Sequence[Any]) -> list[Any]:
    items = list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments)
    if any(item is UNKNOWN for item in items):
        raise SkippedError
    return items


def flatten(builder: Builder, input: object, start_dim: int = 0, end_dim: int = -1) -> Flow:
    flow = builder.flow(input)
    if (start_dim, end_dim) == (0, -1):
        return _reshape(builder, flow, -1)
    start, end = builder.axis(flow, start_dim) - 1, builder.axis(flow, end_dim)
    if (start, end) == (0, len(flow.shape)):
        return builder.add(Flatten(), flow, is_view=True)
    sizes = fixed(flow.shape)
    return builder.add(Reshape((*sizes[:start], math.prod(sizes[start:end]), *sizes[end:])), flow, is_view=True)


def _reshape(builder: Builder, input: object, *sizes: Any, shape: Any = None) -> Flow:
    first, *rest = _spread(sizes or [shape])
    flow = _squeeze(builder, input, 0) if isinstance(input, FinalStates) else builder.flow(input)
    count = element_count(flow.shape)
    if first == BATCH and rest == [-1]:
        return builder.add(Flatten(), flow, is_view=True)
    if first not in (BATCH, -1) or BATCH in rest:
        raise RefusedError("does not keep the batch axis; use x.size(0) for it")
    if any(isinstance(size, Free) for size in rest) or (-1 in rest and count is None):
        raise ShapeError(f"needs fixed sizes, found {show(flow.shape)}")
    if -1 in rest and count is not None:
        rest[rest.index(-1)] = count // -math.prod(rest)
    layer = Flatten() if rest == [count] else Reshape(tuple(rest))
    if first == -1 and count is not None and count != math.prod(rest) and count % math.prod(rest) == 0:
        raise RefusedError(f"spreads rows of {show(flow.shape)} over the batch axis")
    return builder.add(layer, flow, is_view=True)


def unflatten(builder: Builder, input: object, dim: int, sizes: Sequence[Any]) -> Flow:
    flow = builder.flow(input)
    axis = builder.axis(flow, dim)
    return _reshape(builder, flow, [*flow.dims[:axis], *sizes, *flow.dims[axis + 1 :]])


def _unsqueeze(builder: Builder, input: object, dim: int) -> Flow:
    flow = builder.flow(input)
    at = dim % (len(flow.shape) + 2)
    return _reshape(builder, flow, [*flow.dims[:at], 1, *flow.dims[at:]])


def _stack(builder: Builder, tensors: Sequence[object], dim: int = 0) -> Flow:
    return _cat(builder, [_unsqueeze(builder, each, dim) for each in _spread([tensors])], dim)


def _slice(builder: Builder, input: object, dim: int, part: slice) -> Flow:
    flow = builder.flow(input, any_order=True)
    axis = builder.axis(flow, dim)
    start, stop, size = part.start or 0, part.stop, flow.shape[axis - 1]
    if part.step not in (None, 1) or not isinstance(start, int) or not isinstance(stop, int | None):
        raise RefusedError("takes a slice with a step, or with bounds that are not whole numbers")
    if size is not None and max(abs(start), abs(stop or 0)) > size:
        start, stop, _ = part.indices(size)
    return builder.add(Slice(axis, start, stop), flow, is_view=True, any_order=True)


def _narrow(builder: Builder, input: object, dim: int, start: int, length: int) -> Flow:
    return _slice(builder, input, dim, slice(start, start + length or None))


def _split(builder: Builder, input: object, split_size_or_sections: Any, dim: int = 0) -> tuple[Flow, ...]:
    flow, sizes = builder.flow(input, any_order=True), split_size_or_sections
    axis = builder.axis(flow, dim)
    (size,) = fixed(flow.shape[axis - 1 : axis])
    ends = [*range(0, size, sizes), size] if isinstance(sizes, int) else [0, *itertools.accumulate(sizes)]
    return tuple(_slice(builder, flow, dim, slice(start, stop)) for start, stop in itertools.pairwise(ends))


def _chunk(builder: Builder, input: object, chunks: int, dim: int = 0) -> tuple[Flow, ...]:
    flow = builder.flow(input, any_order=True)
    axis = builder.axis(flow, dim)
    return _split(builder, flow, -(-fixed(flow.shape[axis - 1 : axis])[0] // chunks), dim)


def _squeeze(builder: Builder, input: object, dim: Any = None) -> Flow:
    if isinstance(input, FinalStates) and dim == 0 and (input.layer.depth, input.layer.bidirectional) == (1, False):
        return _final_state(builder, input, 0)
    flow = builder.flow(input, any_order=True)
    axes = range(1, len(flow.shape) + 1) if dim is None else [builder.axis(flow, each) for each in _spread([dim])]
    for axis in sorted(axes, reverse=True):
        if fixed(flow.shape[axis - 1 : axis]) == (1,):
            flow = _select(builder, flow, axis - (axis <= flow.batch_at), 0)
    return _same(flow)


def _permute(builder: Builder, input: object, *order: Any, dims: Any = None) -> Flow:
    flow, wanted = builder.flow(input, any_order=True), _spread(order or [dims])
    rank = len(flow.dims)
    if sorted(dim % rank for dim in wanted) != list(range(rank)):
        raise ShapeError(f"orders {len(wanted)} axes, found rows of {show(flow.shape)}")
    axes = [0 if dim % rank == flow.batch_at else builder.axis(flow, dim) for dim in wanted]
    if (batch_at := axes.index(0)) > 1:
        raise RefusedError("moves the batch axis")
    axes.remove(0)
    result = (
        _same(flow) if axes == sorted(axes) else builder.add(Permute(tuple(axes)), flow, is_view=True, any_order=True)
    )
    result.batch_at = batch_at
    return result


def _transpose(builder: Builder, input: object, dim0: int, dim1: int) -> Flow:
    flow = builder.flow(input, any_order=True)
    order = list(range(len(flow.dims)))
    if not all(-len(order) <= dim < len(order) for dim in (dim0, dim1)):
        raise ShapeError(f"swaps axes {dim0} and {dim1}, found rows of {show(flow.shape)}")
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(builder, flow, order)


def _reverse_axes(builder: Builder, input: object) -> Flow:
    return _permute(builder, input, list(reversed(range(len(_dims(builder, input))))))


def _cat(builder: Builder, tensors: Sequence[object], dim: int = 0) -> Flow:
    flows = [builder.flow(each, any_order=True) for each in _spread([tensors])]
    return builder.add(Concat(builder.axis(flows[0], dim)), *flows, any_order=True)


def _getitem(builder: Builder, input: Any, index: Any) -> object:
    items = _spread([index]) if isinstance(index, tuple) else _spread([[index]])
    if isinstance(input, list | tuple | dict):
        return input[index]
    if isinstance(input, FinalStates) and all(item in (_EVERYTHING, ...) for item in items[1:]):
        return _final_state(builder, input, items[0])
    flow = builder.flow(input, any_order=True)
    bounds = _spread([[each for item in items if isinstance(item, slice) for each in (item.start, item.stop)]])
    if any(isinstance(item, Free) for item in (*items, *bounds)):
        raise ShapeError("takes a position from a size that is not fixed")
    if not all(type(item) in (int, slice) or item is ... for item in items):
        raise RefusedError("takes a list of positions or adds an axis, where a layer takes one position")
    if ... in items:
        at = items.index(...)
        items[at : at + 1] = [_EVERYTHING] * (len(flow.dims) - len(items) + 1)
    for dim in reversed(range(len(items))):
        if isinstance(items[dim], int):
            flow = _select(builder, flow, dim, items.pop(dim))
    for dim, item in enumerate(items):
        if item != _EVERYTHING:
            flow = _slice(builder, flow, dim, item)
    return _same(flow)


def _select(builder: Builder, input: object, dim: int, index: int) -> Flow:
    flow = builder.flow(input, any_order=True)
    axis = builder.axis(flow, dim)
    result = builder.add(Select(axis, index), flow, is_view=True, any_order=True)
    result.batch_at -= axis <= flow.batch_at
    return result


def _final_state(builder: Builder, states: FinalStates, index: object) -> Flow:
    layer = states.layer
    directions = 1 + layer.bidirectional
    total = layer.depth * directions
    if not isinstance(index, int) or not total - directions <= index + total * (index < 0) < total:
        raise RefusedError("reads final states other than those of the last level, one direction at a time")
    return builder.final_state(states, index % directions)


def _dims(builder: Builder, input: object) -> tuple[int | Free, ...]:
    return tuple(input.shape) if isinstance(input, torch.Tensor) else builder.flow(input, any_order=True).dims


def _size(builder: Builder, input: object, dim: int | None = None) -> object:
    dims = _dims(builder, input)
    if dim is not None and not -len(dims) <= dim < len(dims):
        raise ShapeError(f"asks for the size of axis {dim}, found {len(dims)} axes")
    return dims if dim is None else dims[dim]


def _getattr(builder: Builder, input: object, name: str) -> object:
    if input is UNKNOWN:
        raise SkippedError
    if name == "values" and isinstance(input, tuple):
        return input[0]
    if name == "ndim":
        return len(_dims(builder, input))
    if name == "T":
        return _reverse_axes(builder, input)
    known = {"device": builder.inventory.device, "dtype": builder.inventory.dtype}
    if name in known:
        return known[name]
    return _size(builder, input) if name == "shape" else Unusable(f"a tensor's .{name}")


def _to(builder: Builder, input: object, *targets: object, **named: object) -> object:
    """A move to a device, or a cast that changes nothing."""
    if isinstance(input, Zeros):
        return input
    flow = builder.flow(input, any_order=True)
    for target in (*targets, *named.values()):
        if target is torch.int64 and flow.node in builder.inputs:
            builder.index_inputs.add(flow.node)
        elif isinstance(target, torch.dtype) and target != builder.inventory.dtype:
            raise RefusedError(f"casts to {target}")
    return _same(flow)


def _clone(builder: Builder, input: object) -> object:
    if isinstance(input, Zeros):
        return input
    flow = builder.flow(input, any_order=True)
    return Flow(flow.node, flow.shape, flow.batch_at)


def _detach(builder: Builder, input: object) -> object:
    return input if isinstance(input, Zeros) else builder.add(StopGradient(), input, is_view=True, any_order=True)


def _requires_grad(builder: Builder, input: object) -> Zeros:
    if not isinstance(input, Zeros):
        raise RefusedError("changes what gets a gradient")
    return input


def _assert(builder: Builder, condition: object, message: object = None) -> None:
    if condition is False:
        raise ShapeError("fails an assertion about its input's shape")


STRUCTURE: dict[str, Handler] = {
    "flatten": flatten,
    "unflatten": unflatten,
    "view": _reshape,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "permute": _permute,
    "transpose": _transpose,
    "t": _reverse_axes,
    "stack": _stack,
    "chunk": _chunk,
    "split": _split,
    "narrow": _narrow,
    "cat": _cat,
    "concat": _cat,
    "concatenate": _cat,
    "getitem": _getitem,
    "select": _select,
    "size": _size,
    "dim": lambda builder, input: len(_dims(builder, input)),
    "len": lambda builder, input: len(input) if isinstance(input, list | tuple) else _size(builder, input, 0),
    "getattr": _getattr,
    "contiguous": lambda builder, input: _to(builder, input),
    "clone": _clone,
    "to": _to,
    "float": lambda builder, input: _to(builder, input, torch.float32),
    "double": lambda builder, input: _to(builder, input, torch.float64),
    "long": lambda builder, input: _to(builder, input, torch.int64),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros"], lambda builder, *sizes, **options: Zeros()),
    "detach": _detach,
    "requires_grad": _requires_grad,
    "_assert": _assert,
}
