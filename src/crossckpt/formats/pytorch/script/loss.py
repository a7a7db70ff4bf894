"""The script's `loss` function."""

import math

from crossckpt.core.layers import Activation, Softmax
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective, Penalty
from crossckpt.formats.pytorch.script.text import block, literal, wrapped

_DENSE_LABELS = '''def dense_labels(y, output, axis=1):
    """Labels in the output's shape. Class indices become one-hot rows."""
    if y.shape != output.shape:
        column = y if y.ndim == output.ndim else y.unsqueeze(axis)
        if output.shape[axis] > 1 and column.shape[axis] == 1 and torch.equal(column, column.long().to(column)):
            column = F.one_hot(column.squeeze(axis).long(), output.shape[axis]).movedim(-1, axis)
        if column.shape != output.shape:
            raise ValueError(f"expected class indices or labels of shape {list(output.shape)}, found {list(y.shape)}")
        y = column
    return y.to(output.dtype)'''

_WITH_GRADIENT_OF = '''def with_gradient_of(other, value):
    """Has the value of one tensor and the gradient of another."""
    return value.detach() + (other - other.detach())'''

_IN_ORDER = '''def in_order(values, names):
    """From a dict by name, a tuple or a single tensor."""
    if isinstance(values, dict):
        return [values.get(name) for name in names]
    return list(values) if isinstance(values, (tuple, list)) else [values]'''

_NO_LOSS = """def loss(model, x, y):
    raise NotImplementedError("The source does not say which loss it used. Write it here, or convert with --loss.")"""

_MEASURES = {"sum_abs": "abs().sum()", "sum_squares": "square().sum()", "l2_norm": "norm()"}
_SMALLEST_FLOAT = "1.1754944e-38"


def reads_logits(loss: Loss, network: Network) -> bool:
    """Whether the loss is computed from the values before the output's last layer."""
    node = network.node_of(loss.output)
    last, rank = node.layer, len(network.shapes()[node.name]) + 1
    if loss.kind == "cross_entropy" and loss.output_is == "probabilities":
        return isinstance(last, Softmax) and not last.log and last.axis % rank == loss.class_axis % rank
    is_sigmoid = isinstance(last, Activation) and last.kind == "sigmoid"
    return (
        loss.kind == "binary_cross_entropy" and loss.output_is != "logits" and is_sigmoid and not loss.probability_floor
    )


def loss_definitions(objective: Objective | None, network: Network) -> list[str]:
    if objective is None:
        return [_NO_LOSS]
    logits = ", logits=True" * any(reads_logits(loss, network) for loss in objective.losses)
    inputs = "*in_order(x, Model.input_shapes)" if network.inputs[1:] else "x"
    lines = ['"""The loss that the source prints for this batch, with the gradient that it steps along."""']
    names = [output.name for output in network.outputs]
    if names[1:]:
        with_loss = [name for name in names if any(loss.output == name for loss in objective.losses)]
        lines += [f"outputs = model({inputs}{logits})", f"labels = in_order(y, {wrapped(with_loss, 28)})", "total = 0"]
        if with_loss != names:
            lines.insert(3, f"if len(labels) == {len(names)}:\n    labels = {_picked(names, with_loss)}")
        for loss in objective.losses:
            pair = f"output, y = outputs[{names.index(loss.output)}], labels[{with_loss.index(loss.output)}]"
            *steps, value = _loss_lines(loss, network)
            lines += ["", f"{pair}  # {literal(loss.output)}", *steps, f"total = total + {value}"]
    else:
        if network.inputs[1:]:
            lines.append("(y,) = in_order(y, Model.output_names)")
        *steps, value = _loss_lines(objective.losses[0], network)
        lines += [f"output = model({inputs}{logits})", *steps, f"total = {value}"]
    if penalties := [penalty for penalty in objective.penalties if penalty.parameters]:
        lines += ["", *_penalty_lines(penalties), "return total + penalty"]
    else:
        lines[-1] = f"return {lines[-1].removeprefix('total = ')}"
    helpers = [_IN_ORDER] * bool(names[1:] or network.inputs[1:]) + [_DENSE_LABELS]
    helpers += [_WITH_GRADIENT_OF] * any(line.startswith(("terms = with_", "held = with_")) for line in lines)
    return [*helpers, block("def loss(model, x, y)", lines)]


def _picked(names: list[str], wanted: list[str]) -> str:
    return f"[{', '.join(f'labels[{names.index(name)}]' for name in wanted)}]"


def _loss_lines(loss: Loss, network: Network) -> list[str]:
    """Statements from `output` and `y`, and last the expression for the loss."""
    rank = len(network.shapes()[network.node_of(loss.output).name]) + 1
    axis, has_logits = loss.class_axis % rank, loss.output_is == "logits" or reads_logits(loss, network)
    lines = [f"y = dense_labels(y, output{f', axis={axis}' * (axis != 1)})"]
    match loss.kind:
        case "squared_error":
            lines.append("terms = (output - y).square()")
        case "absolute_error":
            lines.append("terms = (output - y).abs()")
        case "cross_entropy" if loss.output_is == "log_probabilities":
            lines.append("terms = -y * output")
        case "cross_entropy" if has_logits:
            lines += _softmax_cross_entropy(loss, axis)
        case "cross_entropy":
            lines += [_held(loss), "terms = -y * held.log()"]
        case "binary_cross_entropy" if has_logits:
            lines.append('terms = F.binary_cross_entropy_with_logits(output, y, reduction="none")')
        case "binary_cross_entropy":
            lines += [_held(loss), f"tiny = {_SMALLEST_FLOAT}  # Keeps 0 * log(0) at 0."]
            lines.append("terms = -y * (held + tiny).log() - (1 - y) * (1 - held + tiny).log()")
    if loss.weights is not None:
        along_axis = f".view(-1{', 1' * (rank - 1 - axis)})" * (axis < rank - 1)
        lines.append(f"terms = terms * terms.new_tensor({wrapped(list(loss.weights), 40)}){along_axis}")
    reduced = {
        "elements": "terms.mean()",
        "rows": "terms.sum() / len(terms)",
        "labels": f"terms.sum({axis}).mean()",
        "nothing": "terms.sum()",
    }[loss.divide_by]
    return [*lines, reduced if loss.scale == 1 else f"{literal(loss.scale)} * {reduced}"]


def _softmax_cross_entropy(loss: Loss, axis: int) -> list[str]:
    floor = loss.probability_floor
    if not floor and not loss.labels_sum_to_one:
        return [f"terms = -y * F.log_softmax(output, dim={axis})"]
    lines, reported, minimized = [f"log_p = F.log_softmax(output, dim={axis})"], "-y * log_p", "-y * log_p"
    if floor:
        lines.append(f"# The printed loss holds the probabilities {literal(floor)} away from 0 and 1.")
        lines.append(f"held = log_p.clamp({literal(math.log(floor))}, {literal(math.log1p(-floor))})")
        reported = "-y * held"
    if loss.labels_sum_to_one:
        lines.append("# The gradient is p - y, whatever the labels sum to.")
        minimized = f"(F.softmax(output, dim={axis}) - y).detach() * output"
    return [*lines, f"terms = with_gradient_of({minimized}, {reported})"]


def _held(loss: Loss) -> str:
    floor = literal(loss.probability_floor)
    return (
        f"held = with_gradient_of(output, output.clamp({floor}, 1 - {floor}))"
        if loss.probability_floor
        else "held = output"
    )


def _penalty_lines(penalties: list[Penalty]) -> list[str]:
    lines = []
    for penalty in penalties:
        measure = f"{literal(penalty.coefficient)} * model.get_parameter(name).{_MEASURES[penalty.measure]}"
        lines.append(block(f"for name in {wrapped(list(penalty.parameters), 24)}", [f"penalty += {measure}"]))
    comment = "# Only printed: it is the optimizer that regularizes."
    return [comment, "penalty = 0", block("with torch.no_grad()", lines)]
