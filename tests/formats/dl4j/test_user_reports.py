"""What DL4J's users have reported, each tried on a public zip."""

import dataclasses
import shutil
import zipfile

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import crossckpt
from crossckpt.core.schedules import Constant, WarmUp
from tests.builders import values
from tests.formats.dl4j.cases import FOLDER, Recorded, configuration, rewritten
from tests.formats.dl4j.test_corpus import sequences
from tests.support import import_file, relative_error


@pytest.fixture
def folder(corpus):
    return corpus / "dl4j"


def entry(path, name):
    with zipfile.ZipFile(path) as archive:
        return archive.read(name)


def test_a_run_goes_to_pytorch_for_a_step_and_comes_back(folder, tmp_path):
    source, random = folder / "beta4_lenet_nesterovs_trained.zip", np.random.default_rng(0)
    data = {"x": random.random((8, 784), np.float32), "y": np.eye(10, dtype=np.float32)[:8]}
    crossckpt.convert(source, tmp_path / "m.pt")
    code, saved = import_file(tmp_path / "m.py"), torch.load(tmp_path / "m.pt", weights_only=True)
    model = code.Model()
    model.load_state_dict(saved["model"])
    optimizer = code.make_optimizer(model)
    optimizer.load_state_dict(saved["optimizer"])
    code.loss(model, torch.tensor(data["x"]), torch.tensor(data["y"])).backward()
    optimizer.step()
    saved |= {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iteration": saved["iteration"] + 1}
    torch.save(saved, tmp_path / "m.pt")
    crossckpt.convert(tmp_path / "m.pt", tmp_path / "back.zip")

    unbroken = crossckpt.Trainer(source)
    unbroken.train(data, steps=1, batch_size=8, shuffle=False)
    found = values(crossckpt.load(tmp_path / "back.zip"))
    assert configuration(tmp_path / "back.zip")["iterationCount"] == 1113
    for name, expected in values(unbroken.checkpoint).items():
        assert relative_error(found[name], expected) < 1e-4, name


def test_saving_and_reloading_after_every_step_keeps_adams_curve(folder, tmp_path):
    data, source, losses = sequences(folder, 101, "standard"), folder / "beta7_lstm_adam_l1l2.zip", []
    for row in range(0, 101, 10):
        trainer = crossckpt.Trainer(source)
        losses += trainer.train({key: array[row : row + 10] for key, array in data.items()}, steps=1, batch_size=10)
        source = tmp_path / f"{row}.zip"
        crossckpt.save(trainer.checkpoint, source)
    assert relative_error(losses, np.loadtxt(folder / "beta7_lstm_adam_l1l2.curve.csv", delimiter=",")) < 1e-4


def test_the_iteration_count_comes_along_or_its_absence_is_reported(folder):
    run = crossckpt.load(folder / "beta7_resnet_adam_trained.zip")
    schedule = run.optimizer.groups[0].schedule
    assert (run.iteration, set(run.optimizer.steps.values())) == (250, {250})
    assert schedule.rate(run.iteration, run.epoch) < schedule.rate(199, 0)
    findings = crossckpt.load(folder / "v06_news_graveslstm_trained.zip").findings
    assert [(each.kind, each.subject) for each in findings] == [("assumed", "iteration")]


def test_a_graph_without_its_stored_order_gives_the_same_tensors(folder, tmp_path):
    def forget_order(root):
        del root["topologicalOrder"], root["topologicalOrderStr"]

    source = folder / "m11_resnet_hash_order.zip"
    expected, found = crossckpt.load(source), crossckpt.load(rewritten(source, tmp_path / "m.zip", forget_order))
    assert list(found.tensors) == list(expected.tensors)
    np.testing.assert_equal(values(found), values(expected))


def test_a_graph_that_disagrees_with_its_array_gives_both_lengths(folder, cli, tmp_path):
    def widen(root):
        root["vertices"]["layer1"]["LayerVertex"]["layerConf"]["layer"]["output"]["nout"] += 2

    outcome = cli("inspect", rewritten(folder / "v080_graph_example.zip", tmp_path / "m.zip", widen))
    assert outcome.code == 1
    assert "describes 35 values, and coefficients.bin holds 27" in outcome.stderr


def test_a_frozen_layer_stays_frozen_through_saving(tmp_path):
    run = Recorded("frozen_first")
    crossckpt.convert(run.zip, tmp_path / "m.crossckpt")
    crossckpt.convert(tmp_path / "m.crossckpt", tmp_path / "m.zip")
    trainer = crossckpt.Trainer(tmp_path / "m.zip")
    trainer.train(run.data, steps=1, batch_size=4)
    for name, start in run.tensors("start").items():
        assert np.array_equal(trainer.checkpoint.tensors[name].numpy(), start) == name.startswith("layer0.")


def test_a_warm_up_is_never_written_as_a_ramp(tmp_path):
    run, warm_up = crossckpt.load(FOLDER / "mlp_adam/model.zip"), WarmUp(1e-3, 1e-2, 100, Constant(1e-2))
    groups = tuple(replace(group, schedule=warm_up) for group in run.optimizer.groups)
    crossckpt.save(dataclasses.replace(run, optimizer=replace(run.optimizer, groups=groups)), tmp_path / "m.zip")
    assert b"RampSchedule" not in entry(tmp_path / "m.zip", "configuration.json")
    written = crossckpt.load(tmp_path / "m.zip").optimizer.groups[0].schedule
    steps = range(run.iteration, 120)
    assert [written.rate(step, 0) for step in steps] == pytest.approx([warm_up.rate(step, 0) for step in steps])


def test_an_updater_saved_as_a_java_object_is_left_out_by_name(folder, tmp_path):
    result = crossckpt.convert(folder / "v04_gender_java_updater.zip", tmp_path / "m.crossckpt")
    assert ("dropped", "updater.bin") in [(each.kind, each.subject) for each in result.findings]
    assert sum(tensor.size for tensor in crossckpt.load(tmp_path / "m.crossckpt").tensors.values()) == 27542


def test_the_android_demo_can_be_saved_again_and_a_cut_array_is_named(folder, cli, tmp_path):
    source = folder / "v091_mnist_mlp_no_updater.zip"
    crossckpt.convert(source, tmp_path / "again.zip")
    np.testing.assert_equal(values(crossckpt.load(tmp_path / "again.zip")), values(crossckpt.load(source)))
    cut = {"coefficients.bin": entry(source, "coefficients.bin")[:-9]}
    outcome = cli("inspect", rewritten(source, tmp_path / "cut.zip", entries=cut))
    assert outcome.code == 3
    assert "coefficients.bin is damaged" in outcome.stderr


def test_a_normalizer_survives_a_round_trip(folder, tmp_path):
    source = folder / "beta3_mlp_adam_normalizer.zip"
    crossckpt.convert(source, tmp_path / "m.crossckpt")
    crossckpt.convert(tmp_path / "m.crossckpt", tmp_path / "m.zip")
    assert len(crossckpt.load(source).normalizer["input"].mean) == 11
    assert crossckpt.load(tmp_path / "m.zip").normalizer == crossckpt.load(source).normalizer


@pytest.mark.parametrize(("name", "input_name"), [("v080_graph_example", "in"), ("v050_mlp_nesterovs", "input")])
def test_the_kind_of_network_comes_from_the_content(name, input_name, folder, tmp_path):
    shutil.copyfile(folder / f"{name}.zip", tmp_path / "model.bin")
    assert crossckpt.load(tmp_path / "model.bin").network.inputs[0].name == input_name


def test_dropout_is_reported_as_not_replayable(folder):
    (finding,) = crossckpt.load(folder / "beta3_mlp_adam_normalizer.zip").findings
    assert "an exact replay is not possible" in finding.detail
