"""The graphs that apply gradients, in the order that core/optimizer.py gives."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx

from crossckpt.core.optimizer import Clip, ClipValue, Group, Optimizer
from crossckpt.graph.builder import GraphBuilder, Operand
from crossckpt.graph.rules import KERNEL_DOMAIN, RULES, minus_product


@dataclass(frozen=True)
class Segment:
    """Parameters that a step treats alike, and so can lie in one flat vector. `steps` is their count at the start."""

    parameters: tuple[str, ...]
    group: Group
    clip: Clip | None
    steps: int
    works_on_sums: bool = False

    @property
    def is_clipped_by_norm(self) -> bool:
        return self.clip is not None and not isinstance(self.clip, ClipValue)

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


def update_model(
    pieces: Sequence[tuple[Segment, int]], gradient_scale: float
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Updates a stretch of this size from each segment. Also gives, for each output, the input that it replaces.

    Piece i reads `i/weights`, `i/gradient`, `i/<slot>` and `i/<scalar>`. If it is clipped by a norm, which may span
    other graphs, it reads that factor from `i/clipping`.
    """
    graph, replaced = GraphBuilder(), {}
    for index, (segment, size) in enumerate(pieces):
        rule, names = segment.group.rule, [*segment.scalars(0, 0), *["clipping"] * segment.is_clipped_by_norm]
        gradient, weights = (graph.input(f"{index}/{name}", [size]) for name in ("gradient", "weights"))
        slots = {slot: graph.input(f"{index}/{slot}", [size]) for slot in rule.slots}
        scalars = {name: graph.input(f"{index}/{name}", []) for name in names}
        gradient = _regularized(graph, segment, _clipped(graph, segment, gradient, gradient_scale, scalars), weights)
        direction, factor, new = RULES[type(rule)].update(rule, graph, gradient, slots, scalars)
        for name, value in {"weights": _stepped(graph, segment, weights, direction, factor, scalars), **new}.items():
            # Without the Identity of GraphBuilder.output, which would be a further pass.
            graph.graph.output.append(onnx.helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, [size]))
            replaced[value] = f"{index}/{name}"
    model = graph.model()
    model.opset_import.append(onnx.helper.make_opsetid(KERNEL_DOMAIN, 1))
    return model, replaced


def squares_model(sizes: Sequence[int]) -> onnx.ModelProto:
    """Writes the sum of the squares of `i/gradient` to `i/squares`."""
    graph = GraphBuilder()
    for index, size in enumerate(sizes):
        graph.output(f"{index}/squares", graph.total(graph.square(graph.input(f"{index}/gradient", [size]))), [])
    return graph.model()


def sum_model(size: int, terms: Sequence[str]) -> onnx.ModelProto:
    """Writes the sum of these vectors to `sum`."""
    graph = GraphBuilder()
    graph.output("sum", graph.fold("Add", (graph.input(name, [size]) for name in terms)), [size])
    return graph.model()


def _clipped(graph: GraphBuilder, segment: Segment, gradient: str, scale: float, scalars: Mapping[str, str]) -> str:
    if scale != 1:
        gradient = graph.op("Mul", gradient, scale)
    if segment.works_on_sums:
        gradient = graph.op("Mul", gradient, scalars["rows"])
    if isinstance(clip := segment.clip, ClipValue):
        return graph.op("Clip", gradient, *("" if bound is None else bound for bound in (clip.low, clip.high)))
    return graph.op("Mul", gradient, scalars["clipping"]) if clip else gradient


def _regularized(graph: GraphBuilder, segment: Segment, gradient: str, weights: str) -> str:
    regularization = segment.group.regularization
    if regularization.l2:
        gradient = graph.op("Add", gradient, graph.op("Mul", weights, regularization.l2))
    if regularization.l1:
        gradient = graph.op("Add", gradient, graph.op("Mul", graph.op("Sign", weights), regularization.l1))
    return gradient


def _stepped(
    graph: GraphBuilder, segment: Segment, weights: str, direction: str, factor: Operand, scalars: Mapping[str, str]
) -> str:
    regularization = segment.group.regularization
    if not (segment.works_on_sums or regularization.sign_decay or regularization.decay):
        return minus_product(graph, weights, direction, factor)
    update = graph.op("Mul", direction, factor)
    if segment.works_on_sums:
        update = graph.op("Div", update, scalars["rows"])
    if regularization.sign_decay:
        update = graph.op("Add", update, graph.op("Mul", graph.op("Sign", weights), scalars["sign_decay"]))
    if regularization.decay:
        update = minus_product(graph, update, weights, graph.op("Neg", scalars["decay"]))
    return graph.op("Sub", weights, update)
