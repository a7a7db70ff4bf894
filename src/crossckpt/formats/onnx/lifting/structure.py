"""Lifts what rearranges, selects, pads or pools."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import onnx

from crossckpt.core.layers import Concat, GlobalPool, LocalResponseNorm, Pool, Select, Slice, Upsample, Window, ZeroPad
from crossckpt.formats.onnx.file import FLOATS
from crossckpt.formats.onnx.lifting.flows import BATCH, FREE, Draft, Flow, NoLayerError, Step
from crossckpt.formats.onnx.lifting.pointwise import aligned
from crossckpt.graph.exported.images import overhang, window_of

_POOLS: dict[str, Literal["max", "average", "sum"]] = {
    "GlobalAveragePool": "average", "GlobalMaxPool": "max", "ReduceMax": "max", "ReduceMean": "average",
    "ReduceSum": "sum",
}  # fmt: skip


def image(draft: Draft, x: Flow, is_idle: Callable[[int], bool]) -> tuple[Flow, list[int]]:
    """A layer with channels first, and the spatial axes that it has. An idle new axis makes no further dimension."""
    kept = [at for at in range(len(x.axes) - 2) if x.axes[at + 2] is not None or not is_idle(at)] or [0]
    return draft.arranged(x, [*x.axes[:2], *(x.axes[at + 2] for at in kept)]), kept


def as_image(result: Flow, x: Flow, kept: Sequence[int]) -> Flow:
    return result.seen([0, 1, *(kept.index(at) + 2 if at in kept else None for at in range(len(x.axes) - 2))])


def part_of(window: Window, kept: Sequence[int]) -> Window:
    padding = window.padding if window.padding == "same" else tuple(window.padding[at] for at in kept)
    kernel, stride, dilation = (
        tuple(each[at] for at in kept) for each in (window.kernel, window.stride, window.dilation)
    )
    return Window(kernel, stride, dilation, padding)


def is_idle(window: Window, at: int) -> bool:
    return window.kernel[at] == 1 and (window.padding == "same" or window.padding[at] == (0, 0))


def spatial_sizes(draft: Draft, x: Flow) -> list[int | None]:
    """With any free input size, a size here may follow from it."""
    is_free = any(None in each.shape for each in draft.inputs)
    return [None if is_free else size for size in x.shape[2:]]


def _transpose(draft: Draft, step: Step) -> Flow:
    return step.x.seen([step.x.axes[at] for at in step.settings.get("perm", range(len(step.x.axes))[::-1])])


def _unsqueeze(draft: Draft, step: Step) -> Flow:
    axes, places = list(step.x.axes), step.numbers(1)
    for at in sorted(each % (len(step.x.axes) + len(places)) for each in places):
        axes.insert(at, None)
    return step.x.seen(axes)


def _squeeze(draft: Draft, step: Step) -> Flow:
    x = step.x
    dropped = {each % len(x.axes) for each in step.numbers(1, [at for at, size in enumerate(x.shape) if size == 1])}
    if any(x.shape[at] != 1 for at in dropped):
        raise NoLayerError("it drops the batch axis")
    return x.seen([axis for at, axis in enumerate(x.axes) if at not in dropped])


def _reshape(draft: Draft, step: Step) -> Flow:
    x = step.x
    if step.kind == "Flatten":
        shape = [math.prod(x.shape[: step.settings.get("axis", 1)]), -1]
    else:
        shape = [size or x.shape[at] for at, size in enumerate(step.numbers(1))]
    place = x.axes.index(0)
    if BATCH not in shape and place < len(shape) and shape[place] == step.settings["fixed_rows"]:
        shape[place] = BATCH
    sizes = tuple(math.prod(x.shape) // -math.prod(shape) if size == -1 else size for size in shape)
    if x.halves:
        if x.axes[2:] != (2, 3) or sizes != (*x.shape[:2], 2 * x.shape[3]):
            raise NoLayerError("it does not join the directions of a recurrent layer")
        return Flow(x.node, (*x.sizes[:2], sizes[2]), (*x.axes[:2], 2))
    if [size for size in sizes if size != 1] != [size for size in x.shape if size != 1]:
        return draft.reshaped(draft.arranged(x), sizes)
    # Exporters spell a transpose so where it moves only axes of size 1.
    long = iter(axis for axis in x.axes if axis is not None and x.sizes[axis] != 1)
    short = iter(axis for axis, size in enumerate(x.sizes) if size == 1)
    return x.seen([next(short, None) if size == 1 else next(long) for size in sizes])


def _cast(draft: Draft, step: Step) -> Flow:
    is_index = any(each.name == step.x.node and each.dtype == "int64" for each in draft.inputs)
    if step.settings["to"] not in ({onnx.TensorProto.INT32, onnx.TensorProto.INT64} if is_index else set()) | FLOATS:
        raise NoLayerError("no layer changes the type")
    return step.x


def _concat(draft: Draft, step: Step) -> Flow:
    flows = aligned(draft, [step.flow(at) for at in range(len(step.inputs))])
    return (
        draft.add(Concat(flows[0].axis(step.settings["axis"])), *flows).seen(flows[0].axes) if flows[1:] else flows[0]
    )


def select(draft: Draft, x: Flow, at: int, index: int) -> Flow:
    others = [axis for place, axis in enumerate(x.axes) if place != at % len(x.axes)]
    if x.shape[at] == 1:
        return x.seen(others)
    axis = x.axis(at)
    index = -1 if index == x.sizes[axis] - 1 else index
    return draft.add(Select(axis, index), x).seen([each and each - (each > axis) for each in others])


def _slice(draft: Draft, step: Step) -> Flow:
    x, starts = step.x, step.numbers(1)
    if set(step.numbers(4, [1])) != {1}:
        raise NoLayerError("it has a step")
    for start, stop, at in zip(starts, step.numbers(2), step.numbers(3, range(len(starts))), strict=True):
        size = x.shape[at]
        if (count := len(range(size)[start:stop])) == size:
            continue
        if count == 1:
            axes = list((x := select(draft, x, at, start)).axes)
            axes.insert(at % (len(axes) + 1), None)
            x = x.seen(axes)
        else:
            x = draft.add(Slice(x.axis(at), start, None if stop >= size else stop), x).seen(x.axes)
    return x


def _pad(draft: Draft, step: Step) -> Flow:
    x, flat = step.x, step.numbers(1)
    pads = list(zip(flat[: len(x.axes)], flat[len(x.axes) :], strict=True))
    if (
        step.settings.get("mode", "constant") != "constant"
        or any(step.numbers(2, [0]))
        or min(flat) < 0
        or any(pads[0])
    ):
        raise NoLayerError("it pads with other than zeros")
    if not any(flat):
        return x
    channels = [at for at in range(1, len(pads)) if not any(pads[at])]
    if not channels:
        raise NoLayerError("it pads the channels")
    first = next((at for at in channels if x.axes[at] == 1), channels[0])
    order = [0, first, *(at for at in range(1, len(pads)) if at != first)]
    padded = draft.add(ZeroPad(tuple(pads[at] for at in order[2:])), draft.arranged(x, [x.axes[at] for at in order]))
    return padded.seen([order.index(at) for at in range(len(order))])


def _pool(draft: Draft, step: Step) -> Flow:
    x, settings = step.x, step.settings
    sizes = spatial_sizes(draft, x)
    window = window_of(settings, settings["kernel_shape"], sizes)
    if settings.get("ceil_mode"):
        extras = overhang(window, x.shape[2:])
        if None in sizes or (settings.get("count_include_pad") and any(after for _, after in extras)):
            raise NoLayerError("it has ceil_mode")
        pads = tuple((a, b + extra) for (a, b), (_, extra) in zip(window.pads(tuple(sizes)) or (), extras, strict=True))
        window = Window(window.kernel, window.stride, window.dilation, pads)
    source, kept = image(draft, x, lambda at: is_idle(window, at))
    layer = Pool(
        "max" if step.kind == "MaxPool" else "average", part_of(window, kept), bool(settings.get("count_include_pad"))
    )
    return as_image(draft.add(layer, source), x, kept)


def _global_pool(draft: Draft, step: Step) -> Flow:
    x, rank = step.x, len(step.x.axes)
    given = step.numbers(1) if step.kind == "ReduceSum" else step.settings.get("axes")
    reduced = {at % rank for at in (range(2, rank) if step.kind.startswith("Global") else given or range(rank))}
    left = [x.axes[at] for at in range(rank) if at not in reduced and x.axes[at] is not None]
    if sorted(each or 0 for each in left)[:1] != [0] or len(left) != 2:
        raise NoLayerError("it leaves other axes than the batch and the channels")
    spatial = sorted(axis for at in reduced if (axis := x.axes[at]))
    pooled = draft.add(GlobalPool(_POOLS[step.kind]), draft.arranged(x, [0, max(each or 0 for each in left), *spatial]))
    axes = [None if at in reduced or x.axes[at] is None else min(x.axes[at] or 0, 1) for at in range(rank)]
    return pooled.seen([axis for at, axis in enumerate(axes) if at not in reduced or step.settings.get("keepdims", 1)])


def _resize(draft: Draft, step: Step) -> Flow:
    x, sizes = step.x, step.numbers(3)
    scales = step.numbers(2) or [1, *(new / old for new, old in zip(sizes[1:], x.shape[1:], strict=True))]
    is_whole = all(each == int(each) >= 1 for each in scales) and not (sizes and set(x.shape) & set(FREE))
    if step.settings.get("mode", "nearest") != "nearest" or scales[:2] != [1, 1] or not is_whole:
        raise NoLayerError("it does other than repeat each cell")
    return draft.add(Upsample(tuple(map(int, scales[2:]))), draft.arranged(x))


def _response_norm(draft: Draft, step: Step) -> Flow:
    given = step.settings
    layer = LocalResponseNorm(given["size"], given.get("alpha", 1e-4), given.get("beta", 0.75), given.get("bias", 1.0))
    return draft.add(layer, draft.arranged(step.x))


RULES: dict[str, Callable[[Draft, Step], Flow]] = {
    **dict.fromkeys(_POOLS, _global_pool),
    **dict.fromkeys(["AveragePool", "MaxPool"], _pool),
    **dict.fromkeys(["Flatten", "Reshape"], _reshape),
    "Cast": _cast,
    "Concat": _concat,
    "Identity": lambda _, step: step.x,
    "LRN": _response_norm,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
