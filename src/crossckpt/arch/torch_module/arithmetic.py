"""Operators between tensors, reductions, and sums and products of sizes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from crossckpt.arch.torch_module.builder import (
    BATCH,
    UNKNOWN,
    Builder,
    Flow,
    Free,
    RefusedError,
    SkippedError,
    Unusable,
    fixed,
    require,
)
from crossckpt.arch.torch_module.operations import Handler, activation
from crossckpt.core.layers import Concat, Elementwise, GlobalPool, Permute, Reshape, ScaleShift
from crossckpt.core.shapes import Shape, ShapeError, show

_TIES = "in an exact tie the first of the largest values takes the whole gradient, where PyTorch splits it"


def _combine(builder: Builder, kind: Any, first: object, second: object) -> Flow:
    if BATCH in (first, second):
        raise RefusedError("does arithmetic with the size of the batch")
    if any(isinstance(each, Free) for each in (first, second)):
        raise ShapeError("does arithmetic with a size that is not fixed")
    one, other = (builder.flow(each, any_order=True) for each in (first, second))
    if len(one.shape) != len(other.shape):
        raise RefusedError(f"broadcasts {show(one.shape)} against {show(other.shape)}, across the batch axis")
    both = _stretched(builder, one, other.shape), _stretched(builder, other, one.shape)
    return builder.add(Elementwise(kind), *both, any_order=True)


def _stretched(builder: Builder, flow: Flow, shape: Shape) -> Flow:
    """No layer broadcasts, so an axis of size 1 is repeated."""
    for axis, size in enumerate(shape):
        if flow.shape[axis] == 1 and size != 1:
            flow = builder.add(Concat(axis + 1), *[flow] * fixed(shape[axis : axis + 1])[0], any_order=True)
    return flow


def _compare(operation: Callable[[Any, Any], object], builder: Builder, first: object, second: object) -> object:
    """Between sizes. `forward` may branch on the answer, so it must hold for every input that the network takes."""
    sizes = [each for side in (first, second) for each in (side if isinstance(side, tuple) else [side])]
    if any(each is UNKNOWN for each in sizes):
        raise SkippedError
    if not all(isinstance(each, int | Free) for each in sizes) or (BATCH in sizes and first != second):
        raise RefusedError("compares tensors, or the size of the batch")
    if Free() in sizes:
        raise ShapeError("compares a size that is not fixed")
    return operation(0, 0) if first == second else operation(first, second)


def _on_sizes(operation: Callable[[Any, Any], object], first: object, second: object) -> object:
    """None unless both are sizes, or tuples of them."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return operation(first, second)
    if isinstance(first, int | float | Free) and isinstance(second, int | float | Free):
        return Free() if isinstance(first, Free) or isinstance(second, Free) else operation(first, second)
    return None


def _binary(
    kind: str, operation: Callable[[Any, Any], object], builder: Builder, input: object, other: object, alpha: float = 1
) -> object:
    require(alpha=(alpha, 1))
    if (size := _on_sizes(operation, input, other)) is not None:
        return size
    for tensor, number, sign in ((input, other, 1), (other, input, -1)):
        if isinstance(number, int | float):
            if kind == "multiply":
                return (number and _average(builder, tensor, 1 / number)) or _scaled(builder, tensor, number, 0)
            return _scaled(builder, tensor, *((1, number) if kind == "add" else (sign, -sign * number)))
    return _combine(builder, kind, input, other)


def _scaled(builder: Builder, tensor: object, scale: float, shift: float) -> Flow:
    flow = builder.flow(tensor, any_order=True)
    if not math.isfinite(scale) or not math.isfinite(shift):
        raise RefusedError("does arithmetic with a number that is not finite")
    if (scale, shift) == (1, 0):
        return Flow(flow.node, flow.shape, flow.batch_at)
    return builder.add(ScaleShift(float(scale), float(shift)), flow, any_order=True)


def _negate(builder: Builder, input: object) -> object:
    return -input if isinstance(input, int | float) else _scaled(builder, input, -1, 0)


def _power(builder: Builder, input: object, exponent: object = 2) -> object:
    if (size := _on_sizes(operator.pow, input, exponent)) is not None:
        return size
    flow = builder.flow(input, any_order=True)
    if not isinstance(exponent, int | float) or exponent not in (2, 3):
        raise RefusedError("raises a tensor to a power other than 2 or 3")
    return _combine(builder, "multiply", flow, flow) if exponent == 2 else activation(builder, flow, "cube")


def _divide(builder: Builder, input: object, other: object) -> object:
    if (size := _on_sizes(operator.truediv, input, other)) is not None:
        return size
    if other is UNKNOWN:
        raise SkippedError
    if isinstance(other, Free):
        return _combine(builder, "multiply", input, other)
    if not isinstance(other, int | float):
        raise RefusedError("divides by a tensor, which no layer does")
    return _average(builder, input, other) or _scaled(builder, input, 1 / other, 0)


def _floor_divide(builder: Builder, input: object, other: object) -> object:
    if (size := _on_sizes(operator.floordiv, input, other)) is None and input is not UNKNOWN:
        raise RefusedError("divides a tensor")
    return UNKNOWN if size is None else size


def _average(builder: Builder, total: object, count: float) -> Flow | None:
    """If this is a sum of n tensors over n."""
    if count < 2:
        return None
    flow = builder.flow(total, any_order=True)
    terms = [flow.node]
    while len(terms) < count and (node := builder.nodes.get(terms[0])) and node.layer == Elementwise("add"):
        terms[:1] = node.inputs
    if len(terms) != count:
        return None
    return builder.add(
        Elementwise("average"), *(Flow(term, flow.shape, flow.batch_at) for term in terms), any_order=True
    )


def reduce(kind: Any, builder: Builder, input: object, dim: Any = None, keepdim: bool = False) -> Flow:
    flow = builder.flow(input, any_order=True)
    if dim is None or dim in ([], ()):
        raise RefusedError("reduces the batch axis too")
    axes = {builder.axis(flow, each) for each in (dim if isinstance(dim, list | tuple) else [dim])}
    kept = [axis for axis in range(1, len(flow.shape) + 1) if axis not in axes]
    rows = Flow(flow.node, flow.shape)
    if (order := [*kept, *sorted(axes)]) != sorted(order):
        rows = builder.add(Permute(tuple(order)), rows)
    if len(kept) == 1 and (kept == [1] or not keepdim):
        result = builder.add(GlobalPool(kind, keepdim), rows)
    else:
        # Pooling keeps exactly one axis, so the kept ones pass through it as one.
        sizes = fixed(flow.shape)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(sizes, 1) if keepdim or axis in kept)
        rows = builder.add(Reshape((math.prod(shape), math.prod(sizes) // math.prod(shape))), rows)
        result = builder.add(Reshape(shape), builder.add(GlobalPool(kind), rows))
    result.batch_at = flow.batch_at if keepdim or 1 in kept else 0
    return result


def _amax(builder: Builder, input: object, dim: Any = None, keepdim: bool = False) -> Flow:
    builder.approximate(_TIES)
    return reduce("max", builder, input, dim, keepdim)


def _maximum(builder: Builder, input: object, other: object) -> Flow:
    builder.approximate(_TIES)
    return _combine(builder, "max", input, other)


def _max(builder: Builder, input: object, dim: object = None, keepdim: bool = False) -> object:
    if isinstance(dim, Flow):
        return _maximum(builder, input, dim)
    return (reduce("max", builder, input, dim, keepdim), Unusable("the positions of maxima"))


ARITHMETIC: dict[str, Handler] = {
    "add": functools.partial(_binary, "add", operator.add),
    "sub": functools.partial(_binary, "subtract", operator.sub),
    "mul": functools.partial(_binary, "multiply", operator.mul),
    "div": _divide,
    "truediv": _divide,
    "neg": _negate,
    "pow": _power,
    "square": _power,
    "floordiv": _floor_divide,
    "mean": functools.partial(reduce, "average"),
    "sum": functools.partial(reduce, "sum"),
    "amax": _amax,
    "max": _max,
    "maximum": _maximum,
    **{name: functools.partial(_compare, getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
