"""`validate`."""

import dataclasses
import math
from pathlib import Path
from typing import Any, cast

from typing_extensions import Unpack

from crossckpt.check.comparison import compare
from crossckpt.check.integrity import check_integrity
from crossckpt.check.ledger import Ledger
from crossckpt.check.probes import compare_with_probe
from crossckpt.check.result import ValidationResult, result_of
from crossckpt.check.sides import Source, load_sides
from crossckpt.check.steps import plan_rehearsal, rehearse
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnreadableError, UsageError
from crossckpt.core.files import first_bytes
from crossckpt.loading import PathLike, SourceOptions
from crossckpt.overrides import with_batch_size
from crossckpt.report.document import check_destination
from crossckpt.report.validation import write_report
from crossckpt.train.sources import Data, NamedArrays, TableOptions, read_data


class _Options(SourceOptions, TableOptions, total=False):
    pass


def validate(
    a: Source,
    b: Source | None = None,
    *,
    expect: Data | None = None,
    data: Data | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    html: PathLike | None = None,
    tolerance: float | None = None,
    weights_only: bool = False,
    strict: bool = False,
    arch_b: str | None = None,
    **options: Unpack[_Options],
) -> ValidationResult:
    """Check one checkpoint, or compare two with `a` as the expected side. A mismatch is a result, and not an error."""
    given: dict[str, Any] = dict(options)
    if unknown := sorted(given.keys() - _Options.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    table = {key: given.pop(key) for key in TableOptions.__annotations__ if key in given}
    _check_arguments(b, data, steps, batch_size, tolerance, arch_b)
    if html is not None:
        check_destination(Path(html))
    probe = None if expect is None else _read_probe(expect)
    arrays = None if data is None else read_data(data, **table)
    rows = arrays or probe
    shape = rows.arrays["x"].shape[1:] if rows and "x" in rows.arrays else None

    ledger, sources = Ledger(tolerance), [a] if b is None else [a, b]
    sides = load_sides(sources, cast(SourceOptions, given), arch_b, shape, ledger)
    sides = [dataclasses.replace(side, checkpoint=with_batch_size(side.checkpoint, batch_size)) for side in sides]
    all_fit = not ledger.differences
    for side in sides:
        check_integrity(side, ledger)
    rehearsal = plan_rehearsal(sides, arrays, steps, batch_size) if arrays and steps and all_fit else None
    if len(sides) == 2:
        compare(sides[0], sides[1], rows, rehearsal, ledger, weights_only=weights_only, strict=strict)
    elif rehearsal:
        rehearse(sides[0], None, {}, rehearsal, ledger)
    if probe and all_fit:
        for side in [side for side in sides if side.checkpoint.network] or sides:
            compare_with_probe(side, probe, ledger)
    if not all_fit and (probe or steps):
        ledger.skipped.append("the probe and the data were not used, since the tensors do not fit their network")

    titles = {label: str(each) for label, each in zip("AB", sources, strict=False) if not isinstance(each, Checkpoint)}
    titles |= {side.label: f"{side.title} ({side.format})" for side in sides}
    result = result_of(sides, dict(sorted(titles.items())), ledger)
    if html is not None:
        write_report(Path(html), result)
    return result


def _check_arguments(
    b: Source | None,
    data: Data | None,
    steps: int | None,
    batch_size: int | None,
    tolerance: float | None,
    arch_b: str | None,
) -> None:
    for flag, value in [("--steps", steps), ("--batch-size", batch_size)]:
        if value is not None and value < 1:
            raise UsageError(f"{flag}: expected a positive number, found {value}.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"--tolerance: expected a share such as 1e-4, found {tolerance}.")
    if steps and data is None:
        raise UsageError("--steps trains on data. Pass --data.")
    if not steps and b is None and (batch_size or data is not None):
        raise UsageError(
            f"{'--batch-size' if batch_size else '--data'} with one checkpoint is for training. Pass --steps."
        )
    if arch_b and b is None:
        raise UsageError("--arch-b is the network of a second checkpoint. Name one, or pass --arch.")


def _read_probe(expect: Data) -> NamedArrays:
    if isinstance(expect, str | Path) and Path(expect).is_file() and not first_bytes(Path(expect)).startswith(b"PK"):
        raise UnreadableError(
            f"{expect}: expected an .npz archive, found a file that starts with {first_bytes(Path(expect), 16)!r}. "
            "Save it with numpy.savez(path, x=inputs, output=outputs)."
        )
    return read_data(expect)
