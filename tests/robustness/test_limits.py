"""Files that ask for too much, or name what is outside them; and large ones that must work."""

import json
import os
import re
import shutil
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import crossckpt
from crossckpt import UnreadableError
from crossckpt.containers.zips import require_sound_directory
from crossckpt.core import limits
from crossckpt.core.files import map_file
from tests.robustness.test_wrong_files import BUNDLE, DL4J, entries_of, zipped
from tests.support import FIXTURES, ROOT

TORCH = FIXTURES / "pytorch/version-1/m.pt"
DEEP = "[" * 900 + "]" * 900
_DIRECTORY_ENTRY = b"PK\1\2"


def safetensors_file(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/limits.md").read_text()
    stated = {int(each.replace(",", "")) for each in re.findall(r"\| ([0-9,]+)\b", page)}
    stated |= {int(each) << 20 for each in re.findall(r"\| ([0-9]+) MiB", page)}
    stated |= {2 ** int(each) for each in re.findall(r"\| 2\^([0-9]+)", page)}
    assert {value for name, value in vars(limits).items() if name.startswith("MOST_")} <= stated


@given(st.text('[]{}"\\a'), st.integers(-1, 1))
def test_nesting_is_counted_outside_strings(text, excess):
    value = text
    for level in range(limits.MOST_JSON_DEPTH + excess):
        value = [text, value] if level % 2 else {text: value}
    content = json.dumps(value).encode()
    if excess > 0:
        with pytest.raises(UnreadableError, match="levels of nesting"):
            limits.json_within_limits("m.json", content)
    else:
        assert limits.json_within_limits("m.json", content) == content


def test_deep_json_is_refused_wherever_it_is(tmp_path):
    entries = entries_of(DL4J)
    entries["configuration.json"] = f'{{"deep": {DEEP},'.encode() + entries["configuration.json"].lstrip()[1:]
    (tmp_path / "m.zip").write_bytes(zipped(entries))
    shutil.copytree(BUNDLE, tmp_path / "m.crossckpt")
    (tmp_path / "m.crossckpt/manifest.json").write_text(DEEP)
    shutil.copy(FIXTURES / "djl/sgd/model-0000.params", tmp_path / "m.params")
    metadata = {"format": "crossckpt-djl-sidecar", "version": "1", "description": DEEP}
    safetensors_file(tmp_path / "m.sidecar.safetensors", {"__metadata__": metadata})
    (tmp_path / "model.safetensors.index.json").write_text(f'{{"weight_map": {DEEP}}}')
    for name in ("m.zip", "m.crossckpt", "m.params", "model.safetensors.index.json"):
        with pytest.raises(UnreadableError, match="levels of nesting"):
            crossckpt.load(tmp_path / name)


@pytest.mark.parametrize(("shape", "size", "said"), [([1] * 70, 4, "axes"), ([0, 2**62], 0, "elements")])
def test_a_shape_that_no_array_can_have_is_refused(shape, size, said, tmp_path):
    header = {"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}
    with pytest.raises(UnreadableError, match=said):
        crossckpt.load(safetensors_file(tmp_path / "m.safetensors", header, bytes(size)))


@pytest.mark.parametrize("kind", ["dl4j", "pytorch", "bundle"])
@pytest.mark.parametrize(
    ("offset", "value", "said"),
    [(20, b"\xff\xff\xff\x7f", "to end at byte"), (24, b"\xff\xff\xff\x7f", "to unpack to"), (46, b"X", "at byte")],
    ids=["packed size", "size", "name"],
)
def test_a_zip_directory_is_held_against_the_file(kind, offset, value, said, tmp_path):
    content = bytearray(zipped(entries_of({"dl4j": DL4J, "pytorch": TORCH, "bundle": BUNDLE}[kind])))
    at = content.rindex(_DIRECTORY_ENTRY) + offset
    content[at : at + len(value)] = value
    (tmp_path / "m.zip").write_bytes(content)
    with pytest.raises(UnreadableError, match=said):
        crossckpt.load(tmp_path / "m.zip", source_format=kind)


def test_no_changed_byte_of_a_directory_hides_the_optimizer(tmp_path):
    sound = DL4J.read_bytes()
    for at in range(sound.index(_DIRECTORY_ENTRY), len(sound)):
        (path := tmp_path / f"{at}.zip").write_bytes(sound[:at] + bytes([sound[at] ^ 0x40]) + sound[at + 1 :])
        try:
            checkpoint = crossckpt.load(path)
        except UnreadableError:
            continue
        assert checkpoint.slots, at


def test_zeros_and_many_entries_are_within_the_limits(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("zeros", bytes(32 << 20), zipfile.ZIP_DEFLATED, 9)
        for number in range(0x10001):
            archive.writestr(str(number), b"")
    with zipfile.ZipFile(tmp_path / "m.zip") as archive:
        assert archive.getinfo("zeros").compress_size < (32 << 20) / 1000
        require_sound_directory(archive, map_file(tmp_path / "m.zip"))


def test_a_zip_whose_entries_lie_past_4_gb_is_read(tmp_path):
    with (tmp_path / "m.zip").open("wb") as stream:
        stream.write(b"PK")
        stream.seek(5 << 30)  # A hole, which takes no room.
        with zipfile.ZipFile(stream, "w") as archive:
            for entry in entries_of(DL4J).items():
                archive.writestr(*entry)
    assert crossckpt.load(tmp_path / "m.zip").slots.keys() == crossckpt.load(DL4J).slots.keys()


def test_a_tensor_of_12_gb_is_read(tmp_path):
    header = {"w": {"dtype": "F32", "shape": [3, 1 << 30], "data_offsets": [0, 12 << 30]}}
    path = safetensors_file(tmp_path / "m.safetensors", header)
    os.truncate(path, path.stat().st_size + (12 << 30))
    assert crossckpt.load(path).tensors["w"].numpy()[-1, -1] == 0


def test_a_zip_entry_is_never_written_outside(tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "a/b"))
    entries = {f"../{name}": content for name, content in entries_of(BUNDLE).items()}
    (tmp_path / "m.zip").write_bytes(zipped(entries | {"../../x": b"0", str(tmp_path / "y"): b"0"}))
    assert crossckpt.load(tmp_path / "m.zip").tensors.keys() == crossckpt.load(BUNDLE).tensors.keys()
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["a", "b", "m.zip"]


@pytest.mark.parametrize("name", ["weights.safetensors", "model.onnx"])
def test_a_link_cannot_lead_out_of_a_bundle(name, tmp_path):
    bundle = shutil.copytree(BUNDLE, tmp_path / "m.crossckpt")
    (bundle / name).rename(tmp_path / name)
    (bundle / name).symlink_to(tmp_path / name)
    with pytest.raises(UnreadableError, match="leads outside"):
        crossckpt.load(bundle)


def sharded(folder, shard):
    folder.mkdir()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    return folder


@pytest.mark.parametrize(
    "shard", ["../other.safetensors", "{}/other.safetensors", "link.safetensors", "up/other.safetensors"]
)
def test_a_shard_cannot_be_outside_its_folder(shard, tmp_path):
    save_file({"w": np.ones(2, np.float32)}, tmp_path / "other.safetensors")
    folder = sharded(tmp_path / "m", shard.format(tmp_path))
    (folder / "link.safetensors").symlink_to(tmp_path / "other.safetensors")
    (folder / "up").symlink_to(tmp_path)
    with pytest.raises(UnreadableError, match="leads outside"):
        crossckpt.load(folder)


def test_the_links_of_the_hugging_face_cache_are_followed(tmp_path):
    shards = sharded(tmp_path / "shards", "one.safetensors")
    save_file({"w": np.ones(2, np.float32)}, shards / "one.safetensors")
    (tmp_path / "blobs").mkdir()
    for folder in (shards, shutil.copytree(BUNDLE, tmp_path / "bundle")):
        names = crossckpt.load(folder).tensors.keys()
        for file in list(folder.iterdir()):
            file.symlink_to(file.rename(tmp_path / "blobs" / file.name.encode().hex()))
        assert crossckpt.load(folder).tensors.keys() == names


def test_backbones_cannot_multiply_without_bound(tmp_path):
    for level in range(15):
        (tmp_path / f"{level}.ini").write_text("".join(f"[{name}]\nbackbone = {level + 1}.ini\n" for name in "abcd"))
    (tmp_path / "15.ini").write_text("[fc]\ntype = fully_connected\n")
    (tmp_path / "0.bin").write_bytes(b"\1" * 4)
    with pytest.raises(UnreadableError, match="included files"):
        crossckpt.load(tmp_path / "0.bin")


def test_a_header_of_many_megabytes_is_read(tmp_path):
    entries = {
        f"model.layers.{n}.mlp.experts.down_proj.weight": {
            "dtype": "F32",
            "shape": [1],
            "data_offsets": [4 * n, 4 * n + 4],
        }
        for n in range(50_000)
    }
    path = safetensors_file(tmp_path / "m.safetensors", entries, bytes(200_000))
    assert len(crossckpt.load(path).tensors) == 50_000


@pytest.mark.parametrize("target", ["m.crossckpt", "m.pt", "m.zip", "m-0000.params", "m.bin", "m.onnx"])
def test_a_thousand_layers_go_there_and_back(target, tmp_path):
    draw = np.random.default_rng(0)
    shapes = {"weight": (2, 2), "bias": (2,)}
    weights = {f"dense{n + 1}.{role}": draw.random(shapes[role], np.float32) / 2 for n in range(500) for role in shapes}
    save_file(weights, tmp_path / "w.safetensors")
    (tmp_path / "net.yaml").write_text("input: [2]\nlayers:\n" + "  - dense: 2\n  - relu\n" * 500)
    crossckpt.convert(tmp_path / "w.safetensors", tmp_path / target, arch=str(tmp_path / "net.yaml"), loss="mse")
    back = crossckpt.load(tmp_path / target)
    names = list(back.network.tensor_specs())
    assert len(names) == 1000
    assert np.array_equal(back.tensors[names[-2]].numpy(), weights["dense500.weight"])
