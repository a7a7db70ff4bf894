"""Any objective as a generated Java loss, for those that DJL's own losses do not give."""

import math
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective
from crossckpt.formats.djl.java_text import java_float, java_record, lambda_body, listed

_TINY = "1.1754944e-38f"


def exact_loss(objective: Objective, network: Network, held: Collection[str]) -> str | None:
    """`network` is the block's, whose `held` outputs lack their softmax or sigmoid. The penalties are left out."""
    if any(loss.predicts_next for loss in objective.losses):
        return None
    shapes, outputs = network.shapes(), [each.name for each in network.outputs]
    lines, recorded = ["NDList parts = new NDList()"], []
    for number, loss in enumerate(objective.losses):
        rank, position = len(shapes[network.node_of(loss.output).name]) + 1, outputs.index(loss.output)
        own = [f"NDArray out = predictions.get({position}), y = labels.get({number})"]
        own += _statements(replace(loss, class_axis=loss.class_axis % rank), loss.output in held)
        scope = "".join(f"\n\t{line};" for line in own)
        lines += [f"{{{scope}\n}}"] if len(objective.losses) > 1 else own
        recorded.append(
            replace(loss, output=str(position), output_is="logits" if loss.output in held else loss.output_is)
        )
    body = lambda_body([*lines, "NDArrays.stack(parts).sum()"]).replace("\n\t};", "\n\t}")
    return f"new ExactLoss({java_record(Objective(tuple(recorded)))},\n(labels, predictions) -> {body})"


def _statements(loss: Loss, is_held: bool) -> Iterator[str]:
    axis, factors = loss.class_axis, ""
    yield "NDArray present = filled(out, 1f)"
    if loss.kind == "cross_entropy":
        classes = f"along(out.getManager().arange((float) out.size({axis})), out, {axis})"
        yield f"NDArray indices = classIndices(y, out, {axis})"
        yield f"y = indices == null ? y : indices.eq({classes})"
        if loss.ignore_index is not None:
            yield f"present = indices == null ? present : present.mul(asFloats(indices.neq({loss.ignore_index})))"
            factors += ".mul(present)"
    yield "y = asFloats(y).reshape(out.getShape())"
    if loss.weights:
        yield f"NDArray weights = out.getManager().create(new float[] {{{listed(map(java_float, loss.weights))}}})"
        factors += f".mul(along(weights, out, {axis}))"
    divisors = {
        "elements": "present.sum()",
        "labels": f"present.sum().div((float) out.size({axis}))",
        "label_weights": f"y{factors}.sum()",
        "rows": "out.getManager().create((float) out.size(0))",
        "nothing": "out.getManager().create(1f)",
    }
    yield f"NDArray divisor = {divisors[loss.divide_by]}"
    if share := loss.label_smoothing:
        yield f"y = y.mul({java_float(1 - share)}).add({java_float(share)} / out.size({axis}))"
    *steps, terms = _terms(loss, is_held)
    yield from steps
    yield f"parts.add({terms}{factors}.sum().mul({java_float(loss.scale)}).div(divisor))"


def _terms(loss: Loss, is_held: bool) -> Iterator[str]:
    hinge = f"Activation.relu(out.mul(y).neg().add({java_float(loss.margin)}))"
    total = f".sum(new int[] {{{loss.class_axis}}}, true)"
    lengths = f"out.square(){total}.add(1e-12f).mul(y.square(){total}.add(1e-12f)).sqrt()"
    plain = {
        "squared_error": "out.sub(y).square()",
        "absolute_error": "out.sub(y).abs()",
        "hinge": hinge,
        "squared_hinge": f"{hinge}.square()",
        "cosine": f"out.mul(y){total}.div({lengths}).neg().add({java_float(loss.margin)})",
    }
    if loss.kind in plain:
        yield plain[loss.kind]
    elif loss.kind == "binary_cross_entropy":
        yield from _binary_terms(loss, is_held)
    elif loss.kind == "cross_entropy":
        yield from _entropy_terms(loss, is_held)
    else:
        *steps, minimized = _entropy_terms(replace(loss, probability_floor=0.0), is_held)
        yield from steps
        if loss.probability_floor and loss.output_is == "probabilities":
            held = f".clip({java_float(loss.probability_floor)}, 1f)"
            yield f"NDArray p = {f'out.softmax({loss.class_axis})' if is_held else 'out'}{held}"
            yield f"withGradientOf(y{held}.mul(y{held}.div(p).log()), {minimized})"
        else:
            yield f"y.mul(y.add({_TINY}).log()).add({minimized})"


def _held(value: str, floor: float) -> str:
    return f"withGradientOf({value}.clip({java_float(floor)}, {java_float(1 - floor)}), {value})" if floor else value


def _entropy_terms(loss: Loss, is_held: bool) -> Iterator[str]:
    floor, axis = loss.probability_floor, loss.class_axis
    if loss.output_is == "log_probabilities":
        yield "y.mul(out).neg()"
    elif loss.output_is == "probabilities" and not is_held:
        yield f"y.mul({_held('out', floor)}.log()).neg()"
    else:
        yield f"NDArray logs = out.logSoftmax({axis})"
        plain = "y.mul(logs).neg()"
        bounds = f"{java_float(math.log(floor or 1))}, {java_float(math.log1p(-floor))}"
        reported = f"y.mul(logs.clip({bounds})).neg()" if floor else plain
        minimized = "Detached.of(logs.exp().sub(y)).mul(out)" if loss.labels_sum_to_one else plain
        yield plain if reported == minimized else f"withGradientOf({reported}, {minimized})"


def _binary_terms(loss: Loss, is_held: bool) -> Iterator[str]:
    if loss.output_is == "logits" or (is_held and not loss.probability_floor):
        yield "Activation.softPlus(out).sub(out.mul(y))"
    else:
        yield f"NDArray p = {'Activation.sigmoid(out)' if is_held else 'out'}"
        yield f"p = {_held('p', loss.probability_floor)}"
        yield f"y.mul(p.add({_TINY}).log()).add(y.neg().add(1f).mul(p.neg().add(1f).add({_TINY}).log())).neg()"
