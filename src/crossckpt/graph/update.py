"""The graph that applies gradients, in the order that core/optimizer.py gives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx

from crossckpt.core.optimizer import Clip, ClipNorm, ClipValue, Group, Optimizer, Renormalize
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.rules import RULES


@dataclass(frozen=True)
class Segment:
    """Parameters that a step treats alike, and so can lie in one flat vector. `steps` is their count at the start."""

    parameters: tuple[str, ...]
    group: Group
    clip: Clip | None
    steps: int
    works_on_sums: bool = False

    def scalars(self, rate: float, steps_since: int, rows: int = 1) -> dict[str, float]:
        rule, regularization = self.group.rule, self.group.regularization
        scalars = RULES[type(rule)].scalars(rule, rate, self.steps + steps_since + 1)
        if self.works_on_sums:
            scalars["rows"] = rows
        if not (regularization.decay or regularization.sign_decay):
            return scalars
        for name, amount in [("decay", regularization.decay), ("sign_decay", regularization.sign_decay)]:
            if amount:
                amount *= rate if regularization.decay_follows_rate else 1
                scalars[name] = amount / rows if regularization.decay_divided_by_rows else amount
        return scalars


def segments_of(optimizer: Optimizer, parameters: Iterable[str]) -> list[Segment]:
    group_of = {name: index for index, group in enumerate(optimizer.groups) for name in group.parameters}
    clip_of = {name: index for index, clip in enumerate(optimizer.clipping) for name in clip.parameters}
    alike: dict[tuple[int, int | None, int], list[str]] = {}
    for name in parameters:
        alike.setdefault((group_of[name], clip_of.get(name), optimizer.steps.get(name, 0)), []).append(name)
    clips: dict[int | None, Clip | None] = {None: None}
    clips.update(enumerate(optimizer.clipping))
    return [
        Segment(tuple(names), optimizer.groups[group], clips[clip], steps, optimizer.works_on_sums)
        for (group, clip, steps), names in alike.items()
    ]


def update_model(segments: Sequence[Segment], sizes: Sequence[int], gradient_scale: float) -> onnx.ModelProto:
    """Segment i reads `i/weights`, `i/gradient`, `i/<slot>` and `i/<scalar>`; it writes `new/` + weights and slots."""
    graph = GraphBuilder()
    gradients = [graph.input(f"{index}/gradient", [size]) for index, size in enumerate(sizes)]
    if gradient_scale != 1:
        gradients = [graph.op("Mul", gradient, gradient_scale) for gradient in gradients]
    all_scalars = [
        {name: graph.input(f"{index}/{name}", []) for name in segment.scalars(0, 0)}
        for index, segment in enumerate(segments)
    ]
    if segments[0].works_on_sums:
        gradients = [graph.op("Mul", gradient, all_scalars[0]["rows"]) for gradient in gradients]
    gradients = _clipped(graph, segments, gradients)
    for index, (segment, size, gradient) in enumerate(zip(segments, sizes, gradients, strict=True)):
        rule, regularization = segment.group.rule, segment.group.regularization
        weights = graph.input(f"{index}/weights", [size])
        slots = {slot: graph.input(f"{index}/{slot}", [size]) for slot in rule.slots}
        scalars = all_scalars[index]
        if regularization.l2:
            gradient = graph.op("Add", gradient, graph.op("Mul", weights, regularization.l2))
        if regularization.l1:
            gradient = graph.op("Add", gradient, graph.op("Mul", graph.op("Sign", weights), regularization.l1))
        update, new_slots = RULES[type(rule)].update(rule, graph, gradient, slots, scalars)
        if segment.works_on_sums:
            update = graph.op("Div", update, scalars["rows"])
        if regularization.sign_decay:
            update = graph.op("Add", update, graph.op("Mul", graph.op("Sign", weights), scalars["sign_decay"]))
        if regularization.decay:
            update = graph.op("Add", update, graph.op("Mul", weights, scalars["decay"]))
        for name, value in {"weights": graph.op("Sub", weights, update), **new_slots}.items():
            graph.output(f"new/{index}/{name}", value, [size])
    return graph.model()


def _clipped(graph: GraphBuilder, segments: Sequence[Segment], gradients: Sequence[str]) -> list[str]:
    factors: dict[Clip, str] = {}
    clipped = []
    for segment, gradient in zip(segments, gradients, strict=True):
        clip = segment.clip
        if isinstance(clip, ClipValue):
            gradient = graph.op("Clip", gradient, *("" if bound is None else bound for bound in (clip.low, clip.high)))
        elif clip:
            if clip not in factors:
                members = (each for owner, each in zip(segments, gradients, strict=True) if owner.clip is clip)
                norm = graph.op("Sqrt", graph.fold("Add", (graph.total(graph.square(each)) for each in members)))
                factors[clip] = _factor(graph, clip, norm)
            gradient = graph.op("Mul", gradient, factors[clip])
        clipped.append(gradient)
    return clipped


def _factor(graph: GraphBuilder, clip: ClipNorm | Renormalize, norm: str) -> str:
    if isinstance(clip, Renormalize):
        return graph.op("Where", graph.op("Equal", norm, 0.0), 1.0, graph.op("Reciprocal", norm))
    return graph.op("Min", graph.op("Div", clip.limit, graph.op("Add", norm, clip.epsilon)), 1.0)
