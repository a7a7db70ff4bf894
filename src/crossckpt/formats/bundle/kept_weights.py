"""The further sets of weights that a recipe keeps, and what a target other than a bundle makes of a recipe."""

import dataclasses
from typing import Literal

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.recipe import Progress, Recipe
from crossckpt.core.tensor import Tensor

Weights = Literal["live", "average", "best"]
WEIGHTS_ONLY = ("onnx", "safetensors")


def kept(checkpoint: Checkpoint, purpose: str) -> dict[str, Tensor]:
    """The tensors of `checkpoint.kept` under "<purpose>/", by the rest of their names."""
    prefix = f"{purpose}/"
    return {key.removeprefix(prefix): tensor for key, tensor in checkpoint.kept.items() if key.startswith(prefix)}


def with_weights(checkpoint: Checkpoint, which: str) -> Checkpoint:
    """The checkpoint with one of its sets of weights as the only one."""
    present = ["live", *(each for each in ("average", "best") if kept(checkpoint, each))]
    if which not in present:
        raise UsageError(f"--weights: expected what this checkpoint has ({', '.join(present)}), found {which!r}.")
    chosen, best, findings = kept(checkpoint, which), checkpoint.progress.best, list(checkpoint.findings)
    for name, tensor in chosen.items():
        if name not in checkpoint.tensors or checkpoint.tensors[name].shape != tensor.shape:
            raise UsageError(f"The {which} weights have a {name!r} that this network lacks. Pass --weights live.")
    if chosen:
        what = f"those of the best epoch, {best.epoch}" if best and which == "best" else "the moving average"
        findings.append(Finding("approximated", "weights", f"they are {what}, not the last step's (--weights live)"))
    return dataclasses.replace(
        checkpoint,
        tensors={**checkpoint.tensors, **chosen},
        kept={key: tensor for key, tensor in checkpoint.kept.items() if not key.startswith(("average/", "best/"))},
        progress=replace(checkpoint.progress, averaged=0, best=None, stale=0),
        findings=tuple(findings),
    )


def for_target(checkpoint: Checkpoint, target: str) -> tuple[Checkpoint, tuple[Finding, ...]]:
    """What a target is given, and how that differs. One that holds only weights gets their moving average."""
    if target == "bundle":
        return checkpoint, ()
    if target not in WEIGHTS_ONLY:
        return _without_recipe(checkpoint)
    averaged = with_weights(checkpoint, "average") if kept(checkpoint, "average") else checkpoint
    return averaged, averaged.findings[len(checkpoint.findings) :]


def _without_recipe(checkpoint: Checkpoint) -> tuple[Checkpoint, tuple[Finding, ...]]:
    recipe, run = checkpoint.recipe, checkpoint.run
    lost = {f"regularizer {each.title}": "" for each in recipe.regularizers}
    if recipe.average:
        lost["moving average"] = ", and --weights average selects it" if kept(checkpoint, "average") else ""
    if kept(checkpoint, "best"):
        lost["best weights"] = ", and --weights best selects them"
    if recipe.patience:
        lost["early stopping"] = ""
    if kept(checkpoint, "carried"):
        lost["recurrent state in mid-sequence"] = ""
    findings = [Finding("dropped", subject, f"only a bundle has a place for it{tip}") for subject, tip in lost.items()]
    if run.accumulate > 1:
        detail = f"a step takes {run.accumulate} batches, which the target's training loop has to do too"
        findings.append(Finding("interface", "gradient accumulation", detail))
    if run.ranks > 1:
        detail = f"a step takes a batch from each of {run.ranks} processes, so a single one needs all their rows"
        findings.append(Finding("interface", "batch size", detail))
    if recipe == Recipe() and not checkpoint.kept:
        return checkpoint, tuple(findings)
    run = replace(run, position=run.position and replace(run.position, segments=0))
    return dataclasses.replace(checkpoint, recipe=Recipe(), progress=Progress(), kept={}, run=run), tuple(findings)
