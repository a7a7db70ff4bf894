"""Compares what decides the next step: optimizer state, rules, rates and counters.

Everything is first put into one form, in which two runs that take the same steps have the same numbers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from crossckpt.check.causes import explain
from crossckpt.check.ledger import Difference, Ledger, gap_between
from crossckpt.check.loss_scale import loss_ratio, relative_weights
from crossckpt.check.pairing import Pairing
from crossckpt.check.sides import Side
from crossckpt.check.units import Part
from crossckpt.check.weights import Match
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.optimizer import Group, Momentum, Sgd
from crossckpt.core.plain_training import USUAL_BATCH_SIZE
from crossckpt.core.tensor import Array

# How a slot grows with the gradient's scale. The momentum of RMSProp holds a ratio of two such.
_POWERS = {"first_moment": 1, "infinity_norm": 1, "second_moment": 2, "max_second_moment": 2, "sum_of_squares": 2}
_FORMS = ("buffer", "epsilon_added_to")
_LATER = (1, 10, 100, 1000, 10000)
_SAME_SETTING = 1e-6


@dataclass(frozen=True)
class Setting:
    """A difference that the other side's format may be unable to avoid. `places` has its key on each side."""

    difference: Difference
    what: str
    places: tuple[str, str] = ("", "")


class Scaled:
    """One side's training state, as it would be if its gradients were `factor` times as large."""

    def __init__(self, side: Side, factor: float) -> None:
        self.checkpoint, self.factor = side.checkpoint, factor
        optimizer = self.checkpoint.optimizer
        self._groups = optimizer.group_by_parameter() if optimizer else {}
        self._clips = {name: each for each in (optimizer.clipping if optimizer else ()) for name in each.parameters}

    def group(self, part: Part) -> Group | None:
        return self._groups.get(part.stored)

    def stored_slots(self, part: Part) -> list[str]:
        return list(self.checkpoint.slots.get(part.stored, {}))

    def slot(self, part: Part, slot: str) -> Array:
        group, stored = self._groups[part.stored], self.checkpoint.slots.get(part.stored, {}).get(slot)
        if stored is None:
            start = group.rule.starting_values.get(slot, 0.0)
            return np.full(part.tensor.shape, start * self.factor ** _POWERS.get(slot, 0))
        factor = self.factor ** (1 if isinstance(group.rule, Momentum) else _POWERS.get(slot, 0))
        if slot == "momentum" and (holds := getattr(group.rule, "buffer", "gradient")) != "gradient":
            factor /= (self._rate(group, 0) or 1.0) * (-1 if holds == "velocity" else 1)
        array = part.view(stored.numpy())
        return array if factor == 1 else array.astype(np.float64) * factor

    def settings(self, part: Part) -> dict[str, Any]:
        checkpoint, group = self.checkpoint, self.group(part)
        if group is None or part.stored in checkpoint.frozen:
            return {"training": "frozen"}
        assert checkpoint.optimizer
        rule = Sgd() if isinstance(group.rule, Momentum) and not group.rule.momentum else group.rule
        steps, pull = checkpoint.optimizer.steps.get(part.stored, 0), group.regularization
        is_linear = isinstance(rule, Sgd | Momentum)
        # The sum of two biases that both train moves twice as fast.
        pace = (2 if part.also and part.also not in checkpoint.frozen else 1) / (self.factor if is_linear else 1)
        values = {key: value for key, value in msgspec.structs.asdict(rule).items() if key not in _FORMS}
        if "epsilon" in values:
            is_squared = values.get("epsilon_inside_root") or rule.name == "adadelta"
            values["epsilon"] *= self.factor ** (2 if is_squared else 1)
            if getattr(rule, "epsilon_added_to", None) == "raw":
                values["epsilon"] /= math.sqrt(1 - values["beta2"] ** (steps + 1))
        if "beta1" in values:
            values["step count"] = steps
        rate = self._rate(group, 0)
        clip = self._clips.get(part.stored)
        bounds = [getattr(clip, key) for key in ("low", "high", "limit") if hasattr(clip, key)]
        return {
            "training": "trained",
            "rule": rule.name,
            **values,
            "learning rate": rate * pace,
            "later learning rates": [self._rate(group, ahead) / (rate or 1) for ahead in _LATER],
            "l1": pull.l1 * self.factor,
            "l2": pull.l2 * self.factor,
            "decay per step": pull.decay * (rate if pull.decay_follows_rate else 1),
            "clipping": clip and [type(clip).__name__, *(each and each * self.factor for each in bounds)],
        }

    def _rate(self, group: Group, ahead: int) -> float:
        return group.schedule.rate(self.checkpoint.iteration + ahead, self.checkpoint.epoch + ahead)


def scaled_sides(a: Side, b: Side) -> tuple[Scaled, Scaled]:
    rows = a.checkpoint.run.batch_size or b.checkpoint.run.batch_size or USUAL_BATCH_SIZE
    scales = [
        (optimizer.gradient_scale * (rows if optimizer.works_on_sums else 1) or 1.0) if optimizer else 1.0
        for optimizer in (a.checkpoint.optimizer, b.checkpoint.optimizer)
    ]
    return Scaled(a, 1.0), Scaled(b, loss_ratio(a.checkpoint, b.checkpoint) * scales[0] / scales[1])


def compare_slots(a: Side, b: Side, matches: list[Match], ledger: Ledger) -> None:
    """The values of the slots that both sides store."""
    left, right = scaled_sides(a, b)
    differing, count = {each.name for each in ledger.differences}, 0
    for match in matches:
        shared = [slot for slot in left.stored_slots(match.a) if slot in right.stored_slots(match.b)]
        for slot in shared:
            name, count = f"{match.a.name}/{slot}", count + 1
            if match.a.tensor.shape != match.b.tensor.shape:
                shapes = list(match.a.tensor.shape), list(match.b.tensor.shape)
                ledger.add(Difference("shape", name, *shapes, match.layer))
                continue
            expected, found = left.slot(match.a, slot), right.slot(match.b, slot)
            is_rescaled = "float64" in (expected.dtype.name, found.dtype.name)
            least = match.rounding if is_rescaled else 0.0
            if ledger.judge("optimizer state", name, gap_between(expected, found), match.layer, least):
                continue
            if cause := explain(expected, found, match.gates):
                ledger.diagnose(name, *cause)
            elif match.a.name not in differing:
                cause_text = "the weights agree and their optimizer state does not, so it is stale or another run's"
                ledger.diagnose(name, cause_text, "Save the weights and the optimizer after the same step.")
    if count:
        ledger.checked.append(f"{count} tensors of optimizer state were compared")


def differing_settings(a: Side, b: Side, pairing: Pairing, matches: list[Match], *, training: bool) -> list[Setting]:
    found = [
        Setting(Difference("dtype", each.a.name, *dtypes, each.layer), "dtype", (each.a.name, each.b.name))
        for each in matches
        if len(set(dtypes := (each.a.tensor.dtype, each.b.tensor.dtype))) > 1
    ]
    if not training:
        return found
    left, right = scaled_sides(a, b)
    parameters = [each for each in matches if each.a.stored not in a.checkpoint.buffers]
    found += [setting for match in parameters for setting in _lone_slots(match, left, right)]
    if a.checkpoint.optimizer and b.checkpoint.optimizer:
        for match in parameters:
            places = (match.a.name, match.b.name)
            found += _differing(left.settings(match.a), right.settings(match.b), places, match.layer)
    for unit_a, unit_b in pairing.pairs:
        if unit_a.node and unit_b.node:
            own = [{"momentum": getattr(unit.node and unit.node.layer, "momentum", None)} for unit in (unit_a, unit_b)]
            found += _differing(own[0], own[1], (unit_a.layer, unit_b.layer), unit_a.layer)
    return [*found, *_differing(_of_run(a.checkpoint), _of_run(b.checkpoint), ("", ""), None)]


def _lone_slots(match: Match, left: Scaled, right: Scaled) -> Iterator[Setting]:
    """A slot that is not stored holds its starting value, which the other side may well store."""
    sides = [(left, match.a, right, match.b), (right, match.b, left, match.a)]
    for own, part, other, twin in sides:
        for slot in (slot for slot in own.stored_slots(part) if slot not in other.stored_slots(twin)):
            group, values = other.group(twin), own.slot(part, slot)
            start = other.slot(twin, slot) if group and slot in group.rule.slots else np.zeros(values.shape)
            if start.shape == values.shape and gap_between(start, values).relative <= _SAME_SETTING:
                continue
            name, shape = f"{part.name}/{slot}", list(values.shape)
            missing = Difference("missing_key", name, shape, None, match.layer)
            difference = missing if own is left else Difference("unexpected_key", name, None, shape, match.layer)
            yield Setting(difference, slot, (match.a.name, match.b.name))


def _of_run(checkpoint: Checkpoint) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if checkpoint.optimizer:
        values |= {"iteration": checkpoint.iteration, "epoch": checkpoint.epoch}
    if checkpoint.objective:
        losses = [loss for loss in checkpoint.objective.losses if any(loss.weights or [1])]
        values["loss"] = sorted(loss.kind for loss in losses)
        values["label smoothing"] = sorted(loss.label_smoothing for loss in losses)
        values["class weights"] = sorted(filter(None, map(relative_weights, losses)))
    if checkpoint.network:
        layers = [node.layer for node in checkpoint.network.nodes]
        if not checkpoint.network.exported:
            rates = (getattr(layer, "rate", 0) or getattr(layer, "dropout", 0) for layer in layers)
            values["dropout rates"] = sorted(set(filter(None, rates)))
        scalings = checkpoint.normalizer.values()
        values["normalizer"] = [float(x) for each in scalings for term in each.terms() for x in np.ravel(term)]
    return values


def _differing(
    left: dict[str, Any], right: dict[str, Any], places: tuple[str, str], layer: str | None
) -> Iterator[Setting]:
    for key in (key for key in left if key in right and not _same(left[key], right[key])):
        name = f"{places[0]}: {key}" if places[0] else key
        yield Setting(Difference("value", name, _shown(left[key]), _shown(right[key]), layer), key, places)


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_same, left, right))
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=_SAME_SETTING)
    return bool(left == right)


def _shown(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_shown, value[:6]), *["..."] * (len(value) > 6)]
    return float(f"{value:.7g}") if isinstance(value, float) and math.isfinite(value) else value
