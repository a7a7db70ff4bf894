"""Convolutions, pools and resizing, over 1 to 3 axes."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from crossckpt.core import layers as core
from crossckpt.core.layers import Pads, Window
from crossckpt.core.layout import Layout
from crossckpt.core.limits import MOST_NEIGHBOURS
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.parts import Decoded, Flow, Part, Site, Stored, channels_first, permute
from crossckpt.formats.dl4j.releases import Release

_POOLS: dict[str, Literal["max", "average", "pnorm"]] = {"MAX": "max", "AVG": "average", "PNORM": "pnorm"}


def _sizes(site: Site, key: str, axes: int, default: int | None = None, least: int = 1) -> tuple[int, ...]:
    """One size for each axis. A 1-D layer stores a second that it never uses, and early upsampling one for all."""
    value = site.conf.raw.get(key)
    if isinstance(value, int):
        return (site.conf.count(key, least=least),) * axes
    if axes == 1 and isinstance(value, list) and len(value) == 2:
        return site.conf.counts(key, 2, least=least)[:1]
    return site.conf.counts(key, axes, default, least)


def _window(site: Site, axes: int) -> Window:
    kernel, stride = _sizes(site, "kernelSize", axes), _sizes(site, "stride", axes)
    window = Window(kernel, stride, _sizes(site, "dilation", axes, 1), "same")
    mode = site.conf.get("convolutionMode", str, "Truncate")
    if mode in ("Strict", "Truncate"):
        padding = tuple((pad, pad) for pad in _sizes(site, "padding", axes, 0, least=0))
    elif mode == "Causal" and site.kind.startswith("Convolution1D"):
        padding = ((window.extent[0] - 1, 0),)
    elif mode != "Same":
        raise NotHandledError(f"{site.kind} in the mode {mode}")
    elif any(step > extent + 1 for step, extent in zip(stride, window.extent, strict=True)):
        raise NotHandledError("the mode Same with a stride well above the kernel, where DL4J pads by a negative amount")
    else:
        return window
    return Window(kernel, stride, window.dilation, padding)


def _over(site: Site, axes: int, layer: core.Layer) -> Decoded:
    site.flow.require(axes + 1, site.kind)
    return Decoded(channels_first([Part(layer)], axes + 1, site.channels_last), flow=Flow(axes + 1))


def _weighted(site: Site, axes: int, parts: list[Part], *stored: Stored) -> Decoded:
    site.flow.require(axes + 1, site.kind)
    parts = [*site.dropout(), *channels_first(parts, axes + 1, site.channels_last), *site.activation()]
    return Decoded(parts, stored, Flow(axes + 1))


def _convolution(site: Site, axes: int) -> Decoded:
    inputs, outputs, window = site.conf.count("nin"), site.conf.count("nout"), _window(site, axes)
    bias, layout = site.bias(outputs), Layout.stored(outputs, inputs, *window.kernel)
    if axes == 1 and site.release >= Release.M1:
        # DL4J declares the same shape as before, but reshapes where it used to transpose.
        layout = Layout.stored(*window.kernel, inputs, outputs).transpose(2, 1, 0)
    layer = core.Conv(inputs, outputs, window, bias=bool(bias))
    return _weighted(site, axes, [Part(layer)], *bias, Stored("W", "weight", layout, "weight"))


def _deconvolution(site: Site, axes: int) -> Decoded:
    inputs, outputs, window = site.conf.count("nin"), site.conf.count("nout"), _window(site, axes)
    if window.padding == "same":
        spare = [extent - stride for extent, stride in zip(window.extent, window.stride, strict=True)]
        if min(spare) < 0:
            raise NotHandledError(f"{site.kind} in the mode Same with a stride above the kernel")
        window = Window(window.kernel, window.stride, window.dilation, tuple((n // 2, n - n // 2) for n in spare))
    bias, layout = site.bias(outputs), Layout.stored(inputs, outputs, *window.kernel)
    if axes == 3:
        layout = Layout.stored(*window.kernel, outputs, inputs).transpose(4, 3, 0, 1, 2)
    layer = core.ConvTranspose(inputs, outputs, window, bias=bool(bias))
    return _weighted(site, axes, [Part(layer)], *bias, Stored("W", "weight", layout, "weight"))


def _multiplier_first(multiplier: int, inputs: int, window: Window) -> Layout:
    stored = Layout.stored(multiplier, inputs, *window.kernel)
    return stored.transpose(1, 0, 2, 3).reshape(inputs * multiplier, 1, *window.kernel)


def _depthwise(site: Site) -> Decoded:
    inputs, multiplier, window = site.conf.count("nin"), site.conf.count("depthMultiplier", 1), _window(site, 2)
    outputs = inputs * multiplier
    bias, layout = site.bias(outputs), Layout.stored(*window.kernel, 1, outputs).transpose(3, 2, 0, 1)
    if site.release < Release.BETA3:
        layout = _multiplier_first(multiplier, inputs, window)
    layer = core.Conv(inputs, outputs, window, groups=inputs, bias=bool(bias))
    return _weighted(site, 2, [Part(layer)], *bias, Stored("W", "weight", layout, "weight"))


def _separable(site: Site) -> Decoded:
    inputs, outputs, window = site.conf.count("nin"), site.conf.count("nout"), _window(site, 2)
    multiplier = site.conf.count("depthMultiplier", 1)
    middle, bias = inputs * multiplier, site.bias(outputs, "_pointwise")
    one_cell = Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)))
    parts = [
        Part(core.Conv(inputs, middle, window, groups=inputs, bias=False), "_depthwise"),
        Part(core.Conv(middle, outputs, one_cell, bias=bool(bias)), "_pointwise"),
    ]
    depthwise = Stored("W", "weight", _multiplier_first(multiplier, inputs, window), "weight", "_depthwise")
    pointwise = Stored("pW", "weight", Layout.stored(outputs, middle, 1, 1), "weight", "_pointwise")
    return _weighted(site, 2, parts, *bias, depthwise, pointwise)


def _subsampling(site: Site, axes: int) -> Decoded:
    kind, window = site.conf.get("poolingType", str), _window(site, axes)
    is_dilated = set(window.dilation) != {1}
    if kind not in _POOLS or is_dilated or (kind == "PNORM" and axes == 3):
        raise NotHandledError(f"{kind} subsampling{' with dilation' * is_dilated}")
    if axes == 1 and site.channels_last:
        raise NotHandledError("Subsampling1DLayer with channels last, which DL4J pools along the wrong axis")
    pads = window.pads((None,) * axes) or ((0, 0),) * axes
    if any(max(pair) >= size for pair, size in zip(pads, window.kernel, strict=True)):
        raise NotHandledError("subsampling with a window that lies wholly in the padding")
    counts_padding = kind == "AVG" and site.conf.get("avgPoolIncludePadInDivisor", bool, axes < 3)
    power = site.conf.count("pnorm") if kind == "PNORM" else 2
    return _over(site, axes, core.Pool(_POOLS[kind], window, counts_padding, float(power)))


def _global_pooling(site: Site) -> Decoded:
    conf, kind = site.conf, site.conf.get("poolingType", str)
    pooled = conf.get("poolingDimensions", list[int], list(range(2, (site.flow.rank or 3) + 1)))
    rank, keeps_dims = len(pooled) + 1, not conf.get("collapseDimensions", bool, True)
    kept = sorted(set(range(1, rank + 1)) - set(pooled))
    if (kind != "SUM" and kind not in _POOLS) or not pooled or len(kept) != 1 or (keeps_dims and kept != [1]):
        raise NotHandledError(f"{kind} global pooling over the axes {pooled}")
    site.flow.require(rank, f"global pooling over the axes {pooled}")
    power = conf.count("pnorm", 2) if kind == "PNORM" else 2
    pool = Part(core.GlobalPool("sum" if kind == "SUM" else _POOLS[kind], keeps_dims, float(power)), rank=rank)
    return Decoded([permute(*kept, *sorted(pooled)), pool], flow=Flow(rank if keeps_dims else 1))


def _pads(site: Site, key: str, axes: int) -> Pads:
    amounts = site.conf.counts(key, 2 * axes, least=0)
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))


def _zero_padding(site: Site, axes: int) -> Decoded:
    return _over(site, axes, core.ZeroPad(_pads(site, "padding", axes)))


def _cropping(site: Site, axes: int) -> Decoded:
    return _over(site, axes, core.Crop(_pads(site, "cropping", axes)))


def _upsampling(site: Site, axes: int) -> Decoded:
    return _dropping(site, _over(site, axes, core.Upsample(_sizes(site, "size", axes))))


def _space_to_depth(site: Site) -> Decoded:
    return _dropping(site, _over(site, 2, core.SpaceToDepth(site.conf.count("blockSize"), cells_first=True)))


def _dropping(site: Site, decoded: Decoded) -> Decoded:
    return Decoded([*site.dropout(), *decoded.parts], flow=decoded.flow)


def _local_response_norm(site: Site) -> Decoded:
    conf = site.conf
    size = 2 * (int(conf.number("n", 5.0, low=1, high=MOST_NEIGHBOURS - 1)) // 2) + 1
    alpha, beta, k = conf.number("alpha", 1e-4), conf.number("beta", 0.75), conf.number("k", 2.0)
    return _over(site, 2, core.LocalResponseNorm(size, alpha, beta, k, averages=False))


def _by_axes(
    codec: Callable[[Site, int], Decoded], *names: str, first: int = 1
) -> dict[str, Callable[[Site], Decoded]]:
    return {name: partial(codec, axes=axes) for axes, name in enumerate(names, first)}  # type: ignore[call-arg]


LAYERS: dict[str, Callable[[Site], Decoded]] = {
    **_by_axes(_convolution, "Convolution1DLayer", "ConvolutionLayer", "Convolution3D"),
    **_by_axes(_convolution, "Convolution1D", "Convolution2D"),
    **_by_axes(_deconvolution, "Deconvolution2D", "Deconvolution3D", first=2),
    **_by_axes(_subsampling, "Subsampling1DLayer", "SubsamplingLayer", "Subsampling3DLayer"),
    **_by_axes(_subsampling, "Pooling1D", "Pooling2D"),
    **_by_axes(_zero_padding, "ZeroPadding1DLayer", "ZeroPaddingLayer", "ZeroPadding3DLayer"),
    **_by_axes(_cropping, "Cropping1D", "Cropping2D", "Cropping3D"),
    **_by_axes(_upsampling, "Upsampling1D", "Upsampling2D", "Upsampling3D"),
    "DepthwiseConvolution2D": _depthwise,
    "GlobalPoolingLayer": _global_pooling,
    "LocalResponseNormalization": _local_response_norm,
    "SeparableConvolution2D": _separable,
    "SpaceToDepthLayer": _space_to_depth,
}
