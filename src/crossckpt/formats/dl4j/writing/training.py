"""How each vertex is trained. DL4J gives a layer one updater for its weights, one for its biases, and one clip."""

import math
from dataclasses import dataclass

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.optimizer import ClipNorm, ClipValue, Group, Optimizer, Regularization, Sgd
from crossckpt.core.plain_training import USUAL_BATCH_SIZE
from crossckpt.core.schedules import Constant
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.draft import Binding, Notes, Vertex
from crossckpt.formats.dl4j.writing.java import Json
from crossckpt.formats.dl4j.writing.schedules import room_for
from crossckpt.formats.dl4j.writing.updaters import Setting, Updater, still, updater_of

_DEFAULT_RATE = 1e-3


@dataclass(frozen=True)
class Treatment:
    updater: Updater
    regularization: list[Json]


class Training:
    """`loss_factor` is what DL4J's loss lacks of the source's."""

    def __init__(self, checkpoint: Checkpoint, notes: Notes, loss_factor: float) -> None:
        self._checkpoint, self._notes, self._trainable = checkpoint, notes, frozenset(checkpoint.trainable)
        if checkpoint.optimizer is None and self._trainable:
            detail = f"a DL4J layer needs an updater, here Sgd at {_DEFAULT_RATE:g}; --optimizer and --lr set it"
            notes.add("assumed", "optimizer", detail)
        self._optimizer = checkpoint.optimizer or Optimizer(
            (Group(checkpoint.trainable, Sgd(), Constant(_DEFAULT_RATE)),)
        )
        self._groups = self._optimizer.group_by_parameter()
        self._clips = {name: clip for clip in self._optimizer.clipping for name in clip.parameters}
        self._rows = checkpoint.run.batch_size or USUAL_BATCH_SIZE
        by_rows = self._optimizer.works_on_sums or any(
            each.regularization.decay_divided_by_rows for each in self._optimizer.groups
        )
        if by_rows:
            detail = f"the source's step depends on the batch size, and DL4J's matches it for batches of {self._rows}"
            if checkpoint.run.batch_size:
                notes.add("approximated", "optimizer", detail)
            else:
                notes.add("assumed", "optimizer", f"{detail}; --batch-size sets it")
        self._summed_rows = self._rows if self._optimizer.works_on_sums else 1
        self._gradient_factor = loss_factor * self._optimizer.gradient_scale * self._summed_rows
        self._room = room_for(len({name.rpartition(".")[0] for name in self._trainable}))
        self._updaters: dict[Binding, Updater] = {}

    def trained(self, binding: Binding) -> list[str]:
        return [name for name in binding.sources if name in self._trainable]

    def trains(self, vertex: Vertex) -> bool:
        return any(self.trained(binding) for binding in vertex.bindings.values())

    def updater(self, binding: Binding) -> Updater | None:
        """What carries the slots of this parameter over, unless they have no place in its layer's updater."""
        return self._updaters.get(binding)

    def settings(self, vertex: Vertex) -> Json:
        learned = [each for each in vertex.bindings.values() if each.treatment != "statistic"]
        weights, biases = ([each for each in learned if (each.treatment == "bias") == want] for want in (False, True))
        if vertex.kind == "DepthwiseConvolution2D":
            # DL4J applies a depthwise layer's bias settings to its last weights, so they must not differ.
            weights, biases = learned, []
        of_weights = self._common(vertex, weights)
        of_biases = self._common(vertex, biases) if biases else of_weights
        settings = {
            "iupdater": of_weights.updater.conf,
            "biasUpdater": of_biases.updater.conf if of_biases.updater.conf != of_weights.updater.conf else None,
            "regularization": of_weights.regularization,
            "regularizationBias": of_biases.regularization if any(each.treatment == "bias" for each in learned) else [],
        }
        return settings | self._clipping(vertex, learned)

    def _common(self, vertex: Vertex, bindings: list[Binding]) -> Treatment:
        own = {binding: self._treatment(vertex, binding) for binding in bindings}
        chosen = next((own[each] for each in bindings if self.trained(each)), Treatment(still(), []))
        for binding, treatment in own.items():
            if (treatment.updater.conf, treatment.regularization) != (chosen.updater.conf, chosen.regularization):
                detail = "DL4J trains these parameters of a layer alike, so all take the settings of the first"
                self._notes.approximate(vertex.name, detail)
            if treatment.updater.conf["@class"] == chosen.updater.conf["@class"]:
                self._updaters[binding] = treatment.updater
        for note in chosen.updater.notes:
            self._notes.approximate("optimizer", note)
        return chosen

    def _treatment(self, vertex: Vertex, binding: Binding) -> Treatment:
        names, checkpoint = self.trained(binding), self._checkpoint
        if not names:
            return Treatment(still(), [])
        group, steps = self._groups[names[0]], self._optimizer.steps.get(names[0], 0)
        # Two biases get the same gradient, so their sum moves twice as fast as either.
        setting = Setting(
            group.rule, group.schedule, self._gradient_factor, len(names) / self._summed_rows,
            steps if group.rule.slots else checkpoint.iteration, checkpoint.iteration, checkpoint.epoch, self._room,
        )  # fmt: skip
        updater = updater_of(setting)
        if len(binding.sources) > 1 and not self._sum_moves_alike(binding):
            detail = (
                "DL4J has one bias, the sum of the source's two, and their settings cannot all be applied to the sum"
            )
            self._notes.approximate(vertex.name, detail)
        if binding.treatment == "norm" and group.regularization != Regularization():
            self._notes.approximate(vertex.name, "DL4J applies no weight decay or regularization to a batch norm")
            return Treatment(updater, [])
        return Treatment(updater, self._regularization(group, setting, updater, len(names)))

    def _sum_moves_alike(self, binding: Binding) -> bool:
        names, checkpoint = self.trained(binding), self._checkpoint
        first, *others = (self._groups[name] for name in names)
        own = first.regularization
        if not others:
            frozen = (name for name in binding.sources if name not in names)
            return own == Regularization() or not any(checkpoint.tensors[name].numpy().any() for name in frozen)
        is_linear = first.rule.name in ("sgd", "momentum", "nesterov")
        alike = all(
            (each.rule, each.schedule, each.regularization) == (first.rule, first.schedule, own) for each in others
        )
        return alike and not own.l1 and not own.sign_decay and (is_linear or not own.l2)

    def _regularization(self, group: Group, setting: Setting, updater: Updater, count: int) -> list[Json]:
        own, k = group.regularization, self._gradient_factor
        decay = own.decay / (self._rows if own.decay_divided_by_rows else 1)
        follows_rate = own.decay_follows_rate and "learningRate" in updater.conf
        if own.sign_decay:
            self._notes.approximate(
                "regularization", "DL4J applies an L1 term only before the updater, so it is left out"
            )
        if decay and own.decay_follows_rate:
            decay = decay / updater.rate_factor if follows_rate else decay * setting.rate
            if updater.correction and isinstance(group.schedule, Constant):
                decay, follows_rate = decay * updater.rate_factor * setting.rate, False
            elif updater.correction:
                self._notes.approximate(
                    "regularization", "the decay follows a rate that also corrects the moments' bias"
                )

        def entry(kind: str, key: str, value: float, **settings: object) -> list[Json]:
            fixed = java.nd4j("schedule.FixedSchedule", value=value)
            return [java.nd4j(f"learning.regularization.{kind}", **{key: fixed}, **settings)] if value else []

        return [
            *entry("L1Regularization", "l1", own.l1 / k),
            *entry("L2Regularization", "l2", own.l2 / k / count),
            *entry("WeightDecay", "coeff", decay, applyLR=follows_rate),
        ]

    def _clipping(self, vertex: Vertex, learned: list[Binding]) -> Json:
        names = [name for binding in learned for name in self.trained(binding)]
        clips = [self._clips.get(name) for name in names]
        clip = next(filter(None, clips), None)
        mode, limit, is_exact = "None", 1.0, clip is None
        if isinstance(clip, ClipValue):
            if clip.low is None or clip.high is None or not clip.low < 0 < clip.high:
                self._notes.approximate("clipping", "DL4J cannot clip gradients on one side only, so none is clipped")
                return {"gradientNormalization": mode, "gradientNormalizationThreshold": limit}
            mode, limit = "ClipElementWiseAbsoluteValue", clip.high
            is_exact = all(isinstance(each, ClipValue) and (each.low, each.high) == (-limit, limit) for each in clips)
        elif clip:
            limit, covered = (
                getattr(clip, "limit", 1.0),
                {frozenset(each.parameters) & self._trainable for each in clips if each},
            )
            is_apart = len(covered) > 1 and all(each <= {*names} for each in covered)
            mode = ("ClipL2" if isinstance(clip, ClipNorm) else "RenormalizeL2") + (
                "PerParamType" if is_apart else "PerLayer"
            )
            is_whole = all(binding.rows is None for binding in learned) and len(names) == len(learned)
            is_exact = is_whole and covered == (_by_parameter(vertex) if is_apart else {frozenset(names)})
            is_exact &= all(
                type(each) is type(clip)
                and getattr(each, "limit", 1.0) == limit
                and getattr(each, "epsilon", 0.0) <= 1e-5 * limit
                for each in clips
            )
            is_exact &= isinstance(clip, ClipNorm) or math.isclose(self._gradient_factor, 1)
        if not is_exact:
            detail = "DL4J clips each layer's gradients by themselves and by one threshold, which the source does not"
            self._notes.approximate("clipping", detail)
        return {"gradientNormalization": mode, "gradientNormalizationThreshold": limit / self._gradient_factor}


def _by_parameter(vertex: Vertex) -> set[frozenset[str]]:
    """The source's tensors in each of DL4J's parameters. Peepholes are part of the recurrent weights."""
    members: dict[str, set[str]] = {}
    for role, binding in vertex.bindings.items():
        if binding.treatment != "statistic":
            members.setdefault(role.replace("peephole", "hh"), set()).update(binding.sources)
    return set(map(frozenset, members.values()))
