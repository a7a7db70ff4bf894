"""The dict that `Trainer.fit(ckpt_path=...)` resumes from."""

import math
from collections.abc import Mapping
from typing import Any

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch.carried import unpacked
from crossckpt.formats.pytorch.dialect import Dialect, Home
from crossckpt.formats.pytorch.layouts.lightning import VERSION_KEY
from crossckpt.formats.pytorch.own_optimizers import own_optimizers

# The first release with the form of `loops` that is written here.
_VERSION = "2.0.0"
_STAGES = ("ready", "completed", "started", "processed")
_AUTOMATIC = "epoch_loop.automatic_optimization.optim_progress"
_MANUAL = "epoch_loop.manual_optimization.optim_step_progress"
_BATCHES = "epoch_loop.batch_progress"


def lightning_entries(
    checkpoint: Checkpoint, dialect: Dialect, keys: Mapping[str, str]
) -> tuple[dict[str, Any], list[Finding]]:
    """All but the weights."""
    home = dialect.home if dialect.home and dialect.home.kind == "lightning" else Home("lightning", {})
    saved = {VERSION_KEY: _VERSION} | unpacked(home.entries)
    own = own_optimizers(checkpoint, dialect, keys, "gradient_clip_val")
    findings = own.findings
    if not home.entries or (checkpoint.iteration, checkpoint.epoch) != (home.iteration, home.epoch):
        saved["epoch"] = checkpoint.epoch
        saved["loops"] = _loops(saved.get("loops"), checkpoint, checkpoint.iteration - home.iteration)
        if str(saved[VERSION_KEY]).startswith(("0.", "1.")):
            findings.append(Finding("interface", "loops", "they are written as Lightning 2 keeps them"))
            saved[VERSION_KEY] = _VERSION
        if checkpoint.run.position:
            detail = "the run is inside an epoch, whose remaining batches Lightning takes from the start of its loader"
            findings.append(Finding("approximated", "data order", detail))
    saved["global_step"] = checkpoint.iteration
    if own.optimizers:
        saved |= {"optimizer_states": own.optimizers, "lr_schedulers": list(own.schedulers.values())}
    return saved, findings


def _loops(saved: object, checkpoint: Checkpoint, new_steps: int) -> dict[str, Any]:
    loops = saved if isinstance(saved, dict) else {}
    fit = loops["fit_loop"] if isinstance(loops.get("fit_loop"), dict) else {}
    run, steps = checkpoint.run, checkpoint.iteration
    batches_now = math.ceil(run.position.rows / ((run.batch_size or 1) * run.ranks)) if run.position else 0
    steps_now = batches_now // run.accumulate
    batches = max(_total(fit.get(_BATCHES)) + new_steps * run.accumulate, steps)
    is_manual = _total(fit.get(_MANUAL)) > 0
    automatic, manual = ((0, 0), (steps, steps_now)) if is_manual else ((steps, steps_now), (0, 0))
    epochs = {stage: checkpoint.epoch + (batches_now > 0 and stage in ("ready", "started")) for stage in _STAGES}
    idle = _progress(0, 0, 4) | {"is_last_batch": False}
    own_states = (
        "state_dict",
        *(f"epoch_loop.{each}.state_dict" for each in ("automatic_optimization", "manual_optimization", "val_loop")),
    )
    fit = {key: fit.get(key, {}) for key in own_states} | {
        "epoch_loop.state_dict": {"_batches_that_stepped": steps},
        _BATCHES: _progress(batches, batches_now, 4) | {"is_last_batch": False},
        "epoch_loop.scheduler_progress": _progress(_total(fit.get("epoch_loop.scheduler_progress")), 0, 2),
        _AUTOMATIC: {"optimizer": {"step": _progress(*automatic, 2), "zero_grad": _progress(*automatic, 3)}},
        _MANUAL: _progress(*manual, 2),
        "epoch_loop.val_loop.batch_progress": idle,
        "epoch_progress": {"total": epochs, "current": epochs},
    }
    others = {f"{each}_loop": {"state_dict": {}, "batch_progress": idle} for each in ("validate", "test")}
    return (
        others | {"predict_loop": {"state_dict": {}, "batch_progress": _progress(0, 0, 4)}} | loops | {"fit_loop": fit}
    )


def _progress(total: int, current: int, stages: int) -> dict[str, Any]:
    return {"total": dict.fromkeys(_STAGES[:stages], total), "current": dict.fromkeys(_STAGES[:stages], current)}


def _total(progress: object) -> int:
    match progress:
        case {"total": {"ready": int(total)}}:
            return total
    return 0
