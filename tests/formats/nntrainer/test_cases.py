"""Against runs that real nntrainer 0.5.0 saved and continued."""

import dataclasses

import numpy as np
import pytest

import crossckpt
from crossckpt.core.checkpoint import Origin
from tests.formats.nntrainer.recorded import CASE_NAMES, Case, counters, kinds, outputs_of
from tests.support import relative_error

EVERY_CASE = pytest.mark.parametrize("case", [Case(name) for name in CASE_NAMES], ids=CASE_NAMES)
TRUE_GRADIENT = [name for name in CASE_NAMES if name != "layer_norm"]
SAVES = [(name, save.name) for name in CASE_NAMES for save in sorted(Case(name).folder.glob("*.bin"))]


def resume(case, out):
    trainer = crossckpt.Trainer(case.load())
    losses = trainer.train(case.arrays("data"), steps=case.facts["steps"], shuffle=False)
    trainer.save(out)
    found, expected = case.tensors_in(out.read_bytes()), case.tensors_in(case.bytes_of("end.bin"))
    return losses, max(relative_error(found[key], expected[key]) for key in expected)


def test_all_cases_are_present():
    assert len(CASE_NAMES) == 18


@EVERY_CASE
def test_model_onnx_gives_nntrainers_outputs_on_its_own_rows(case, tmp_path):
    found = outputs_of(case.load(), case.arrays("data")["x"], tmp_path)
    assert relative_error(found, case.arrays("expected")["output"]) < 1e-5


@pytest.mark.parametrize("case", [Case(name) for name in TRUE_GRADIENT], ids=TRUE_GRADIENT)
def test_resuming_reaches_end_bin(case, tmp_path):
    losses, error = resume(case, tmp_path / "end.bin")
    found, expected = (tmp_path / "end.bin").read_bytes(), case.bytes_of("end.bin")
    assert (len(found), counters(found)) == (len(expected), counters(expected))
    assert error < 1e-4
    assert relative_error(losses, case.arrays("expected")["losses"]) < 1e-4


def test_layer_norm_drifts_from_nntrainers_wrong_gradient_and_says_so(tmp_path):
    case = Case("layer_norm")
    losses, error = resume(case, tmp_path / "end.bin")
    assert relative_error(losses[0], case.arrays("expected")["losses"][0]) < 1e-5
    assert error > 1e-4
    assert kinds(case.load().findings) == {("approximated", "ln")}


@pytest.mark.parametrize(("name", "save"), SAVES)
def test_through_a_bundle_and_back_gives_the_same_bytes(name, save, tmp_path):
    case = Case(name)
    crossckpt.save(case.load(save), tmp_path / "m.crossckpt")
    crossckpt.convert(tmp_path / "m.crossckpt", tmp_path / "m.bin")
    assert (tmp_path / "m.bin").read_bytes() == case.bytes_of(save)


@pytest.mark.parametrize("name", sorted(set(TRUE_GRADIENT) - {"batch_norm_clip_drops_weights"}))
def test_a_full_save_is_read_and_written_with_no_finding(name, tmp_path):
    case = Case(name)
    result = crossckpt.convert(case.folder / "start.bin", tmp_path / "m.bin", arch=str(case.ini))
    assert result.findings == ()
    assert crossckpt.load(tmp_path / "m.bin").run.batch_size == case.facts["batch_size"]


@EVERY_CASE
def test_an_ini_made_anew_from_the_core_describes_the_same_file(case, tmp_path):
    """Without the origin, everything must come from the network, the loss and the optimizer."""
    start = case.load()
    release = "nntrainer@0.6" if "drops_weights" in case.name else "nntrainer@0.5"
    crossckpt.save(dataclasses.replace(start, origin=Origin("pytorch")), tmp_path / "m.bin", target_format=release)
    again = crossckpt.load(tmp_path / "m.bin")
    assert (again.objective, again.optimizer, again.frozen) == (start.objective, start.optimizer, start.frozen)
    found = outputs_of(again, case.arrays("data")["x"], tmp_path)
    assert relative_error(found, case.arrays("expected")["output"]) < 1e-5
    if "drops_weights" not in case.name:
        assert (tmp_path / "m.bin").read_bytes() == case.bytes_of()


def test_statistics_that_0_5_0_left_out_are_assumed():
    checkpoint = Case("batch_norm_clip_drops_weights").load()
    assert kinds(checkpoint.findings) == {("assumed", "bn.running_mean, bn.running_var")}
    assert np.array_equal(checkpoint.tensors["bn.running_mean"].numpy(), np.zeros(6))
    assert np.array_equal(checkpoint.tensors["bn.running_var"].numpy(), np.ones(6))


def test_trained_statistics_are_reported_lost_in_that_layout_and_kept_in_a_later_one(tmp_path):
    case = Case("batch_norm_clip_drops_weights")
    trainer = crossckpt.Trainer(case.load())
    trainer.train(case.arrays("data"), steps=5)
    assert kinds(trainer.save(tmp_path / "a.bin").findings) == {("dropped", "bn.running_mean, bn.running_var")}
    assert trainer.save(tmp_path / "b.bin", target_format="nntrainer@0.6").findings == ()
    kept = crossckpt.load(tmp_path / "b.bin").tensors["bn.running_var"].numpy()
    assert np.array_equal(kept, trainer.checkpoint.tensors["bn.running_var"].numpy())


def test_a_marker_without_moments_keeps_its_counters():
    case = Case("fc_adam_softmax")
    checkpoint, recorded = case.load("end_after_train.bin"), case.facts["end_after_train"]
    assert (checkpoint.epoch, checkpoint.iteration) == (recorded["epoch"], recorded["iteration"])
    assert not checkpoint.slots
    assert kinds(checkpoint.findings) == {("assumed", "optimizer")}


@EVERY_CASE
def test_tensors_are_listed_in_the_files_order(case):
    stored = [each["name"].partition(":")[0] for each in case.facts["layout"] if each["role"] == "weight"]
    assert [name.partition(".")[0] for name in case.load().tensors][: len(stored)] == stored
