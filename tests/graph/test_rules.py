"""PyTorch's variant of each update rule, against torch.optim. The other variants are tested with their frameworks."""

import typing

import numpy as np
import pytest
import torch
from torch import optim
from torch.nn import functional

import crossckpt
from crossckpt.core import layers as core
from crossckpt.core import rules
from crossckpt.graph.rules import RULES
from tests.builders import chain, checkpoint_of
from tests.support import relative_error

CASES = [
    (rules.AmsGrad(0.8, 0.5, 1e-2), optim.Adam, {"betas": (0.8, 0.5), "eps": 1e-2, "amsgrad": True}),
    (rules.AdaMax(0.8, 0.7, 1e-2), optim.Adamax, {"betas": (0.8, 0.7), "eps": 1e-2}),
    (
        rules.Nadam(0.8, 0.7, 1e-2, momentum_decay=2),
        optim.NAdam,
        {"betas": (0.8, 0.7), "eps": 1e-2, "momentum_decay": 2},
    ),
    (rules.AdaGrad(1e-2, rate_decay=0.1), optim.Adagrad, {"eps": 1e-2, "lr_decay": 0.1}),
    (rules.RmsProp(0.8, 1e-2), optim.RMSprop, {"alpha": 0.8, "eps": 1e-2}),
    (
        rules.RmsProp(0.8, 1e-2, centered=True, momentum=0.6),
        optim.RMSprop,
        {"alpha": 0.8, "eps": 1e-2, "centered": True, "momentum": 0.6},
    ),
    (rules.AdaDelta(0.8, 1e-2), optim.Adadelta, {"rho": 0.8, "eps": 1e-2}),
]


def test_every_rule_has_a_lowering():
    assert set(RULES) == set(typing.get_args(rules.Rule))


@pytest.mark.parametrize(("rule", "kind", "settings"), CASES, ids=[rule.name for rule, *_ in CASES])
def test_a_rule_takes_pytorchs_steps_across_a_restart(rule, kind, settings):
    state = checkpoint_of(chain((3,), core.Dense(3, 2)), rule=rule, rate=0.1)
    parameters = [torch.tensor(tensor.numpy(), requires_grad=True) for tensor in state.tensors.values()]
    optimizer, random = kind(parameters, lr=0.1, **settings), np.random.default_rng(0)
    for _ in range(2):
        x, y = random.normal(size=(20, 3)).astype(np.float32), random.normal(size=(20, 2)).astype(np.float32)
        for batch, labels in zip(torch.tensor(x).split(4), torch.tensor(y).split(4), strict=True):
            optimizer.zero_grad()
            functional.mse_loss(functional.linear(batch, *parameters), labels).backward()
            optimizer.step()
        trainer = crossckpt.Trainer(state)
        trainer.train({"x": x, "y": y}, batch_size=4, shuffle=False)
        state = trainer.checkpoint
    for tensor, expected in zip(state.tensors.values(), parameters, strict=True):
        assert relative_error(tensor.numpy(), expected.detach()) < 1e-5
