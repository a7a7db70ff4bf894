"""Each layer as a DJL block: the Java that builds it, and the record that it leaves in a file."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from crossckpt.core import layers
from crossckpt.core.layers import Layer
from crossckpt.formats.djl.pooling import djl_pool
from crossckpt.formats.djl.records import BARE, Sizes
from crossckpt.formats.djl.stream import encode_shape, encode_shapes


class Inexpressible(Exception):
    """DJL has no block for this layer."""


@dataclass(frozen=True)
class JavaBlock:
    """`parameters` are DJL's local names, in the file's order. `metadata` starts with the version byte."""

    kind: str
    code: str
    metadata: bytes
    parameters: tuple[str, ...] = ()


_ACTIVATION_BLOCKS = {
    "identity": "Blocks.identityBlock()",
    "relu": "Activation.reluBlock()",
    "sigmoid": "Activation.sigmoidBlock()",
    "tanh": "Activation.tanhBlock()",
    "softplus": "Activation.softPlusBlock()",
    "softsign": "Activation.softSignBlock()",
    "selu": "Activation.seluBlock()",
    "gelu": "Activation.geluBlock()",
    "mish_log2": "Activation.mishBlock()",
    "leaky_relu": "Activation.leakyReluBlock({alpha})",
    "elu": "Activation.eluBlock({alpha})",
    "swish": "Activation.swishBlock(1f)",
    "scaled_swish": "Activation.swishBlock({alpha})",
    "gelu_sigmoid": "Activation.swishBlock(1.702f)",
    "mish": "LambdaBlock.singleton(x -> x.mul(x.minimum(30f).exp().add(1f).log().tanh()))",
    "gelu_tanh": (
        "LambdaBlock.singleton(x -> x.pow(3).mul(0.044715f).add(x).mul(0.7978846f).tanh().add(1f).mul(x).div(2f))"
    ),
    "clip": "LambdaBlock.singleton(x -> x.clip({alpha}, {beta}))",
    "hard_sigmoid": "LambdaBlock.singleton(x -> x.mul({alpha}).add({beta}).clip(0f, 1f))",
}
_MERGE_METHODS = {"add": "add", "average": "add", "subtract": "sub", "multiply": "mul", "max": "maximum"}


def java_float(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isfinite(single):
        return f"{single!s}f"
    return "Float.NaN" if np.isnan(single) else f"Float.{'POSITIVE' if single > 0 else 'NEGATIVE'}_INFINITY"


def bare_block(code: str, row_shape: Sizes) -> JavaBlock:
    return JavaBlock(BARE, code, b"\2" + _input_shapes(row_shape))


def sequential_metadata(row_shape: Sizes) -> bytes:
    return b"\3" + _input_shapes(row_shape) + b"\0"


def merge_code(layer: Layer, branches: int, *, then_relu: bool) -> str:
    heads = [f"all.get({number}).head()" for number in range(branches)]
    if isinstance(layer, layers.Concat):
        code = f"NDArrays.concat(new NDList({', '.join(heads)}), {layer.axis})"
    else:
        assert isinstance(layer, layers.Elementwise)
        code = heads[0] + "".join(f".{_MERGE_METHODS[layer.kind]}({head})" for head in heads[1:])
        code += f".div({branches}f)" * (layer.kind == "average")
    return f"all -> new NDList({f'Activation.relu({code})' if then_relu else code})"


def java_block(layer: Layer, shape: Sizes) -> JavaBlock:
    """`shape` is that of one row of the input. The layer has been through `to_native`."""
    shapes = _input_shapes(shape)
    weights = tuple(layer.tensor_specs())
    if (
        (isinstance(layer, layers.Embedding) and (layer.bias or layer.padding_index is not None))
        or (isinstance(layer, layers.Recurrent) and not layer.is_standard)
        or (isinstance(layer, layers.PRelu) and layer.shape)
        or (isinstance(layer, layers.Pool | layers.GlobalPool) and layer.kind == "pnorm")
        or (isinstance(layer, layers.Activation) and layer.kind not in _ACTIVATION_BLOCKS)
        or getattr(layer, "masked", False)
    ):
        raise Inexpressible("DJL's block lacks one of its settings")
    match layer:
        case layers.Dense():
            sizes = struct.pack(">qq", layer.out_features, layer.in_features) + encode_shape((1, *shape[:-1]))
            code = _built("Linear", f"setUnits({layer.out_features})", *_unless(layer.bias, "optBias(false)"))
            return JavaBlock("Linear", code, b"\4" + sizes, weights)
        case layers.Conv():
            return JavaBlock(f"Conv{len(shape) - 1}d", _conv_code(layer, shape), b"\3" + shapes, weights)
        case layers.BatchNorm():
            axis = layer.axis % (len(shape) + 1)  # DJL takes no negative one.
            settings = [f"optEpsilon({java_float(layer.epsilon)})", f"optMomentum({java_float(1 - layer.momentum)})"]
            settings += _unless(axis == 1, f"optAxis({axis})")
            metadata = b"\2" + shapes + struct.pack(">q", layer.channels)
            return JavaBlock(
                "BatchNorm", _built("BatchNorm", *settings), metadata, ("gamma", "beta", "runningMean", "runningVar")
            )
        case layers.LayerNorm():
            axes = _listed(range(len(shape) + 1 - len(layer.shape), len(shape) + 1))
            code = _built("LayerNorm", f"axis({axes})", f"optEpsilon({java_float(layer.epsilon)})")
            return JavaBlock("LayerNorm", code, b"\1" + shapes + encode_shape(layer.shape), ("gamma", "beta"))
        case layers.Embedding():
            code = f"new TrainableWordEmbedding(numberedWords({layer.rows}), {layer.width})"
            return JavaBlock("Embedding", code, b"\6" + shapes + bytes(4), ("embedding",))
        case layers.PRelu(slopes=1):
            return JavaBlock("Prelu", "new Prelu()", b"\2" + shapes, ("alpha",))
        case layers.Recurrent():
            return JavaBlock(layer.cell.upper(), _recurrent_code(layer), b"\2" + shapes, _recurrent_names(layer))
    return bare_block(_parameter_free_code(layer, shape), shape)


def _parameter_free_code(layer: Layer, shape: Sizes) -> str:
    match layer:
        case layers.Activation():
            return _ACTIVATION_BLOCKS[layer.kind].format(alpha=java_float(layer.alpha), beta=java_float(layer.beta))
        case layers.Dropout():
            return _built("Dropout", f"optRate({java_float(layer.rate)})")
        case layers.Flatten():
            return "Blocks.batchFlattenBlock()"
        case layers.Pool():
            return _pool_code(layer, shape)
        case layers.GlobalPool() if len(shape) <= 4:
            return _global_pool_code(layer, shape)
        case layers.Softmax():
            return _lambda(f"x.{'logSoftmax' if layer.log else 'softmax'}({layer.axis})")
        case layers.Reshape():
            return _lambda(f"x.reshape(-1, {_listed(layer.shape)})")
        case layers.Permute():
            return _lambda(f"x.transpose(0, {_listed(layer.axes)})")
        case layers.Select():
            return _lambda(f'x.get("{":, " * (layer.axis % (len(shape) + 1))}{layer.index}")')
        case layers.Concat() | layers.Elementwise():
            return _ACTIVATION_BLOCKS["identity"]
        case layers.PRelu():
            raise Inexpressible("DJL's Prelu has one slope for all channels")
    raise Inexpressible("DJL has no such block")


def _conv_code(layer: layers.Conv, shape: Sizes) -> str:
    window, pads = layer.window, layer.window.pads(shape[1:]) or ()
    if any(before != after for before, after in pads):
        raise Inexpressible(f"DJL pads both ends of an axis alike, and this pads {[list(each) for each in pads]}")
    return _built(
        f"Conv{len(pads)}d",
        f"setFilters({layer.out_channels})",
        f"setKernelShape({_shape(window.kernel)})",
        *_unless(set(window.stride) == {1}, f"optStride({_shape(window.stride)})"),
        *_unless(not any(map(any, pads)), f"optPadding({_shape(before for before, _ in pads)})"),
        *_unless(set(window.dilation) == {1}, f"optDilation({_shape(window.dilation)})"),
        *_unless(layer.groups == 1, f"optGroups({layer.groups})"),
        *_unless(layer.bias, "optBias(false)"),
    )


def _pool_code(layer: layers.Pool, shape: Sizes) -> str:
    window, pads = layer.window, layer.window.pads(shape[1:]) or ()
    padding = [before for before, _ in pads]
    counts = layer.kind == "average" and layer.count_padding and any(map(any, pads))
    if layer.kind == "average" and any(padding) and not counts:
        raise Inexpressible("DJL's PyTorch engine always counts the padding in an average")
    fits = all(2 * pad <= kernel for pad, kernel in zip(padding, window.kernel, strict=True))
    for ceil in (False, True) if fits else ():
        pool = djl_pool(
            layer.kind, window.kernel, window.stride, padding, shape[1:], ceil_mode=ceil, count_padding=counts
        )
        # Padding at the far end matters only as far as the last window reaches.
        if pool and pool.count_padding == counts and pool.output_shape((shape,)) == layer.output_shape((shape,)):
            flags = [ceil, counts] if layer.kind == "average" else [ceil]
            arguments = [*map(_shape, (window.kernel, window.stride, padding)), *(str(each).lower() for each in flags)]
            return f"Pool.{'max' if layer.kind == 'max' else 'avg'}Pool{len(pads)}dBlock({', '.join(arguments)})"
    raise Inexpressible(f"DJL's pools cannot pad {[list(each) for each in pads]} in this way")


def _global_pool_code(layer: layers.GlobalPool, shape: Sizes) -> str:
    axes = len(shape) - 1
    if layer.kind == "sum":
        return _lambda(f"x.sum(new int[] {{{_listed(range(2, axes + 2))}}}, {str(layer.keep_dims).lower()})")
    pool = f"Pool.global{'Max' if layer.kind == 'max' else 'Avg'}Pool{axes}d"
    return _lambda(f"{pool}(x).reshape(-1, {shape[0]}{', 1' * axes})") if layer.keep_dims else f"{pool}Block()"


def _recurrent_code(layer: layers.Recurrent) -> str:
    if layer.bidirectional and layer.biases:
        raise Inexpressible("DJL's PyTorch engine mixes up the tensors of a bidirectional layer that has biases")
    return _built(
        layer.cell.upper(),
        *_unless(layer.cell != "rnn", f"setActivation(RNN.Activation.{layer.activation.upper()})"),
        f"setStateSize({layer.hidden_size})",
        f"setNumLayers({layer.depth})",
        "optBatchFirst(true)",
        *_unless(not layer.bidirectional, "optBidirectional(true)"),
        *_unless(bool(layer.biases), "optHasBiases(false)"),
    )


def _recurrent_names(layer: layers.Recurrent) -> tuple[str, ...]:
    return tuple(
        f"{direction}_{level}_{link}_{what}"
        for level in range(layer.depth)
        for what in ["WEIGHT", "BIAS"][: 1 + bool(layer.biases)]
        for direction in "lr"[: 1 + layer.bidirectional]
        for link in ("i2h", "h2h")
    )


def _input_shapes(row_shape: Sizes) -> bytes:
    """With a batch of -1, DJL's toString throws."""
    return encode_shapes([(1, *row_shape)])


def _built(java_class: str, *calls: str) -> str:
    return ".".join([java_class, "builder()", *calls, "build()"])


def _unless(is_default: bool, call: str) -> Sequence[str]:
    return () if is_default else (call,)


def _lambda(expression: str) -> str:
    return f"LambdaBlock.singleton(x -> {expression})"


def _shape(sizes: Iterable[int]) -> str:
    return f"new Shape({_listed(sizes)})"


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))
