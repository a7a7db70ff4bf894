"""From a path and the user's hints to a Checkpoint."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from msgspec.structs import replace
from typing_extensions import Unpack

from crossckpt import arch, formats, overrides
from crossckpt.arch.evidence import checked_against_source
from crossckpt.arch.fit import fit
from crossckpt.containers.text import read_text
from crossckpt.core.atomic import recovered
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import MismatchError, UnreadableError, UsageError
from crossckpt.core.exchange import Hints
from crossckpt.core.limits import require_tensors_within_limits
from crossckpt.formats.wrong_files import refuse_wrong_file
from crossckpt.renames import parse_renames, with_renames

PathLike = str | os.PathLike[str]
_FOR_PYTORCH = ("select", "optimizer_file", "param_order", "schedule")


class SourceOptions(TypedDict, total=False):
    """What a source does not say: the command line's flags of these names. `source_format` is --from."""

    source_format: str | None
    arch: str | None
    input_shape: Sequence[int] | None
    loss: str | None
    optimizer: str | None
    lr: float | None
    rename: Mapping[str, str] | Sequence[str] | None
    select: str | Sequence[str] | None
    optimizer_file: PathLike | None
    param_order: Sequence[str] | PathLike | None
    schedule: str | None
    clip_norm: float | None


def load(source: PathLike, **options: Unpack[SourceOptions]) -> Checkpoint:
    """Read a checkpoint of any format. Tensors are read when they are used, and nothing in the file is run."""
    return load_with_format(source, options)[0]


def load_with_format(source: PathLike, options: SourceOptions, *, must_rename: bool = True) -> tuple[Checkpoint, str]:
    """Without `must_rename`, a --rename rule that covers no tensor is no error: it may be meant for another source."""
    if unknown := sorted(set(options) - set(SourceOptions.__annotations__)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    path = Path(source)
    try:
        path = formats.locate(recovered(path))
        if not path.exists():
            raise UnreadableError(f"{path}: expected a checkpoint, found no such file or folder. Check the path.")
        named = options.get("source_format")
        source_format, release = formats.named(named) if named else (formats.of_source(path), None)
        if named:
            refuse_wrong_file(path)
        return _read(path, source_format, release, options, must_rename), source_format.name
    except OSError as error:
        raise UnreadableError(f"{path}: cannot be read ({error}). Check the path and its rights.") from error


def _read(
    path: Path, source_format: formats.Format, release: str | None, options: SourceOptions, must_rename: bool
) -> Checkpoint:
    spec, optimizer, rate = options.get("arch"), options.get("optimizer"), options.get("lr")
    shape = tuple(sizes) if (sizes := options.get("input_shape")) else None
    if shape and min(shape) < 1:
        raise UsageError(f"--input-shape: expected positive sizes, without the batch axis, found {list(shape)}.")
    hints = Hints(spec, None, shape, optimizer, release, parse_renames(options.get("rename")))
    hints = _with_pytorch_hints(hints, options)
    flags = [key.replace("_", "-") for key in _FOR_PYTORCH if getattr(hints, key)]
    if source_format.name == "safetensors" and (flags or spec):
        # PyTorch's reader takes the file too, and knows about wrappers, ties and optimizers.
        source_format = formats.named("pytorch")[0]
    if flags and must_rename and source_format.name != "pytorch":
        raise UsageError(
            f"{path}: --{flags[0]} is for PyTorch's files, and this is {source_format.name}. Leave it out."
        )
    checkpoint = _with_network(path, source_format, hints, must_rename)
    require_tensors_within_limits(path, checkpoint.tensors)
    if shape:
        checkpoint = overrides.with_example_shape(checkpoint, shape)
    if loss := options.get("loss"):
        checkpoint = overrides.with_loss(checkpoint, loss)
    if optimizer:
        checkpoint = overrides.with_optimizer(checkpoint, optimizer, rate)
    checkpoint = checkpoint if rate is None else overrides.with_rate(checkpoint, rate)
    limit = options.get("clip_norm")
    return checkpoint if limit is None else overrides.with_clip_norm(checkpoint, limit)


def _with_pytorch_hints(hints: Hints, options: SourceOptions) -> Hints:
    select, optimizer_file, order = (
        options.get("select") or (),
        options.get("optimizer_file"),
        options.get("param_order"),
    )
    return dataclasses.replace(
        hints,
        select=tuple(name for text in ([select] if isinstance(select, str) else select) for name in text.split(",")),
        optimizer_file=Path(optimizer_file) if optimizer_file else None,
        param_order=None if order is None else _names_in_order(order),
        schedule=options.get("schedule"),
    )


def _names_in_order(given: Sequence[str] | PathLike) -> tuple[str, ...]:
    """Names, or a text of them, or a file with one: a JSON list will do."""
    if not isinstance(given, str | os.PathLike):
        return tuple(given)
    text = read_text(Path(given)) if os.path.exists(given) else os.fspath(given)
    if not (names := re.findall(r"[^\s,\[\]\"']+", text or "")):
        raise UsageError(f"--param-order: expected names with commas between them, or a text file of names: {given!r}.")
    return tuple(names)


def _with_network(path: Path, source_format: formats.Format, hints: Hints, must_rename: bool) -> Checkpoint:
    spec, shape = hints.arch, hints.input_shape
    if source_format.name == "nntrainer" and (spec is None or arch.is_nntrainer_ini(spec)):
        # Its weights cannot be decoded without the .ini, so its reader takes both hints itself.
        checkpoint = source_format.reader().read(path, hints)
        return _with_departures(with_renames(checkpoint, hints.renames, must_match=must_rename))
    architecture = arch.resolve(spec, shape) if spec and source_format.reads_with_architecture else None
    checkpoint = source_format.reader().read(path, dataclasses.replace(hints, architecture=architecture))
    checkpoint = _with_departures(with_renames(checkpoint, hints.renames, must_match=must_rename))
    try:
        if not spec:
            return overrides.with_input_shape(checkpoint, shape) if shape else checkpoint
        fitted = fit(checkpoint, architecture or arch.resolve(spec, shape, checkpoint))
        return fitted if checkpoint.network else checked_against_source(fitted, path, source_format.name)
    except MismatchError as error:
        raise MismatchError(f"{path}: {error}", error.mismatches) from None


def _with_departures(checkpoint: Checkpoint) -> Checkpoint:
    """Whoever is handed a converted run must hear of a drift too, and not only the one who converted it."""
    findings = tuple(dict.fromkeys([*checkpoint.origin.departures, *checkpoint.findings]))
    lasting = (each for each in findings if each.kind == "approximated" or each.is_dropped_optimizer)
    origin = replace(checkpoint.origin, departures=tuple(lasting))
    return dataclasses.replace(checkpoint, findings=findings, origin=origin)
