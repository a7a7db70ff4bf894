"""The script's `loss` function."""

import math

from msgspec.structs import replace

from crossckpt.core.layers import Activation, Softmax
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective, Penalty
from crossckpt.formats.pytorch.script.text import block, call, literal, wrapped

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

_COUNTED_LABELS = '''def counted_labels(y, output, axis, mask=None, ignore_index=None, predicts_next=False):
    """Dense labels, and how much each counts. A mask has the output's shape without the class axis."""
    counted = torch.ones_like(output.narrow(axis, 0, 1))
    if mask is not None:
        counted = counted * mask.reshape(counted.shape).to(counted)
    if y.shape != output.shape and (predicts_next or ignore_index is not None):
        y = y.reshape(counted.squeeze(axis).shape)
        if predicts_next:
            y = y.roll(-1, -1)
            counted.squeeze(axis)[..., -1] = 0
        if ignore_index is not None:
            counted, y = counted * (y != ignore_index).unsqueeze(axis), y.masked_fill(y == ignore_index, 0)
    return dense_labels(y, output, axis), counted'''

_LAST_BATCH = "LAST_BATCH = {}  # loss() notes its rows here, since the source's step depends on them."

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
_SEQUENCE_RANK = 3
_SMALLEST_FLOAT = "1.1754944e-38"


def reads_logits(loss: Loss, network: Network) -> bool:
    """Whether the loss is computed from the values before the output's last layer."""
    node = network.node_of(loss.output)
    last, rank = node.layer, len(network.shapes()[node.name]) + 1
    if loss.kind in ("cross_entropy", "kl_divergence") and loss.output_is == "probabilities":
        return isinstance(last, Softmax) and not last.log and last.axis % rank == loss.class_axis % rank
    is_sigmoid = isinstance(last, Activation) and last.kind == "sigmoid"
    return (
        loss.kind == "binary_cross_entropy" and loss.output_is != "logits" and is_sigmoid and not loss.probability_floor
    )


def loss_definitions(
    objective: Objective | None, network: Network, *, notes_rows: bool, has_masked_model: bool
) -> list[str]:
    if objective is None:
        return [*[_LAST_BATCH] * notes_rows, _NO_LOSS]
    masked = any(_is_sequence(loss, network) for loss in objective.losses)
    logits = ", logits=True" * any(reads_logits(loss, network) for loss in objective.losses)
    takes_several = bool(network.inputs[1:]) or has_masked_model
    inputs = f"*in_order(x, {'Masked' * has_masked_model}Model.input_shapes)" if takes_several else "x"
    lines = ['"""The loss that the source prints for this batch, with the gradient that it steps along."""']
    names = [output.name for output in network.outputs]
    if names[1:]:
        with_loss = [name for name in names if any(loss.output == name for loss in objective.losses)]
        lines += [f"outputs = model({inputs}{logits})", f"labels = in_order(y, {wrapped(with_loss, 28)})", "total = 0"]
        if masked:
            lines.insert(3, f"masks = in_order({{}} if mask is None else mask, {wrapped(with_loss, 52)})")
        if with_loss != names:
            lines.insert(3, f"if len(labels) == {len(names)}:\n    labels = {_picked(names, with_loss)}")
        for loss in objective.losses:
            pair = f"output, y = outputs[{names.index(loss.output)}], labels[{with_loss.index(loss.output)}]"
            *steps, value = _loss_lines(loss, network, f"masks[{with_loss.index(loss.output)}]" if masked else None)
            lines += ["", f"{pair}  # {literal(loss.output)}", *steps, f"total = total + {value}"]
    else:
        if network.inputs[1:]:
            lines.append("(y,) = in_order(y, Model.output_names)")
        *steps, value = _loss_lines(objective.losses[0], network, "mask" if masked else None)
        lines += [f"output = model({inputs}{logits})", *steps, f"total = {value}"]
    if notes_rows:
        lines.insert(-1, 'LAST_BATCH["rows"] = len(output)')
    if penalties := [penalty for penalty in objective.penalties if penalty.parameters]:
        lines += ["", *_penalty_lines(penalties), "return total + penalty"]
    else:
        lines[-1] = f"return {lines[-1].removeprefix('total = ')}"
    helpers = [_LAST_BATCH] * notes_rows + [_IN_ORDER] * bool(names[1:] or takes_several) + [_DENSE_LABELS]
    helpers += [_COUNTED_LABELS] * any(line.startswith("y, counted") for line in lines)
    helpers += [_WITH_GRADIENT_OF] * any(line.startswith(("terms = with_", "held = with_")) for line in lines)
    return [*helpers, block(f"def loss(model, x, y{', mask=None' * masked})", lines)]


def _rank(loss: Loss, network: Network) -> int:
    return len(network.shapes()[network.node_of(loss.output).name]) + 1


def _is_sequence(loss: Loss, network: Network) -> bool:
    return _rank(loss, network) == _SEQUENCE_RANK


def _picked(names: list[str], wanted: list[str]) -> str:
    return f"[{', '.join(f'labels[{names.index(name)}]' for name in wanted)}]"


def _loss_lines(loss: Loss, network: Network, mask: str | None) -> list[str]:
    """Statements from `output` and `y`, and last the expression for the loss."""
    rank = _rank(loss, network)
    axis, has_logits = loss.class_axis % rank, loss.output_is == "logits" or reads_logits(loss, network)
    absent = {"ignore_index": (loss.ignore_index, None), "predicts_next": (loss.predicts_next, False)}
    counts = bool(mask) or loss.ignore_index is not None or loss.predicts_next
    lines = [f"y = dense_labels(y, output{f', axis={axis}' * (axis != 1)})"]
    if counts:
        lines = [f"y, counted = {call('counted_labels', 'y', 'output', str(axis), *[mask] if mask else [], **absent)}"]
    factors = " * weights" * (loss.weights is not None) + " * counted" * counts
    if loss.weights is not None:
        along_axis = f".view(-1{', 1' * (rank - 1 - axis)})" * (axis < rank - 1)
        lines.append(f"weights = output.new_tensor({wrapped(list(loss.weights), 40)}){along_axis}")
    if loss.divide_by == "label_weights":
        lines.append(f"divisor = (y{factors}).sum()" if factors else "divisor = y.sum()")
    if share := loss.label_smoothing:
        lines.append(f"y = y * (1 - {literal(share)}) + {literal(share)} / output.size({axis})")
    lines += [*_term_lines(loss, axis, has_logits), *[f"terms = terms{factors}"] * bool(factors)]
    reduced = {
        "elements": "terms.sum() / output.numel()" if loss.kind == "cosine" else "terms.mean()",
        "rows": "terms.sum() / len(terms)",
        "labels": f"terms.sum({axis}).mean()",
        "label_weights": "terms.sum() / divisor",
        "nothing": "terms.sum()",
    }
    if counts:
        reduced["labels"] = "terms.sum() / counted.sum()"
        reduced["elements"] = f"terms.sum() / counted.sum() / output.size({axis})"
    return [*lines, f"{literal(loss.scale)} * " * (loss.scale != 1) + reduced[loss.divide_by]]


def _term_lines(loss: Loss, axis: int, has_logits: bool) -> list[str]:
    match loss.kind:
        case "squared_error":
            return ["terms = (output - y).square()"]
        case "absolute_error":
            return ["terms = (output - y).abs()"]
        case "hinge" | "squared_hinge":
            return [f"terms = F.relu({literal(loss.margin)} - y * output){'.square()' * (loss.kind != 'hinge')}"]
        case "cosine":
            return [
                f"lengths = [(each.square().sum({axis}, keepdim=True) + 1e-12).sqrt() for each in (output, y)]",
                f"terms = {literal(loss.margin)} - (output * y).sum({axis}, keepdim=True) / (lengths[0] * lengths[1])",
            ]
        case "kl_divergence":
            return _kl_divergence(loss, axis, has_logits)
        case "cross_entropy" if loss.output_is == "log_probabilities":
            return ["terms = -y * output"]
        case "cross_entropy" if has_logits:
            return _softmax_cross_entropy(loss, axis)
        case "cross_entropy":
            return [_held(loss), "terms = -y * held.log()"]
        case "binary_cross_entropy" if has_logits:
            return ['terms = F.binary_cross_entropy_with_logits(output, y, reduction="none")']
        case "binary_cross_entropy":
            tiny = f"tiny = {_SMALLEST_FLOAT}  # Keeps 0 * log(0) at 0."
            return [_held(loss), tiny, "terms = -y * (held + tiny).log() - (1 - y) * (1 - held + tiny).log()"]


def _kl_divergence(loss: Loss, axis: int, has_logits: bool) -> list[str]:
    """It has the gradient of the cross entropy."""
    lines = _term_lines(replace(loss, kind="cross_entropy", probability_floor=0.0), axis, has_logits)
    if not loss.probability_floor or loss.output_is != "probabilities":
        return [*lines, "terms = terms + torch.xlogy(y, y)"]
    floor, p = literal(loss.probability_floor), f"F.softmax(output, dim={axis})" if has_logits else "output"
    return [
        *lines,
        f"held_y, held_p = y.clamp({floor}, 1), {p}.clamp({floor}, 1)  # In the printed loss only.",
        "terms = with_gradient_of(terms, held_y * (held_y / held_p).log())",
    ]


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
        measure += " / len(output)" * penalty.divided_by_rows
        lines.append(block(f"for name in {wrapped(list(penalty.parameters), 24)}", [f"penalty += {measure}"]))
    comment = "# Only printed: it is the optimizer that regularizes."
    return [comment, "penalty = 0", block("with torch.no_grad()", lines)]
