"""A small network for each layer, and for each way in which the DL4J writer composes one."""

from crossckpt.core import layers
from crossckpt.core.layers import (
    Activation,
    BatchNorm,
    Conv,
    ConvTranspose,
    Dense,
    Flatten,
    GlobalPool,
    Permute,
    Pool,
    Recurrent,
    Select,
    Softmax,
)  # fmt: skip
from crossckpt.core.network import Input, Network, Node, Output
from tests.builders import chain
from tests.vocabulary import window

TANH, RELU = Activation("tanh"), Activation("relu")
IMAGE, STEPS, VOLUME = (2, 7, 6), (5, 3), (2, 4, 5, 3)
NO_PADS = ((0, 0), (0, 0))
MIX, WIDEN = Conv(2, 4, window((1, 1), (1, 1), NO_PADS)), Dense(3, 4)
MIX_LINE, MIX_VOLUME = Conv(5, 4, window((1,), (1,), ((0, 0),))), Conv(2, 3, window((1,) * 3, (1,) * 3, ((0, 0),) * 3))
MLP = chain((5,), Dense(5, 6), TANH, Dense(6, 4), TANH, Dense(4, 3))
LSTM = chain(STEPS, Recurrent("lstm", 3, 4), Select(1, -1), Dense(4, 3))
CNN = chain(
    IMAGE, Conv(2, 3, window((3, 2), (1, 1), ((1, 1), (0, 0))), bias=False), BatchNorm(3, unbiased=False), RELU,
    Pool("max", window((2, 2), (2, 2), NO_PADS)), Flatten(), Dense(18, 3),
)  # fmt: skip


def graph(inputs, outputs, *nodes):
    return Network(
        tuple(Input(*each) for each in inputs.items()),
        tuple(Node.of(*each) for each in nodes),
        tuple(Output(*each) for each in outputs.items()),
    )


def combined(layer, shape=(3,), mix=WIDEN, count=2):
    branches = [(f"b{index}", mix, "input") for index in range(count)]
    return graph(
        {"input": shape},
        {"output": "end"},
        *branches,
        ("join", layer, *(each[0] for each in branches)),
        ("end", TANH, "join"),
    )


def activated(*settings, **more):
    return chain((3,), Dense(3, 6), layers.ScaleShift(3.0), Activation(*settings, **more), Dense(6, 2))


def attending(heads, head_size, width, **more):
    return chain(STEPS, WIDEN, layers.SelfAttention(4, heads, head_size, width, bias=False, **more), Dense(width, 2))


def backbone(last):
    """Vertices without parameters lie between and behind the layers that are to be frozen."""
    return graph(
        {"input": IMAGE},
        {"output": "head"},
        ("stem", MIX, "input"),
        ("pool", Pool("max", window((2, 2), (2, 2), NO_PADS)), "stem"),
        ("bn", STILL, "pool"),
        ("add", layers.Elementwise("add"), "bn", "pool"),
        ("tanh", TANH, "add"),
        ("flat", Flatten(), "tanh"),
        ("block", Dense(36, 4), "flat"),
        ("last", last, "block"),
        ("head", Dense(4, 3), "last"),
    )


RESIDUAL = graph(
    {"input": IMAGE}, {"output": "head"}, ("stem", MIX, "input"), ("relu", RELU, "stem"),
    ("block", Conv(4, 4, window((3, 3), (1, 1), ((1, 1), (1, 1))), bias=False), "relu"),
    ("bn", BatchNorm(4, unbiased=False), "block"), ("add", layers.Elementwise("add"), "bn", "relu"),
    ("pool", GlobalPool("average", keep_dims=True), "add"), ("flat", Flatten(), "pool"), ("head", Dense(4, 3), "flat"),
)  # fmt: skip
STILL = BatchNorm(4, frozen_statistics=True)
TWO_ENDS = graph(
    {"a": (3,), "b": (2,)}, {"kind": "classes", "size": "size"}, ("both", layers.Concat(), "a", "b"),
    ("trunk", Dense(5, 4), "both"), ("classes", Dense(4, 3), "trunk"), ("size", Dense(4, 2), "trunk"),
)  # fmt: skip
NETWORKS = {
    "mlp": MLP,
    "cnn": CNN,
    "residual": RESIDUAL,
    "lstm": LSTM,
    "dense_without_bias": chain((3,), Dense(3, 4, bias=False), TANH, Dense(4, 2, bias=False)),
    "dense_on_steps": chain(STEPS, WIDEN, TANH, Dense(4, 2)),
    "dense_on_images": chain((2, 4, 3), WIDEN, TANH),
    "scalar_output": chain((3,), Dense(3, 1), Select(1, 0)),
    "unit_axes": chain((1, 1, 3), Flatten(), WIDEN, layers.Reshape((1, 1, 4))),
    "embedding": chain((), layers.Embedding(7, 3, bias=True), WIDEN, dtype="int64"),
    "embedding_of_steps": chain((4,), layers.Embedding(7, 3), Recurrent("lstm", 3, 2), dtype="int64"),
    "conv_dilated": chain(IMAGE, MIX, Conv(4, 3, window((3, 2), (2, 1), ((2, 2), (1, 1)), (1, 2)))),
    "conv_same": chain(IMAGE, MIX, Conv(4, 3, window((2, 3), (2, 2), "same"))),
    "conv_uneven": chain(IMAGE, MIX, Conv(4, 3, window((3, 2), (1, 1), ((2, 0), (0, 2))))),
    "conv_depthwise": chain(IMAGE, MIX, Conv(4, 8, window((3, 2), (1, 1), NO_PADS), groups=4)),
    "conv_grouped": chain(IMAGE, MIX, Conv(4, 6, window((3, 2), (1, 1), NO_PADS), groups=2)),
    "conv_channels_last": chain(
        (7, 6, 2), Permute((3, 1, 2)), MIX, Permute((2, 3, 1)), Flatten(), layers.ScaleShift(0.1), Dense(168, 2)
    ),
    "conv1d": chain((5, 8), MIX_LINE, TANH, Conv(4, 3, window((3,), (2,), ((1, 1),)))),
    "conv1d_causal": chain((5, 8), MIX_LINE, Conv(4, 3, window((3,), (1,), ((4, 0),), (2,)))),
    "conv1d_grouped": chain((5, 8), MIX_LINE, Conv(4, 6, window((2,), (1,), "same"), groups=2)),
    "conv3d": chain(VOLUME, MIX_VOLUME, Conv(3, 2, window((2, 3, 1), (1, 2, 1), ((0, 0), (1, 1), (0, 1)))), Flatten()),
    "transposed": chain(
        IMAGE, MIX, ConvTranspose(4, 3, window((3, 2), (2, 1), ((1, 1), (0, 1))), output_padding=(1, 0))
    ),
    "transposed_grouped": chain(IMAGE, MIX, ConvTranspose(4, 6, window((2, 3), (2, 2), NO_PADS), 2, False, (1, 0))),
    "transposed1d": chain((5, 4), MIX_LINE, ConvTranspose(4, 3, window((3,), (2,), ((1, 1),)))),
    "transposed3d": chain(
        VOLUME, MIX_VOLUME, ConvTranspose(3, 2, window((2, 3, 1), (1, 1, 2), ((0, 0),) * 3)), GlobalPool("average")
    ),
    "pool_padded": chain(IMAGE, MIX, Pool("max", window((3, 2), (2, 2), ((1, 1), (1, 1))))),
    "pool_ceiling": chain((2, 8, 7), MIX, RELU, Pool("max", window((3, 3), (2, 2), ((0, 1), (0, 0))))),
    "pool_average": chain(IMAGE, MIX, Pool("average", window((3, 2), (2, 1), "same"))),
    "pool_counting": chain(IMAGE, MIX, Pool("average", window((3, 2), (2, 1), ((1, 1), (1, 0))), count_padding=True)),
    "pool_pnorm": chain(IMAGE, MIX, Pool("pnorm", window((3, 2), (2, 1), NO_PADS))),
    "pool1d": chain(
        (5, 8), MIX_LINE, Pool("max", window((3,), (2,), ((1, 1),))), Pool("average", window((2,), (1,), ((0, 0),)))
    ),
    "pool3d": chain(VOLUME, MIX_VOLUME, Pool("max", window((2, 3, 1), (1, 2, 1), ((0, 0),) * 3)), Flatten()),
    **{
        f"global_{kind}": chain(IMAGE, MIX, GlobalPool(kind), layers.ScaleShift(0.1))
        for kind in ("max", "sum", "pnorm")
    },
    **{
        f"pool3d_{counts}": chain(VOLUME, MIX_VOLUME, Pool("average", window((2, 3, 1), (1, 2, 1), "same"), counts))
        for counts in (False, True)
    },
    "pool1d_padded": chain((5, 8), MIX_LINE, Pool("average", window((3,), (2,), ((1, 1),)))),
    "pool1d_counting": chain((5, 8), MIX_LINE, Pool("average", window((3,), (2,), "same"), True)),
    "global_over_time": chain(STEPS, WIDEN, Permute((2, 1)), GlobalPool("average")),
    "resize": chain(
        IMAGE, MIX, layers.Crop(((1, 2), (0, 1))), layers.Upsample((2, 3)), layers.ZeroPad(((1, 0), (2, 3)))
    ),
    "resize1d": chain((5, 8), MIX_LINE, layers.Crop(((1, 2),)), layers.Upsample((2,)), layers.ZeroPad(((0, 3),))),
    "resize3d": chain(
        VOLUME,
        MIX_VOLUME,
        layers.Crop(((1, 0), (0, 2), (0, 1))),
        layers.Upsample((1, 2, 3)),
        layers.ZeroPad(((0, 1), (2, 0), (1, 1))),
        Flatten(),
    ),
    "space_to_depth": chain((2, 4, 6), MIX, layers.SpaceToDepth(2)),
    "space_to_depth_by_cell": chain((2, 4, 6), MIX, layers.SpaceToDepth(2, cells_first=True)),
    "batch_norm_vector": chain((3,), Dense(3, 4, bias=False), BatchNorm(4, 1e-2, 0.3, unbiased=False, affine=False)),
    "batch_norm_steps": chain(STEPS, Dense(3, 4, bias=False), BatchNorm(4, axis=-1, unbiased=False)),
    "batch_norm_volume": chain(VOLUME, MIX_VOLUME, TANH, BatchNorm(3, unbiased=False), Flatten()),
    "l2_normalize": chain((3,), WIDEN, layers.L2Normalize()),
    "prelu": chain((3,), WIDEN, layers.PRelu(4)),
    "prelu_single": chain((3,), WIDEN, layers.PRelu(1)),
    "prelu_channels": chain(IMAGE, MIX, layers.PRelu(4)),
    "softmax_inside": chain(STEPS, WIDEN, Softmax(), Dense(4, 2)),
    "lstm_stacked": chain(STEPS, Recurrent("lstm", 3, 4, 2, True), Select(1, -1)),
    "lstm_peepholes": chain(STEPS, WIDEN, Recurrent("lstm", 4, 2, biases=1, peepholes=True)),
    "lstm_features_first": chain((3, 5), Permute((2, 1)), Recurrent("lstm", 3, 4, biases=0), Permute((2, 1))),
    "rnn": chain(STEPS, Recurrent("rnn", 3, 4, activation="relu"), Dense(4, 2), Select(1, -1)),
    "first_step": chain(STEPS, Recurrent("rnn", 3, 4, bidirectional=True), Select(1, 0)),
    "flattened_steps": chain(STEPS, Recurrent("lstm", 3, 4), Flatten(), Dense(20, 2)),
    "layer_norm": chain((3,), WIDEN, layers.LayerNorm((4,), 0.01), Dense(4, 2)),
    "layer_norm_steps": chain(STEPS, WIDEN, layers.LayerNorm((4,), bias=False), Dense(4, 2)),
    "layer_norm_plain": chain((3,), WIDEN, layers.LayerNorm((4,), affine=False)),
    "layer_norm_own": chain((3,), Dense(3, 4, bias=False), layers.LayerNorm((4,), 0.0), TANH),
    "slices": chain(STEPS, WIDEN, layers.Slice(-1, 1), layers.Slice(1, -4, -1)),
    "scale_shift": chain((3,), WIDEN, layers.ScaleShift(-0.5, 2.0)),
    **{kind: combined(layers.Elementwise(kind), count=3) for kind in ("add", "subtract", "multiply", "average", "max")},
    "concat_images": combined(layers.Concat(), IMAGE, MIX),
    "concat_volumes": combined(layers.Concat(), VOLUME, MIX_VOLUME),
    "concat_steps": combined(layers.Concat(-1), STEPS),
    "concat_widths": combined(layers.Concat(3), IMAGE, MIX),
    "square": graph(
        {"input": (3,)}, {"output": "b"}, ("a", WIDEN, "input"), ("b", layers.Elementwise("multiply"), "a", "a")
    ),
    "shared_input": graph(
        {"input": (4,)},
        {"output": "c"},
        ("a", TANH, "input"),
        ("b", Dense(4, 4), "input"),
        ("c", layers.Elementwise("add"), "a", "b"),
    ),
    "stop_gradient": chain((3,), WIDEN, layers.StopGradient(), Dense(4, 2)),
    **{
        kind: activated(kind)
        for kind in (
            "relu",
            "selu",
            "sigmoid",
            "softplus",
            "softsign",
            "swish",
            "mish",
            "gelu_tanh",
            "gelu_sigmoid",
            "mish_log2",
            "hard_swish",
            "rational_tanh",
            "rectified_tanh",
        )
    },
    "cube": chain((3,), WIDEN, TANH, Activation("cube")),
    "elu": activated("elu", 1.0),
    "leaky_relu": activated("leaky_relu", 0.2, unit_slope_at_kinks=True),
    "clip": activated("clip", -0.5, 2.0, unit_slope_at_kinks=True),
    "clip_from_zero": activated("clip", 0.0, 1.5),
    "hard_sigmoid": activated("hard_sigmoid", 1 / 6, 0.5, unit_slope_at_kinks=True),
    "scaled_swish": activated("scaled_swish", 0.7),
    "threshold": activated("threshold", 0.3, -0.5),
}
