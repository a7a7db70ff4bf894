"""The everyday wrong files, and right ones that somebody packed again."""

import gzip
import io
import os
import shutil
import zipfile

import pytest

import crossckpt
from tests.support import FIXTURES, folder_bytes

BUNDLE = FIXTURES / "bundle/version-1.crossckpt"
DL4J = FIXTURES / "dl4j/example/model.zip"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


def zipped(entries):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return stream.getvalue()


def entries_of(path):
    if path.is_dir():
        return folder_bytes(path)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def as_bundle(source, destination):
    result = crossckpt.convert(source, destination)
    return result.findings, folder_bytes(destination)


ANY_NAME = {
    "an empty file": b"",
    "git lfs pull": POINTER,
    "an HTML page": b"\n\n<!DOCTYPE html>\n<html><title>404</title>",
    "XML error": b'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>AccessDenied</Code></Error>',
    "Keras .h5": b"\x89HDF\r\n\x1a\n" + bytes(100),
    "GGUF": b"GGUF\3\0\0\0" + bytes(100),
    "word vectors": b"3000000 300\n</s> " + bytes(100),
}
UNCLAIMED = {
    "a zip of a SameDiff graph": zipped({"samediff.fb": b"0", "trainingConfig.json": b"{}"}),
    "a zip of word vectors": zipped({"syn0.txt": b"0", "codes.txt": b"0", "config.json": b"{}"}),
    "a Keras model": zipped({"config.json": b"{}", "model.weights.h5": b"0"}),
    "--data": zipped({"x.npy": b"0"}),
    "holds 'model.zip'. Unpack it": zipped({"run/model.zip": b"0", "__MACOSX/run/._model.zip": b"0"}),
    "cut short": DL4J.read_bytes()[:-30],
    "compressed archive": gzip.compress(b"0"),
}


@pytest.mark.parametrize("name", ["m.zip", "m.pt", "pytorch_model.bin", "m-0000.params"])
@pytest.mark.parametrize("said", ANY_NAME)
def test_a_wrong_file_is_named_whatever_it_is_called(said, name, tmp_path, cli):
    (tmp_path / name).write_bytes(ANY_NAME[said])
    for flags in ([], ["--from", "dl4j"]):
        outcome = cli("inspect", tmp_path / name, "--json", *flags)
        assert outcome.code == 3
        assert said in outcome.json["error"]["message"]


@pytest.mark.parametrize("said", UNCLAIMED)
def test_an_archive_is_named_by_what_it_holds(said, tmp_path):
    (tmp_path / "m.zip").write_bytes(UNCLAIMED[said])
    with pytest.raises(crossckpt.UnreadableError, match=said):
        crossckpt.load(tmp_path / "m.zip")


@pytest.mark.parametrize(
    ("folder", "file", "source"),
    [
        (BUNDLE, "weights.safetensors", "."),
        (FIXTURES / "djl/sgd", "model-0000.sidecar.safetensors", "model-0000.params"),
        (FIXTURES / "nntrainer/written/mlp", "m.bin", "m.ini"),
    ],
)
def test_a_pointer_among_several_files_is_named(folder, file, source, tmp_path):
    shutil.copytree(folder, tmp_path / "m")
    (tmp_path / "m" / file).write_bytes(POINTER)
    with pytest.raises(crossckpt.UnreadableError, match=rf"{file}.*Git LFS"):
        crossckpt.load(tmp_path / "m" / source)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "m.zip")
    with pytest.raises(crossckpt.UnreadableError, match="a pipe"):
        crossckpt.load(tmp_path / "m.zip")


def test_an_unpacked_dl4j_zip_is_named(tmp_path):
    shutil.unpack_archive(DL4J, tmp_path)
    with pytest.raises(crossckpt.UnreadableError, match="an unpacked DL4J zip"):
        crossckpt.load(tmp_path)


@pytest.mark.parametrize("top", ["", "my model/", "./", "runs/modèle/", "model\\"])
@pytest.mark.parametrize("source", [BUNDLE, DL4J], ids=["bundle", "dl4j"])
def test_a_checkpoint_packed_again_is_the_same_run(source, top, tmp_path):
    entries = entries_of(source) | {".DS_Store": b"0"}
    packed = {top + name: content for name, content in entries.items()}
    packed |= {f"__MACOSX/{top}._{name}": b"\0\5\26\7" for name in entries}
    (tmp_path / "again.zip").write_bytes(zipped(packed))
    assert as_bundle(tmp_path / "again.zip", tmp_path / "a.crossckpt") == as_bundle(source, tmp_path / "b.crossckpt")


def test_a_bundle_unpacked_into_a_folder_is_the_same_run(tmp_path):
    shutil.copytree(BUNDLE, tmp_path / "top/m.crossckpt")
    (tmp_path / "top/__MACOSX").mkdir()
    assert as_bundle(tmp_path / "top", tmp_path / "a.crossckpt") == as_bundle(BUNDLE, tmp_path / "b.crossckpt")
