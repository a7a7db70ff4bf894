"""Each layer as torch spells it: a module for one with tensors, and a function call for the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from crossckpt.core import layers
from crossckpt.core.layers import Layer, Pads, Window
from crossckpt.core.shapes import Shape
from crossckpt.formats.pytorch.script.text import call, literal

_PLAIN_ACTIVATIONS = {
    "relu": "F.relu", "selu": "F.selu", "sigmoid": "torch.sigmoid", "tanh": "torch.tanh", "softplus": "F.softplus",
    "softsign": "F.softsign", "swish": "F.silu", "mish": "F.mish", "gelu": "F.gelu",
}  # fmt: skip
_OPERATORS = {"add": " + ", "average": " + ", "subtract": " - ", "multiply": " * "}
_MOST_SPATIAL_AXES = 3


class InexpressibleError(ValueError):
    """Says what torch lacks for a layer."""


@dataclass(frozen=True)
class Site:
    """A layer's place in `forward`, as source text. `helper` asks for a helper's definition and returns its name."""

    inputs: Sequence[str]
    shape: Shape
    module: str | None
    tensors: Mapping[str, str]
    helper: Callable[[str], str]

    @property
    def x(self) -> str:
        return self.inputs[0]


def constructor(layer: Layer, shape: Shape, helper: Callable[[str], str]) -> str:
    match layer:
        case layers.Dense():
            return call("nn.Linear", str(layer.in_features), str(layer.out_features), bias=(layer.bias, True))
        case layers.Embedding():
            return call("nn.Embedding", str(layer.rows), str(layer.width))
        case layers.PRelu():
            return call("nn.PReLU", str(layer.slopes))
        case layers.LayerNorm():
            options = {"eps": (layer.epsilon, 1e-5), "elementwise_affine": (layer.affine, True)}
            return call("nn.LayerNorm", literal(layer.shape), **options, bias=(layer.bias, True))
        case layers.Conv():
            n, sizes = len(layer.window.kernel), (layer.in_channels, layer.out_channels, _short(layer.window.kernel))
            name = helper(f"SameConv{n}d") if _is_strided_same(layer.window) else f"nn.Conv{n}d"
            return call(name, *map(literal, sizes), **_conv_options(layer), bias=(layer.bias, True))
        case layers.BatchNorm():
            n = _spatial_rank(max(len(shape) - 1, 1), "batch norm")
            name = f"nn.BatchNorm{n}d" if layer.unbiased else helper(f"BiasedBatchNorm{n}d")
            options = {"eps": (layer.epsilon, 1e-5), "momentum": (layer.momentum, 0.1)}
            return call(name, str(layer.channels), **options, affine=(layer.affine, True))
        case layers.Recurrent():
            return call(
                f"nn.{layer.cell.upper()}",
                str(layer.input_size),
                str(layer.hidden_size),
                num_layers=(layer.depth, 1),
                nonlinearity=(layer.activation, "tanh"),
                bias=(layer.biases > 0, True),
                batch_first=(True, False),
                bidirectional=(layer.bidirectional, False),
            )
    raise InexpressibleError("has no torch module")


def expression(layer: Layer, site: Site) -> str:
    x = site.x
    match layer:
        case layers.Activation():
            return _activation(layer, site)
        case layers.Softmax():
            return f"F.{'log_softmax' if layer.log else 'softmax'}({x}, dim={layer.axis})"
        case layers.Dropout():
            by_channel = layer.whole_channels and len(site.shape) > 1
            suffix = f"{_spatial_rank(len(site.shape) - 1, 'channel dropout')}d" if by_channel else ""
            return f"F.dropout{suffix}({x}, {literal(layer.rate)}, self.training)"
        case layers.StopGradient():
            return f"{x}.detach()"
        case layers.Pool():
            return _pool(layer, site)
        case layers.GlobalPool():
            return _global_pool(layer, site)
        case layers.ZeroPad():
            return _padded(x, layer.padding)
        case layers.Flatten():
            return f"{x}.flatten(1)" if site.shape else f"{x}.unsqueeze(1)"
        case layers.Reshape():
            return call(f"{x}.reshape", f"{x}.size(0)", *map(str, layer.shape))
        case layers.Permute():
            return call(f"{x}.permute", "0", *map(str, layer.axes))
        case layers.Select():
            return f"{x}[{':, ' * (layer.axis % (len(site.shape) + 1))}{layer.index}]"
        case layers.Concat():
            return f"torch.cat([{', '.join(site.inputs)}], dim={layer.axis})"
        case layers.Elementwise(kind="max"):
            return call(site.helper("maximum"), *site.inputs)
        case layers.Elementwise():
            joined = _OPERATORS[layer.kind].join(site.inputs)
            return f"({joined}) / {len(site.inputs)}" if layer.kind == "average" and site.inputs[1:] else joined
        case layers.Recurrent():
            return f"{site.module}({x})[0]"
        case layers.BatchNorm() if layer.axis % (len(site.shape) + 1) != 1:
            return f"{site.module}({x}.transpose(1, {layer.axis})).transpose(1, {layer.axis})"
        case layers.Conv(window=Window(padding=tuple(pads))) if not _is_even(pads):
            x = _padded(x, pads)
    return f"{site.module}({x})" if site.module else _functional(layer, x, site.tensors)


def _functional(layer: Layer, x: str, tensors: Mapping[str, str]) -> str:
    weights = [tensors[role] for role in layer.tensor_specs()]
    match layer:
        case layers.Dense():
            return call("F.linear", x, *weights)
        case layers.Embedding():
            return call("F.embedding", x, *weights)
        case layers.PRelu():
            return call("F.prelu", x, *weights)
        case layers.LayerNorm():
            return call("F.layer_norm", x, literal(layer.shape), *weights, eps=(layer.epsilon, 1e-5))
        case layers.Conv():
            return call(f"F.conv{len(layer.window.kernel)}d", x, *weights, **_conv_options(layer))
    raise InexpressibleError("has no torch function")


def _activation(layer: layers.Activation, site: Site) -> str:
    x, kind = site.x, layer.kind
    if kind in _PLAIN_ACTIVATIONS:
        return call(_PLAIN_ACTIVATIONS[kind], x)
    if kind in ("leaky_relu", "elu", "clip", "hard_sigmoid"):
        settings = [layer.alpha, layer.beta] if kind in ("clip", "hard_sigmoid") else [layer.alpha]
        if layer.unit_slope_at_kinks or kind == "hard_sigmoid":
            return call(site.helper("closed_" * layer.unit_slope_at_kinks + kind), x, *map(literal, settings))
        return call("F.hardtanh" if kind == "clip" else f"F.{kind}", x, *map(literal, settings))
    if kind == "scaled_swish":
        return call(site.helper(kind), x, literal(layer.alpha))
    if kind in ("gelu_sigmoid", "mish_log2"):
        return call(site.helper(kind), x)
    return {"gelu_tanh": f'F.gelu({x}, approximate="tanh")', "identity": x}[kind]


def _conv_options(layer: layers.Conv) -> dict[str, tuple[object, object]]:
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


def _pool(layer: layers.Pool, site: Site) -> str:
    window, n = layer.window, len(layer.window.kernel)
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


def _global_pool(layer: layers.GlobalPool, site: Site) -> str:
    axes = tuple(range(2, len(site.shape) + 1))
    if layer.kind != "max":
        method = "mean" if layer.kind == "average" else "sum"
        return call(f"{site.x}.{method}", literal(axes if axes[1:] else 2), keepdim=(layer.keep_dims, False))
    # Not amax, which would split the gradient between equal maxima.
    pooled = f"F.adaptive_max_pool{_spatial_rank(len(axes), 'global max pooling')}d({site.x}, 1)"
    return pooled if layer.keep_dims else f"{pooled}.flatten(1)"


def _spatial_rank(count: int, what: str) -> int:
    if count > _MOST_SPATIAL_AXES:
        raise InexpressibleError(f"has {count} spatial axes, and torch's {what} takes at most {_MOST_SPATIAL_AXES}")
    return count


def _padded(x: str, pads: Pads) -> str:
    return f"F.pad({x}, {literal(tuple(side for pair in reversed(pads) for side in pair))})"


def _is_even(pads: Pads) -> bool:
    return all(before == after for before, after in pads)


def _is_strided_same(window: Window) -> bool:
    return window.padding == "same" and set(window.stride) != {1}


def _short(sizes: Sequence[int]) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)
