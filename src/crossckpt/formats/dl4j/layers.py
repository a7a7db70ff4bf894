"""One codec for each DL4J layer, vertex and preprocessor: the core layers it stands for, and how it stores them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from crossckpt.core import layers as core
from crossckpt.core.layers import Layer, Window
from crossckpt.core.layout import Layout
from crossckpt.formats.dl4j.activations import activation_layers
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.topology import GRAPH_PACKAGE

LAYER_PACKAGE = "org.deeplearning4j.nn.conf.layers"
_PREPROCESSOR_PACKAGE = "org.deeplearning4j.nn.conf.preprocessor"

# Which of a layer's updaters and regularization lists apply. A batch norm's scale and shift get no regularization.
Treatment = Literal["weight", "bias", "norm", "statistic"]


@dataclass(frozen=True)
class Part:
    """One core layer. Its node is named after the vertex, plus the suffix."""

    layer: Layer
    suffix: str = ""


@dataclass(frozen=True)
class Stored:
    """A slice of the flat vectors: DL4J's key for it, and the part (by suffix) and role that it fills."""

    key: str
    role: str
    layout: Layout
    treatment: Treatment
    suffix: str = ""


@dataclass(frozen=True)
class Decoded:
    """`stored` is in storage order. Not every layer applies the `idropout` and `activationFn` it stores."""

    parts: tuple[Part, ...]
    stored: tuple[Stored, ...] = ()
    applies_dropout: bool = False
    applies_activation: bool = False


def decode_layer(conf: Conf) -> Decoded:
    kind = conf.class_in(LAYER_PACKAGE)
    if kind not in _LAYERS:
        raise NotHandledError(f"the layer {kind}")
    for key in ("cnn2dDataFormat", "cnn2DFormat", "dataFormat"):
        if conf.get(key, str, "NCHW") != "NCHW":
            raise NotHandledError(f"{kind} with the data format {conf.raw[key]}")
    for key in ("constraints", "weightNoise", "hasLayerNorm"):
        if conf.raw.get(key):
            raise NotHandledError(f"{kind} with {key}")
    return _LAYERS[kind](conf)


def activation_parts(conf: Conf) -> list[Part]:
    return [Part(layer, "_activation") for layer in activation_layers(conf.child("activationFn"))]


def dropout_parts(conf: Conf) -> list[Part]:
    """DL4J drops from a layer's input, and its p is the share that is kept."""
    dropout = conf.optional_child("idropout")
    if dropout is None:
        return []
    kind = dropout.class_in("org.deeplearning4j.nn.conf.dropout")
    if kind not in ("Dropout", "SpatialDropout") or dropout.has("pschedule"):
        raise NotHandledError(f"{kind}{' with a schedule' * dropout.has('pschedule')}")
    kept = dropout.number("p", low=1e-9, high=1)
    return [Part(core.Dropout(round(1 - kept, 15), whole_channels=kind == "SpatialDropout"), "_dropout")] * (kept < 1)


def decode_preprocessor(conf: Conf) -> Part:
    kind = conf.class_in(_PREPROCESSOR_PACKAGE)
    if kind not in ("CnnToFeedForwardPreProcessor", "FeedForwardToCnnPreProcessor"):
        raise NotHandledError(f"the preprocessor {kind}")
    if conf.get("format", str, "NCHW") != "NCHW":
        raise NotHandledError(f"{kind} with the data format {conf.raw['format']}")
    flattens = kind.startswith("Cnn")
    shape = tuple(conf.count(key, least=0 if flattens else 1) for key in ("numChannels", "inputHeight", "inputWidth"))
    return (
        Part(core.Flatten(shape if all(shape) else None), "_flatten")
        if flattens
        else Part(core.Reshape(shape), "_reshape")
    )


def decode_vertex(conf: Conf, input_count: int) -> Decoded:
    kind = conf.class_in(GRAPH_PACKAGE)
    if kind == "MergeVertex" and conf.get("mergeAxis", int, 1) == 1:
        return Decoded((Part(core.Concat(axis=1)),))
    operation = conf.get("op", str) if kind == "ElementWiseVertex" else ""
    if operation in _ELEMENTWISE and (operation != "Subtract" or input_count <= 2):
        return Decoded((Part(_ELEMENTWISE[operation]),))
    raise NotHandledError(f"the vertex {kind}" + (f" on axis {conf.raw['mergeAxis']}" if kind == "MergeVertex" else ""))


def _bias(conf: Conf, size: int, suffix: str = "") -> tuple[Stored, ...]:
    return (Stored("b", "bias", Layout.stored(size), "bias", suffix),) if conf.get("hasBias", bool, True) else ()


def _weighted(parts: tuple[Part, ...], *stored: Stored) -> Decoded:
    return Decoded(parts, stored, applies_dropout=True, applies_activation=True)


def _dense(conf: Conf) -> Decoded:
    inputs, outputs = conf.count("nin"), conf.count("nout")
    bias = _bias(conf, outputs)
    # A column-major [in, out] matrix is PyTorch's [out, in], element for element.
    weight = Stored("W", "weight", Layout.stored(outputs, inputs), "weight")
    return _weighted((Part(core.Dense(inputs, outputs, bool(bias))),), weight, *bias)


def _window(conf: Conf) -> Window:
    kernel, stride, dilation = conf.counts("kernelSize", 2), conf.counts("stride", 2), conf.counts("dilation", 2, 1)
    mode = conf.get("convolutionMode", str, "Truncate")
    if mode in ("Strict", "Truncate"):
        return Window(kernel, stride, dilation, tuple((pad, pad) for pad in conf.counts("padding", 2, 0, least=0)))
    if mode != "Same":
        raise NotHandledError(f"the convolution mode {mode}")
    window = Window(kernel, stride, dilation, "same")
    if any(step > extent + 1 for step, extent in zip(stride, window.extent, strict=True)):
        raise NotHandledError("the mode Same with a stride well above the kernel, where DL4J pads by a negative amount")
    return window


def _convolution(conf: Conf) -> Decoded:
    inputs, outputs, window = conf.count("nin"), conf.count("nout"), _window(conf)
    bias = _bias(conf, outputs)
    weight = Stored("W", "weight", Layout.stored(outputs, inputs, *window.kernel), "weight")
    return _weighted((Part(core.Conv(inputs, outputs, window, bias=bool(bias))),), *bias, weight)


def _depthwise(conf: Conf) -> Decoded:
    inputs, multiplier, window = conf.count("nin"), conf.count("depthMultiplier", 1), _window(conf)
    outputs = inputs * multiplier
    bias = _bias(conf, outputs)
    layout = Layout.stored(*window.kernel, 1, outputs).transpose(3, 2, 0, 1)
    layer = core.Conv(inputs, outputs, window, groups=inputs, bias=bool(bias))
    return _weighted((Part(layer),), *bias, Stored("W", "weight", layout, "weight"))


def _separable(conf: Conf) -> Decoded:
    inputs, outputs, window = conf.count("nin"), conf.count("nout"), _window(conf)
    multiplier = conf.count("depthMultiplier", 1)
    middle, bias = inputs * multiplier, _bias(conf, outputs, "_pointwise")
    layout = Layout.stored(multiplier, inputs, *window.kernel).transpose(1, 0, 2, 3).reshape(middle, 1, *window.kernel)
    one_cell = Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)))
    return _weighted(
        (
            Part(core.Conv(inputs, middle, window, groups=inputs, bias=False), "_depthwise"),
            Part(core.Conv(middle, outputs, one_cell, bias=bool(bias)), "_pointwise"),
        ),
        *bias,
        Stored("W", "weight", layout, "weight", "_depthwise"),
        Stored("pW", "weight", Layout.stored(outputs, middle, 1, 1), "weight", "_pointwise"),
    )


def _subsampling(conf: Conf) -> Decoded:
    kind, window = conf.get("poolingType", str), _window(conf)
    if kind not in ("MAX", "AVG") or window.dilation != (1, 1):
        raise NotHandledError(f"{kind} subsampling{' with dilation' * (window.dilation != (1, 1))}")
    pads = window.pads((None, None)) or ((0, 0), (0, 0))
    if any(max(pair) >= size for pair, size in zip(pads, window.kernel, strict=True)):
        raise NotHandledError("subsampling with a window that lies wholly in the padding")
    if kind == "MAX":
        return Decoded((Part(core.Pool("max", window)),))
    return Decoded((Part(core.Pool("average", window, conf.get("avgPoolIncludePadInDivisor", bool, True))),))


def _global_pooling(conf: Conf) -> Decoded:
    kind, axes = conf.get("poolingType", str), conf.get("poolingDimensions", list[int], [2, 3])
    if kind not in _GLOBAL_POOLS or sorted(axes) != [2, 3]:
        raise NotHandledError(f"{kind} global pooling over the axes {axes}")
    return Decoded((Part(core.GlobalPool(_GLOBAL_POOLS[kind], not conf.get("collapseDimensions", bool, True))),))


def _batch_norm(conf: Conf) -> Decoded:
    locked, uses_log = conf.get("lockGammaBeta", bool, False), conf.get("useLogStd", bool, False)
    if locked and conf.number("gamma", 1.0) != 1:
        raise NotHandledError("BatchNormalization with gamma locked to a value other than 1")
    layer = core.BatchNorm(
        conf.count("nout"),
        epsilon=conf.number("eps", 1e-5, low=0),
        momentum=round(1 - conf.number("decay", 0.9, low=0, high=1), 15),
        affine=not locked,
        unbiased=False,
        variance_form="log10_std" if uses_log else "variance",
    )
    vector = Layout.stored(layer.channels)
    learned = () if locked else (Stored("gamma", "weight", vector, "norm"), Stored("beta", "bias", vector, "norm"))
    mean = Stored("mean", "running_mean", vector, "statistic")
    variance = Stored("log10stdev" if uses_log else "var", layer.variance_role, vector, "statistic")
    return Decoded((Part(layer),), (*learned, mean, variance))


def _zero_padding(conf: Conf) -> Decoded:
    top, bottom, left, right = conf.counts("padding", 4, least=0)
    return Decoded((Part(core.ZeroPad(((top, bottom), (left, right)))),))


_ELEMENTWISE = {
    "Add": core.Elementwise("add"),
    "Subtract": core.Elementwise("subtract"),
    "Product": core.Elementwise("multiply"),
    "Average": core.Elementwise("average"),
    "Max": core.Elementwise("max"),
}
_GLOBAL_POOLS: dict[str, Literal["max", "average", "sum"]] = {"MAX": "max", "AVG": "average", "SUM": "sum"}
_LAYERS: dict[str, Callable[[Conf], Decoded]] = {
    "ActivationLayer": lambda conf: Decoded((), applies_activation=True),
    "BatchNormalization": _batch_norm,
    "ConvolutionLayer": _convolution,
    "DenseLayer": _dense,
    "DepthwiseConvolution2D": _depthwise,
    "DropoutLayer": lambda conf: Decoded((), applies_dropout=True),
    "GlobalPoolingLayer": _global_pooling,
    "LossLayer": lambda conf: Decoded((), applies_activation=True),
    "OutputLayer": _dense,
    "SeparableConvolution2D": _separable,
    "SubsamplingLayer": _subsampling,
    "ZeroPaddingLayer": _zero_padding,
}
