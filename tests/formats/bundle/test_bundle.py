import dataclasses
import json
import shutil
import tempfile
import typing
from importlib import resources
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import crossckpt
from crossckpt.core.checkpoint import Origin
from crossckpt.core.description import describe
from crossckpt.core.tensor import DType, item_size, numpy_dtype
from crossckpt.formats.bundle import manifest
from tests.builders import values
from tests.support import FIXTURES, folder_bytes, onnx_outputs, relative_error

CASE = FIXTURES / "dl4j/residual_adam"
SCHEMA = resources.files("crossckpt.formats.bundle") / "manifest.schema.json"


@pytest.fixture
def bundle(tmp_path):
    crossckpt.convert(CASE / "model.zip", tmp_path / "m.crossckpt")
    return tmp_path / "m.crossckpt"


def edit_manifest(bundle, edit):
    content = json.loads((bundle / "manifest.json").read_text())
    edit(content)
    (bundle / "manifest.json").write_text(json.dumps(content))


def test_the_published_schema_is_current():
    assert json.loads(SCHEMA.read_text()) == json.loads(manifest.schema()), "run tools/make_schema.py"


@pytest.mark.parametrize("case", ["residual_adam", "schedule_map_epoch", "normalizer_minmax", "gradient_clip_layer"])
def test_a_manifest_follows_the_schema_and_loses_nothing(case, tmp_path):
    source = crossckpt.load(FIXTURES / "dl4j" / case / "model.zip")
    crossckpt.save(source, tmp_path / "a.crossckpt")
    crossckpt.convert(tmp_path / "a.crossckpt", tmp_path / "b.crossckpt")

    content, schema = json.loads((tmp_path / "a.crossckpt/manifest.json").read_text()), json.loads(SCHEMA.read_text())
    jsonschema.validate(content, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(content | {"training": {}}, schema)
    assert describe(crossckpt.load(tmp_path / "a.crossckpt")) == describe(source)
    assert folder_bytes(tmp_path / "b.crossckpt") == folder_bytes(tmp_path / "a.crossckpt")


def test_the_safetensors_library_reads_weights_and_slots(bundle):
    found = safetensors.numpy.load_file(bundle / "weights.safetensors")
    found |= safetensors.numpy.load_file(bundle / "optimizer.safetensors")
    np.testing.assert_equal(found, values(crossckpt.load(CASE / "model.zip")))


def test_a_run_without_state_has_no_optimizer_file(tmp_path):
    result = crossckpt.convert(FIXTURES / "dl4j/mlp_sgd/model.zip", tmp_path / "m.crossckpt")
    assert [path.name for path in result.files] == ["manifest.json", "model.onnx", "weights.safetensors"]


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(typing.get_args(DType))), draw(st.lists(st.integers(0, 3), max_size=3))
    length = int(np.prod(shape)) * item_size(dtype)
    content = np.frombuffer(draw(st.binary(min_size=length, max_size=length)), np.uint8)
    array = (content & 1 if dtype == "bool" else content).view(numpy_dtype(dtype)).reshape(shape)
    return crossckpt.Tensor.of(array.T)


@given(st.dictionaries(st.text(max_size=6), tensors(), max_size=5))
def test_any_tensors_survive_to_the_bit_and_in_order(named):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "m.crossckpt"
        crossckpt.save(crossckpt.Checkpoint(tensors=named, origin=Origin("pytorch")), path)
        ours, theirs = crossckpt.load(path).tensors, safetensors.torch.load_file(path / "weights.safetensors")
        assert list(ours) == list(named)
        for name, tensor in named.items():
            assert (ours[name].shape, ours[name].dtype) == (tuple(theirs[name].shape), tensor.dtype)
            their_bytes = theirs[name].reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.size else b""
            assert ours[name].numpy().tobytes() == their_bytes == tensor.load().tobytes()


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "model.onnx"])
def test_damage_to_a_file_is_caught_and_nothing_is_written(name, bundle, cli, tmp_path):
    whole = (bundle / name).read_bytes()
    places = np.random.default_rng(0).integers(len(whole), size=25)
    changed = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for content in [*changed, b"", whole[:5], whole[:-1], whole + b"\0"]:
        (bundle / name).write_bytes(content)
        outcome = cli("convert", bundle, tmp_path / "out.crossckpt")
        assert outcome.code == 3
        assert name in outcome.stderr
    (bundle / name).unlink()
    assert cli("convert", bundle, tmp_path / "out.crossckpt").code == 3
    assert list(tmp_path.iterdir()) == [bundle]


@pytest.mark.parametrize(
    ("edit", "code", "words"),
    [
        (lambda content: content.update(format_version=2), 4, "Upgrade"),
        (lambda content: content["training"].update(warm_up=3), 3, "warm_up"),
        (lambda content: content["training"].update(iteration="many"), 3, "$.training.iteration"),
        (lambda content: content["files"].append({"name": "../secret"}), 3, "$.files[3].name"),
        (lambda content: content["tensors"].pop(), 3, "the manifest has nothing"),
        (lambda content: content["network"]["nodes"].reverse(), 3, "does not precede"),
        (lambda content: content["training"]["frozen"].append("ghost"), 1, "ghost"),
    ],
)
def test_a_manifest_that_is_wrong_says_where(edit, code, words, bundle, cli):
    edit_manifest(bundle, edit)
    outcome = cli("inspect", bundle)
    assert outcome.code == code
    assert words in outcome.stderr


def test_force_spares_a_folder_with_the_users_files(bundle, cli):
    (bundle / "notes.txt").write_text("mine")
    before = folder_bytes(bundle)
    assert cli("convert", CASE / "model.zip", bundle, "--force").code == 2
    assert folder_bytes(bundle) == before


def test_nan_in_a_source_is_a_warning(cli, tmp_path):
    source = crossckpt.load(CASE / "model.zip")
    name = source.trainable[0]
    poisoned = dataclasses.replace(
        source, tensors={**source.tensors, name: source.tensors[name].map(lambda w: w * np.nan)}
    )
    crossckpt.save(poisoned, tmp_path / "a.crossckpt")
    outcome = cli("convert", tmp_path / "a.crossckpt", tmp_path / "b.crossckpt", "--strict")
    assert outcome.code == 0
    assert f"warning: {name} holds NaN" in outcome.stderr


def test_the_frozen_version_1_bundle_opens_and_resumes(tmp_path):
    frozen = shutil.copytree(FIXTURES / "bundle/version-1.crossckpt", tmp_path / "old.crossckpt")
    data, expected = np.load(CASE / "data.npz"), np.load(CASE / "expected.npz")
    trainer = crossckpt.Trainer(frozen)
    # It was stopped in mid-epoch after 7 of the 20 recorded steps, and remembers its batch size and place.
    assert relative_error(trainer.train(CASE / "data.npz", shuffle=False), expected["losses"][7:]) < 1e-4
    assert trainer.iteration == expected["iteration"]
    crossckpt.convert(frozen, tmp_path / "new.onnx")
    old, new = (
        onnx_outputs(path, data["x"][:3]).popitem()[1] for path in (frozen / "model.onnx", tmp_path / "new.onnx")
    )
    assert relative_error(new, old) < 1e-5


@pytest.mark.parametrize("suffix", [".onnx", ".safetensors"])
def test_a_weights_only_target_reports_what_it_drops(suffix, tmp_path):
    result = crossckpt.convert(CASE / "model.zip", tmp_path / f"m{suffix}")
    assert {("dropped", "optimizer"), ("dropped", "counters")} <= {
        (each.kind, each.subject) for each in result.findings
    }
    if suffix == ".safetensors":
        expected = {name: tensor.numpy() for name, tensor in crossckpt.load(CASE / "model.zip").tensors.items()}
        np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "m.safetensors"), expected)
