import argparse
import collections
import contextlib
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import crossckpt
from crossckpt.core.errors import CrossckptError, UnreadableError, UnsupportedError
from crossckpt.core.tensor import raw_bytes
from tests.formats.pytorch.torch_runs import batches, findings_of, save, train

DTYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
UNSIGNED = ["uint16", "uint32", "uint64"]
CONTAINERS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}, "protocol 4": {"pickle_protocol": 4}}


def as_bytes(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def rewritten(source, target, change=lambda name, content: content, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_dtype_and_view_goes_there_and_back_bit_for_bit(tmp_path, container):
    base = torch.rand(4, 6) * 50
    saved = {dtype: base.to(getattr(torch, dtype)) for dtype in DTYPES + UNSIGNED}
    saved |= {"transposed": base.T, "window": base[1:3, ::2], "scalar": base[2, 3], "empty": base[:0]}
    saved |= {"expanded": base[0].expand(3, 6), "parameter": nn.Parameter(base + 1)}
    torch.save(saved, tmp_path / "in.pt", **CONTAINERS[container])
    checkpoint = crossckpt.load(tmp_path / "in.pt")
    crossckpt.save(checkpoint, tmp_path / "out.pt")
    back = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)["model"]
    assert list(checkpoint.tensors) == list(back) == list(saved)
    for name, tensor in saved.items():
        assert (back[name].dtype, back[name].shape) == (tensor.dtype, tensor.shape)
        assert bytes(raw_bytes(checkpoint.tensors[name].numpy())) == as_bytes(back[name]) == as_bytes(tensor.detach())


def test_tied_tensors_are_aliases_and_stay_tied(tmp_path):
    table = torch.randn(4, 3)
    torch.save({"a": table, "rows": table[:2], "b": table, "copy": table.clone()}, tmp_path / "in.pt")
    assert crossckpt.load(tmp_path / "in.pt").aliases == {"b": "a"}
    crossckpt.convert(tmp_path / "in.pt", tmp_path / "out.pt")
    back = torch.load(tmp_path / "out.pt")["model"]
    assert back["a"].data_ptr() == back["b"].data_ptr() != back["copy"].data_ptr()


def test_a_recompressed_or_big_endian_zip_is_read(tmp_path):
    values = torch.randn(2, 3)
    torch.save({"w": values}, tmp_path / "in.pt")

    def swapped(name, content):
        if "/data/" in name:
            return np.frombuffer(content, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("byteorder") else content

    path = rewritten(tmp_path / "in.pt", tmp_path / "big.pt", swapped, zipfile.ZIP_DEFLATED)
    assert np.array_equal(crossckpt.load(path).tensors["w"].numpy(), values)


@pytest.mark.parametrize("container", CONTAINERS)
def test_nothing_in_the_file_runs_and_what_is_skipped_is_reported(tmp_path, container):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    loop = []
    loop.append(loop)
    extras = {"hook": MakesFolder(), "args": argparse.Namespace(a={1, 2}), "loop": loop, "rng": np.arange(3)}
    extras["log"] = collections.defaultdict(list, {(1, 2): collections.deque([3])})
    saved = {"net": {"w": torch.ones(2)}, "epoch": np.int64(4), "global_step": torch.tensor(9), **extras}
    torch.save(saved, tmp_path / "in.pt", **CONTAINERS[container])
    checkpoint = crossckpt.load(tmp_path / "in.pt")
    assert (list(checkpoint.tensors), checkpoint.epoch, checkpoint.iteration) == (["w"], 4, 9)
    assert findings_of(checkpoint) == [("dropped", "hook, args, loop, rng, log")]
    assert ".mkdir, argparse.Namespace" in checkpoint.findings[0].detail
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("saved", "found"),
    [
        (argparse.Namespace(), "a pickled argparse.Namespace"),
        ({"model": argparse.Namespace(), "loss": torch.ones(())}, "model: a pickled"),
        (torch.ones(2), "a tensor"),
        ({"w": torch.ones(2, dtype=torch.complex64)}, "Complex"),
        ({"w": torch.eye(2).to_sparse()}, "sparse"),
    ],
)
def test_a_sound_file_without_a_usable_state_dict_says_what_it_holds(tmp_path, saved, found):
    torch.save(saved, tmp_path / "in.pt")
    with pytest.raises(UnsupportedError, match=f"in.pt: expected .* found .*{found}"):
        crossckpt.load(tmp_path / "in.pt")


@pytest.mark.parametrize(
    ("shape", "strides", "message"),
    [((3, 7), (8, 1), "expected 23 elements"), ((3, 7), (-7, 1), "strides"), ((1 << 30, 7), (0, 1), "about its 21")],
)
def test_a_view_must_fit_its_storage(tmp_path, shape, strides, message):
    def opcodes(*pairs):
        return b"".join(pickle.dumps(pair, 2)[2:-3] + b"q" + bytes([slot]) for slot, pair in enumerate(pairs, 8))

    def change(name, content):
        if not name.endswith("data.pkl"):
            return content
        assert opcodes((3, 7), (7, 1)) in content
        return content.replace(opcodes((3, 7), (7, 1)), opcodes(shape, strides))

    torch.save({"w": torch.ones(3, 7)}, tmp_path / "in.pt")
    with pytest.raises(UnreadableError, match=message):
        crossckpt.load(rewritten(tmp_path / "in.pt", tmp_path / "bad.pt", change))


def test_a_flipped_bit_in_a_tensor_stops_the_conversion(tmp_path):
    values = torch.randn(50)
    torch.save({"w": values}, tmp_path / "in.pt")
    content = bytearray((tmp_path / "in.pt").read_bytes())
    content[content.index(as_bytes(values)) + 9] ^= 1
    (tmp_path / "in.pt").write_bytes(content)
    with pytest.raises(UnreadableError, match="checksum"):
        crossckpt.convert(tmp_path / "in.pt", tmp_path / "out.pt")
    assert not (tmp_path / "out.pt").exists()


@pytest.fixture(scope="module")
def sound_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, batches(2, (3,), (2,)))
    (folder / "net.py").write_text("from torch import nn\nnet = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))")
    crossckpt.convert(save(folder / "zip", model, optimizer), folder / "m.pt", arch=f"{folder}/net.py:net", loss="mse")
    # The legacy container has no checksum, so damage reaches every later stage.
    torch.save(torch.load(folder / "m.pt"), folder / "legacy", **CONTAINERS["legacy"])
    return folder


@pytest.mark.parametrize("name", ["zip", "legacy"])
def test_a_file_cut_short_anywhere_is_unreadable(sound_files, tmp_path, name):
    content = (sound_files / name).read_bytes()
    for size in range(0, len(content), 97):
        (tmp_path / "cut.pt").write_bytes(content[:size])
        with pytest.raises(UnreadableError, match=r"cut\.pt: expected"):
            crossckpt.load(tmp_path / "cut.pt")


@pytest.mark.parametrize("name", ["zip", "legacy"])
@given(changes=st.lists(st.tuples(st.integers(0, 1 << 16), st.integers(1, 255)), min_size=1, max_size=3))
def test_damage_never_gives_a_traceback(sound_files, name, changes):
    content = bytearray((sound_files / name).read_bytes())
    for position, mask in changes:
        content[position % len(content)] ^= mask
    (sound_files / "bad.pt").write_bytes(content)
    with contextlib.suppress(CrossckptError):
        crossckpt.convert(sound_files / "bad.pt", sound_files / "out.pt", force=True)


def test_a_description_that_is_newer_damaged_or_outdated_is_not_used(sound_files, tmp_path):
    def load(**changes):
        torch.save(saved | changes, tmp_path / "m.pt")
        return crossckpt.load(tmp_path / "m.pt")

    saved = torch.load(sound_files / "m.pt")
    with pytest.raises(UnsupportedError, match="Upgrade"):
        load(crossckpt={"version": 2})
    with pytest.raises(UnreadableError, match="damaged"):
        load(crossckpt=saved["crossckpt"] | {"description": []})
    other = load(model=nn.Linear(4, 2).state_dict(), optimizer=None)
    assert (other.network, findings_of(other)) == (None, [("dropped", "crossckpt")])
