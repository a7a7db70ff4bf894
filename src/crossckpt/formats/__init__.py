"""The table of formats. Each is a folder with a `reader` module, a `writer` module, or both, imported on first use."""

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from crossckpt.core.conventions import PYTORCH_CONVENTIONS, Conventions
from crossckpt.core.errors import UnreadableError, UnsupportedError, UsageError
from crossckpt.core.exchange import Reader, Writer
from crossckpt.formats import wrong_files
from crossckpt.formats.djl.folders import newest_with_prefix


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    reads: bool = False
    writes: bool = False
    has_conventions: bool = False
    # Its reader needs --arch to decode a file. Any other is read first, and can fill in what --arch leaves out.
    reads_with_architecture: bool = False

    def reader(self) -> Reader:
        if not self.reads:
            raise UnsupportedError(f"Reading {self.name} is not supported. Readable formats: {_names('reads')}.")
        return cast(Reader, importlib.import_module(f"{__name__}.{self.name}.reader"))

    def writer(self) -> Writer:
        if not self.writes:
            raise UnsupportedError(f"Writing {self.name} is not supported. Writable formats: {_names('writes')}.")
        return cast(Writer, importlib.import_module(f"{__name__}.{self.name}.writer"))


# Sources are tried in this order, so a format without a signature goes last.
FORMATS = (
    Format("bundle", (".crossckpt",), reads=True, writes=True),
    Format("dl4j", (".zip",), reads=True, writes=True, has_conventions=True),
    Format("pytorch", (".pt", ".pth", ".ckpt"), reads=True, writes=True, reads_with_architecture=True),
    Format("safetensors", (".safetensors",), reads=True, writes=True),
    Format("djl", (".params",), reads=True, writes=True, has_conventions=True),
    Format("onnx", (".onnx",), reads=True, writes=True),
    Format("nntrainer", (".bin",), reads=True, writes=True, has_conventions=True, reads_with_architecture=True),
)


def named(text: str) -> tuple[Format, str | None]:
    """The format and the release in `name` or `name@release`."""
    name, _, release = text.partition("@")
    for each in FORMATS:
        if each.name == name.lower():
            return each, release or None
    raise UsageError(f"Unknown format {name!r}. Choose one of: {', '.join(each.name for each in FORMATS)}.")


def locate(path: Path) -> Path:
    """The path itself or, where there is nothing of that name, the newest DJL file that has it as its prefix."""
    return path if os.path.exists(path) else newest_with_prefix(path) or path


def of_source(path: Path) -> Format:
    """The format of an existing file or folder, by its content."""
    wrong_files.refuse_wrong_file(path)
    for each in FORMATS:
        if each.reads and each.reader().recognizes(path):
            return each
    raise UnreadableError(f"{path}: expected a checkpoint ({_names('reads')}), found {wrong_files.describe(path)}.")


def of_target(path: Path) -> Format:
    """The format to write, by the suffix."""
    for each in FORMATS:
        if path.suffix.lower() in each.suffixes:
            return each
    suffixes = ", ".join(suffix for each in FORMATS if each.writes for suffix in each.suffixes)
    raise UsageError(f"{path}: the suffix names no format. End the name in one of {suffixes}, or pass --to.")


def conventions_of(name: str) -> Conventions:
    """What --loss and --optimizer mean for a run from this framework: its `conventions` module, or else PyTorch's."""
    if any(each.name == name and each.has_conventions for each in FORMATS):
        return cast(Conventions, importlib.import_module(f"{__name__}.{name}.conventions").CONVENTIONS)
    return PYTORCH_CONVENTIONS


def _names(ability: str) -> str:
    return ", ".join(each.name for each in FORMATS if getattr(each, ability))
