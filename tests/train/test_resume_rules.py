"""The rules of resuming, each on a run in every format. All of the runs use Adam, so a lost moment changes a step."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import crossckpt
from tests.builders import values
from tests.support import FIXTURES

NNTRAINER = FIXTURES / "nntrainer" / "fc_adam_lr_exponential"
SUFFIXES = {"bundle": ".crossckpt", "pytorch": ".pt", "djl": ".params", "nntrainer": ".bin"}
EVERY_FORMAT = pytest.mark.parametrize("name", [*SUFFIXES, "dl4j"])
IN_ORDER = {"batch_size": 4, "shuffle": False}


@dataclasses.dataclass
class Source:
    path: Path
    data: Path


def source_in(name, folder):
    """A copy that the test may spoil. It is the framework's own file where a fixture has one."""
    folder.mkdir()
    if name in ("dl4j", "djl"):
        shutil.copytree(FIXTURES / name / "mlp_adam", folder, dirs_exist_ok=True)
        path = folder / ("model.zip" if name == "dl4j" else "model-0000.params")
        return Source(path, FIXTURES / name / "mlp_adam" / "data.npz")
    path = folder / f"m{SUFFIXES[name]}"
    if name == "nntrainer":
        shutil.copy(NNTRAINER / "start.bin", path)
        shutil.copy(NNTRAINER / "model.ini", folder / "m.ini")
    else:
        crossckpt.convert(NNTRAINER / "start.bin", path, arch=str(NNTRAINER / "model.ini"))
    return Source(path, NNTRAINER / "data.npz")


@pytest.fixture
def source(name, tmp_path):
    return source_in(name, tmp_path / "source")


def assert_same_state(found, expected):
    np.testing.assert_equal(values(found), values(expected))
    assert (found.iteration, found.optimizer.steps) == (expected.iteration, expected.optimizer.steps)


@EVERY_FORMAT
def test_a_second_train_carries_on_from_the_first(source):
    twice, once = crossckpt.Trainer(source.path), crossckpt.Trainer(source.path)
    first_iteration = once.iteration
    losses = twice.train(source.data, steps=2, **IN_ORDER) + twice.train(source.data, steps=3, **IN_ORDER)
    assert losses == once.train(source.data, steps=5, **IN_ORDER)
    assert twice.iteration == first_iteration + 5
    assert_same_state(twice.checkpoint, once.checkpoint)


@EVERY_FORMAT
def test_the_source_is_read_once(source):
    expected = crossckpt.Trainer(source.path).train(source.data, steps=3, **IN_ORDER)
    trainer = crossckpt.Trainer(source.path)
    shutil.rmtree(source.path.parent)
    assert trainer.train(source.data, steps=3, **IN_ORDER) == expected


@EVERY_FORMAT
def test_an_explicit_load_takes_effect_and_the_first_path_never_returns(source, tmp_path):
    ahead = crossckpt.Trainer(source.path)
    ahead.train(source.data, steps=3, **IN_ORDER)
    ahead.save(tmp_path / "ahead.crossckpt")

    trainer = crossckpt.Trainer(source.path)
    trainer.load(tmp_path / "ahead.crossckpt")
    assert_same_state(trainer.checkpoint, ahead.checkpoint)
    assert trainer.train(source.data, steps=2, **IN_ORDER) == ahead.train(source.data, steps=2, **IN_ORDER)
    assert_same_state(trainer.checkpoint, ahead.checkpoint)

    trainer.load(source.path)
    assert_same_state(trainer.checkpoint, crossckpt.load(source.path))


@EVERY_FORMAT
def test_a_fresh_optimizer_keeps_the_weights_and_clears_the_slots_and_the_iteration(source, cli, tmp_path):
    def after(steps):
        out = tmp_path / f"{steps}.crossckpt"
        flags = ["--steps", steps, "--batch-size", 4, "--no-shuffle", "--fresh-optimizer"]
        assert cli("resume-train", source.path, "--data", source.data, "--out", out, *flags).code == 0
        return crossckpt.load(out)

    start, fresh = crossckpt.load(source.path), after(0)
    assert start.iteration
    assert all(start.slots[name]["second_moment"].numpy().any() for name in start.trainable)
    assert not any(slot.numpy().any() for slots in fresh.slots.values() for slot in slots.values())
    assert (fresh.iteration, any(fresh.optimizer.steps.values())) == (0, False)
    np.testing.assert_equal(*({name: each.tensors[name].numpy() for name in start.tensors} for each in (fresh, start)))

    # Only Adam's very first step moves the steepest weight by the rate itself.
    stepped, rate = after(1), start.optimizer.groups[0].schedule.rate(0, start.epoch)
    moved = max(np.abs(stepped.tensors[name].numpy() - start.tensors[name].numpy()).max() for name in start.trainable)
    assert (stepped.iteration, moved) == (1, pytest.approx(rate, rel=1e-4))


def weights_alone(name, source):
    """Leaves only the weights in the source, and returns the flags that it then needs."""
    start = crossckpt.load(source.path)
    flags = ["--loss", "mse"]
    if name == "nntrainer":
        content = source.path.read_bytes()
        source.path.write_bytes(content[: content.index(b"adam")])
        return []
    if name == "bundle":
        crossckpt.save(
            dataclasses.replace(start, optimizer=None, slots={}, iteration=0, epoch=0), source.path, force=True
        )
        return []
    if name == "pytorch":
        torch.save(torch.load(source.path, weights_only=True)["model"], source.path)
        return [*flags, "--arch", f"{source.path.with_suffix('.py')}:Model"]
    source.path.with_suffix(".sidecar.safetensors").unlink()
    return ["--loss", "cross-entropy", "--arch", source.path.with_name("block.txt")]


@pytest.mark.parametrize("name", SUFFIXES)
def test_weights_alone_load_with_a_warning_and_default_counters(name, source, cli, tmp_path):
    weights = [tensor.numpy().copy() for tensor in crossckpt.load(source.path).tensors.values()]
    flags, out = weights_alone(name, source), tmp_path / "out.crossckpt"
    outcome = cli("resume-train", source.path, "--data", source.data, "--out", out, "--steps", 0, *flags)
    assert outcome.code == 0
    assert "starts fresh" in " ".join(outcome.stderr.split())
    loaded = crossckpt.load(out)
    assert (loaded.iteration, loaded.epoch) == (0, 0)
    np.testing.assert_equal([tensor.numpy() for tensor in loaded.tensors.values()], weights)


def test_a_dl4j_zip_without_its_updater_state_loads_with_a_warning():
    """The counters are in its configuration, so there they outlive the state."""
    checkpoint = crossckpt.load(FIXTURES / "dl4j" / "no_updater" / "model.zip")
    assert not checkpoint.slots
    assert "assumed" in {finding.kind for finding in checkpoint.findings}


@EVERY_FORMAT
def test_a_file_that_ends_inside_a_tensor_is_an_error(name, source, cli, tmp_path):
    path = source.path / "weights.safetensors" if name == "bundle" else source.path
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2 if name in ("dl4j", "pytorch") else len(content) - 16])
    out = tmp_path / "out.crossckpt"
    outcome = cli("resume-train", source.path, "--data", source.data, "--out", out, "--steps", 1, "--json")
    assert (outcome.code, out.exists()) == (3, False)
    assert path.name in outcome.json["error"]["message"]


@EVERY_FORMAT
@pytest.mark.parametrize("target", SUFFIXES)
def test_save_load_save_gives_the_same_bytes(source, target, tmp_path):
    def saved(trainer, folder):
        files = trainer.save(tmp_path / folder / f"m{SUFFIXES[target]}").files
        return files[0].parent if target == "bundle" else files[0], {path.name: path.read_bytes() for path in files}

    trainer = crossckpt.Trainer(source.path)
    trainer.train(source.data, steps=2, **IN_ORDER)
    path, first = saved(trainer, "first")
    again = crossckpt.Trainer(path)
    assert again.iteration == trainer.iteration
    assert saved(again, "second")[1] == first
