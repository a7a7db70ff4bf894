"""What makes a step fast changes no number."""

import dataclasses

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import crossckpt
from crossckpt.core import layers as core
from crossckpt.core.optimizer import ClipNorm, Momentum
from crossckpt.engine import rewrites, updating
from tests.builders import chain, checkpoint_of, values
from tests.engine import runs
from tests.support import largest_error
from tests.train import domains
from tests.vocabulary import window

RULES = {name: run for name, run in runs.of_the_vocabulary().items() if name.startswith("rule")}


def assert_same_bits(first, second):
    assert first[0] == second[0]
    np.testing.assert_equal(values(first[1].checkpoint), values(second[1].checkpoint))


def in_pieces(monkeypatch, threads):
    monkeypatch.setattr(updating, "_PIECE_ON_CPU", 4)
    monkeypatch.setattr(updating, "asked_threads", lambda: threads)


@pytest.mark.parametrize("name", RULES)
def test_an_update_in_pieces_on_threads_has_the_same_bits(name, monkeypatch):
    whole = RULES[name].on("cpu")
    in_pieces(monkeypatch, 2)
    assert_same_bits(RULES[name].on("cpu"), whole)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_norm_spans_pieces_and_groups_as_in_pytorch(threads, monkeypatch):
    in_pieces(monkeypatch, threads)
    start, data = (
        checkpoint_of(domains.NETWORK, domains.CROSS_ENTROPY, Momentum(1.0, nesterov=True), 0.1),
        domains.data(20),
    )
    (group,), names = start.optimizer.groups, tuple(start.trainable)
    groups = replace(group, parameters=names[:3]), replace(group, parameters=names[3:])
    start = dataclasses.replace(
        start, optimizer=replace(start.optimizer, groups=groups, clipping=(ClipNorm(names, 0.1, 1e-6),))
    )
    model = domains.in_pytorch(start)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=1.0, nesterov=True)
    for x, y, _ in domains.batches(data, 4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
    trainer = crossckpt.Trainer(start)
    trainer.train(data, batch_size=4, shuffle=False)
    found = {name: each.numpy() for name, each in trainer.checkpoint.tensors.items()}
    assert largest_error(found, domains.state_of(model)) < 1e-5


def test_rewritten_pools_and_relus_give_the_same_bits(monkeypatch):
    relu, pool = core.Activation("relu"), core.Pool("max", window((2, 2), (2, 2), ((0, 0), (0, 0))))
    convolutions = [core.Conv(inputs, 8, window((3, 3), (1, 1), "same")) for inputs in (2, 8)]
    network = chain(
        (2, 24, 24), convolutions[0], relu, pool, convolutions[1], relu, pool, core.Flatten(), core.Dense(288, 2)
    )
    run, used = runs.with_random_data(checkpoint_of(network, rate=1e-5)), []

    def noted(rule):
        return lambda node, site: (value := rule(node, site), used.append(value and node.op_type))[0]

    for table in (rewrites._FORWARD, rewrites._BACKWARD):
        monkeypatch.setitem(table, "cpu", {name: noted(rule) for name, rule in table["cpu"].items()})
    rewritten = run.on("cpu")
    assert used == ["MaxPool", "MaxPool", "ReluGrad", "ReluGrad"]
    for table in (rewrites._FORWARD, rewrites._BACKWARD):
        monkeypatch.setitem(table, "cpu", {})
    assert_same_bits(rewritten, run.on("cpu"))
