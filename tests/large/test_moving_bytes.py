"""The paths that only large checkpoints take, on small ones."""

import io
import subprocess
import sys
import threading
import tracemalloc
import zipfile

import numpy as np
import pytest

import crossckpt
from crossckpt.cli import progress, run
from crossckpt.containers import safetensors
from crossckpt.containers.unpacking import unpacked
from crossckpt.core import meter, spool
from crossckpt.core.layout import Layout
from crossckpt.core.tensor import Tensor, numpy_dtype, row_major
from crossckpt.core.workers import WORKERS, share_out
from tests.builders import values
from tools.benchmark.conversion_scale import synthetic_run

TARGETS = ["m.crossckpt", "m.pt", "m.zip", "m-0001.params", "m.bin"]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(safetensors, "WORTH_THREADS", 0)
    monkeypatch.setattr(safetensors, "WORKERS", 4)
    monkeypatch.setattr(spool, "LARGEST_IN_MEMORY", 0)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8", ">f2", "i1", "bfloat16"])
@pytest.mark.parametrize("shape", [(131, 2100), (1025, 1, 257), (128, 128), (3, 500)])
def test_a_tiled_copy_has_the_bits_of_numpys_own(shape, dtype):
    kind = numpy_dtype(dtype)
    content = np.random.default_rng(0).bytes(np.prod(shape) * kind.itemsize + 1)
    transposed = np.frombuffer(content, kind, offset=1).reshape(shape).T  # Not aligned, and with NaNs of all kinds.
    for view in (transposed, transposed[1:, ..., ::2], transposed[::-1]):
        found, expected = row_major(view), view.astype(kind.newbyteorder("="), order="C")
        assert (found.shape, found.dtype, found.flags.c_contiguous) == (expected.shape, expected.dtype, True)
        assert found.tobytes() == expected.tobytes()


def test_a_layout_reshapes_a_large_transposed_matrix_in_its_new_order():
    stored = np.arange(200 * 400, dtype=">f4")
    layout = Layout.stored(200, 400).transpose(1, 0).reorder_gates(1, 0).transpose(1, 0).reshape(100, 800)
    decoded = layout.decode(Tensor.of(stored))
    assert np.array_equal(decoded.numpy(), np.roll(stored.reshape(200, 400), 200, axis=1).reshape(100, 800))
    assert np.array_equal(layout.encode(decoded).numpy().ravel(), stored)


@pytest.mark.parametrize("name", TARGETS)
def test_threads_and_spools_change_no_byte(name, tmp_path, request):
    def there_and_back(folder):
        crossckpt.save(synthetic_run(8, 6), folder / name)
        crossckpt.convert(folder / name, folder / "back.crossckpt")
        return files_of(folder / "back.crossckpt")

    expected = there_and_back(tmp_path / "plain")
    request.getfixturevalue("as_if_large")
    assert there_and_back(tmp_path / "large") == expected


def test_warnings_keep_the_order_of_the_tensors_and_see_the_last_value(tmp_path, as_if_large):
    source = synthetic_run(512, 2)
    for name in ("dense2.bias", "dense1.weight"):
        array = source.tensors[name].numpy().copy()
        array.flat[-1] = np.inf
        source.tensors[name] = Tensor.of(array)
    source.slots["dense1.bias"]["first_moment"] = Tensor.of(np.full(2048, np.nan, np.float32))
    warnings = crossckpt.save(source, tmp_path / "m.crossckpt").warnings
    assert [each.split()[0] for each in warnings] == ["dense1.weight", "dense2.bias", "dense1.bias/first_moment"]


@pytest.mark.parametrize(("name", "victim"), [("m.zip", ""), ("m.pt", ""), ("m.crossckpt", "optimizer.safetensors")])
def test_damage_that_a_worker_finds_leaves_no_output(name, victim, tmp_path, as_if_large):
    crossckpt.save(synthetic_run(64, 2), tmp_path / "in" / name)
    content = bytearray((tmp_path / "in" / name / victim).read_bytes())
    content[len(content) * 3 // 4] ^= 1
    (tmp_path / "in" / name / victim).write_bytes(content)
    with pytest.raises(crossckpt.UnreadableError, match="damaged"):
        crossckpt.convert(tmp_path / "in" / name, tmp_path / "out.crossckpt")
    assert [each.name for each in tmp_path.iterdir()] == ["in"]


def test_each_queue_is_started_at_once_and_a_failure_stops_the_rest():
    together, done = threading.Barrier(2, timeout=60), []
    share_out([[together.wait, lambda: done.append(1)], [together.wait]], workers=2)
    with pytest.raises(ZeroDivisionError):
        share_out([[lambda: 1 / 0, lambda: done.append(2)], [lambda: done.append(3)]], workers=1)
    assert done == [1]


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED, zipfile.ZIP_BZIP2])
@pytest.mark.parametrize("zeros", [0, 1 << 20, (5 << 20) + 3])
def test_an_entry_unpacks_in_bounded_pieces_and_is_checked(method, zeros):
    content, stream = np.random.default_rng(0).bytes(1 << 20) + bytes(zeros), io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        archive.writestr("entry", content)
    archive = zipfile.ZipFile(stream)
    entry = archive.getinfo("entry")
    pieces = list(unpacked(archive, stream.getvalue(), entry))
    assert b"".join(pieces) == content
    assert max(map(len, pieces)) <= 1 << 20
    for field in ("CRC", "file_size", "compress_size"):
        setattr(entry, field, getattr(entry, field) - 1000)
        with pytest.raises((zipfile.BadZipFile, EOFError)):
            list(unpacked(archive, stream.getvalue(), entry))
        setattr(entry, field, getattr(entry, field) + 1000)


@pytest.mark.parametrize("name", TARGETS)
def test_memory_follows_the_largest_tensor_and_not_the_model(name, tmp_path):
    crossckpt.save(synthetic_run(4, 2), tmp_path / "imports" / name)
    crossckpt.convert(tmp_path / "imports" / name, tmp_path / "imports" / "back.crossckpt")
    largest = 4 << 20
    source = synthetic_run(512, 4 * WORKERS + 2)
    tracemalloc.start()
    try:
        crossckpt.save(source, tmp_path / name)
        crossckpt.convert(tmp_path / name, tmp_path / "back.crossckpt")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * WORKERS * largest + (4 << 20)


def test_weights_that_are_needed_together_are_mapped_and_right(tmp_path, as_if_large):
    source = synthetic_run(3, 3)
    crossckpt.save(source, tmp_path / "m.crossckpt")
    tensors = {**source.tensors, "dense2.bias": crossckpt.load(tmp_path / "m.crossckpt").tensors["dense2.bias"]}
    arrays = spool.all_at_once(tensors)
    assert set(arrays) == set(tensors)
    assert all(np.array_equal(array, values(source)[name]) for name, array in arrays.items())


def test_a_spool_without_room_says_what_to_do(tmp_path, as_if_large, monkeypatch):
    crossckpt.save(synthetic_run(4, 2), tmp_path / "m.zip")
    monkeypatch.setattr(spool, "_folder", lambda: str(tmp_path / "missing"))
    with pytest.raises(crossckpt.MachineError, match=r"unpack .*m\.zip into a temporary file.*set TMPDIR"):
        crossckpt.convert(tmp_path / "m.zip", tmp_path / "m.crossckpt")


@pytest.mark.parametrize("name", [*TARGETS, "m.safetensors", "m.onnx"])
def test_progress_rises_to_its_total(name, tmp_path, as_if_large):
    crossckpt.save(synthetic_run(4, 3), tmp_path / "source.zip")
    heard = {}
    with meter.listening(lambda title, *counts: heard.setdefault(title, []).append(counts)):
        crossckpt.convert(tmp_path / "source.zip", tmp_path / name)
    assert {"writing", "unpacking coefficients.bin"} <= set(heard)
    for counts in heard.values():
        assert counts == sorted(counts)
        assert counts[-1][0] == counts[-1][1]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_goes_only_to_a_terminal_and_never_to_stdout(is_terminal, tmp_path, capsys, monkeypatch):
    crossckpt.save(synthetic_run(256, 2), tmp_path / "m.pt")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert run(["convert", str(tmp_path / "m.pt"), str(tmp_path / "m.crossckpt"), "--json"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("{") and "\r" not in out
    assert (" of 6.3 MB" in err and err.endswith(" \r")) if is_terminal else err == ""


def test_onnx_messages_are_the_packages_own_though_loaded_before_it():
    script = """
import sys, numpy as np
from crossckpt.graph import protos
assert "onnx" not in sys.modules and "ml_dtypes" not in sys.modules
import onnx
from onnx import helper, numpy_helper
assert protos.messages.ModelProto is onnx.ModelProto is onnx.onnx_ml_pb2.ModelProto

def same(ours, theirs):
    assert ours.SerializeToString() == theirs.SerializeToString(), (ours, theirs)

for array in [np.array(2.5, "f4"), np.arange(6).reshape(2, 3).T, np.zeros(0, "f8"), np.array([True]), np.ones(2, "f2")]:
    same(protos.from_array(array), numpy_helper.from_array(array))
for shape in [(), (0,), ("batch", None, 3)]:
    same(protos.make_tensor_value_info("x", 1, shape), helper.make_tensor_value_info("x", 1, shape))
attributes = dict(
    zero=0, flag=True, wide=np.int64(3), real=0.0, text="", ints=(0, np.int64(-1)), absent=None, floats=[0.5, 1],
    tensor=protos.from_array(np.ones(1)), body=onnx.GraphProto(name="g"), texts=["a"], array=np.arange(2),
)
ends = "Op", ["a", ""], ["b"], "n"
same(protos.make_node(*ends, **attributes), helper.make_node(*ends, **attributes))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
