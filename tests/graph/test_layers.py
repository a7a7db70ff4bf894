"""Every lowering against real PyTorch: the inference graph's output, and a training step's loss and gradients."""

import math
import typing

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import crossckpt
from crossckpt.core import layers as core
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.graph.layers import LOWERINGS
from tests.builders import chain, checkpoint_of
from tests.graph.autograd import check, check_after_conv, check_after_dense, convolve, padded, rows, windows


def test_every_layer_has_a_lowering():
    assert set(LOWERINGS) == set(typing.get_args(core.Layer))


@given(windows(for_pooling=False), st.sampled_from([1, 2, 4]), st.booleans(), st.booleans())
def test_convolution(window_and_sizes, groups, bias, free_sizes):
    window, sizes = window_and_sizes

    def function(x, tensors):
        weights = tensors["l1.weight"], tensors.get("l1.bias")
        return convolve(len(sizes))(padded(x, window), *weights, window.stride, 0, window.dilation, groups)

    check_after_conv(sizes, [core.Conv(4, 8, window, groups, bias)], function, free_sizes)


@given(windows(for_pooling=True), st.sampled_from(["max", "average", "counted"]), st.booleans(), st.booleans())
def test_pooling(window_and_sizes, kind, after_zero_padding, free_sizes):
    window, sizes = window_and_sizes
    rank = len(sizes)
    zeros = ((1, 0),) * rank

    def slide(name, x):
        return getattr(functional, f"{name}_pool{rank}d")(x, window.kernel, window.stride)

    def function(x, tensors):
        x = functional.pad(x, [1, 0] * rank) if after_zero_padding else x
        if kind == "max":
            return slide("max", padded(x, window, -math.inf))
        share = 1 if kind == "counted" else slide("avg", padded(torch.ones_like(x), window))
        return slide("avg", padded(x, window)) / share

    pool = core.Pool("max" if kind == "max" else "average", window, kind == "counted")
    check_after_conv(sizes, [core.ZeroPad(zeros), pool] if after_zero_padding else [pool], function, free_sizes)


@pytest.mark.parametrize("keep_dims", [False, True])
@pytest.mark.parametrize("sizes", [(5,), (3, 4), (2, 3, 4)])
@pytest.mark.parametrize(("kind", "reduce"), [("max", torch.amax), ("average", torch.mean), ("sum", torch.sum)])
def test_global_pooling(kind, reduce, sizes, keep_dims):
    def function(x, tensors):
        return reduce(x, list(range(2, x.ndim)), keepdim=keep_dims)

    check_after_conv(sizes, [core.GlobalPool(kind, keep_dims)], function, free_sizes=True)


ACTIVATIONS = [
    (core.Activation("identity"), nn.Identity()),
    (core.Activation("relu"), nn.ReLU()),
    (core.Activation("leaky_relu", 0.2), nn.LeakyReLU(0.2)),
    (core.Activation("elu", 0.7), nn.ELU(0.7)),
    (core.Activation("selu"), nn.SELU()),
    (core.Activation("sigmoid"), nn.Sigmoid()),
    (core.Activation("tanh"), nn.Tanh()),
    (core.Activation("softplus"), nn.Softplus()),
    (core.Activation("softsign"), nn.Softsign()),
    (core.Activation("swish"), nn.SiLU()),
    (core.Activation("mish"), nn.Mish()),
    (core.Activation("gelu"), nn.GELU()),
    (core.Activation("gelu_tanh"), nn.GELU("tanh")),
    (core.Activation("gelu_sigmoid"), lambda x: x * torch.sigmoid(1.702 * x)),
    (core.Activation("clip", -0.5, 1.5), nn.Hardtanh(-0.5, 1.5)),
    (core.Activation("hard_sigmoid", 1 / 6, 0.5), nn.Hardsigmoid()),
    (core.Activation("hard_swish"), nn.Hardswish()),
    (core.Activation("threshold", 0.3, -0.2), nn.Threshold(0.3, -0.2)),
    (core.Activation("rectified_tanh"), lambda x: x.tanh().relu()),
]


@pytest.mark.parametrize(("layer", "function"), ACTIVATIONS, ids=[layer.kind for layer, _ in ACTIVATIONS])
def test_activations(layer, function):
    check_after_dense((4, 5), layer, lambda x, *_: function(x), scale=3)


@pytest.mark.parametrize(("layer", "function"), ACTIVATIONS, ids=[layer.kind for layer, _ in ACTIVATIONS])
def test_activations_at_zero_and_far_from_it(layer, function):
    for bias in (0.0, 200.0, -200.0):
        start = checkpoint_of(chain((1,), core.Dense(1, 1), layer))
        start.tensors["l0.bias"] = crossckpt.Tensor.of(np.float32([bias]))
        trainer = crossckpt.Trainer(start)
        trainer.train({"x": np.zeros((1, 1)), "y": np.full((1, 1), 3.0)}, batch_size=1)
        x = torch.tensor(bias, requires_grad=True)
        ((function(x) - 3) ** 2).backward()
        assert bias - trainer.checkpoint.tensors["l0.bias"].numpy() == pytest.approx(
            [x.grad.item()], rel=1e-5, abs=2e-5
        )


@pytest.mark.parametrize(
    ("layer", "function"),
    [
        (core.Softmax(1), lambda x: x.softmax(1)),
        (core.Softmax(-1), lambda x: x.softmax(-1)),
        (core.Softmax(2, log=True), lambda x: x.log_softmax(2)),
        (core.Flatten(), lambda x: x.flatten(1)),
        (core.Reshape((8, 3)), lambda x: x.reshape(-1, 8, 3)),
        (core.Permute((3, 1, 2)), lambda x: x.permute(0, 3, 1, 2)),
        (core.Permute((1, 2, 3)), lambda x: x),
        (core.Select(2, -1), lambda x: x[:, :, -1]),
        (core.Select(-1, -2), lambda x: x[..., -2]),
        (core.Select(1, 0), lambda x: x[:, 0]),
        (core.ZeroPad(((1, 2), (0, 3))), lambda x: functional.pad(x, (0, 3, 1, 2))),
        (core.Crop(((1, 0), (1, 2))), lambda x: x[:, :, 1:, 1:-2]),
        (core.Slice(-1, 1, -1), lambda x: x[..., 1:-1]),
        (core.Slice(2, -2), lambda x: x[:, :, -2:]),
        (core.ScaleShift(-1.5, 0.25), lambda x: x * -1.5 + 0.25),
        (core.L2Normalize((2,)), lambda x: functional.normalize(x, dim=2)),
        (core.L2Normalize(epsilon=3), lambda x: functional.normalize(x, dim=(1, 2, 3), eps=3)),
        (core.Activation("cube"), lambda x: x**3),
    ],
)
def test_layers_without_tensors(layer, function):
    check_after_dense((2, 3, 4), layer, lambda x, *_: function(x))


@pytest.mark.parametrize("slopes", [1, 2])
def test_prelu(slopes):
    check_after_dense((2, 3, 4), core.PRelu(slopes), lambda x, own, _: functional.prelu(x, own["weight"]))


@pytest.mark.parametrize(("shape", "affine", "bias"), [((4,), True, True), ((3, 4), True, False), ((4,), False, False)])
def test_layer_norm(shape, affine, bias):
    def function(x, own, training):
        return functional.layer_norm(x, shape, own.get("weight"), own.get("bias"), 0.01)

    check_after_dense((2, 3, 4), core.LayerNorm(shape, 0.01, affine, bias), function)


@given(st.sampled_from([(4,), (2, 5), (2, 3, 4)]), st.sampled_from([1, -1]), st.booleans(), st.booleans())
def test_batch_norm(shape, axis, affine, frozen):
    def function(x, own, training):
        statistics, learns = (own["running_mean"], own["running_var"]), training and not frozen
        own["num_batches_tracked"] += learns
        y = functional.batch_norm(
            x.movedim(axis, 1), *statistics, own.get("weight"), own.get("bias"), learns, 0.3, 0.01
        )
        return y.movedim(1, axis)

    channels = shape[0 if axis == 1 else -1]
    layer = core.BatchNorm(channels, 0.01, 0.3, axis, affine, frozen_statistics=frozen, counts_batches=True)
    check_after_dense(shape, layer, function)


@given(
    st.sampled_from([("lstm", "tanh"), ("gru", "tanh"), ("rnn", "tanh"), ("rnn", "relu")]),
    st.integers(1, 2),
    st.booleans(),
    st.integers(0, 2),
    st.sampled_from([1, 4]),
)
def test_recurrent(cell_and_activation, depth, bidirectional, biases, length):
    cell, activation = cell_and_activation
    extra = {"nonlinearity": activation} if cell == "rnn" else {}
    module = getattr(nn, cell.upper())(5, 3, depth, batch_first=True, bidirectional=bidirectional, **extra)

    def function(x, own, training):
        zeros = {name: torch.zeros_like(tensor) for name, tensor in module.named_parameters()}
        return torch.func.functional_call(module, zeros | own, (x,))[0]

    check_after_dense((length, 5), core.Recurrent(cell, 5, 3, depth, bidirectional, biases, activation), function)


def test_embedding():
    network = chain((None,), core.Embedding(7, 3), dtype="int64")
    check(network, np.array([[0, 6, 6, 2], [2, 1, 0, 0]]), lambda x, tensors, _: tensors["l0.weight"][x])


@given(
    st.sampled_from(["add", "subtract", "multiply", "average", "max", "concat", "stop"]), st.sampled_from(["ab", "aab"])
)
def test_joins(kind, branches):
    assume(not (kind == "max" and branches == "aab"))
    joins = {
        "add": sum,
        "subtract": lambda xs: xs[0] - sum(xs[1:]),
        "multiply": math.prod,
        "average": lambda xs: sum(xs) / len(xs),
        "max": lambda xs: torch.maximum(*xs),
        "concat": lambda xs: torch.cat(xs, -1),
        "stop": lambda xs: math.prod(xs) * xs[0].detach(),
    }
    nodes = [Node.of(name, core.Dense(2, 4), "input") for name in "ab"]
    if kind == "stop":
        nodes += [Node.of("s", core.StopGradient(), "a"), Node.of("j", core.Elementwise("multiply"), *branches, "s")]
    else:
        nodes.append(Node.of("j", core.Concat(-1) if kind == "concat" else core.Elementwise(kind), *branches))

    def reference(x, tensors, training):
        return joins[kind](
            [functional.linear(x, tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in branches]
        )

    check(Network((Input("input", (5, 2)),), tuple(nodes), (Output("output", "j"),)), rows(5, 2), reference)


def test_a_permutation_that_changes_nothing_is_not_taken_for_a_transpose():
    network = chain((3,), core.Dense(3, 3, bias=False), core.Permute((1,)))
    check(network, rows(3), lambda x, tensors, _: functional.linear(x, tensors["l0.weight"]))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_depthwise_convolution_leaves_its_neighbours_memory_alone(rank):
    def window(size):
        return core.Window((size,) * rank, (1,) * rank, (1,) * rank, ((size // 2, size // 2),) * rank)

    def reference(x, tensors, training):
        def conv(x, name, **settings):
            return convolve(rank)(x, tensors[f"{name}.weight"], tensors[f"{name}.bias"], padding="same", **settings)

        statistics = [tensors[f"l1.{role}"] for role in ["running_mean", "running_var", "weight", "bias"]]
        x = functional.batch_norm(conv(x, "l0"), *statistics, training).relu()
        x = conv(conv(x, "l3", groups=8), "l4").relu().flatten(2).mean(2)
        return functional.linear(x, tensors["l7.weight"], tensors["l7.bias"])

    relu, sizes = core.Activation("relu"), (16, 3, 2)[:rank]
    front = [core.Conv(4, 8, window(3)), core.BatchNorm(8), relu]
    separable = [core.Conv(8, 8, window(3), groups=8), core.Conv(8, 8, window(1)), relu]
    check(
        chain((4, *sizes), *front, *separable, core.GlobalPool("average"), core.Dense(8, 3)), rows(4, *sizes), reference
    )


def test_a_recurrent_layer_can_be_used_twice_on_one_step():
    module, layer = nn.LSTM(5, 5, 2, bias=False, batch_first=True), core.Recurrent("lstm", 5, 5, 2, biases=0)
    first = Node.of("r", layer, "table")
    nodes = (Node.of("table", core.Embedding(7, 5), "input"), first, Node("again", layer, ("r",), first.tensors))

    def reference(x, tensors, training):
        x, own = tensors["table.weight"][x], {role: tensors[name] for role, name in first.tensors.items()}
        for _ in range(2):
            x = torch.func.functional_call(module, own, (x,))[0]
        return functional.linear(x[:, -1], tensors["head.weight"], tensors["head.bias"])

    nodes += (Node.of("last", core.Select(1, -1), "again"), Node.of("head", core.Dense(5, 2), "last"))
    check(
        Network((Input("input", (1,), "int64"),), nodes, (Output("output", "head"),)),
        np.array([[0], [6], [2]]),
        reference,
    )
