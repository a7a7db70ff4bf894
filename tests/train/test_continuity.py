"""A run that is stopped and resumed is the run that was never stopped."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossckpt
from crossckpt.core import layers as core
from crossckpt.core.optimizer import Adam, Momentum, Sgd
from crossckpt.core.randomness import keep_mask, row_order
from tests.builders import chain, checkpoint_of, values
from tests.support import FIXTURES, folder_bytes

NETWORK = chain(
    (5,),
    core.Dense(5, 9, bias=False),
    core.BatchNorm(9, counts_batches=True),
    core.Activation("tanh"),
    core.Dropout(0.3),
    core.Dense(9, 2),
)
RANDOM = np.random.default_rng(0)
DATA = {"x": RANDOM.normal(size=(23, 5)), "y": RANDOM.normal(size=(23, 2))}


def start(rule=None):
    return checkpoint_of(NETWORK, rule=rule or Adam(), rate=0.02)


@pytest.mark.parametrize("case", ["dropout", "lenet_bn_adam", "residual_nesterovs"])
def test_7_steps_and_13_more_equal_20_bit_for_bit(case, cli, tmp_path):
    folder = FIXTURES / "dl4j" / case
    rows = len(np.load(folder / "data.npz")["x"])
    batch_size = next(size for size in range(3, rows) if rows % size > 1 and 7 % -(-rows // size))

    def train(source, out, steps, *more):
        arguments = ["--data", folder / "data.npz", "--out", tmp_path / out, "--steps", steps, *more]
        assert cli("resume-train", source, *arguments, "--metrics", tmp_path / f"{out[0]}.jsonl").code == 0

    first_run = ["--batch-size", batch_size, "--seed", 11]
    train(folder / "model.zip", "a20.crossckpt", 20, *first_run)
    train(folder / "model.zip", "b7.crossckpt", 7, *first_run)
    train(tmp_path / "b7.crossckpt", "b20.crossckpt", 13)

    assert crossckpt.load(tmp_path / "b7.crossckpt").run.position.rows % rows
    assert folder_bytes(tmp_path / "b20.crossckpt") == folder_bytes(tmp_path / "a20.crossckpt")
    assert (tmp_path / "b.jsonl").read_text() == (tmp_path / "a.jsonl").read_text()


@settings(max_examples=15)
@given(
    st.lists(st.integers(0, 6), min_size=2, max_size=4),
    st.sampled_from([3, 5, 23, 40]),
    st.sampled_from([Sgd(), Momentum(0.8, dampening=0.3), Adam()]),
    st.booleans(),
)
def test_any_split_of_a_run_gives_the_same_bits(parts, batch_size, rule, shuffle):
    whole = crossckpt.Trainer(start(rule))
    expected = whole.train(DATA, steps=sum(parts), batch_size=batch_size, shuffle=shuffle, seed=5)
    checkpoint, losses = start(rule), []
    for steps in parts:
        trainer = crossckpt.Trainer(checkpoint)
        losses += trainer.train(DATA, steps=steps, batch_size=batch_size, shuffle=shuffle, seed=5)
        checkpoint = trainer.checkpoint
    assert losses == expected
    np.testing.assert_equal(values(checkpoint), values(whole.checkpoint))
    assert (checkpoint.iteration, checkpoint.epoch) == (whole.iteration, whole.epoch)


def test_dropout_and_shuffling_are_really_on():
    def losses(seed, shuffle, network):
        trainer = crossckpt.Trainer(checkpoint_of(network, rate=0.0))
        return trainer.train(DATA, steps=2, batch_size=5 if shuffle else 23, shuffle=shuffle, seed=seed)

    plain = chain((5,), core.Dense(5, 2))
    assert losses(1, True, plain) != losses(2, True, plain)
    assert losses(1, False, plain) == losses(2, False, plain)
    assert len({*losses(1, False, NETWORK), *losses(2, False, NETWORK)}) == 4


@pytest.mark.parametrize("whole_channels", [False, True])
def test_dropout_keeps_its_share_and_the_mean(whole_channels):
    network = chain((4000, 2), core.PRelu(), core.Dropout(0.25, whole_channels))
    trainer = crossckpt.Trainer(checkpoint_of(network))
    # Kept values become 1 / 0.75, so the mean square is 0.75 / 0.75**2.
    (loss,) = trainer.train({"x": np.ones((4, 4000, 2)), "y": np.zeros((4, 4000, 2))}, batch_size=4)
    assert loss == pytest.approx(1 / 0.75, rel=0.02)


def test_masks_of_different_layers_and_steps_are_unrelated():
    masks = [keep_mask((20000,), 0.5, *key) for key in [(0, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 0)]]
    assert np.abs(np.corrcoef(masks) - np.eye(4)).max() < 0.03


def test_the_random_streams_stay_the_same_in_every_release():
    assert row_order(8, seed=3, epoch=2).tolist() == [6, 0, 2, 4, 1, 3, 7, 5]
    assert keep_mask((8,), 0.5, seed=3, layer_number=1, iteration=2).astype(int).tolist() == [0, 1, 1, 0, 1, 1, 1, 0]


def test_finishing_a_part_done_epoch_counts_as_one():
    trainer = crossckpt.Trainer(start())
    trainer.train(DATA, steps=2, batch_size=5)
    assert (trainer.iteration, trainer.epoch) == (2, 0)
    assert len(trainer.train(DATA, epochs=2)) == 3 + 5
    assert (trainer.iteration, trainer.epoch, trainer.checkpoint.run.position) == (10, 2, None)


def test_other_data_starts_at_its_first_row_and_a_copy_in_another_dtype_does_not():
    def steps_left_in_epoch(data):
        trainer = crossckpt.Trainer(start())
        trainer.train(DATA, steps=2, batch_size=5)
        return len(trainer.train(data, epochs=1))

    assert steps_left_in_epoch({name: array.astype(np.float32) for name, array in DATA.items()}) == 3
    assert steps_left_in_epoch({"x": DATA["x"], "y": DATA["y"][::-1]}) == 5


def test_a_change_of_order_in_mid_epoch_is_reported():
    trainer = crossckpt.Trainer(start())
    trainer.train(DATA, steps=2, batch_size=5)
    assert not trainer.findings
    trainer.train(DATA, steps=1, seed=9)
    assert [finding.subject for finding in trainer.findings] == ["data order"]


def test_a_snapshot_does_not_move_with_further_steps():
    trainer = crossckpt.Trainer(start())
    trainer.train(DATA, steps=1, batch_size=5)
    snapshot = trainer.checkpoint
    before = {name: array.copy() for name, array in values(snapshot).items()}
    trainer.train(DATA, steps=1)
    np.testing.assert_equal(values(snapshot), before)


def test_frozen_parameters_stay_and_statistics_move():
    first = checkpoint_of(NETWORK, rule=Adam(), rate=0.02, frozen=frozenset({"l0.weight", "l1.bias"}))
    trainer = crossckpt.Trainer(first)
    trainer.train(DATA, steps=3, batch_size=5)
    before, after = values(first), values(trainer.checkpoint)
    assert {name for name in before if np.array_equal(before[name], after[name])} == {"l0.weight", "l1.bias"}
    assert after["l1.num_batches_tracked"] == before["l1.num_batches_tracked"] + 3


def test_metrics_have_a_line_for_each_step(cli, tmp_path):
    folder = FIXTURES / "dl4j/schedule_map_adam"
    expected, source = np.load(folder / "expected.npz"), crossckpt.load(folder / "model.zip")
    arguments = ["--data", folder / "data.npz", "--batch-size", expected["batch_size"], "--no-shuffle", "--json"]
    out = ["--out", tmp_path / "m.crossckpt", "--metrics", tmp_path / "m.jsonl"]
    result = cli("resume-train", folder / "model.zip", *arguments, *out).json

    lines = [json.loads(line) for line in (tmp_path / "m.jsonl").read_text().splitlines()]
    assert [line["iteration"] for line in lines] == list(range(source.iteration + 1, expected["iteration"] + 1))
    assert [line["epoch"] for line in lines] == [source.epoch] * 7 + [source.epoch + 1]
    assert [line["loss"] for line in lines] == pytest.approx(expected["losses"], rel=1e-5)
    assert len({line["lr"] for line in lines}) > 1
    assert {key: result[key] for key in ["steps", "iteration", "epoch", "loss", "device"]} == {
        "steps": 8,
        "iteration": expected["iteration"],
        "epoch": expected["epoch"],
        "loss": lines[-1]["loss"],
        "device": "cpu",
    }
