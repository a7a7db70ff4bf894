"""What --loss means for a PyTorch run, against PyTorch's own losses."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import crossckpt
from crossckpt.core import layers as core
from crossckpt.overrides import with_loss
from tests.builders import chain, checkpoint_of
from tests.support import relative_error

RANDOM = np.random.default_rng(0)
INDICES = RANDOM.integers(4, size=6)
SHARES = RANDOM.random((6, 4), np.float32)
IDENTITY, SIGMOID = core.Activation("identity"), core.Activation("sigmoid")


@pytest.mark.parametrize(
    ("name", "last", "y", "reference"),
    [
        ("mse", IDENTITY, SHARES, functional.mse_loss),
        ("mae", IDENTITY, SHARES, functional.l1_loss),
        ("cross-entropy", IDENTITY, INDICES, functional.cross_entropy),
        ("cross-entropy", IDENTITY, SHARES, functional.cross_entropy),
        ("cross-entropy", core.Softmax(), INDICES, functional.cross_entropy),
        ("cross-entropy", core.Softmax(log=True), INDICES, functional.cross_entropy),
        ("nll", core.Softmax(log=True), INDICES, functional.cross_entropy),
        ("nll", IDENTITY, INDICES, functional.nll_loss),
        ("cross-entropy-with-logits", core.Softmax(), INDICES, lambda z, y: functional.cross_entropy(z.softmax(1), y)),
        ("cross-entropy", SIGMOID, INDICES, lambda z, y: functional.cross_entropy(z.sigmoid(), y)),
        ("bce", core.Softmax(), SHARES, lambda z, y: functional.binary_cross_entropy(z.softmax(1), y)),
        ("bce-with-logits", SIGMOID, SHARES, lambda z, y: functional.binary_cross_entropy_with_logits(z.sigmoid(), y)),
        ("bce", IDENTITY, SHARES, functional.binary_cross_entropy_with_logits),
        ("bce", SIGMOID, SHARES, lambda z, y: functional.binary_cross_entropy(z.sigmoid(), y)),
    ],
)
def test_a_named_loss_has_pytorchs_value_and_gradient(name, last, y, reference):
    compare(chain((3,), core.Dense(3, 4), last), name, RANDOM.normal(size=(6, 3)), y, reference)


def test_cross_entropy_over_positions_takes_its_classes_from_axis_1():
    labels = RANDOM.integers(5, size=(6, 4))
    compare(
        chain((5, 3), core.Dense(3, 4)),
        "cross-entropy",
        RANDOM.normal(size=(6, 5, 3)),
        labels,
        functional.cross_entropy,
    )


def test_probabilities_stay_probabilities_through_a_clamp_and_a_reshape():
    network = chain((3,), core.Dense(3, 4), SIGMOID, core.Activation("clip", 0.3, 0.8), core.Reshape((2, 2)))

    def reference(z, y):
        return functional.binary_cross_entropy(z.sigmoid().clamp(0.3, 0.8).view(6, 2, 2), y)

    compare(network, "bce", RANDOM.normal(size=(6, 3)), SHARES.reshape(6, 2, 2), reference)


def test_an_output_of_one_number_for_each_row_has_a_loss():
    network = chain((3,), core.Dense(3, 1), core.Select(1, 0))
    compare(network, "mse", RANDOM.normal(size=(6, 3)), SHARES[:, 0], lambda z, y: functional.mse_loss(z[:, 0], y))


def compare(network, name, x, y, reference):
    start = with_loss(checkpoint_of(network, objective=None), name)
    weight, bias = (torch.tensor(tensor.numpy(), requires_grad=True) for tensor in start.tensors.values())
    loss = reference(functional.linear(torch.tensor(x, dtype=torch.float32), weight, bias), torch.tensor(y))
    loss.backward()

    trainer = crossckpt.Trainer(start)
    assert trainer.train({"x": x, "y": y}, batch_size=6) == pytest.approx([loss.item()], rel=1e-5)
    step = start.tensors["l0.weight"].numpy() - trainer.checkpoint.tensors["l0.weight"].numpy()
    assert relative_error(step, weight.grad) < 1e-5
