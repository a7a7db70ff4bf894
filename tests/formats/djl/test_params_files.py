"""Reading a .params with nothing beside it."""

import json
import shutil
import struct
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossckpt
from crossckpt.core.errors import UnreadableError
from crossckpt.formats.djl.stream import Cursor, encode_text
from tests.formats.djl.saved_runs import DJL, STUB, XOR, findings_of

SINGLE_FILES = [case for case in json.loads((DJL / "cases/cases.json").read_text()) if case["parsed_to_last_byte"]]
VALUES = np.arange(6, dtype="<f4")


def text(word):
    return struct.pack(">H", len(word)) + word.encode()


def shape(*sizes):
    return struct.pack(f">i{len(sizes)}qi", len(sizes), *sizes, len(sizes)) + b"\0?" * len(sizes)


def shapes(*sizes):
    return struct.pack(">i", 1) + shape(*sizes)


def parameter(name, *sizes, encoding=3, order=b"<"):
    head = [b"", text("NDAR") + struct.pack(">i", 1), *(text("NDAR") + struct.pack(">iB", v, 0) for v in (2, 3))]
    data = VALUES.astype(order.decode() + "f4").tobytes()
    array = text("DENSE") + text("FLOAT32") + shape(*sizes) + order * (encoding == 3) + struct.pack(">i", 24) + data
    return b"\0P\1" + text(name) + head[encoding] + array


def model(*records):
    return b"DJL@\0\0\0\1" + text("m") + text("FLOAT32") + bytes(8) + b"".join(records)


def sizes(*numbers):
    return struct.pack(f">{len(numbers)}q", *numbers)


WEIGHT, KERNEL, TABLE = parameter("weight", 2, 3), parameter("weight", 2, 1, 3), parameter("embedding", 2, 3)
STATISTICS = parameter("runningMean", 6) + parameter("runningVar", 6)
WORDS = text("FLOAT32") + struct.pack(">ii", 1, 2) + b"ab" + bytes(4)
LINEAR = b"\4" + sizes(2, 3) + shape(1)
#: Forms that no file at hand has, as DJL's source writes them.
RECORDS = {
    "Linear 1": ("Linear", b"\1" + shape(3) + shape(1) + parameter("weight", 2, 3, encoding=0)),
    "Linear 2": ("Linear", b"\2\0" + sizes(3) + shape(1) + parameter("weight", 2, 3, encoding=1)),
    "Linear 3": ("Linear", b"\3" + sizes(2) + b"\0" + sizes(3) + shape(1) + parameter("weight", 2, 3, encoding=2)),
    "big-endian": ("Linear", LINEAR + parameter("weight", 2, 3, order=b">")),
    "LinearCollection": ("LinearCollection", b"\1" + sizes(2, 3) + shape(1) + WEIGHT),
    "Conv 1": ("Conv1d", b"\1" + KERNEL),
    "Conv 2": ("Conv1d", b"\2" + shapes(1, 1, 5) + KERNEL),
    "BatchNorm 1": ("BatchNorm", b"\1" + sizes(6) + STATISTICS),
    "Embedding 1": ("Embedding", b"\1" + TABLE),
    "Embedding 2": ("Embedding", b"\2" + shapes(1, 4) + TABLE),
    "Embedding 3": ("Embedding", b"\3" + shapes(1, 4) + b"\0\0" + WORDS + TABLE),
    "Embedding 4": ("Embedding", b"\4" + shapes(1, 4) + b"\0" + WORDS + TABLE),
    "Embedding 5": ("Embedding", b"\5" + shapes(1, 4) + b"\0" + text("FLOAT32") + TABLE),
    "symbol": ("MxSymbolBlock", b"\3\0\0\0\2{}\0\0\0\1" + text("data") + b"\0N" + parameter("fc_weight", 2, 3)),
    "user's block": ("Custom", b"\x2a" + shapes(1, 3) + parameter("scale", 6)),
    "user's metadata": ("Custom", b"\7my own settings" + parameter("scale", 6)),
}


def assert_survives_a_bundle(source, folder):
    crossckpt.convert(source, folder / "copy.crossckpt")
    result = crossckpt.convert(folder / "copy.crossckpt", folder / "renamed-0009.params")
    assert [path.read_bytes() for path in result.files] == [source.read_bytes()]


@pytest.mark.parametrize("case", SINGLE_FILES, ids=lambda case: case["file"])
def test_a_file_lists_its_tensors_and_comes_back_from_a_bundle_byte_for_byte(case, tmp_path, cli):
    listed = cli("inspect", DJL / "cases" / case["file"], "--json").json
    assert [each["shape"] for each in listed["tensors"]] == case["tensors"]
    assert [each["trainable"] for each in listed["tensors"]] == ["running" not in name for name in case["tensor_names"]]
    assert_survives_a_bundle(DJL / "cases" / case["file"], tmp_path)


@pytest.mark.parametrize("name", RECORDS)
def test_older_and_rarer_records_are_read(name, tmp_path, cli):
    kind, record = RECORDS[name]
    (path := tmp_path / "m-0000.params").write_bytes(model(b"\1", record))
    assert cli("inspect", path, "--json").json["blocks"][-1]["kind"] == kind
    checkpoint = crossckpt.load(path)
    assert {tensor.numpy().tobytes() for tensor in checkpoint.tensors.values()} == {VALUES.tobytes()}
    assert findings_of(checkpoint) == [("assumed", path.name)] * (name == "user's metadata")
    assert_survives_a_bundle(path, tmp_path)


def test_inspect_shows_the_blocks_and_a_guess_that_is_marked_as_one(cli):
    shown = cli("inspect", XOR).stdout
    assert "xorModel" in shown
    assert "2      Linear      [1, 2]             02Linear.weight, 02Linear.bias" in shown
    assert "--arch mlp:2,10,10,10,1 (a guess). The file cannot tell the activations" in shown


def test_the_guessed_yaml_is_ready_to_use(tmp_path, cli):
    source = shutil.copy(DJL / "conv1d/model-0000.params", tmp_path)
    refusal = cli("convert", source, tmp_path / "m.onnx")
    assert refusal.code == 2
    (tmp_path / "net.yaml").write_text(yaml := refusal.stderr.split("\n\n")[1])
    assert ["guess" in line for line in yaml.strip().splitlines()[2:]] == [True, True, True, False, False]
    assert cli("convert", source, tmp_path / "m.onnx", "--arch", tmp_path / "net.yaml").code == 0


@pytest.mark.parametrize("given_path", ["", "xorModel2", "xorModel2-0000.params"])
def test_the_stub_of_a_failed_save_gets_cause_cure_and_the_last_good_file(given_path, tmp_path, cli):
    for source in (XOR, STUB):
        shutil.copy(source, tmp_path)
    outcome = cli("convert", tmp_path / given_path, tmp_path / "out.crossckpt")
    assert outcome.code == 3
    for part in (
        "key value size mismatch",
        "trainer.initialize",
        f"last good file in that folder is {tmp_path / XOR.name}",
    ):
        assert part in outcome.stderr
    assert not (tmp_path / "out.crossckpt").exists()


def test_a_stub_with_the_highest_number_is_not_skipped_silently(tmp_path, cli):
    for number, source in enumerate([XOR, XOR, STUB, STUB]):
        shutil.copy(source, tmp_path / f"m-000{number}.params")
    outcome = cli("inspect", tmp_path)
    assert outcome.code == 3
    assert f"{tmp_path}/m-0003.params holds no weights" in outcome.stderr
    assert f"is {tmp_path}/m-0001.params" in outcome.stderr


def test_a_folder_stands_for_its_highest_four_digit_number(tmp_path, cli):
    (folder := tmp_path / "outer/models").mkdir(parents=True)
    for name, source in [("m-0002", "lin"), ("m-0010", "xorModel"), ("m-10000", "gru")]:
        shutil.copy(DJL / f"cases/{source}-0000.params", folder / f"{name}.params")
    for path in (folder, folder.parent, folder / "m"):
        assert len(crossckpt.load(path).tensors) == 8
    assert findings_of(crossckpt.load(folder)) == [("assumed", "m-0010.params")]
    shutil.copy(XOR, folder)
    outcome = cli("inspect", folder)
    assert (outcome.code, "found m, xorModel" in outcome.stderr) == (2, True)


def test_a_cut_file_is_refused_unless_the_cut_falls_between_records(tmp_path):
    whole, path, counts = XOR.read_bytes(), tmp_path / "cut.params", []
    for length in range(4, len(whole)):
        path.write_bytes(whole[:length])
        try:
            counts.append(len(crossckpt.load(path).tensors))
        except UnreadableError as error:
            assert str(path) in str(error)
    # After each of 7 tensors, and after each of 3 activations.
    assert counts == [1, 2, 2, 3, 4, 4, 5, 6, 6, 7]


@given(st.integers(0, 1791), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_loses_no_tensor(tmp_path_factory, position, change):
    content = bytearray((DJL / "cases/cnn-0000.params").read_bytes())
    content[position] ^= change
    (path := tmp_path_factory.mktemp("flip") / "m.params").write_bytes(content)
    try:
        assert sum(tensor.numpy().size for tensor in crossckpt.load(path).tensors.values()) == 118
    except UnreadableError as error:
        assert str(path) in str(error)


def test_a_huge_claimed_size_is_refused_before_anything_is_allocated(tmp_path):
    claim = parameter("weight", 2**14, 2**14).replace(struct.pack(">i", 24), struct.pack(">i", 2**30))
    (path := tmp_path / "m.params").write_bytes(model(LINEAR, claim))
    with pytest.raises(UnreadableError, match="expected 1073741824 bytes of values for 'weight', found the end"):
        crossckpt.load(path)


def test_thousands_of_ambiguous_records_neither_recurse_nor_take_long(tmp_path):
    (path := tmp_path / "m.params").write_bytes(model((b"\3" + shapes(1, 3) + b"\1") * 5000, LINEAR, WEIGHT))
    start = time.process_time()
    assert len(crossckpt.load(path).origin.settings["blocks"]) == 5001
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UnreadableError):
        crossckpt.load(path)
    assert time.process_time() - start < 10


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (model(b"\1" + sizes(4) + b"PK\3\4", LINEAR, WEIGHT), 4, "TorchScript"),
        (b"\0\0\0\1" + WEIGHT[11:], 3, "NDList"),
        (b"version https://git-lfs.github.com/spec/v1\n", 3, "Git LFS"),
    ],
)
def test_other_things_called_params_are_named(content, code, words, tmp_path, cli):
    (tmp_path / "m.params").write_bytes(content)
    outcome = cli("inspect", tmp_path / "m.params")
    assert (outcome.code, words in outcome.stderr) == (code, True)


@pytest.mark.parametrize("names", [["arg:fc_weight", "aux:bn_moving_var"], ["fc_weight", "bn_moving_var"]])
def test_an_mxnet_list_is_read_by_name(names, tmp_path, cli):
    array = struct.pack("<IiI2q3i", 0xF993FAC9, 0, 2, 2, 3, 1, 0, 0) + VALUES.tobytes()
    labels = b"".join(struct.pack("<Q", len(name)) + name.encode() for name in names)
    (path := tmp_path / "m-0001.params").write_bytes(
        struct.pack("<3Q", 0x112, 0, 2) + 2 * array + struct.pack("<Q", 2) + labels
    )
    checkpoint = crossckpt.load(path)
    assert (checkpoint.trainable, checkpoint.buffers) == (("fc_weight",), {"bn_moving_var"})
    np.testing.assert_array_equal(checkpoint.tensors["fc_weight"].numpy(), VALUES.reshape(2, 3))
    assert "MXNet" in cli("inspect", path).stdout
    assert_survives_a_bundle(path, tmp_path)
    path.write_bytes(path.read_bytes()[:-3])
    assert cli("inspect", path).code == 3


def test_text_is_java_s_modified_utf_8():
    encoded = b"\0\x0a\xc0\x80\xc3\xa9\xed\xa0\xbd\xed\xb8\x80"
    assert encode_text("\0é😀") == encoded
    assert Cursor(encoded).text("text") == "\0é😀"


def test_the_helper_command_prints_the_source(cli):
    source = cli("djl-helper", "--package", "com.example").stdout
    assert "package com.example;" in source
    assert "public final class CrossCkpt" in source
    assert cli("djl-helper", "--package", "a;b").code == 2
