"""Each layer as a DJL block: the Java that builds it, and the record that it leaves in a file."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from crossckpt.core import layers
from crossckpt.core.layers import Layer
from crossckpt.core.shapes import known
from crossckpt.formats.djl.formulas import formula_of, merged
from crossckpt.formats.djl.java_text import activated, java_float, java_record, java_shape, listed
from crossckpt.formats.djl.naming import role_of
from crossckpt.formats.djl.pooling import djl_pool
from crossckpt.formats.djl.records import BARE, CUSTOM, SEQUENTIAL, Sizes
from crossckpt.formats.djl.stream import encode_shape, encode_shapes


class Inexpressible(Exception):
    """DJL has no block for this layer."""


@dataclass(frozen=True)
class JavaBlock:
    """`parameters` are DJL's local names, in the file's order. `metadata` starts with the version byte.

    roles: those of the parameters, where their names do not tell.
    declarations: the statement for each local variable that the code reads.
    parts: for a SequentialBlock that stands for one layer, each child with the shape of its input.
    """

    kind: str
    code: str
    metadata: bytes
    parameters: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    declarations: Mapping[str, str] = field(default_factory=dict)
    parts: tuple[tuple["JavaBlock", Sizes], ...] = ()

    @property
    def parameter_roles(self) -> tuple[str, ...]:
        return self.roles or tuple(map(role_of, self.parameters))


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
}


def bare_block(code: str, row_shape: Sizes) -> JavaBlock:
    return JavaBlock(BARE, code, b"\2" + _input_shapes(row_shape))


def sequential_block(row_shape: Sizes, parts: tuple[tuple[JavaBlock, Sizes], ...] = ()) -> JavaBlock:
    code = "new SequentialBlock()" + "".join(f"\n.add({block.code})" for block, _ in parts)
    return JavaBlock(SEQUENTIAL, code, b"\3" + _input_shapes(row_shape) + b"\0", parts=parts)


def own_metadata(shapes: Sequence[Sizes]) -> bytes:
    """Of a generated Formula or Graph. None of DJL's blocks has this version."""
    return b"\7" + _input_shapes(*shapes)


def merge_code(layer: Layer, branches: int, *, then_relu: bool) -> str:
    assert isinstance(layer, layers.Concat | layers.Elementwise)
    code = merged(layer, [f"all.get({number}).head()" for number in range(branches)])
    return f"all -> new NDList({f'Activation.relu({code})' if then_relu else code})"


def java_block(layer: Layer, *shapes: Sizes) -> JavaBlock:
    """`shapes` are those of one row of each input. The layer has been through `to_native`."""
    if isinstance(layer, layers.Conv) and any(a != b for a, b in layer.window.pads(shapes[0][1:]) or ()):
        padding = layers.ZeroPad(layer.window.pads(shapes[0][1:]) or ())
        padded = known(padding.output_shape(shapes)) or ()
        bare = replace(layer, window=replace(layer.window, padding=((0, 0),) * len(padding.padding)))
        parts = (formula_block(padding, shapes), shapes[0]), (stock_block(bare, padded), padded)
        return sequential_block(shapes[0], parts)
    # DJL's Prelu does not run on its PyTorch engine, and its BatchNorm cannot freeze its statistics.
    if len(shapes) == 1 and not isinstance(layer, layers.PRelu) and not getattr(layer, "frozen_statistics", False):
        with suppress(Inexpressible):
            return stock_block(layer, shapes[0])
    return formula_block(layer, shapes)


def formula_block(
    layer: Layer, shapes: tuple[Sizes, ...], tied: Mapping[str, tuple[str, str]] | None = None
) -> JavaBlock:
    """`tied` has, by role, the local name and the Java variable of each parameter that another block has too."""
    body = formula_of(layer, shapes)
    if body is None:
        raise Inexpressible("DJL has no such block")
    own = {}
    for role, spec in layer.tensor_specs().items():
        # The helper knows by this name that it must probe with indices.
        local = "embedding" if isinstance(layer, layers.Embedding) and role == "weight" else role
        own[role] = (tied or {}).get(role, (local, parameter_code(local, spec.shape)))
    arguments = [java_record(layer), f"(x, in, p, training) -> {body}", *(code for _, code in own.values())]
    code = "new Formula(" + ",\n".join(arguments).replace("\n", "\n\t\t") + ")"
    return JavaBlock(CUSTOM, code, own_metadata(shapes), tuple(local for local, _ in own.values()), tuple(own))


def parameter_code(local_name: str, shape: Sizes) -> str:
    return f'newParameter("{local_name}", {listed(shape)})'


def stock_block(layer: Layer, shape: Sizes) -> JavaBlock:
    """One of DJL's own blocks, or a LambdaBlock."""
    shapes = _input_shapes(shape)
    weights = tuple(layer.tensor_specs())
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
            axes = listed(range(len(shape) + 1 - len(layer.shape), len(shape) + 1))
            code = _built("LayerNorm", f"axis({axes})", f"optEpsilon({java_float(layer.epsilon)})")
            return JavaBlock("LayerNorm", code, b"\1" + shapes + encode_shape(layer.shape), ("gamma", "beta"))
        case layers.Embedding(bias=False, padding_index=None):
            code = f"new TrainableWordEmbedding(numberedWords({layer.rows}), {layer.width})"
            return JavaBlock("Embedding", code, b"\6" + shapes + bytes(4), ("embedding",))
        case layers.PRelu(slopes=1, shape=None):
            return JavaBlock("Prelu", "new Prelu()", b"\2" + shapes, ("alpha",))
        case layers.Recurrent() if layer.is_standard:
            return JavaBlock(layer.cell.upper(), _recurrent_code(layer), b"\2" + shapes, _recurrent_names(layer))
    return bare_block(_parameter_free_code(layer, shape), shape)


def _parameter_free_code(layer: Layer, shape: Sizes) -> str:
    match layer:
        case layers.Activation() if layer.kind in _ACTIVATION_BLOCKS and not layer.unit_slope_at_kinks:
            return _ACTIVATION_BLOCKS[layer.kind].format(alpha=java_float(layer.alpha), beta=java_float(layer.beta))
        case layers.Activation() if layer.kind != "threshold":
            return _lambda(activated(layer, "x"))
        case layers.Dropout(whole_channels=False):
            return _built("Dropout", f"optRate({java_float(layer.rate)})")
        case layers.Flatten():
            return "Blocks.batchFlattenBlock()"
        case layers.Pool(kind="max" | "average"):
            return _pool_code(layer, shape)
        case layers.GlobalPool(kind="max" | "average" | "sum") if len(shape) <= 4:
            return _global_pool_code(layer, shape)
        case layers.Softmax():
            return _lambda(f"x.{'logSoftmax' if layer.log else 'softmax'}({layer.axis})")
        case layers.Reshape():
            return _lambda(f"x.reshape(-1, {listed(layer.shape)})")
        case layers.Permute():
            return _lambda(f"x.transpose(0, {listed(layer.axes)})")
        case layers.Select():
            return _lambda(f'x.get("{":, " * (layer.axis % (len(shape) + 1))}{layer.index}")')
        case layers.Concat() | layers.Elementwise():
            return _ACTIVATION_BLOCKS["identity"]
    raise Inexpressible("DJL has no such block")


def _conv_code(layer: layers.Conv, shape: Sizes) -> str:
    window, pads = layer.window, layer.window.pads(shape[1:]) or ()
    return _built(
        f"Conv{len(pads)}d",
        f"setFilters({layer.out_channels})",
        f"setKernelShape({java_shape(window.kernel)})",
        *_unless(set(window.stride) == {1}, f"optStride({java_shape(window.stride)})"),
        *_unless(not any(map(any, pads)), f"optPadding({java_shape(before for before, _ in pads)})"),
        *_unless(set(window.dilation) == {1}, f"optDilation({java_shape(window.dilation)})"),
        *_unless(layer.groups == 1, f"optGroups({layer.groups})"),
        *_unless(layer.bias, "optBias(false)"),
    )


def _pool_code(layer: layers.Pool, shape: Sizes) -> str:
    assert layer.kind != "pnorm"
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
            arguments = [
                *map(java_shape, (window.kernel, window.stride, padding)),
                *(str(each).lower() for each in flags),
            ]
            return f"Pool.{'max' if layer.kind == 'max' else 'avg'}Pool{len(pads)}dBlock({', '.join(arguments)})"
    raise Inexpressible(f"DJL's pools cannot pad {[list(each) for each in pads]} in this way")


def _global_pool_code(layer: layers.GlobalPool, shape: Sizes) -> str:
    axes = len(shape) - 1
    if layer.kind == "sum":
        return _lambda(f"x.sum(new int[] {{{listed(range(2, axes + 2))}}}, {str(layer.keep_dims).lower()})")
    pool = f"Pool.global{'Max' if layer.kind == 'max' else 'Avg'}Pool{axes}d"
    return _lambda(f"{pool}(x).reshape(-1, {shape[0]}{', 1' * axes})") if layer.keep_dims else f"{pool}Block()"


def _recurrent_code(layer: layers.Recurrent) -> str:
    if layer.bidirectional and layer.biases:
        raise Inexpressible("DJL's PyTorch engine mixes up the tensors of a bidirectional layer that has biases")
    return _built(
        layer.cell.upper(),
        *_unless(layer.cell != "rnn", f"setActivation(RNN.Activation.{layer.candidate_activation.kind.upper()})"),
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


def _input_shapes(*rows: Sizes) -> bytes:
    """With a batch of -1, DJL's toString throws."""
    return encode_shapes([(1, *row) for row in rows])


def _built(java_class: str, *calls: str) -> str:
    return ".".join([java_class, "builder()", *calls, "build()"])


def _unless(is_default: bool, call: str) -> Sequence[str]:
    return () if is_default else (call,)


def _lambda(expression: str) -> str:
    return f"LambdaBlock.singleton(x -> {expression})"
