"""Files that crossckpt wrote and real nntrainer loaded, ran and trained on. fixtures/nntrainer/README.md has more."""

import re

import numpy as np
import pytest
import torch

import crossckpt
from tests.builders import values
from tests.formats.nntrainer import sources, torch_models
from tests.formats.nntrainer.recorded import ROOT, counters, outputs_of
from tests.formats.nntrainer.torch_models import RUNS
from tests.support import import_file, largest_error, onnx_outputs, relative_error

WRITTEN = ROOT / "written"
WITH_DATA = sorted(path.parent.name for path in WRITTEN.glob("*/data.npz"))


def recorded(name, file="expected.npz"):
    with np.load(WRITTEN / name / file) as archive:
        return dict(archive)


def device_save(name, **options):
    """What nntrainer saved after 5 more steps."""
    return crossckpt.load(WRITTEN / name / "end.bin", arch=str(WRITTEN / name / "m.ini"), **options)


def torch_state(model, optimizer):
    state = {name: each.detach().numpy() for name, each in model.named_parameters()}
    for name, parameter in model.named_parameters():
        state[f"{name}/first_moment"] = optimizer.state[parameter]["exp_avg"].numpy()
        state[f"{name}/second_moment"] = optimizer.state[parameter]["exp_avg_sq"].numpy()
    return state


@pytest.mark.parametrize("name", [*RUNS, *sources.RESCALED])
def test_the_writer_still_writes_what_nntrainer_accepted(name, tmp_path):
    source = sources.from_torch(name, tmp_path)[0] if name in RUNS else sources.rescaled(name)[0]
    crossckpt.save(source, tmp_path / "m.bin")

    def parts(folder):
        text = re.sub(r'"weights":"\w+"', "", (folder / "m.ini").read_text())
        return text, counters((folder / "m.bin").read_bytes()), (folder / "m.bin").stat().st_size

    def floats(folder):
        return np.frombuffer((folder / "m.bin").read_bytes()[:-8].replace(b"adam", b""), "<f4")

    assert parts(tmp_path) == parts(WRITTEN / name)
    assert relative_error(floats(tmp_path), floats(WRITTEN / name)) < 1e-5


@pytest.mark.parametrize("name", RUNS)
def test_nntrainer_gave_pytorchs_outputs_and_took_its_next_steps(name):
    model, optimizer = torch_models.started(name)
    x, _ = torch_models.data_of(name, model, seed=200)
    outputs = RUNS[name][4](model.eval()(x)).detach().numpy()
    assert relative_error(recorded(name)["output"].reshape(outputs.shape), outputs) < 1e-5
    torch_models.train(name, model, optimizer, seed=200)
    end = device_save(name)
    assert largest_error(values(end), torch_state(model, optimizer)) < 1e-4
    assert (end.epoch, end.iteration) == (2, 10)


@pytest.mark.parametrize("name", sources.RESCALED)
def test_nntrainer_took_the_next_steps_of_a_run_with_another_loss_scale(name):
    start, data = sources.rescaled(name)
    trainer = crossckpt.Trainer(start)
    trainer.train(data, shuffle=False)
    expected = {key: tensor.numpy() for key, tensor in trainer.checkpoint.tensors.items()}
    assert largest_error(values(device_save(name)), expected) < 1e-4


@pytest.mark.parametrize("name", WITH_DATA)
def test_further_layers_and_settings_give_nntrainers_outputs_and_steps(name, tmp_path):
    start, data = crossckpt.load(WRITTEN / name / "m.bin"), recorded(name, "data.npz")
    crossckpt.save(start, tmp_path / "m.crossckpt")
    feed = {each.name: data[each.name] for each in start.network.inputs}
    assert largest_error(onnx_outputs(tmp_path / "m.crossckpt" / "model.onnx", feed), recorded(name)) < 1e-5
    trainer = crossckpt.Trainer(start)
    trainer.train(data, shuffle=False)
    assert largest_error(values(trainer.checkpoint), values(device_save(name))) < 1e-4


@pytest.mark.parametrize("name", RUNS)
def test_a_frozen_pair_opens_with_nntrainers_outputs(name, tmp_path):
    expected = recorded(name)
    found = outputs_of(crossckpt.load(WRITTEN / name / "m.bin"), expected["x"], tmp_path)
    assert relative_error(found, expected["output"]) < 1e-5


@pytest.mark.parametrize("name", RUNS)
def test_a_pytorch_run_comes_back_into_its_own_module_to_the_bit(name, tmp_path):
    source, model, optimizer = sources.from_torch(name, tmp_path)
    crossckpt.save(source, tmp_path / "m.bin")
    arch = {"arch": sources.arch_of(name), "input_shape": RUNS[name][1]}
    result = crossckpt.convert(tmp_path / "m.bin", tmp_path / "back.pt", **arch)
    assert [each.subject for each in result.findings if each.kind != "interface"] == ["norm"] * (name == "cnn")

    saved, again = torch.load(tmp_path / "back.pt", weights_only=True), RUNS[name][0]()
    again.load_state_dict(saved["model"])
    again_optimizer = torch.optim.Adam(again.parameters())
    again_optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(saved["model"], model.state_dict(), rtol=0, atol=0)
    for pair in [(model, optimizer), (again, again_optimizer)]:
        torch_models.train(name, *pair, seed=200)
    np.testing.assert_equal(torch_state(again, again_optimizer), torch_state(model, optimizer))
    assert crossckpt.load(tmp_path / "back.pt").objective.losses[0].output_is == source.objective.losses[0].output_is


@pytest.mark.parametrize("name", RUNS)
def test_a_pytorch_run_comes_back_with_no_arch_and_keeps_nntrainers_interface(name, tmp_path):
    source, original, _ = sources.from_torch(name, tmp_path)
    crossckpt.save(source, tmp_path / "m.bin")
    np.testing.assert_equal(values(crossckpt.load(tmp_path / "m.bin")), values(source))
    crossckpt.convert(tmp_path / "m.bin", tmp_path / "back.pt", strict=True)
    model, expected = import_file(tmp_path / "back.py").Model(), recorded(name)
    state = torch.load(tmp_path / "back.pt", weights_only=True)["model"]
    torch.testing.assert_close(state, original.state_dict(), rtol=0, atol=0)
    model.load_state_dict(state)
    assert relative_error(model.eval()(torch.tensor(expected["x"])).detach(), expected["output"]) < 1e-5
