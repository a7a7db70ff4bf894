"""Puts a checkpoint's optimizer, regularization, clipping and frozen layers into an .ini.

Where the source's gradient is k times nntrainer's, the same steps follow from an l2 and a clipping limit divided by k,
and then from k times the rate for sgd, or for adam from m / k, v / k ** 2 and epsilon / k.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import Adam, ClipNorm, Group, Momentum, Optimizer, Sgd
from crossckpt.core.schedules import Constant
from crossckpt.formats.nntrainer import releases
from crossckpt.formats.nntrainer.assembly import Stored
from crossckpt.formats.nntrainer.blueprint import Blueprint
from crossckpt.formats.nntrainer.decode_training import CLIP_EPSILON, six_decimals, training_of
from crossckpt.formats.nntrainer.encode_schedule import encode_schedule
from crossckpt.formats.nntrainer.ini import OPTIMIZER, SCHEDULER, Ini
from crossckpt.formats.nntrainer.releases import Release, has
from crossckpt.formats.nntrainer.section import Section, number
from crossckpt.formats.nntrainer.support import OLD_STYLE_KEYS

_MODEL_KEYS = [*OLD_STYLE_KEYS, "clip_grad_by_norm", "loss_scale"]
_LAYER_KEYS = [
    "trainable", "weight_decay", "bias_decay", "weight_regularizer", "weight_regularizer_constant", "clip_grad_by_norm",
]  # fmt: skip


@dataclass(frozen=True)
class Target:
    """`sources` maps the .ini's tensors to the checkpoint's. The source's gradient is `factor` times nntrainer's.

    clips_batch_norm: the release keeps the running statistics of a clipped layer, or the source has lost them already.
    uses_adamw: the source is nntrainer's own adamw, whose moments no file holds.
    """

    release: Release
    sources: Mapping[str, str]
    factor: float
    clips_batch_norm: bool
    uses_adamw: bool


def encode_training(ini: Ini, blueprint: Blueprint, checkpoint: Checkpoint, target: Target) -> list[Finding]:
    """Replaces whatever the .ini said about training, in place."""
    for section, keys in [(ini.model, _MODEL_KEYS), *((each, _LAYER_KEYS) for each in ini.layers)]:
        section.values = {key: value for key, value in section.values.items() if key not in keys}
    ini.put(OPTIMIZER, None)
    ini.put(SCHEDULER, None)
    trainable = set(checkpoint.trainable)
    trained = [each for each in blueprint.stored if target.sources.get(each.name) in trainable]
    findings = list(_freeze(blueprint, {each.name for each in trained}))
    optimizer = checkpoint.optimizer
    if optimizer is None or not optimizer.groups:
        return findings
    by_parameter = optimizer.group_by_parameter()
    groups = {each.name: by_parameter[target.sources[each.name]] for each in trained}
    main = _main_group(optimizer, trained, groups)
    findings += _write_rule(ini, main, checkpoint, target)
    if others := [name for name, group in groups.items() if (group.rule, group.schedule) != (main.rule, main.schedule)]:
        detail = "nntrainer has one rule and one rate for all parameters, so these take those of the others"
        findings.append(Finding("approximated", ", ".join(others), detail))
    wanted = {name: _coupled_l2(group, main)[0] / target.factor for name, group in groups.items()}
    findings += _write_regularization(blueprint, checkpoint, wanted, target)
    findings += _write_clipping(optimizer, trained, target)
    # Only now, since under adamw clipping decides whether a layer's decay counts.
    written = training_of(ini, blueprint).optimizer
    assert written is not None
    return [*findings, *_lost_regularization(written, wanted, groups, main, target)]


def _freeze(blueprint: Blueprint, trained: set[str]) -> Iterator[Finding]:
    parameters = [each for each in blueprint.stored if not each.is_buffer]
    training = {each.section.name for each in parameters if each.name in trained}
    for each in parameters:
        if each.section.name not in training:
            each.section.values["trainable"] = "false"
    if thawed := [each.name for each in parameters if each.section.name in training and each.name not in trained]:
        detail = "it is frozen or absent in the source, and will train, since nntrainer freezes whole layers"
        yield Finding("approximated", ", ".join(thawed), detail)


def _main_group(optimizer: Optimizer, trained: list[Stored], groups: Mapping[str, Group]) -> Group:
    """The one whose rule and rate train the most values."""

    def size(candidate: Group) -> int:
        alike = {
            id(each) for each in optimizer.groups if (each.rule, each.schedule) == (candidate.rule, candidate.schedule)
        }
        return sum(each.layout.size for each in trained if id(groups[each.name]) in alike)

    return max({(group.rule, group.schedule): group for group in optimizer.groups}.values(), key=size)


def _write_rule(ini: Ini, group: Group, checkpoint: Checkpoint, target: Target) -> Iterator[Finding]:
    rule, values = group.rule, {"type": "sgd"}
    if isinstance(rule, Adam):
        values = {"type": "adam", "beta1": number(rule.beta1), "beta2": number(rule.beta2)}
        values["epsilon"] = number(rule.epsilon / target.factor)
        if target.uses_adamw:
            values |= {"type": "adamw", "weight_decay": number(group.regularization.decay)}
        elif rule.epsilon_added_to == "corrected" and has(target.release, "torch_ref"):
            values["torch_ref"] = "true"
        elif rule.epsilon_added_to == "corrected":
            yield Finding("approximated", "optimizer", "nntrainer 0.3 adds epsilon before the bias correction")
    elif not isinstance(rule, Sgd):
        detail = f"nntrainer has only sgd and adam, so {rule.name} becomes plain sgd at the same rate"
        if isinstance(rule, Momentum) and rule.momentum < 1:
            detail += f", whose steps are about {(1 - rule.momentum) / (1 - rule.dampening or 1):.2g} times as long"
        yield Finding("approximated", "optimizer", detail)

    factor = 1.0 if isinstance(rule, Adam) else target.factor
    schedule, departure = encode_schedule(
        group.schedule, factor, checkpoint.iteration, checkpoint.epoch, target.release
    )
    if target.release > releases.V0_3:
        ini.put(SCHEDULER, schedule)
    else:
        values = schedule | values
        if any(six_decimals(float(text)) != float(text) for key, text in schedule.items() if key.endswith("rate")):
            departure = departure or "in [Optimizer], where 0.3 has it, later releases round it to six decimals"
    ini.put(OPTIMIZER, values)
    if departure:
        yield Finding("approximated", "learning rate", departure)


def _coupled_l2(group: Group, main: Group) -> tuple[float, bool]:
    """The l2 that does the group's work, and whether that includes its decay: under sgd the two are one."""
    own, schedule = group.regularization, group.schedule
    if not own.decay or isinstance(main.rule, Adam):
        return own.l2, not own.decay
    if own.decay_follows_rate:
        return own.l2 + own.decay, True
    if isinstance(schedule, Constant) and schedule.value:
        return own.l2 + own.decay / schedule.value, True
    return own.l2, False


def _write_regularization(
    blueprint: Blueprint, checkpoint: Checkpoint, wanted: Mapping[str, float], target: Target
) -> Iterator[Finding]:
    penalties = checkpoint.objective.penalties if checkpoint.objective else ()
    printed = {
        name: 2 * each.coefficient for each in penalties if each.measure == "l2_norm" for name in each.parameters
    }
    for each in blueprint.stored:
        if wanted.get(each.name):
            constant = printed.get(target.sources[each.name], 0.0) / target.factor
            # adamw may pass over a layer's decay, but never over its regularizer.
            constant = constant or (wanted[each.name] if target.uses_adamw else 0.0)
            _write_l2(each.section, each.is_bias, wanted[each.name], constant, target.release)
    if any(each.measure != "l2_norm" and each.coefficient for each in penalties):
        yield Finding("interface", "loss", "the loss that nntrainer prints leaves out the source's penalty terms")


def _lost_regularization(
    written: Optimizer, wanted: Mapping[str, float], groups: Mapping[str, Group], main: Group, target: Target
) -> Iterator[Finding]:
    found = {name: group.regularization.l2 for name, group in written.group_by_parameter().items()}
    losses = {
        "nntrainer cannot give it an l2 of its own, so it has that of its layer": [
            name for name in groups if not math.isclose(found[name], wanted[name], rel_tol=1e-9)
        ],
        "nntrainer has no l1, so that pull is gone": [
            name for name, group in groups.items() if group.regularization.l1
        ],
        "nntrainer saves no moments for decoupled weight decay (AdamW), so the state is kept and the decay is gone": [
            name for name, group in groups.items() if not _coupled_l2(group, main)[1] and not target.uses_adamw
        ],
    }
    yield from (Finding("approximated", ", ".join(names), detail) for detail, names in losses.items() if names)


def _write_l2(section: Section, is_bias: bool, l2: float, printed: float, release: Release) -> None:
    """`weight_regularizer` and `weight_decay` pull alike. Only the first shows in the loss, and is in 0.3."""
    has_decay = has(release, "weight_decay")
    has_regularizer = not is_bias and not section.type.endswith("normalization")
    constant = (min(printed, l2) if has_decay else l2) if has_regularizer else 0.0
    if constant:
        section.values |= {"weight_regularizer": "l2norm", "weight_regularizer_constant": number(constant)}
    if has_decay and not math.isclose(l2, constant, rel_tol=1e-10):
        section.values["bias_decay" if is_bias else "weight_decay"] = number(l2 - constant)


def _write_clipping(optimizer: Optimizer, trained: list[Stored], target: Target) -> Iterator[Finding]:
    if not optimizer.clipping:
        return
    clip = optimizer.clipping[0]
    limit = clip.limit / target.factor if isinstance(clip, ClipNorm) else 0.0
    is_possible = len(optimizer.clipping) == 1 and limit > CLIP_EPSILON and has(target.release, "clip_grad_by_norm")
    if not is_possible or not isinstance(clip, ClipNorm):
        yield Finding("dropped", "clipping", "nntrainer clips only by one norm over all clipped layers, from 0.4 on")
        return
    wanted = set(clip.parameters)
    # Each layer has the key, because in [Model] it would be rounded, and would reach the frozen layers too.
    for each in trained:
        is_spared = each.section.type == "batch_normalization" and not target.clips_batch_norm
        if target.sources[each.name] in wanted and not is_spared:
            each.section.values["clip_grad_by_norm"] = number(limit)
    differing = [
        each.name
        for each in trained
        if ("clip_grad_by_norm" in each.section.values) != (target.sources[each.name] in wanted)
    ]
    if differing:
        detail = (
            "its clipping differs: nntrainer clips whole layers, and 0.5 would lose a clipped batch normalization's "
            "running statistics, which --to nntrainer@0.6 keeps"
        )
        yield Finding("approximated", ", ".join(differing), detail)
    if abs(clip.epsilon / target.factor - CLIP_EPSILON) > 1e-4 * limit:
        yield Finding(
            "approximated", "clipping", f"nntrainer adds {CLIP_EPSILON} to the norm, against a limit of {limit:g}"
        )
