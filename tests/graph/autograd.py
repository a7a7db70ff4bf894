"""Compares a network's output, loss and gradients with real PyTorch's."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional

import crossckpt
from crossckpt.core import layers as core
from tests.builders import chain, checkpoint_of
from tests.support import onnx_outputs, relative_error


def check(network, x, reference):
    """`reference(x, tensors, training)` is the same network in PyTorch; it updates buffers in place."""
    start = checkpoint_of(network)
    tensors = {name: torch.tensor(tensor.numpy()) for name, tensor in start.tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        crossckpt.save(start, Path(folder) / "m.onnx")
        output = onnx_outputs(Path(folder) / "m.onnx", x)["output"]
    assert relative_error(output, reference(torch.tensor(x), tensors, False)) < 1e-5

    y = np.random.default_rng(1).normal(size=output.shape).astype(np.float32)
    parameters = [tensors[name].requires_grad_() for name in start.trainable]
    loss = functional.mse_loss(reference(torch.tensor(x), tensors, True), torch.tensor(y))
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    trainer = crossckpt.Trainer(start)
    assert trainer.train({"x": x, "y": y}, batch_size=len(x), shuffle=False) == pytest.approx([loss.item()], rel=1e-5)
    end = trainer.checkpoint.tensors
    steps = [(start.tensors[name].numpy() - end[name].numpy()).ravel() for name in start.trainable]
    assert relative_error(np.concatenate(steps), torch.cat([each.ravel() for each in gradients])) < 1e-4
    for name in start.buffers:
        assert relative_error(end[name].numpy(), tensors[name].detach()) < 1e-5


def rows(*shape, scale=1.0):
    return (scale * np.random.default_rng(2).normal(size=(3, *shape))).astype(np.float32)


def check_after_dense(shape, layer, function, scale=1.0):
    """The dense layer in front makes the gradient pass through the layer."""

    def reference(x, tensors, training):
        own = {name[3:]: tensor for name, tensor in tensors.items() if name.startswith("l1.")}
        return function(functional.linear(x, tensors["l0.weight"], tensors["l0.bias"]), own, training)

    check(chain((*shape[:-1], 2), core.Dense(2, shape[-1]), layer), rows(*shape[:-1], 2, scale=scale), reference)


def check_after_conv(sizes, layers, function, free_sizes=False):
    rank = len(sizes)
    front = core.Conv(2, 4, core.Window((1,) * rank, (1,) * rank, (1,) * rank, ((0, 0),) * rank))

    def reference(x, tensors, training):
        return function(convolve(rank)(x, tensors["l0.weight"], tensors["l0.bias"]), tensors)

    check(chain((2, *([None] * rank if free_sizes else sizes)), front, *layers), rows(2, *sizes), reference)


def convolve(rank):
    return getattr(functional, f"conv{rank}d")


def padded(x, window, value=0.0):
    pads = window.padding
    if pads == "same":
        axes = zip(x.shape[2:], window.stride, window.extent, strict=True)
        totals = [max((math.ceil(size / stride) - 1) * stride + extent - size, 0) for size, stride, extent in axes]
        pads = [(total // 2, total - total // 2) for total in totals]
    return functional.pad(x, [amount for pair in reversed(pads) for amount in pair], value=value)


@st.composite
def windows(draw, for_pooling):
    def per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    rank = draw(st.integers(1, 3))
    kernel = per_axis(1, 3)
    explicit = tuple((draw(st.integers(0, size - 1)), draw(st.integers(0, size - 1))) for size in kernel)
    dilation = per_axis(1, 1 if for_pooling else 2)
    return core.Window(kernel, per_axis(1, 3), dilation, draw(st.sampled_from([explicit, "same"]))), per_axis(5, 8)
