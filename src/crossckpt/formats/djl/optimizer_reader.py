"""The sidecar's optimizer to the core's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from crossckpt.core.description import to_plain
from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import (
    AdaDelta,
    AdaGrad,
    Adam,
    ClipValue,
    Group,
    Momentum,
    Optimizer,
    Regularization,
    RmsProp,
    Rule,
    Sgd,
)
from crossckpt.core.schedules import Constant, Schedule
from crossckpt.core.tensor import Tensor
from crossckpt.formats.djl.exact_optimizer import Recorded, field_of, renamed
from crossckpt.formats.djl.sidecar import Described, SavedOptimizer, Sidecar, Unrunnable, damaged
from crossckpt.formats.djl.trackers import read_schedule

PACKAGE = "ai.djl.training.optimizer"
MXNET_ONLY = ("Nag", "Adagrad", "RmsProp", "Adadelta")
_DEFAULT_RATE = 1e-3


@dataclass(frozen=True)
class ReadOptimizer:
    optimizer: Optimizer
    slots: dict[str, dict[str, Tensor]]
    findings: list[Finding]


def slot_fields(rule: Rule) -> dict[str, str | None]:
    """The fields in which DJL's class keeps its state, each with the slot that it holds, if any."""
    if isinstance(rule, RmsProp):
        centered = {"variances": "first_moment", "momentums": "momentum" if rule.momentum else None}
        return {"means": "second_moment", **(centered if rule.centered else {})}
    fields: dict[type, tuple[str, ...]] = {
        Momentum: ("momentumStates",),
        Adam: ("means", "variances"),
        AdaGrad: ("history",),
        AdaDelta: ("accumG", "accumDelta"),
    }
    return dict(zip(fields.get(type(rule), ()), rule.slots, strict=True))


def completed_steps(saved: SavedOptimizer) -> int:
    return saved.num_update or saved.begin_num_update or 0


def read_optimizer(
    sidecar: Sidecar, saved: SavedOptimizer, names: Mapping[str, str], parameters: Sequence[str], frozen: frozenset[str]
) -> ReadOptimizer:
    """`names` gives the checkpoint's name for each of DJL's. Raises Unrunnable for a rule that the engine lacks."""
    if saved.is_generated:
        return _generated(sidecar, saved, names, frozen)
    kind = saved.name_in(PACKAGE)
    on_mxnet = sidecar.contents.engine == "MXNet" or kind in MXNET_ONLY
    rule, decay, clip = _rule(saved, on_mxnet), saved.setting("weightDecays", float), saved.setting("clipGrad", float)
    findings: list[Finding] = []
    schedule = Constant(1.0) if kind == "Adadelta" else _schedule(saved, findings)
    regularization = Regularization(decay=decay) if kind == "AdamW" else Regularization(l2=decay)
    steps, is_clipped = completed_steps(saved), clip > 0 if kind == "Adadelta" else clip >= 0
    optimizer = Optimizer(
        (Group(tuple(parameters), rule, schedule, regularization),),
        {name: steps for name in parameters if name not in frozen},
        # The PyTorch engine clips from above only.
        (ClipValue(tuple(parameters), -clip if on_mxnet else None, clip),) if is_clipped else (),
        saved.setting("rescaleGrad", float),
    )
    if kind == "Nag" and decay:
        detail = "MXNet decays its momentum by the new weights, and crossckpt by the old"
        findings.append(Finding("approximated", "optimizer", detail))
    if on_mxnet and kind in ("Adam", "RmsProp") and decay and clip >= 0:
        findings.append(
            Finding("approximated", "optimizer", "MXNet clips after adding the decay, and crossckpt before")
        )
    if (sidecar.contents.devices or 1) > 1:
        detail = "DJL counts a step once for each device, so its schedule and bias correction run faster than here"
        findings.append(Finding("approximated", "optimizer", detail))
    if saved.update_counts is not None:
        counts = {names.get(name): count for name, count in saved.update_counts.items()}
        if late := [name for name in optimizer.steps if counts.get(name, saved.begin_num_update or 0) != steps]:
            detail = "updated less often than the rest; DJL's step number for it can lag behind the one used here"
            findings.append(Finding("approximated", ", ".join(late), detail))
    return ReadOptimizer(optimizer, _slots(sidecar, saved, names, rule), findings)


def _generated(
    sidecar: Sidecar, saved: SavedOptimizer, names: Mapping[str, str], frozen: frozenset[str]
) -> ReadOptimizer:
    recorded, by_position = saved.record(Recorded), {str(number): name for number, name in enumerate(names.values())}
    try:
        optimizer = renamed(recorded.optimizer, by_position)
    except ValueError as error:
        raise Unrunnable(f"{saved.java_class} does not fit the block ({error})") from None
    groups, since = optimizer.group_by_parameter(), max(completed_steps(saved) - recorded.iteration, 0)
    steps = {name: optimizer.steps.get(name, 0) + since for name in groups if name not in frozen}
    slots = {}
    for name, stored in (saved.state or {}).items():
        fields = {field_of(slot): slot for slot in groups[names[name]].rule.slots} if names.get(name) in groups else {}
        if not fields.keys() >= stored.keys():
            raise damaged(sidecar.path, f"expected {list(fields)} for {name!r}, found {list(stored)}")
        slots[names[name]] = {slot: sidecar.tensor(stored[key]) for key, slot in fields.items() if key in stored}
    return ReadOptimizer(replace(optimizer, steps=steps), slots, [])


def _schedule(saved: SavedOptimizer, findings: list[Finding]) -> Schedule:
    """A tracker of the user's own must not cost the moments."""
    try:
        return read_schedule(saved.setting("learningRateTracker", Described))
    except Unrunnable as error:
        findings.append(Finding("assumed", "learning rate", f"{error}, so it is {_DEFAULT_RATE:g}; --lr sets it"))
        return Constant(_DEFAULT_RATE)


def _rule(saved: SavedOptimizer, on_mxnet: bool) -> Rule:
    def number(key: str) -> float:
        return saved.setting(key, float)

    kind = saved.name_in(PACKAGE)
    rule: Rule
    if kind in ("Sgd", "Nag"):
        momentum = number("momentum")
        rule = Momentum(momentum, kind == "Nag", "velocity" if on_mxnet else "update") if momentum else Sgd()
    elif kind in ("Adam", "AdamW"):
        rule = Adam(number("beta1"), number("beta2"), number("epsilon"), "raw")
    elif kind == "Adagrad":
        rule = AdaGrad(number("epsilon"), epsilon_inside_root=True)
    elif kind == "RmsProp":
        # Unless it is centred, it ignores its momentum.
        centered = saved.setting("centered", bool)
        rule = RmsProp(number("rho"), number("epsilon"), True, centered, number("momentum") * centered, "velocity")
    elif kind == "Adadelta":
        rule = AdaDelta(number("rho"), number("epsilon"))
    else:
        raise Unrunnable(f"crossckpt has no rule for {saved.java_class}")
    try:
        # Converting checks the ranges.
        return msgspec.convert(to_plain(rule), type(rule))
    except msgspec.ValidationError as error:
        raise Unrunnable(f"{saved.java_class} has settings that cannot be run ({error})") from None


def _slots(
    sidecar: Sidecar, saved: SavedOptimizer, names: Mapping[str, str], rule: Rule
) -> dict[str, dict[str, Tensor]]:
    expected, slots = slot_fields(rule), {}
    for name, stored in (saved.state or {}).items():
        if name not in names or stored.keys() != expected.keys():
            raise damaged(sidecar.path, f"expected {list(expected)} for a parameter, found {list(stored)} for {name!r}")
        slots[names[name]] = {slot: sidecar.tensor(stored[key]) for key, slot in expected.items() if slot}
    return slots
