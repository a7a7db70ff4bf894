"""The outcome of a validation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from crossckpt.check.ledger import Diagnosis, Difference, Ledger, Measurement
from crossckpt.check.sides import Side
from crossckpt.core.findings import Finding


@dataclass(frozen=True)
class ValidationResult:
    """A is the expected side.

    sources: each side's path and format.
    max_abs_error: over the weights, optimizer state, outputs and losses that were compared, or None if there were none.
    first_layer: the first whose output diverges, or where none does, the first with a mismatch.
    smallest_tolerance: the least `tolerance` at which all values would pass, or None if none would cure the mismatches.
    losses: each side's, on A's scale, if they were trained. `first_iteration` numbers the first.
    """

    ok: bool
    sources: Mapping[str, str]
    mismatches: tuple[Difference, ...]
    max_abs_error: float | None
    first_layer: str | None
    smallest_tolerance: float | None
    diagnoses: tuple[Diagnosis, ...]
    findings: tuple[Finding, ...]
    errors: tuple[Measurement, ...]
    losses: Mapping[str, tuple[float, ...]]
    first_iteration: int
    checked: tuple[str, ...]
    skipped: tuple[str, ...]

    @property
    def verdict(self) -> str:
        if not self.ok:
            count = len(self.mismatches)
            place = f", first at layer {self.first_layer}" if self.first_layer else ""
            return f"{count} mismatch{'es' * (count > 1)}{place}"
        if len(self.sources) > 1:
            return "A and B agree"
        return "A gives the recorded outputs" if any(each.stage == "outputs" for each in self.errors) else "A is sound"


def result_of(sides: list[Side], sources: Mapping[str, str], ledger: Ledger) -> ValidationResult:
    differences, errors = ledger.differences, ledger.measurements
    first_layer = ledger.first_layer or next((each.layer for each in differences if each.layer), None)
    if (
        first_layer
        and not ledger.first_layer
        and sides
        and sides[0].checkpoint.network
        and not sides[0].network.exported
    ):
        layers = {each.layer for each in differences}
        first_layer = next((node.name for node in sides[0].network.nodes if node.name in layers), first_layer)
    sizes = [each.absolute for each in errors if each.stage != "layers" and math.isfinite(each.absolute)]
    measured, largest = {each.name for each in errors}, max((each.relative for each in errors), default=math.inf)
    is_curable = math.isfinite(largest) and all(each.kind == "value" and each.name in measured for each in differences)
    read = [finding for side in sides for finding in side.checkpoint.findings]
    return ValidationResult(
        ok=not differences,
        sources=sources,
        mismatches=tuple(differences),
        max_abs_error=max(sizes, default=None),
        first_layer=first_layer,
        smallest_tolerance=_rounded_up(largest) if is_curable else None,
        diagnoses=tuple(ledger.diagnoses),
        findings=tuple(dict.fromkeys([*read, *ledger.findings])),
        errors=tuple(errors),
        losses=ledger.losses,
        first_iteration=sides[0].checkpoint.iteration + 1 if sides else 1,
        checked=tuple(ledger.checked),
        skipped=tuple(dict.fromkeys(ledger.skipped)),
    )


def _rounded_up(value: float) -> float:
    """To two digits, so that the number as printed does pass."""
    nearest = float(f"{value:.1e}")
    return nearest if nearest >= value else float(f"{nearest + 10 ** (math.floor(math.log10(value)) - 1):.1e}")
