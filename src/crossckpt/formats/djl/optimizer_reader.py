"""The sidecar's optimizer to the core's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import Adam, ClipValue, Group, Momentum, Optimizer, Regularization, Rule, Sgd
from crossckpt.core.schedules import Constant, Schedule
from crossckpt.core.tensor import Tensor
from crossckpt.formats.djl.sidecar import Described, SavedOptimizer, Sidecar, Unrunnable, damaged
from crossckpt.formats.djl.trackers import read_schedule

PACKAGE = "ai.djl.training.optimizer"
SLOT_NAMES = {"momentum": "momentumStates", "first_moment": "means", "second_moment": "variances"}
_DEFAULT_RATE = 1e-3


@dataclass(frozen=True)
class ReadOptimizer:
    optimizer: Optimizer
    slots: dict[str, dict[str, Tensor]]
    findings: list[Finding]


def completed_steps(saved: SavedOptimizer) -> int:
    return saved.num_update or saved.begin_num_update or 0


def read_optimizer(
    sidecar: Sidecar, saved: SavedOptimizer, names: Mapping[str, str], parameters: Sequence[str], frozen: frozenset[str]
) -> ReadOptimizer:
    """`names` gives the checkpoint's name for each of DJL's. Raises Unrunnable for a rule that the engine lacks."""
    on_mxnet, kind = sidecar.contents.engine == "MXNet", saved.name_in(PACKAGE)
    rule, decay, clip = _rule(saved, on_mxnet), saved.setting("weightDecays", float), saved.setting("clipGrad", float)
    findings: list[Finding] = []
    schedule = _schedule(saved, findings)
    regularization = Regularization(decay=decay) if kind == "AdamW" else Regularization(l2=decay)
    steps = completed_steps(saved)
    optimizer = Optimizer(
        (Group(tuple(parameters), rule, schedule, regularization),),
        {name: steps for name in parameters if name not in frozen},
        # The PyTorch engine clips from above only.
        (ClipValue(tuple(parameters), -clip if on_mxnet else None, clip),) if clip >= 0 else (),
        saved.setting("rescaleGrad", float),
    )
    if on_mxnet and kind == "Adam" and decay and clip >= 0:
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


def _schedule(saved: SavedOptimizer, findings: list[Finding]) -> Schedule:
    """A tracker of the user's own must not cost the moments."""
    try:
        return read_schedule(saved.setting("learningRateTracker", Described))
    except Unrunnable as error:
        findings.append(Finding("assumed", "learning rate", f"{error}, so it is {_DEFAULT_RATE:g}; --lr sets it"))
        return Constant(_DEFAULT_RATE)


def _rule(saved: SavedOptimizer, on_mxnet: bool) -> Rule:
    kind = saved.name_in(PACKAGE)
    if kind == "Sgd":
        momentum = saved.setting("momentum", float)
        return Momentum(momentum, buffer="velocity" if on_mxnet else "update") if momentum else Sgd()
    if kind in ("Adam", "AdamW"):
        beta1, beta2, epsilon = (saved.setting(key, float) for key in ("beta1", "beta2", "epsilon"))
        if 0 <= beta1 < 1 and 0 <= beta2 < 1:
            return Adam(beta1, beta2, epsilon, "raw")
    raise Unrunnable(f"crossckpt cannot run {saved.java_class} with these settings as DJL does")


def _slots(
    sidecar: Sidecar, saved: SavedOptimizer, names: Mapping[str, str], rule: Rule
) -> dict[str, dict[str, Tensor]]:
    expected, slots = {SLOT_NAMES[slot]: slot for slot in rule.slots}, {}
    for name, stored in (saved.state or {}).items():
        if name not in names or stored.keys() != expected.keys():
            raise damaged(sidecar.path, f"expected {list(expected)} for a parameter, found {list(stored)} for {name!r}")
        slots[names[name]] = {slot: sidecar.tensor(stored[key]) for key, slot in expected.items()}
    return slots
