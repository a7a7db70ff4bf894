"""A call's settings: its arguments, or else what the run remembers, or else the defaults."""

import numbers
from typing import get_args

from msgspec.structs import replace

from crossckpt.core.checkpoint import Run, Weighting
from crossckpt.core.errors import UsageError
from crossckpt.core.findings import Finding

DEFAULT_BATCH_SIZE = 32


def require_whole(flag: str, value: int | None, least: int) -> None:
    if value is not None and not (isinstance(value, numbers.Integral) and least <= value < 2**63):
        raise UsageError(f"{flag}: expected a whole number from {least} to 2**63 - 1, found {value}.")


def with_arguments(run: Run, seed: int | None, accumulate: int | None, weighting: Weighting | None) -> Run:
    require_whole("--seed", seed, 0)
    require_whole("--accumulate", accumulate, 1)
    if weighting not in (None, *get_args(Weighting)):
        raise UsageError(f"--weighting: expected {', '.join(get_args(Weighting))}, found {weighting!r}.")
    return replace(
        run,
        seed=int((run.seed or 0) if seed is None else seed),
        accumulate=int(accumulate or run.accumulate),
        weighting=weighting or run.weighting,
    )


def with_batch_size(run: Run, batch_size: int | None, ranks: int) -> tuple[Run, list[Finding]]:
    """On another number of ranks, a run keeps the rows of its step where they divide evenly."""
    require_whole("--batch-size", batch_size, 1)
    findings = []
    if batch_size is None and run.batch_size is None:
        batch_size = DEFAULT_BATCH_SIZE
        detail = f"the source does not store it, so it is {batch_size}; --batch-size sets it"
        findings.append(Finding("assumed", "batch size", detail))
    elif batch_size is None:
        rows = (run.batch_size or 0) * run.ranks
        batch_size = -(-rows // ranks)
        if rows % ranks:
            detail = f"the run's {rows} rows do not divide among {ranks} ranks, so each takes {batch_size}"
            findings.append(Finding("approximated", "batch size", detail))
    return replace(run, batch_size=int(batch_size), ranks=ranks), findings
