"""What makes a step fast changes no number."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import crossckpt
from crossckpt.core import layers as core
from crossckpt.core.optimizer import ClipNorm, Momentum, Regularization
from crossckpt.core.recipe import MovingAverage, Recipe
from crossckpt.core.schedules import Exponential
from crossckpt.engine import ort_engine, rewrites, updating
from tests.builders import chain, checkpoint_of, values
from tests.engine import runs
from tests.support import FIXTURES, largest_error
from tests.train import domains
from tests.vocabulary import window

NORMALIZED = FIXTURES / "dl4j/normalizer_standardize"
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


def test_rewritten_operators_give_the_same_bits(monkeypatch):
    relu, pool = core.Activation("relu"), core.Pool("max", window((2, 2), (2, 2), ((0, 0), (0, 0))))
    convolutions = [core.Conv(inputs, 8, window((3, 3), (1, 1), "same")) for inputs in (2, 8)]
    network = chain(
        (2, 48, 48), convolutions[0], relu, pool, convolutions[1], relu, pool, core.Flatten(), core.Dense(1152, 2)
    )
    run, used = runs.with_random_data(checkpoint_of(network, rate=1e-7)), []

    def noted(rule):
        return lambda node, site: (value := rule(node, site), value and used.append(node.op_type))[0]

    for table in (rewrites._FORWARD, rewrites._BACKWARD):
        monkeypatch.setitem(table, "cpu", {name: noted(rule) for name, rule in table["cpu"].items()})
    rewritten = run.on("cpu")
    assert sorted(used) == ["Gemm", "MaxPool", "MaxPool", "ReluGrad", "ReluGrad"]
    for table in (rewrites._FORWARD, rewrites._BACKWARD):
        monkeypatch.setitem(table, "cpu", {})
    assert_same_bits(rewritten, run.on("cpu"))


def with_and_without_blocks(monkeypatch, work):
    """Callbacks keep a run off the shortcut."""
    taken, burst = [], ort_engine.burst
    monkeypatch.setattr(ort_engine, "burst", lambda *given: (taken.append(each) or each for each in burst(*given)))
    plain = work(callbacks=[crossckpt.Callback()])
    assert not taken
    assert_same_bits(work(), plain)
    return len(taken)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("case", ["schedule", "average", "normalizer", "dropout"])
def test_steps_in_blocks_have_the_same_bits_and_reports(case, shuffle, monkeypatch):
    start, data, reports = domains.start(), domains.data(41), []
    (group,) = start.optimizer.groups
    falling = replace(group, schedule=Exponential(0.1, 0.9), regularization=Regularization(decay=0.1))
    if case == "normalizer":
        start, data = (
            NORMALIZED / "model.zip",
            {k: np.concatenate([v] * 3) for k, v in np.load(NORMALIZED / "data.npz").items()},
        )
    elif case == "dropout":
        start = domains.start(network=chain((5,), core.Dropout(0.5), core.Dense(5, 3)))
    elif case == "average":
        start = domains.start(recipe=Recipe(average=MovingAverage(0.5, overwrite=True), keep_best=True))
    else:
        start = dataclasses.replace(start, optimizer=replace(start.optimizer, groups=(falling,)))

    def work(**settings):
        trainer, seen = crossckpt.Trainer(start), []
        losses = trainer.train(data, steps=54, batch_size=2, shuffle=shuffle, on_step=seen.append, **settings)
        reports.append((seen, trainer.checkpoint.run, trainer.checkpoint.progress))
        return losses, trainer

    taken = with_and_without_blocks(monkeypatch, work)
    assert taken == 0 if case == "dropout" else taken > 40
    assert reports[0] == reports[1]


@pytest.mark.parametrize("event", ["nan", "stop", "reset"])
def test_a_block_ends_where_a_single_step_would(event, monkeypatch):
    data = domains.data(41)
    data["x"][14] *= np.nan if event == "nan" else 1

    def work(**settings):
        trainer, seen = crossckpt.Trainer(domains.start()), []

        def on_step(step):
            seen.append(step)
            if len(seen) == 7 and event != "nan":
                getattr(trainer, event)()

        with pytest.raises(crossckpt.DivergedError, match="step 8") if event == "nan" else contextlib.nullcontext():
            trainer.train(data, batch_size=2, shuffle=False, on_step=on_step, **settings)
        return (seen, trainer.checkpoint.run), trainer

    assert with_and_without_blocks(monkeypatch, work) == 6
