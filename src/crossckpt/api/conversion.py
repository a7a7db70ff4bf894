"""`convert`."""

import os
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Unpack

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UsageError
from crossckpt.formats.bundle.kept_weights import Weights, with_weights
from crossckpt.loading import PathLike, SourceOptions, load_with_format
from crossckpt.overrides import with_batch_size
from crossckpt.saving import SaveResult, save_after


@dataclass(frozen=True)
class ConvertResult(SaveResult):
    """Here `findings` covers both reading and writing."""

    source_format: str


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    target_format: str | None = None,
    weights: Weights | None = None,
    batch_size: int | None = None,
    strict: bool = False,
    force: bool = False,
    **options: Unpack[SourceOptions],
) -> ConvertResult:
    """Read one format and write another. With `strict`, anything short of exact raises UnsupportedError."""
    checkpoint, source_format = load_with_format(source, options)
    checkpoint = with_batch_size(with_weights(checkpoint, weights) if weights else checkpoint, batch_size)
    return save_converted(checkpoint, source, source_format, destination, target_format, strict=strict, force=force)


def save_converted(
    checkpoint: Checkpoint,
    source: PathLike,
    source_format: str,
    destination: PathLike,
    target_format: str | None,
    *,
    strict: bool,
    force: bool,
) -> ConvertResult:
    if os.path.realpath(destination) == os.path.realpath(source):
        raise UsageError(f"{destination} is the source itself. Choose another destination.")
    saved = save_after(checkpoint.findings, checkpoint, Path(destination), target_format, strict=strict, force=force)
    findings = tuple(dict.fromkeys([*checkpoint.findings, *saved.findings]))
    return ConvertResult(saved.target_format, saved.files, findings, saved.warnings, source_format)
