"""A source's loss as nntrainer's, which differs by a factor and wants its softmax or sigmoid in the network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from crossckpt.core.findings import Finding
from crossckpt.core.layers import Activation, Permute, Softmax
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Network, Node
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.plain_training import with_equal_weights_as_scale
from crossckpt.core.shapes import position
from crossckpt.formats.nntrainer.encode_network import fixed_shapes

_SIGMOID = Activation("sigmoid")
_TYPES = {"squared_error": "mse", "cross_entropy": "cross_softmax", "binary_cross_entropy": "cross_sigmoid"}


@dataclass(frozen=True)
class EncodedLoss:
    """`types` has the type of each output's loss layer. The source's loss is `factor` times nntrainer's."""

    network: Network
    types: dict[str, str]
    factor: float
    findings: tuple[Finding, ...]


def encode_loss(network: Network, objective: Objective | None, batch_size: int) -> EncodedLoss:
    network, losses, moved = _with_classes_last(network, objective.losses if objective else ())
    losses, shapes = list(map(with_equal_weights_as_scale, losses)), fixed_shapes(network)
    rows = {loss.output: shapes[network.node_of(loss.output).name] for loss in losses}
    factors = [_factor(loss, rows[loss.output], batch_size) for loss in losses]
    obstacles = [_obstacle(loss, network, rows[loss.output]) for loss in losses]
    if losses and (len(losses) < len(network.outputs) or not math.isclose(min(factors), max(factors))):
        obstacles.append("it needs a loss on every output, and all of one weight")
    # A softmax of log probabilities is those probabilities, so it needs no second one.
    logits = {
        loss.output for loss in losses if loss.output_is == "logits" and not _is_log(network.node_of(loss.output))
    }
    network, findings = _without_log_softmax(network)
    findings += moved
    if obstacle := next(filter(None, obstacles), None):
        detail = f"nntrainer cannot train with it: {obstacle}. The .ini has no loss"
        return EncodedLoss(network, {}, 1.0, (*findings, Finding("dropped", "loss", detail)))
    for loss in losses:
        if loss.kind != "squared_error" and loss.output in logits:
            layer = Softmax() if loss.kind == "cross_entropy" else _SIGMOID
            word = "softmax" if loss.kind == "cross_entropy" else "sigmoid"
            network = _ending_in(network, loss.output, layer, word)
            detail = (
                f"nntrainer ends in the {word} that the source keeps in its loss: it gives probabilities, not logits"
            )
            findings.append(Finding("interface", loss.output, detail))
        if loss.weights:
            findings.append(Finding("approximated", "loss", "nntrainer has no weights for classes or columns"))
        if loss.probability_floor and loss.kind == "binary_cross_entropy":
            detail = f"nntrainer does not hold probabilities within {loss.probability_floor:g} of 0 and 1"
            findings.append(Finding("approximated", "loss", detail))
    types = {loss.output: _TYPES[loss.kind] for loss in losses}
    return EncodedLoss(network, types, factors[0] if factors else 1.0, tuple(findings))


def _with_classes_last(network: Network, losses: Sequence[Loss]) -> tuple[Network, list[Loss], list[Finding]]:
    """nntrainer's cross entropy takes its classes from the last axis, so any other output is turned."""
    turned, findings = [], []
    for loss in losses:
        last = network.node_of(loss.output)
        row = fixed_shapes(network)[last.name]
        at = position(row, loss.class_axis) + 1 if loss.kind == "cross_entropy" and row else len(row)
        is_softmax = isinstance(last.layer, Softmax) and position(row, last.layer.axis) + 1 == at
        if at == len(row) or not (is_softmax or loss.output_is == "logits"):
            turned.append(loss)
            continue
        names = UniqueNames(network.shapes())
        order = Permute((*(axis for axis in range(1, len(row) + 1) if axis != at), at))
        added = [Node(names.claim("classes_last"), order, last.inputs if is_softmax else (last.name,))]
        if is_softmax and isinstance(last.layer, Softmax):
            added.append(Node(names.claim("softmax"), replace(last.layer, axis=-1), (added[0].name,)))
        outputs = (replace(each, node=added[-1].name) if each.name == loss.output else each for each in network.outputs)
        network = replace(network, nodes=(*network.nodes, *added), outputs=tuple(outputs))
        turned.append(replace(loss, class_axis=-1))
        detail = (
            f"nntrainer has the classes on the last axis, of the output and of the labels, and the source on axis {at}"
        )
        findings.append(Finding("interface", loss.output, detail))
    return network, turned, findings


def _factor(loss: Loss, row: tuple[int, ...], batch_size: int) -> float:
    elements = batch_size * math.prod(row)
    divisor = {"elements": elements, "rows": batch_size, "nothing": 1}.get(loss.divide_by)
    divisor = divisor or elements // row[position(row, loss.class_axis)]
    return loss.scale * (batch_size if loss.kind == "cross_entropy" else elements) / divisor


def _obstacle(loss: Loss, network: Network, row: tuple[int, ...]) -> str | None:
    last = network.node_of(loss.output)
    if loss.kind not in _TYPES:
        return f"it has no {loss.kind.replace('_', ' ')}"
    if loss.predicts_next:
        return "it scores each position against its own label, not the next one"
    if loss.scale <= 0:
        return "its losses have a positive weight"
    if loss.kind == "cross_entropy" and (not row or position(row, loss.class_axis) != len(row) - 1):
        return "its classes lie along the last axis"
    is_log = _is_log(last)
    if loss.kind == "squared_error" or loss.output_is == "logits":
        return "it has no log softmax" if is_log and loss.kind != "cross_entropy" else None
    is_fused = isinstance(last.layer, Softmax) if loss.kind == "cross_entropy" else last.layer == _SIGMOID
    is_fused &= not isinstance(last.layer, Softmax) or position(row, last.layer.axis) == len(row) - 1
    is_fused &= is_log == (loss.output_is == "log_probabilities")
    if not is_fused or any(last.name in node.inputs for node in network.nodes):
        return "its cross entropy needs a softmax or a sigmoid at the very end"
    return None


def _is_log(node: Node) -> bool:
    return isinstance(node.layer, Softmax) and node.layer.log


def _without_log_softmax(network: Network) -> tuple[Network, list[Finding]]:
    read = {name for node in network.nodes for name in node.inputs}
    nodes, findings = {node.name: node for node in network.nodes}, []
    for output in network.outputs:
        node = nodes[output.node]
        if isinstance(node.layer, Softmax) and node.layer.log and node.name not in read:
            nodes[node.name] = replace(node, layer=Softmax(node.layer.axis))
            detail = "nntrainer ends in a softmax and gives probabilities, where the source gives their logarithms"
            findings.append(Finding("interface", output.name, detail))
    return replace(network, nodes=tuple(nodes.values())), findings


def _ending_in(network: Network, output: str, layer: Softmax | Activation, word: str) -> Network:
    names = UniqueNames(network.shapes())
    node = Node(names.claim(word), layer, (network.node_of(output).name,))
    outputs = tuple(replace(each, node=node.name) if each.name == output else each for each in network.outputs)
    return replace(network, nodes=(*network.nodes, node), outputs=outputs)
