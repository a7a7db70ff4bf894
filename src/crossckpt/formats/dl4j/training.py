"""How each layer is trained, and where the updater keeps its state."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from crossckpt.core.objective import Penalty
from crossckpt.core.optimizer import Clip, Group, Optimizer, Regularization, Rule
from crossckpt.core.schedules import Schedule
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.parts import Stored
from crossckpt.formats.dl4j.releases import Release
from crossckpt.formats.dl4j.structure import Unit
from crossckpt.formats.dl4j.updaters import Penalties, Updater, clipping_of, penalties_of, updater_of


@dataclass(frozen=True)
class Parameter:
    """A slice of coefficients.bin. Running statistics and the contents of a FrozenLayer have no updater."""

    name: str
    stored: Stored
    unit: Unit
    updater: Updater | None
    penalties: Penalties


def check_settings(unit: Unit, release: Release) -> None:
    """Raise for a training setting that is not handled, before any tensor has a name."""
    if unit.layer is None or not unit.stored or _has_no_updater(unit, release):
        return
    clipping_of(unit.layer, [])
    updaters = [updater_of(unit.layer, each.treatment, release) for each in unit.stored]
    for each in unit.stored:
        penalties_of(unit.layer, each.treatment, release)
    if lists_bias_last(unit) and updaters[0] != updaters[1]:
        raise NotHandledError("a separable or depthwise convolution with a biasUpdater, which DL4J applies to weights")


def lists_bias_last(unit: Unit) -> bool:
    """These layers store their bias first but tell the updater that it is last, so its ranges are shifted."""
    shifted = unit.layer is not None and unit.layer.java_class.endswith(
        ("SeparableConvolution2D", "DepthwiseConvolution2D")
    )
    return shifted and unit.stored[0].treatment == "bias"


def _has_no_updater(unit: Unit, release: Release) -> bool:
    return unit.status == "frozen" and release >= Release.BETA2


def parameters_of(units: list[Unit], release: Release, by_rows: bool) -> Iterator[Parameter]:
    for unit in units:
        for name, stored in unit.tensors.items():
            assert unit.layer is not None
            treatment = "statistic" if _has_no_updater(unit, release) else stored.treatment
            updater = None if treatment == "statistic" else updater_of(unit.layer, treatment, release)
            yield Parameter(name, stored, unit, updater, penalties_of(unit.layer, treatment, release, by_rows))


def state_order(parameters: list[Parameter], release: Release, listed: list[str]) -> Iterator[tuple[Parameter, str]]:
    """The slots in the order of updaterState.bin.

    A run of parameters with equal updaters is one block, which holds the first slot of all of them, then the second.
    Before 0.9 each parameter was a block, and a graph's vertices came as `listed` in its JSON.
    """

    def block_of(each: Parameter) -> object:
        if release < Release.V0_9:
            return each.unit.vertex.name, each.stored.key
        return each.updater and each.updater.settings

    if release < Release.V0_9:
        position = {name: index for index, name in enumerate(listed)}
        parameters = sorted(parameters, key=lambda each: position.get(each.unit.vertex.name, 0))
    for _, run in itertools.groupby(parameters, block_of):
        block = list(run)
        for slot in block[0].updater.rule.slots if block[0].updater else ():
            yield from ((parameter, slot) for parameter in block)


def optimizer_of(parameters: list[Parameter], units: list[Unit], iteration: int, on_sums: bool) -> Optimizer | None:
    members: dict[tuple[Rule, Schedule, Regularization], list[str]] = {}
    for each in parameters:
        if each.updater:
            key = (each.updater.rule, each.updater.schedule, each.penalties.regularization)
            members.setdefault(key, []).append(each.name)
    clipping: list[Clip] = []
    for unit in units:
        learned: dict[str, tuple[str, ...]] = {}
        for name, stored in unit.tensors.items():
            if stored.treatment != "statistic":
                learned[stored.key] = (*learned.get(stored.key, ()), name)
        if unit.layer and learned and unit.status == "trained":
            clipping += clipping_of(unit.layer, list(learned.values()))
    groups = tuple(Group(tuple(names), *key) for key, names in members.items())
    steps = {each.name: iteration for each in parameters if each.updater and iteration}
    return Optimizer(groups, steps, tuple(clipping), works_on_sums=on_sums) if groups else None


def score_penalties(parameters: list[Parameter], by_rows: bool) -> tuple[Penalty, ...]:
    """Neither frozen wrapper adds to the score, nor does attention."""
    by_abs: dict[float, list[str]] = {}
    by_squares: dict[float, list[str]] = {}
    for each in parameters:
        if each.unit.status in ("trained", "unreached") and each.unit.kind != "SelfAttentionLayer":
            by_abs.setdefault(each.penalties.sum_abs, []).append(each.name)
            by_squares.setdefault(each.penalties.sum_squares, []).append(each.name)
    return (
        *(Penalty(tuple(names), "sum_abs", factor, by_rows) for factor, names in by_abs.items() if factor),
        *(Penalty(tuple(names), "sum_squares", factor, by_rows) for factor, names in by_squares.items() if factor),
    )
