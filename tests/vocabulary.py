"""A small network for each layer and field that PyTorch's plain modules do not cover, by name."""

import itertools

from crossckpt.core import layers
from crossckpt.core.layers import Activation, Conv, ConvTranspose, Dense, GlobalPool, Pool, Recurrent, Window
from crossckpt.core.network import Input, Network, Node, Output


def window(kernel, stride, padding, dilation=None):
    return Window(kernel, stride, dilation or (1,) * len(kernel), padding)


def chain(shape, *steps, names=None, dtype="float32"):
    """A layer that takes a mask gets that of the input, and one that combines gets the input itself."""
    nodes, previous = [], "in"
    for name, layer in zip(names or (f"l{index}" for index in itertools.count()), steps, strict=False):
        is_masked = getattr(layer, "masked", False) or isinstance(layer, layers.ApplyMask | layers.LastStep)
        if is_masked and not any(node.name == "mask" for node in nodes):
            nodes.append(Node.of("mask", layers.MaskOf(), "in"))
        others = ["mask"] if is_masked else ["in"] * isinstance(layer, layers.Elementwise)
        nodes.append(Node.of(name, layer, previous, *others))
        previous = name
    return Network((Input("in", shape, dtype),), tuple(nodes), (Output("out", previous),))


IMAGE, MIX = (2, 7, 6), Conv(2, 2, window((1, 1), (1, 1), "same"))
STEPS, WIDEN, HARD = (5, 3), Dense(3, 4), Activation("hard_sigmoid", 0.2, 0.5, True)
NETWORKS = {
    "transposed": chain(
        IMAGE, ConvTranspose(2, 4, window((3, 2), (2, 3), ((1, 1), (0, 0)), (1, 2)), 2, output_padding=(1, 2))
    ),
    "uneven_transposed": chain(IMAGE, ConvTranspose(2, 3, window((3, 2), (2, 1), ((0, 1), (1, 0))))),
    "wide_transposed": chain((2, 4), ConvTranspose(2, 3, window((2,), (1,), ((1, 0),)), output_padding=(2,))),
    "transposed_3d": chain((2, 3, 2, 4), ConvTranspose(2, 1, window((2, 1, 2), (1, 2, 2), ((0, 0),) * 3), bias=False)),
    "crop_and_upsample": chain(IMAGE, MIX, layers.Crop(((1, 2), (0, 1))), layers.Upsample((2, 3))),
    "space_to_depth": chain((2, 4, 6), MIX, layers.SpaceToDepth(2)),
    "space_to_depth_by_cell": chain((2, 4, 6), MIX, layers.SpaceToDepth(2, cells_first=True)),
    "pnorm": chain(IMAGE, MIX, Activation("relu"), Pool("pnorm", window((2, 3), (2, 2), "same"), power=3.0)),
    "global_pnorm": chain(IMAGE, MIX, GlobalPool("pnorm", keep_dims=True, power=1.5)),
    "response_norm": chain(STEPS, WIDEN, layers.LocalResponseNorm(4, 0.3, 0.6, 2.0)),
    "summed_response_norm": chain(IMAGE, MIX, layers.LocalResponseNorm(3, 0.3, averages=False)),
    "flat_response_norm": chain((3,), WIDEN, layers.LocalResponseNorm(3, 0.3)),
    "l2_normalize": chain(IMAGE, MIX, layers.L2Normalize((1, -1), 1e-3), layers.L2Normalize()),
    "scale_shift": chain(STEPS, WIDEN, layers.ScaleShift(-0.5, 2.0), layers.ScaleShift(shift=-1.0)),
    "slices": chain(STEPS, WIDEN, layers.Slice(-1, 1), layers.Slice(1, -4, -1)),
    "prelu_by_element": chain(IMAGE, MIX, layers.PRelu(shape=(2, 1, 6))),
    "embedding_with_bias": chain((4,), layers.Embedding(7, 3, bias=True, padding_index=2), dtype="int64"),
    "peepholes": chain(STEPS, Recurrent("lstm", 3, 4, 2, True, biases=1, peepholes=True)),
    "hard_gates": chain(STEPS, Recurrent("lstm", 3, 4, activation=Activation("softsign"), gate_activation=HARD)),
    "relu_gru": chain(STEPS, Recurrent("gru", 3, 4, activation="relu", biases=1)),
    "reset_before": chain(STEPS, Recurrent("gru", 3, 4, reset_after=False, activation=Activation("tanh"))),
    "leaky_rnn": chain(STEPS, Recurrent("rnn", 3, 4, biases=0, activation=Activation("leaky_relu", 0.2))),
    "masked_lstm": chain(STEPS, Recurrent("lstm", 3, 4, bidirectional=True, masked=True), layers.LastStep()),
    "masked_gru": chain(STEPS, Recurrent("gru", 3, 4, 2, masked=True), Dense(4, 2), layers.ApplyMask()),
    **{
        f"masked_{kind}": chain(STEPS, WIDEN, layers.Permute((2, 1)), GlobalPool(kind, masked=True))
        for kind in ("max", "average", "sum", "pnorm")
    },
    "attention": chain(STEPS, layers.SelfAttention(3, 2, 4, 5, bias=False)),
    "packed_attention": chain(STEPS, WIDEN, layers.SelfAttention(4, 2, 2, 4, packed=True)),
    "causal_attention": chain(STEPS, layers.SelfAttention(3, 2, 2, 3, packed=True, causal=True, masked=True)),
    "bare_attention": chain(STEPS, WIDEN, layers.SelfAttention(4, 2, 2, 4, projects=False, masked=True)),
    "threshold": chain((3,), WIDEN, Activation("threshold", 0.3, -0.5)),
}
