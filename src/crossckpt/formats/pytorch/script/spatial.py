"""Convolutions, pools and the other layers over [batch, channels, *spatial]."""

from collections.abc import Sequence

from crossckpt.core import layers
from crossckpt.core.layers import Pads, Window
from crossckpt.formats.pytorch.script.site import Helper, InexpressibleError, Site
from crossckpt.formats.pytorch.script.text import call, literal

_MOST_SPATIAL_AXES = 3


def conv_module(layer: layers.Conv, helper: Helper) -> str:
    n, sizes = len(layer.window.kernel), (layer.in_channels, layer.out_channels, _short(layer.window.kernel))
    name = helper(f"SameConv{n}d") if _is_strided_same(layer.window) else f"nn.Conv{n}d"
    return call(name, *map(literal, sizes), **conv_options(layer), bias=(layer.bias, True))


def conv(layer: layers.Conv, site: Site) -> str:
    pads = layer.window.padding
    x = site.x if pads == "same" or _is_even(pads) else padded(site.x, pads)
    if site.module:
        return call(site.module, x)
    weights = [site.tensors[role] for role in layer.tensor_specs()]
    return call(f"F.conv{len(layer.window.kernel)}d", x, *weights, **conv_options(layer))


def transposed_module(layer: layers.ConvTranspose) -> str:
    sizes = map(literal, (layer.in_channels, layer.out_channels, _short(layer.window.kernel)))
    options = _transposed_options(layer) | (_stock_cuts(layer) or {})
    return call(f"nn.ConvTranspose{len(layer.window.kernel)}d", *sizes, **options, bias=(layer.bias, True))


def transposed(layer: layers.ConvTranspose, site: Site) -> str:
    arguments, options = (site.x, site.tensors["weight"], site.tensors.get("bias", "None")), _transposed_options(layer)
    if (cuts := _stock_cuts(layer)) is None:
        return call(site.helper("cut_conv_transpose"), *arguments, literal(layer.cuts), **options)
    if site.module:
        return call(site.module, site.x)
    return call(f"F.conv_transpose{len(layer.window.kernel)}d", *arguments, **options, **cuts)


def _transposed_options(layer: layers.ConvTranspose) -> dict[str, tuple[object, object]]:
    stride, dilation = _short(layer.window.stride), _short(layer.window.dilation)
    return {"stride": (stride, 1), "dilation": (dilation, 1), "groups": (layer.groups, 1)}


def _stock_cuts(layer: layers.ConvTranspose) -> dict[str, tuple[object, object]] | None:
    """torch cuts evenly, and gives back less than a stride at the end."""
    extras = [before - after for before, after in layer.cuts]
    if not all(0 <= extra < stride for extra, stride in zip(extras, layer.window.stride, strict=True)):
        return None
    return {"padding": (_short([before for before, _ in layer.cuts]), 0), "output_padding": (_short(extras), 0)}


def upsample(layer: layers.Upsample, site: Site) -> str:
    spatial_rank(len(layer.scale), "upsampling")
    # Plain "nearest" can round an index down at a large scale.
    return f'F.interpolate({site.x}, scale_factor={literal(_short(layer.scale))}, mode="nearest-exact")'


def response_norm(layer: layers.LocalResponseNorm, site: Site) -> str:
    settings = (layer.size, layer.alpha * (1 if layer.averages else layer.size), layer.beta, layer.k)
    if site.shape[1:]:
        return call("F.local_response_norm", site.x, *map(literal, settings))
    return call("F.local_response_norm", f"{site.x}.unsqueeze(2)", *map(literal, settings)) + ".squeeze(2)"


def conv_options(layer: layers.Conv) -> dict[str, tuple[object, object]]:
    window = layer.window
    padding: object = 0
    if window.padding == "same":
        padding = 0 if _is_strided_same(window) else "same"
    elif _is_even(window.padding):
        padding = _short([before for before, _ in window.padding])
    return {
        "stride": (_short(window.stride), 1),
        "padding": (padding, 0),
        "dilation": (_short(window.dilation), 1),
        "groups": (layer.groups, 1),
    }


def pool(layer: layers.Pool, site: Site) -> str:
    window, n = layer.window, len(layer.window.kernel)
    if layer.kind == "pnorm":
        geometry = (layer.power, window.kernel, window.stride, window.padding)
        return call(site.helper("pnorm_pool"), site.x, *map(literal, geometry))
    pads = window.pads((None,) * n)
    # torch pads evenly, by at most half a kernel, and for a 3-D average not so as to make room for the kernel.
    if pads and _is_even(pads) and all(2 * pad <= size for (pad, _), size in zip(pads, window.kernel, strict=True)):
        padding = _short([before for before, _ in pads])
        options = {"stride": (_short(window.stride), _short(window.kernel)), "padding": (padding, 0)}
        if layer.kind == "max":
            return call(f"F.max_pool{n}d", site.x, literal(_short(window.kernel)), **options)
        if n < _MOST_SPATIAL_AXES or not padding:
            counted = (layer.count_padding or not padding, True)
            return call(f"F.avg_pool{n}d", site.x, literal(_short(window.kernel)), **options, count_include_pad=counted)
    settings = map(literal, (layer.kind, window.kernel, window.stride, window.padding))
    return call(site.helper("padded_pool"), site.x, *settings, count_padding=(layer.count_padding, False))


def global_pool(layer: layers.GlobalPool, site: Site) -> str:
    axes, keepdim = tuple(range(2, len(site.shape) + 1)), (layer.keep_dims, False)
    if layer.masked:
        power = (layer.power, 2.0)
        return call(site.helper("masked_pool"), *site.inputs, literal(layer.kind), power=power, keepdim=keepdim)
    if layer.kind == "pnorm":
        return call(site.helper("global_pnorm"), site.x, literal(layer.power), keepdim=keepdim)
    if layer.kind != "max":
        method = "mean" if layer.kind == "average" else "sum"
        return call(f"{site.x}.{method}", literal(axes if axes[1:] else 2), keepdim=keepdim)
    # Not amax, which would split the gradient between equal maxima.
    pooled = f"F.adaptive_max_pool{spatial_rank(len(axes), 'global max pooling')}d({site.x}, 1)"
    return pooled if layer.keep_dims else f"{pooled}.flatten(1)"


def spatial_rank(count: int, what: str) -> int:
    if count > _MOST_SPATIAL_AXES:
        raise InexpressibleError(f"has {count} spatial axes, and torch's {what} takes at most {_MOST_SPATIAL_AXES}")
    return count


def padded(x: str, pads: Pads, sign: int = 1) -> str:
    return f"F.pad({x}, {literal(tuple(sign * side for pair in reversed(pads) for side in pair))})"


def _is_even(pads: Pads) -> bool:
    return all(before == after for before, after in pads)


def _is_strided_same(window: Window) -> bool:
    return window.padding == "same" and set(window.stride) != {1}


def _short(sizes: Sequence[int]) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)
