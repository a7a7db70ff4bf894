"""The files and folders in which PyTorch runs are kept, each opened into one `Source`."""

import dataclasses
import re
from pathlib import Path

from crossckpt.core.errors import UsageError
from crossckpt.core.files import first_bytes, map_file, zip_names
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch import container
from crossckpt.formats.pytorch.entries import is_optimizer, listed
from crossckpt.formats.pytorch.layouts import archives, distributed, hugging_face, lightning
from crossckpt.formats.pytorch.layouts.source import Source
from crossckpt.formats.pytorch.objects import opened

_OPTIMIZER_WORD = re.compile(r"optimi[sz]er|optim|(?<![a-z])opt(?![a-z])", re.IGNORECASE)
_MODEL_WORDS = ("model", "net", "weights")


def recognizes(path: Path) -> bool:
    if path.is_dir():
        return distributed.recognizes(path) or hugging_face.recognizes(path)
    return container.is_torch_file(path) or hugging_face.is_index(path) or archives.recognizes(zip_names(path))


def open_source(path: Path) -> Source:
    with container.blaming(path):
        if path.is_dir():
            return distributed.open_folder(path) if distributed.recognizes(path) else hugging_face.open_folder(path)
        if hugging_face.is_index(path):
            return Source(hugging_face.read_weights(path), is_sorted=True)
        if first_bytes(path, 2) == b"PK":
            source = archives.open_zip(container.Zip(path, memoryview(map_file(path))))
        elif hugging_face.is_safetensors(path):
            return Source(hugging_face.read_weights(path), is_sorted=True)
        else:
            source = Source(container.load(path))
        saved = opened(source.saved)
        return lightning.open_saved(saved) if lightning.recognizes(saved) else dataclasses.replace(source, saved=saved)


def open_with_optimizer(path: Path, optimizer_file: Path | None) -> tuple[Source, object]:
    """The source, and what the file of its optimizer holds, if it has one."""
    source = open_source(path)
    if optimizer_file and not optimizer_file.is_file():
        raise UsageError(f"--optimizer-file {optimizer_file}: expected a file from torch.save, found no file.")
    if not is_optimizer(source.saved):
        return source, open_source(optimizer_file).saved if optimizer_file else None
    siblings = [path.with_name(_OPTIMIZER_WORD.sub(word, path.name)) for word in _MODEL_WORDS]
    siblings = [each for each in siblings if each != path and container.is_torch_file(each)]
    if len(siblings) != 1 or optimizer_file:
        raise UsageError(
            f"{path}: expected weights, found an optimizer's state alone. "
            f"Give the model's file as the source, with --optimizer-file {path}."
        )
    model = open_source(siblings[0])
    detail = f"the source is an optimizer's state alone, so they are those of {listed([siblings[0].name])} beside it"
    finding = Finding("assumed", "weights", f"{detail}. To choose, give the model's file with --optimizer-file")
    return dataclasses.replace(model, findings=(*model.findings, finding)), source.saved


def optimizer_beside(path: Path) -> Path | None:
    """A file whose name suggests that it holds this model's optimizer. It may be from another step."""
    words = [word for word in _MODEL_WORDS if word in path.name]
    names = (path.name.replace(word, other) for word in words for other in ("optimizer", "optim", "opt"))
    return next((each for each in map(path.with_name, names) if container.is_torch_file(each)), None)
