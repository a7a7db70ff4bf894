"""Zips that are damaged, edited or packed differently."""

import copy
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossckpt
from tests.builders import values
from tests.formats.dl4j.cases import FOLDER, configuration, rewritten
from tests.support import onnx_outputs

MLP, GRAPH = FOLDER / "mlp_adam/model.zip", FOLDER / "residual_adam/model.zip"


def entry(path, name):
    with zipfile.ZipFile(path) as source:
        return source.read(name)


def first_layer(root):
    return root["confs"][0]["layer"]


def test_a_zip_is_recognised_under_any_name_and_inside_a_folder(tmp_path):
    with zipfile.ZipFile(MLP) as source, zipfile.ZipFile(tmp_path / "model.bin", "w") as packed:
        packed.writestr("run/", b"")
        for name in source.namelist():
            packed.writestr(f"run/{name}", source.read(name))
    found = crossckpt.load(tmp_path / "model.bin")
    np.testing.assert_equal(values(found), values(crossckpt.load(MLP)))
    assert not found.findings


def test_a_large_entry_goes_through_a_temporary_file(monkeypatch):
    expected = values(crossckpt.load(GRAPH))
    monkeypatch.setattr("crossckpt.core.spool.LARGEST_IN_MEMORY", 0)
    np.testing.assert_equal(values(crossckpt.load(GRAPH)), expected)


def test_arrays_of_another_network_give_both_lengths(cli, tmp_path):
    def widen_output(root):
        root["confs"][-1]["layer"]["nout"] += 1

    stored = sum(tensor.size for tensor in crossckpt.load(MLP).tensors.values())
    described = stored + configuration(MLP)["confs"][-1]["layer"]["nin"] + 1
    outcome = cli("inspect", rewritten(MLP, tmp_path / "m.zip", widen_output), "--json")
    assert outcome.code == 1
    assert outcome.json["mismatches"] == [
        {"kind": "size", "name": "coefficients.bin", "expected": described, "found": stored}
    ]


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"coefficients.bin": entry(MLP, "coefficients.bin")[:-4]}, "coefficients.bin is damaged: expected"),
        ({"coefficients.bin": entry(MLP, "coefficients.bin")[:40]}, "more bytes at byte"),
        ({"updaterState.bin": b"\xac\xed\x00\x05"}, "updaterState.bin is damaged"),
        ({"coefficients.bin": None}, "expected the entry coefficients.bin"),
        ({"configuration.json": b"{"}, "expected JSON"),
        ({"configuration.json": b"[" * 100_000}, "levels of nesting"),
        ({"configuration.json": b"{}"}, "expected a MultiLayerNetwork"),
        ({"normalizer.bin": b"\0\3abc"}, "normalizer.bin is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_entry_is_named(entries, words, cli, tmp_path):
    outcome = cli("convert", rewritten(MLP, tmp_path / "m.zip", entries=entries), tmp_path / "m.crossckpt")
    assert outcome.code == 3
    assert words in outcome.stderr
    assert not (tmp_path / "m.crossckpt").exists()


def test_every_unsupported_part_is_named_at_once(cli, tmp_path):
    def edit(root):
        first_layer(root)["@class"] = "com.example.DenseLayer"
        root["confs"][1]["layer"]["iupdater"]["@class"] = "org.nd4j.linalg.learning.config.Lion"
        root["confs"][0]["optimizationAlgo"] = "LBFGS"

    outcome = cli("inspect", rewritten(MLP, tmp_path / "m.zip", edit))
    assert outcome.code == 4
    assert all(word in outcome.stderr for word in ["com.example.DenseLayer", "'layer0'", "Lion", "LBFGS"])


def test_a_normalizer_that_is_not_understood_is_reported(tmp_path):
    found = crossckpt.load(rewritten(MLP, tmp_path / "m.zip", entries={"normalizer.bin": b"\xac\xed\x00\x05"}))
    assert [(each.kind, each.subject) for each in found.findings] == [("dropped", "normalizer.bin")]


def test_java_objects_are_left_unread_and_reported(tmp_path):
    found = crossckpt.load(rewritten(MLP, tmp_path / "m.zip", entries={"preprocessor.bin": b"\xac\xed\x00\x05"}))
    assert [(each.kind, each.subject) for each in found.findings] == [("dropped", "preprocessor.bin")]


@pytest.mark.parametrize("name", ["same", "input", "output", "\x1b[31m[red]\n../x", "layer1_activation", "слой"])
def test_layer_names_may_repeat_or_be_anything(name, cli, tmp_path):
    def rename(root):
        first_layer(root)["layerName"] = root["confs"][-1]["layer"]["layerName"] = name

    source, x = rewritten(MLP, tmp_path / "m.zip", rename), np.load(MLP.with_name("data.npz"))["x"]
    assert "\x1b" not in cli("inspect", source).stdout
    crossckpt.convert(source, tmp_path / "m.crossckpt")
    crossckpt.convert(MLP, tmp_path / "plain.onnx")
    np.testing.assert_equal(
        onnx_outputs(tmp_path / "m.crossckpt/model.onnx", x), onnx_outputs(tmp_path / "plain.onnx", x)
    )


def test_a_cut_or_changed_zip_gives_an_error_or_the_same_tensors(cli, tmp_path):
    whole, expected, random = MLP.read_bytes(), values(crossckpt.load(MLP)), np.random.default_rng(0)
    damaged = [whole[:length] for length in random.integers(len(whole), size=30)]
    damaged += [whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :] for at in range(0, len(whole), 11)]
    for content in damaged:
        (tmp_path / "m.zip").write_bytes(content)
        outcome = cli("convert", tmp_path / "m.zip", tmp_path / "m.crossckpt", "--force", "--strict")
        assert outcome.code in (0, 3, 4)
        if outcome.code == 0:
            np.testing.assert_equal(values(crossckpt.load(tmp_path / "m.crossckpt")), expected)


def places(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [found for key, child in children for found in [(*path, key), *places(child, (*path, key))]]


SOURCES = [
    FOLDER / case / "model.zip"
    for case in [
        "residual_adam",
        "lenet_bn_nesterovs",
        "loss_xent_weights",
        "l1_l2",
        "nhwc_resize",
        "mask_zero_bidirectional",
        "attention",
        "vertex_on_sequences",
        "conv1d",
        "embedding_each_step",
        "prelu_shared",
    ]
]
SOURCES += [
    FOLDER.with_name("dl4j_old") / case / "model.zip"
    for case in ["0.5.0_cnn_rmsprop", "0.8.0_graph_adam", "0.9.1_mlp_scheduled"]
]
EDITS = st.sampled_from([(source, place) for source in SOURCES for place in places(configuration(source))])


@settings(max_examples=400)
@given(EDITS, st.sampled_from([None, 0, -1, 10**30, 1e300, "NaN", "x", True, [], [0], {}]))
def test_any_wrong_value_in_the_configuration_gets_a_clean_answer(tmp_path_factory, edit, value):
    source, (*parents, key) = edit

    def change(node):
        for parent in parents:
            node = node[parent]
        node[key] = copy.copy(value)

    folder = tmp_path_factory.getbasetemp()
    try:
        crossckpt.convert(rewritten(source, folder / "edited.zip", change), folder / "edited.crossckpt", force=True)
    except crossckpt.CrossckptError as error:
        assert "edited.zip" in str(error)
    else:
        assert crossckpt.load(folder / "edited.crossckpt").network
