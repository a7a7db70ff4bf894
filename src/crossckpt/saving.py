"""From a Checkpoint to files."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crossckpt import formats
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import CrossckptError, UnsupportedError
from crossckpt.core.exchange import WritePlan
from crossckpt.core.findings import Finding, require_exact
from crossckpt.core.meter import Meter
from crossckpt.core.tensor import Array, Tensor, all_finite
from crossckpt.formats.bundle.kept_weights import WEIGHTS_ONLY, for_target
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
    watch = _Watch()
    name, plan = plan_save(watch.over(checkpoint), path, target_format)
    if strict:
        require_exact([*earlier, *plan.findings])
    watch.show_progress(has_slots=name not in WEIGHTS_ONLY)
    files = plan.output.write(force=force)
    warnings = tuple(f"{tensor} holds NaN or infinite values" for tensor in watch.not_finite())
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


class _Watch:
    """Notes bad tensors and counts bytes as the writer loads them, on any thread, so that nothing is read twice."""

    def __init__(self) -> None:
        self._is_finite: dict[str, bool] = {}
        self._weight_bytes = self._slot_bytes = 0
        self._meter: Meter | None = None
        self._counted: set[str] = set()

    def over(self, checkpoint: Checkpoint) -> Checkpoint:
        self._weight_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
        self._slot_bytes = sum(tensor.nbytes for slots in checkpoint.slots.values() for tensor in slots.values())
        return dataclasses.replace(
            checkpoint,
            tensors={name: self._watched(name, tensor) for name, tensor in checkpoint.tensors.items()},
            slots={
                name: {slot: self._watched(f"{name}/{slot}", tensor) for slot, tensor in slots.items()}
                for name, slots in checkpoint.slots.items()
            },
        )

    def show_progress(self, *, has_slots: bool) -> None:
        self._meter = Meter("writing", self._weight_bytes + self._slot_bytes * has_slots)

    def not_finite(self) -> list[str]:
        return [name for name, is_finite in self._is_finite.items() if not is_finite]

    def _watched(self, name: str, tensor: Tensor) -> Tensor:
        def load() -> Array:
            array = tensor.numpy()
            if tensor.is_float and not all_finite(array):
                self._is_finite[name] = False
            if self._meter and name not in self._counted:
                self._counted.add(name)
                self._meter.advance(tensor.nbytes)
            return array

        self._is_finite[name] = True  # This fixes the order of the warnings.
        return Tensor(tensor.shape, tensor.dtype, load)
