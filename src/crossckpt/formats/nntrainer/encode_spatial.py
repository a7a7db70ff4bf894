"""The layers over channels, height and width, as sections."""

import math

from crossckpt.core import layers as core
from crossckpt.core.shapes import show
from crossckpt.formats.nntrainer.encode_site import Refusal, Site, as_image
from crossckpt.formats.nntrainer.outline import Placed
from crossckpt.formats.nntrainer.section import as_dims


def _window(window: core.Window, shape: tuple[int, ...], size_key: str) -> dict[str, object]:
    kernel, stride, dilation = ((1, *sizes)[-2:] for sizes in (window.kernel, window.stride, window.dilation))
    pads = (0, 0, *(side for pair in window.pads(shape[1:]) or () for side in pair))[-4:]
    if any(size + after < cells for size, after, cells in zip(as_image(shape)[1:], pads[1::2], kernel, strict=True)):
        raise Refusal(f"nntrainer needs the window to fit rows of {show(shape)} without the padding before them")
    padding = "same" if window.padding == "same" else pads if any(pads) else None
    return {
        size_key: kernel,
        "stride": stride,
        "padding": padding,
        "dilation": None if max(dilation) == 1 else dilation,
    }


def conv(layer: core.Conv, site: Site) -> Placed:
    if layer.groups != 1:
        raise Refusal(f"nntrainer has no grouped convolution, and this one has {layer.groups} groups")
    # nntrainer's conv1d ignores disable_bias and the decays, so a conv2d stands in for it.
    values = {"type": "conv2d", "filters": layer.out_channels, "disable_bias": None if layer.bias else True}
    window = _window(layer.window, site.shapes[0], "kernel_size")
    return site.add({**values, **window}, site.image(), dims=as_image(site.shape_after))


def pool(layer: core.Pool, site: Site) -> Placed:
    pads = layer.window.pads(site.shapes[0][1:]) or ()
    if layer.kind == "pnorm":
        raise Refusal("nntrainer has no p-norm pooling")
    if layer.kind == "average" and layer.count_padding and any(map(any, pads)):
        raise Refusal("nntrainer's average never counts the padding")
    values = {"type": "pooling2d", "pooling": layer.kind, **_window(layer.window, site.shapes[0], "pool_size")}
    return site.add(values, site.image(), dims=as_image(site.shape_after))


def global_pool(layer: core.GlobalPool, site: Site) -> Placed:
    if layer.kind == "pnorm":
        raise Refusal("nntrainer has no p-norm pooling")
    if layer.kind == "sum":
        channels, *spatial = site.shapes[0]
        x = site.outline.reshaped(site.values[0], (1, channels, math.prod(spatial)))
        return site.add({"type": "reduce_sum", "axis": 3}, x, dims=(1, channels, 1))
    values = {"type": "pooling2d", "pooling": f"global_{layer.kind}"}
    return site.add(values, site.image(), dims=(site.shapes[0][0], 1, 1))


def crop(layer: core.Crop, site: Site) -> Placed:
    x = site.image()
    for axis, (before, after) in enumerate(layer.cropping, 4 - len(layer.cropping)):
        if before or after:
            size = x.dims[axis - 1]
            values = {"type": "slice", "axis": axis, "start_index": before + 1, "end_index": size - after + 1}
            dims = as_dims(each - (before + after) * (at == axis) for at, each in enumerate(x.dims, 1))
            x = Placed(site.outline.add(site.node.name, values, [x]), dims)
    return x


def upsample(layer: core.Upsample, site: Site) -> Placed:
    values = {"type": "upsample2d", "upsample": "nearest", "kernel_size": (1, *layer.scale)[-2:]}
    return site.add(values, site.image(), dims=as_image(site.shape_after))


def transposed(layer: core.ConvTranspose, site: Site) -> Placed:
    raise Refusal("nntrainer's conv2dtranspose reads only as many cells of its input as its kernel has")
