"""Rules for convolutions, pools and resizing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from crossckpt.core.layers import Conv, ConvTranspose, GlobalPool, Pads, Pool, Window, ZeroPad
from crossckpt.core.tensor import Array
from crossckpt.graph.exported.values import Call, NoGradientError


def window_of(settings: dict[str, Any], kernel: Sequence[int], sizes: Sequence[int | None]) -> Window:
    """With explicit pads if the sizes allow. Raises NoGradientError for padding that a Window cannot express."""
    count, automatic = len(kernel), settings.get("auto_pad", "NOTSET")
    if not 1 <= count <= 3:
        raise NoGradientError(f"in {count} dimensions")
    stride, dilation = (tuple(settings.get(key, [1] * count)) for key in ("strides", "dilations"))
    if not automatic.startswith("SAME"):
        flat = settings.get("pads", [0] * 2 * count)
        return Window(tuple(kernel), stride, dilation, tuple(zip(flat[:count], flat[count:], strict=True)))
    window = Window(tuple(kernel), stride, dilation, "same")
    pads = window.pads(tuple(sizes))
    if pads is None and automatic == "SAME_UPPER":
        return window
    if pads is None:
        raise NoGradientError("with SAME_LOWER padding on an input of free size")
    return Window(
        window.kernel, stride, dilation, pads if automatic == "SAME_UPPER" else tuple((b, a) for a, b in pads)
    )


def conv_of(
    kind: str, settings: dict[str, Any], weight: Sequence[int], sizes: Sequence[int | None], bias: bool
) -> Conv | ConvTranspose:
    groups = settings.get("group", 1)
    if kind == "Conv":
        return Conv(weight[1] * groups, weight[0], window_of(settings, weight[2:], sizes), groups, bias)
    if "output_shape" in settings or settings.get("auto_pad", "").startswith("SAME"):
        raise NoGradientError("without explicit pads")
    extra = tuple(settings.get("output_padding", ()))
    window = window_of(settings, weight[2:], sizes)
    return ConvTranspose(weight[0], weight[1] * groups, window, groups, bias, extra if any(extra) else ())


def overhang(window: Window, sizes: Sequence[int]) -> Pads:
    """What ceil_mode adds to each axis. A last window that would start in the padding does not count."""
    extras = []
    for size, kernel, stride, pads in zip(
        sizes, window.kernel, window.stride, window.pads(tuple(sizes)) or (), strict=True
    ):
        steps = math.ceil((size + sum(pads) - kernel) / stride)
        steps -= steps * stride >= size + pads[0]
        extras.append((0, max(steps * stride + kernel - size - sum(pads), 0)))
    return tuple(extras)


def _conv(call: Call) -> str:
    layer = conv_of(call.kind, call.settings, call.value(1).shape, call.shape[2:], call.has(2))
    return call.as_layer(layer, call.x, call.shape, **dict(zip(layer.tensor_specs(), call.names[1:], strict=False)))


def _pool(call: Call) -> str:
    settings, x, shape = call.settings, call.x, call.shape
    window = window_of(settings, settings["kernel_shape"], shape[2:])
    if set(window.dilation) != {1}:
        raise NoGradientError("with a dilation")
    pads, counts = window.pads(shape[2:]) or (), bool(settings.get("count_include_pad"))
    extras = overhang(window, shape[2:]) if settings.get("ceil_mode") else ()
    if any(after for _, after in extras):
        if counts:  # The padding is in the divisor, and the overhang is not.
            x, shape = call.as_layer(ZeroPad(pads)), (*shape[:2], *np.add(shape[2:], np.sum(pads, 1)).tolist())
            pads, counts = extras, False
        else:
            pads = tuple((before, after + extra) for (before, after), (_, extra) in zip(pads, extras, strict=True))
    window = Window(window.kernel, window.stride, window.dilation, pads)
    call.results[0].shape = (*shape[:2], *filter(None, window.output_sizes(shape[2:])))
    return call.as_layer(Pool("max" if call.kind == "MaxPool" else "average", window, counts), x, shape)


def _global_pool(call: Call) -> str:
    return call.as_layer(GlobalPool("max" if call.kind == "GlobalMaxPool" else "average", keep_dims=True))


def _resize(call: Call) -> str:
    """Each axis is resized apart: by a Gather for the nearest cell, and else by a matrix of weights."""
    graph, x, shape, scales = call.graph, call.x, list(call.shape), call.constant(2)
    for axis, (old, new) in enumerate(zip(call.shape, call.result_shape, strict=True)):
        scale = scales[axis] if scales else new / old
        if scale == 1:
            continue
        places, shape[axis] = _places(call.settings, old, new, scale), new
        if call.settings.get("mode", "nearest") == "nearest":
            nearest = _ROUNDINGS[call.settings.get("nearest_mode", "round_prefer_floor")](places)
            x = graph.op("Gather", x, graph.ints(*nearest.clip(0, old - 1)), axis=axis)
            continue
        order = list(range(len(shape)))
        order[axis], order[-1] = order[-1], order[axis]
        matrix = graph.constant(_weights(call.settings, places, old))
        x = call.transposed(graph.op("MatMul", call.transposed(x, order), matrix), order)
    return x


def _places(settings: dict[str, Any], old: int, new: int, scale: float) -> Array:
    cells, mode = np.arange(new, dtype=np.float32), settings.get("coordinate_transformation_mode", "half_pixel")
    if mode == "asymmetric":
        return cells / np.float32(scale)
    if mode == "align_corners":
        return cells * (old - 1) / max(new - 1, 1)
    if mode not in ("half_pixel", "pytorch_half_pixel") or settings.get("exclude_outside"):
        raise NoGradientError(f"in the mode {mode!r}, or with exclude_outside")
    return cells if new == 1 and mode != "half_pixel" else (cells + 0.5) / np.float32(scale) - 0.5


def _weights(settings: dict[str, Any], places: Array, old: int) -> Array:
    matrix, a = np.zeros((old, len(places))), settings.get("cubic_coeff_a", -0.75)
    for offset in (0, 1) if settings["mode"] == "linear" else (-1, 0, 1, 2):
        cells = np.floor(places) + offset
        gap = np.abs(places - cells)
        cubic = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4))
        matrix[cells.clip(0, old - 1).astype(int), np.arange(len(places))] += (
            1 - gap if settings["mode"] == "linear" else cubic
        )
    return matrix


_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}
RULES: dict[str, Callable[[Call], str | list[str]]] = {
    **dict.fromkeys(["Conv", "ConvTranspose"], _conv),
    **dict.fromkeys(["AveragePool", "MaxPool"], _pool),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool"], _global_pool),
    "Resize": _resize,
}
