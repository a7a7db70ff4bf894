"""Steps that are not one plain batch: accumulated, cut into segments, masked, or over a vocabulary."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional

import crossckpt
from crossckpt.core import layers as core
from crossckpt.core.objective import Loss, Objective, Penalty
from crossckpt.core.optimizer import AdaGrad, Regularization
from crossckpt.engine.runtime import runnable
from crossckpt.graph.forward import step_graph
from tests.builders import chain, checkpoint_of, values
from tests.support import folder_bytes, largest_error, relative_error
from tests.train import domains

NORMED = chain((5,), core.Dense(5, 6, bias=False), core.BatchNorm(6, counts_batches=True), core.Dense(6, 3))


def stepped(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("weighting", ["mean", "fixed"])
def test_accumulation_divides_as_the_hugging_face_trainer_and_lightning_do(weighting):
    start, data = domains.start(network=NORMED), domains.data(27)
    model = domains.in_pytorch(start, nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3))
    optimizer, batches, expected = torch.optim.Adam(model.parameters(), domains.RATE), domains.batches(data, 6), []
    for group in [batches[:3], batches[3:]] * 3:
        total = sum(functional.cross_entropy(model(x), y) for x, y, _ in group)
        stepped(optimizer, total / (3 if weighting == "fixed" else len(group)))
        expected.append(total.item() / len(group))
    trainer = crossckpt.Trainer(start)
    losses = trainer.train(data, steps=3, batch_size=6, shuffle=False, accumulate=3, weighting=weighting)
    trainer.load(trainer.checkpoint)
    assert relative_error(losses + trainer.train(data, epochs=2, shuffle=False), expected) < 1e-5
    assert largest_error(values(trainer.checkpoint), domains.state_of(model)) < 1e-4
    assert (trainer.iteration, trainer.epoch) == (6, 3)


@pytest.mark.parametrize("divide_by", ["elements", "rows", "labels", "label_weights", "nothing"])
def test_pooled_batches_are_one_large_batch_even_if_one_has_no_label(divide_by):
    loss = Loss("output", "cross_entropy", divide_by, weights=(1.0, 2.0, 0.5), ignore_index=-100)
    penalties = Penalty(("l0.weight",), "sum_abs", 0.1), Penalty(("l2.weight",), "sum_squares", 0.2, True)
    start, data = domains.start(objective=Objective((loss,), penalties)), domains.data(22)
    data["y"][[0, 1, 2, 3, 9, 20]] = -100
    whole, parts = (crossckpt.Trainer(start, recipe={"regularizers": ["distance"]}) for _ in range(2))
    found = parts.train(data, epochs=2, batch_size=4, accumulate=3, weighting="pooled", shuffle=False)
    assert relative_error(found, whole.train(data, epochs=2, batch_size=12, shuffle=False)) < 1e-5
    assert largest_error(values(parts.checkpoint), values(whole.checkpoint)) < 1e-4


def test_a_step_whose_last_batch_diverges_changes_nothing():
    trainer, data = crossckpt.Trainer(domains.start(network=NORMED)), domains.data(12)
    good = trainer.train(data, batch_size=4, accumulate=3, epochs=2)
    trainer.load(domains.start(network=NORMED))
    trainer.train(data, batch_size=4, accumulate=3)
    before, x = values(trainer.checkpoint), data["x"].copy()
    x[-1] = np.nan
    with pytest.raises(crossckpt.DivergedError):
        trainer.train(data | {"x": x}, shuffle=False)
    np.testing.assert_equal(values(trainer.checkpoint), before)
    assert trainer.train(data) == good[1:]


def sequences(length=None, **fields):
    """Laid out as in DL4J: [batch, features, time]."""
    swap = core.Permute((2, 1))
    network = chain((3, length), swap, core.Recurrent("lstm", 3, 4, depth=2), core.Dense(4, 5), swap)
    start = domains.start(network=network, objective=Objective((Loss("output", "cross_entropy", "rows"),), **fields))
    random = np.random.default_rng(0)
    data = {"x": random.normal(size=(7, 3, 8)).astype(np.float32), "y": random.integers(5, size=(7, 8))}
    return start, data, domains.in_pytorch(start, nn.Identity(), nn.LSTM(3, 4, 2, batch_first=True), nn.Linear(4, 5))


@pytest.mark.parametrize("length", [None, 8])
def test_segments_carry_their_state_and_resume_in_mid_sequence(length, tmp_path):
    start, data, model = sequences(length, segment_length=3)
    optimizer, expected = torch.optim.Adam(model.parameters(), domains.RATE), []
    for x, y in domains.batches(data, 4) * 2:
        state = None
        for piece, labels in zip(x.split(3, 2), y.split(3, 1), strict=True):
            hidden, state = model[1](piece.mT, state and tuple(each.detach() for each in state))
            total = functional.cross_entropy(model[2](hidden).mT, labels, reduction="sum")
            expected.append(stepped(optimizer, total / len(x)))
    whole, first = crossckpt.Trainer(start), crossckpt.Trainer(start)
    losses = whole.train(data, epochs=2, batch_size=4, shuffle=False)
    assert relative_error(losses, expected) < 1e-5
    assert largest_error(values(whole.checkpoint), domains.state_of(model)) < 1e-4
    assert (whole.iteration, whole.epoch) == (12, 2)

    head = first.train(data, steps=4, batch_size=4, shuffle=False)
    first.save(tmp_path / "4.crossckpt")
    crossckpt.resume_train(tmp_path / "4.crossckpt", data, tmp_path / "12.crossckpt", epochs=2, shuffle=False)
    whole.save(tmp_path / "whole.crossckpt")
    assert head == losses[:4]
    assert folder_bytes(tmp_path / "12.crossckpt") == folder_bytes(tmp_path / "whole.crossckpt")
    first.load(start)
    assert first.step(domains.batches(data, 4)[0]).loss == losses[2]


def test_masked_padding_is_as_if_the_sequences_were_shorter():
    start, data, model = sequences()
    mask = np.arange(8) >= np.array([0, 3, 1, 7, 0, 2, 5])[:, None]
    rows = [(torch.tensor(x[:, real]), torch.tensor(y[real])) for x, y, real in zip(*data.values(), mask, strict=True)]
    optimizer, expected = torch.optim.Adam(model.parameters(), domains.RATE), []
    for _ in range(3):
        total = sum(functional.cross_entropy(model[2](model[1](x.T)[0]), y, reduction="sum") for x, y in rows)
        expected.append(stepped(optimizer, total / 7))
    trainer = crossckpt.Trainer(start)
    assert relative_error(trainer.train(data | {"x_mask": mask, "y_mask": mask}, epochs=3), expected) < 1e-5
    assert largest_error(values(trainer.checkpoint), domains.state_of(model)) < 1e-4


@pytest.mark.parametrize("key", ["x_mask", "y_mask"])
def test_a_mask_that_does_not_fit_is_refused(key):
    start, data, _ = sequences()
    with pytest.raises(crossckpt.MismatchError, match=rf"'{key}' expected rows of \[8\], found rows of \[7\]"):
        crossckpt.Trainer(start).train(data | {key: np.ones((7, 7))})
    with pytest.raises(crossckpt.MismatchError, match=key):
        crossckpt.Trainer(domains.start()).train(domains.data(7) | {key: np.ones((7, 5))})


@pytest.mark.parametrize("classes", [9, 300])
@pytest.mark.parametrize("is_plain", [True, False])
def test_a_language_model_trains_on_indices(classes, is_plain):
    weights = None if is_plain else torch.linspace(0.5, 2, classes)
    smoothing = 0.0 if is_plain else 0.2
    loss = Loss("output", "cross_entropy", "label_weights", class_axis=-1, ignore_index=-100, predicts_next=True)
    loss = replace(loss, weights=None if is_plain else tuple(weights.tolist()), label_smoothing=smoothing)
    start = checkpoint_of(chain((None,), core.Embedding(classes, 4), core.Dense(4, classes), dtype="int64"), loss)
    tokens = np.random.default_rng(0).integers(classes, size=(3, 6), dtype=np.uint16)
    labels = np.where(np.arange(6) < [[6], [4], [2]], tokens.astype(int), -100)
    model = domains.in_pytorch(start, nn.Embedding(classes, 4), nn.Linear(4, classes))
    logits = model(torch.tensor(tokens.astype(int)))[:, :-1].mT
    expected = functional.cross_entropy(logits, torch.tensor(labels[:, 1:]), weights, label_smoothing=smoothing)
    trainer, data = crossckpt.Trainer(start), {"x": tokens, "labels": labels}
    assert trainer.evaluate(data).loss == pytest.approx(expected.item(), rel=1e-5)
    assert trainer.train(data) == pytest.approx([stepped(torch.optim.SGD(model.parameters(), 1), expected)], rel=1e-5)
    assert largest_error(values(trainer.checkpoint), domains.state_of(model)) < 1e-5
    graph = step_graph(start, {"input": (3, 6), "output": (3, 6)}).model.graph
    assert ("GatherElements" in {node.op_type for node in graph.node}) == (classes == 300)


def test_a_slot_that_is_not_stored_holds_the_rules_starting_value():
    start, data = checkpoint_of(domains.NETWORK, domains.CROSS_ENTROPY, AdaGrad(initial=0.3), 0.1), domains.data(8)
    model, trainer = domains.in_pytorch(start), crossckpt.Trainer(start)
    ((x, y, _),) = domains.batches(data, 8)
    stepped(
        torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.3),
        functional.cross_entropy(model(x), y),
    )
    trainer.train(data)
    assert largest_error(values(trainer.checkpoint), domains.state_of(model)) < 1e-5


def test_what_is_divided_by_rows_is_divided_by_those_of_a_short_batch():
    start, data = domains.start(), domains.data(7)
    group = replace(start.optimizer.groups[0], regularization=Regularization(decay=5.0, decay_divided_by_rows=True))
    objective = replace(start.objective, penalties=(Penalty(("l0.weight",), "sum_squares", 0.5, True),))
    optimizer = replace(start.optimizer, groups=(group,), works_on_sums=True)
    trainer = crossckpt.Trainer(dataclasses.replace(start, objective=objective, optimizer=optimizer))
    model, expected = domains.in_pytorch(start), []
    adam = torch.optim.AdamW(model.parameters(), weight_decay=5.0)
    for x, y, _ in domains.batches(data, 5):
        adam.param_groups[0]["lr"], penalty = domains.RATE / len(x), 0.5 * model[0].weight.square().sum().item()
        expected.append((stepped(adam, functional.cross_entropy(model(x), y, reduction="sum")) + penalty) / len(x))
    assert trainer.train(data, batch_size=5, shuffle=False) == pytest.approx(expected, rel=1e-5)
    assert largest_error(values(trainer.checkpoint), domains.state_of(model)) < 1e-5


def test_a_frozen_trunk_costs_no_backward_pass():
    forward = step_graph(domains.start(), {"input": (4, 5), "output": (4,)})

    def operators(*names):
        model = runnable(forward.model, forward.detached, forward.minimized, [forward.tensors[name] for name in names])
        return [node.op_type for node in model.graph.node]

    assert (operators("l4.weight").count("Gemm"), operators("l4.weight").count("TanhGrad")) == (3 + 1, 0)
    assert operators("l0.weight").count("TanhGrad") == 2


def test_a_mapped_array_is_never_copied_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("crossckpt.train.dataset._VALUES_AT_ONCE", 2**14)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", ">f8", (2000, 40, 50), fortran_order=True)
    start = checkpoint_of(chain((2000,), core.Flatten(), core.Embedding(3, 1), dtype="int64"))
    trainer, data = crossckpt.Trainer(start), {"x": x, "y": x}
    trainer.train({"x": x[:2], "y": x[:2].reshape(2, 2000)}, batch_size=2)
    data["y"] = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", "f4", (2000, 2000))
    tracemalloc.start()
    try:
        trainer.train(data, steps=2)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 20
    finally:
        tracemalloc.stop()
