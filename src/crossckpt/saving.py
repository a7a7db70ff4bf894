"""From a Checkpoint to files."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crossckpt import formats
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import CrossckptError, UnsupportedError
from crossckpt.core.exchange import WritePlan
from crossckpt.core.findings import Finding, require_exact
from crossckpt.core.tensor import Array, Tensor
from crossckpt.formats.bundle.kept_weights import for_target
from crossckpt.formats.pytorch.dialect import Dialect


@dataclass(frozen=True)
class SaveResult:
    """`findings` is what writing changed; `warnings` names the tensors that hold NaN or infinity."""

    target_format: str
    files: tuple[Path, ...]
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]


def save(
    checkpoint: Checkpoint,
    destination: str | os.PathLike[str],
    *,
    target_format: str | None = None,
    strict: bool = False,
    force: bool = False,
) -> SaveResult:
    """Write a checkpoint, whole or not at all, in the format that the suffix or `target_format` names."""
    return save_after((), checkpoint, Path(destination), target_format, strict=strict, force=force)


def save_after(
    earlier: Sequence[Finding],
    checkpoint: Checkpoint,
    path: Path,
    target_format: str | None,
    *,
    strict: bool,
    force: bool,
) -> SaveResult:
    """As `save`, with the findings of an earlier stage counting against `strict` too."""
    not_finite: dict[str, None] = {}
    name, plan = plan_save(_watched(checkpoint, not_finite), path, target_format)
    if strict:
        require_exact([*earlier, *plan.findings])
    files = plan.output.write(force=force)
    warnings = tuple(f"{tensor} holds NaN or infinite values" for tensor in not_finite)
    return SaveResult(name, tuple(files), plan.findings, warnings)


def plan_save(checkpoint: Checkpoint, path: Path, target_format: str | None) -> tuple[str, WritePlan]:
    if not path.suffix and Dialect.of(checkpoint.origin).is_from_a_folder:
        target_format = target_format or "pytorch@trainer"
    target, release = formats.named(target_format) if target_format else (formats.of_target(path), None)
    try:
        return target.name, plan_for(target, checkpoint, path, release)
    except UnsupportedError as error:
        others = (each for each in formats.FORMATS if each.writes and each is not target)
        working = [f"{each.name} ({each.suffixes[0]})" for each in others if _can_hold(each, checkpoint, path)]
        raise UnsupportedError(f"{error}\nTargets that would work: {', '.join(working) or 'none'}.") from None


def plan_for(target: formats.Format, checkpoint: Checkpoint, path: Path, release: str | None = None) -> WritePlan:
    if checkpoint.network and checkpoint.network.exported and target.name in ("dl4j", "djl", "nntrainer"):
        raise UnsupportedError(
            f"{path}: {target.name} needs a network of layers, and this one is an ONNX graph. Write a bundle, a .pt or "
            f"an .onnx, or rewrite what has no layer:\n{checkpoint.network.exported[0].reason}"
        )
    checkpoint, findings = for_target(checkpoint, target.name)
    plan = target.writer().plan(checkpoint, path, release)
    return dataclasses.replace(plan, findings=(*plan.findings, *findings))


def _can_hold(target: formats.Format, checkpoint: Checkpoint, path: Path) -> bool:
    """A plan writes nothing, and one for a folder that is not there meets no file of the user's."""
    try:
        plan_for(target, checkpoint, path / f"model-0000{target.suffixes[0]}")
    except CrossckptError:
        return False
    return True


def _watched(checkpoint: Checkpoint, not_finite: dict[str, None]) -> Checkpoint:
    """The same checkpoint, noting bad tensors as the writer loads them, so that nothing is read twice."""

    def watch(name: str, tensor: Tensor) -> Tensor:
        def load() -> Array:
            array = tensor.numpy()
            if not np.isfinite(array).all():
                not_finite[name] = None
            return array

        return Tensor(tensor.shape, tensor.dtype, load) if tensor.is_float else tensor

    return dataclasses.replace(
        checkpoint,
        tensors={name: watch(name, tensor) for name, tensor in checkpoint.tensors.items()},
        slots={
            name: {slot: watch(f"{name}/{slot}", tensor) for slot, tensor in slots.items()}
            for name, slots in checkpoint.slots.items()
        },
    )
