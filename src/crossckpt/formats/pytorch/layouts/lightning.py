"""A Lightning checkpoint: lists of optimizers and schedulers, and the progress of its loops."""

import math
from collections.abc import Iterator
from typing import Any

from crossckpt.core.checkpoint import Run
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch.carried import packed_entries
from crossckpt.formats.pytorch.dialect import Home
from crossckpt.formats.pytorch.entries import EMBEDDED_KEY, skipped
from crossckpt.formats.pytorch.layouts.source import Source
from crossckpt.formats.pytorch.objects import opened
from crossckpt.formats.pytorch.stored import count

VERSION_KEY = "pytorch-lightning_version"
_READ = ("state_dict", "optimizer_states", "lr_schedulers", "global_step", EMBEDDED_KEY)
# Their entries stand alone, so one that cannot be carried does not take the others with it.
_COLLECTIONS = ("callbacks", "hyper_parameters", "datamodule_hyper_parameters")


def recognizes(saved: object) -> bool:
    return isinstance(saved, dict) and "state_dict" in saved and (VERSION_KEY in saved or "optimizer_states" in saved)


def open_saved(saved: Any) -> Source:
    others = {key: value for key, value in saved.items() if key not in _READ}
    lost: dict[str, object] = {}
    for key in _COLLECTIONS:
        if isinstance(entries := opened(others.get(key)), dict):
            unfit = packed_entries(entries)[1]
            others[key] = {name: each for name, each in entries.items() if str(name) not in unfit}
            lost |= {f"{key}.{name}": each for name, each in unfit.items()}
    kept, unfit = packed_entries(others)
    steps, epoch, accumulate = count(saved.get("global_step")) or 0, _completed_epochs(saved), _batches_per_step(saved)
    findings = [*skipped(lost | unfit), *(_findings(saved, accumulate) if saved.get("optimizer_states") else ())]
    return Source(
        {key: saved[key] for key in _READ if key in saved} | {"epoch": epoch},
        run=Run(accumulate=accumulate, weighting="fixed"),
        home=Home("lightning", kept, steps, epoch),
        findings=tuple(findings),
    )


def _progress(saved: Any, *path: str) -> int | None:
    for key in ("loops", "fit_loop", *path):
        saved = saved.get(key) if isinstance(saved, dict) else None
    return count(saved)


def _batches(saved: Any, *path: str) -> int:
    return _progress(saved, "epoch_loop.batch_progress", *path) or 0


def _completed_epochs(saved: Any) -> int:
    """`epoch` is the one under way, and most checkpoints are saved just before its end."""
    started, processed = (_progress(saved, "epoch_progress", "current", key) for key in ("started", "processed"))
    if started is None or processed is None:
        return count(saved.get("epoch")) or 0
    return processed + (started > processed and bool(_batches(saved, "is_last_batch")))


def _batches_per_step(saved: Any) -> int:
    steps = _progress(saved, "epoch_loop.automatic_optimization.optim_progress", "optimizer", "step", "total", "ready")
    return max(math.ceil(_batches(saved, "total", "processed") / steps), 1) if steps else 1


def _findings(saved: Any, accumulate: int) -> Iterator[Finding]:
    detail = "Lightning does not save gradient_clip_val, so there is none; --clip-norm sets it, and 0 confirms this"
    yield Finding("assumed", "clipping", detail)
    if accumulate > 1:
        detail = f"its counters suggest accumulate_grad_batches={accumulate}, which is taken; --accumulate sets it"
        yield Finding("assumed", "accumulation", detail)
    if _batches(saved, "current", "processed") and not _batches(saved, "is_last_batch"):
        yield Finding("approximated", "data order", "the run stopped inside an epoch; here one starts at the first row")
    if any(str(key).endswith(("Precision", "PrecisionPlugin", "scaling_state")) for key in saved):
        yield Finding("approximated", "precision", "Lightning ran with mixed precision; here steps run without it")
