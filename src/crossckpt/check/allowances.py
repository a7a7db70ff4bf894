"""Tells a format's limits from a mistake.

nntrainer has no momentum, so a run that reaches it has lost that, and `convert` said so. To tell such a difference from
a wrong setting, one side is converted to the other's format: what then still differs is a mismatch. This excuses only
settings, dtypes and state that the format drops. It never excuses a stored value or an output.
"""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from crossckpt import formats
from crossckpt.check.ledger import Difference, Ledger
from crossckpt.check.pairing import pair_units
from crossckpt.check.sides import Side
from crossckpt.check.training_state import Setting, compare_slots, differing_settings
from crossckpt.check.weights import match_tensors
from crossckpt.core.errors import CrossckptError
from crossckpt.core.findings import Finding
from crossckpt.loading import load
from crossckpt.saving import save


def report_settings(a: Side, b: Side, settings: list[Setting], ledger: Ledger, *, training: bool, strict: bool) -> None:
    for source, target, name in _conversions(a, b) if settings else ():
        with contextlib.suppress(CrossckptError):
            settings = _not_explained(source, target, name, settings, ledger, training=training, strict=strict)
        if not settings:
            return
    groups: dict[tuple[str, ...], list[Setting]] = {}
    for each in settings:
        difference = each.difference
        if difference.kind == "value" and each.places[0]:
            groups.setdefault((each.what, repr(difference.expected), repr(difference.found)), []).append(each)
        else:
            ledger.add(difference)
    for first, *others in groups.values():
        detail = f"and {len(others)} more" if others else ""
        ledger.add(dataclasses.replace(first.difference, detail=detail))
    for each in settings:
        _diagnose(each.difference, each.what, ledger)


def _diagnose(difference: Difference, what: str, ledger: Ledger) -> None:
    if difference.kind == "dtype":
        cause = f"B stores {difference.found}, where A stores {difference.expected}"
        ledger.diagnose(difference.name, cause, "Save both at the same precision.")
    elif difference.kind == "value":
        cause = "the two would train differently, whatever their weights"
        ledger.diagnose(what, cause, "Give both the same setting. --weights-only leaves training out of the check.")
    else:
        lacking = "B" if difference.kind == "missing_key" else "A"
        fix = "Save the optimizer with the weights. --weights-only leaves training out of the check."
        ledger.diagnose(what, f"{lacking} lacks optimizer state, so its optimizer would start afresh", fix)


def _conversions(a: Side, b: Side) -> Iterator[tuple[Side, Side, str]]:
    """The conversions that may have made one side from the other. A run that began in A's format is not A's source."""
    directions = [(a, b)] if b.checkpoint.origin.format == a.format else [(a, b), (b, a)]
    for source, target in directions:
        for name in dict.fromkeys([target.format, target.checkpoint.origin.format]):
            if name not in ("bundle", source.format) and (name == target.format or name != "pytorch"):
                yield source, target, name
    for source, target in [(a, b), (b, a)]:
        if source.format == target.format == "dl4j" and _steps_by_rows(source) and not _steps_by_rows(target):
            yield source, target, "dl4j@m2.1"


def _steps_by_rows(side: Side) -> bool:
    """As DL4J did up to 1.0.0-beta2."""
    optimizer = side.checkpoint.optimizer
    return optimizer is not None and optimizer.works_on_sums


def _not_explained(
    source: Side, target: Side, name: str, settings: list[Setting], ledger: Ledger, *, training: bool, strict: bool
) -> list[Setting]:
    with tempfile.TemporaryDirectory(prefix="crossckpt-") as folder:
        path = Path(folder, "m-0000" + formats.named(name)[0].suffixes[0])
        written = save(source.checkpoint, path, target_format=name).findings
        converted = Side(source.label, source.title, name, load(path))
        pairing = pair_units(target, converted)
        matches = match_tensors(target, converted, pairing, Ledger())
        remaining = differing_settings(target, converted, pairing, matches, training=training)
        # A writer may fill in zeros for state that its source lacks, which is no reason for the other side to have it.
        values = Ledger(ledger.tolerance)
        compare_slots(target, converted, matches, values)
    losses = [each for each in written if each.kind in ("approximated", "dropped")]
    if strict and losses:
        return settings
    still, side = {(each.what, each.places[0]) for each in remaining}, "AB".index(target.label)
    still |= {(slot, name) for name, _, slot in (each.name.rpartition("/") for each in values.differences)}
    kept = [each for each in settings if (each.what, each.places[side]) in still]
    if explained := dict.fromkeys(each.what for each in settings if each not in kept):
        detail = f"{target.label} differs here only as a conversion of {source.label} to {name} does"
        ledger.findings += [Finding("approximated" if losses else "interface", ", ".join(explained), detail), *losses]
    return kept
