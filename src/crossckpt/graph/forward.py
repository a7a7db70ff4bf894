"""The training-mode forward pass for one batch shape, from which the engine derives the backward pass."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from crossckpt.core.network import Network
from crossckpt.core.objective import Objective
from crossckpt.core.shapes import known
from crossckpt.core.tensor import Tensor
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers import lower_nodes
from crossckpt.graph.layers.site import Mask, TrainingPass
from crossckpt.graph.losses import LossSite, lower_loss, lower_penalty


@dataclass(frozen=True)
class ForwardGraph:
    """The model, and the ONNX names of its parts. Tensors are inputs, so that their memory stays the caller's."""

    model: onnx.ModelProto
    minimized: str
    reported: str
    batch: dict[str, str]
    tensors: dict[str, str]
    new_buffers: dict[str, str]
    counters: list[str]
    masks: list[Mask]
    detached: dict[str, str]


def tensors_with_gradient(network: Network, objective: Objective) -> set[str]:
    """As in PyTorch, a step leaves the other tensors alone, decay included."""
    nodes = network.leading_to((loss.output for loss in objective.losses), by_gradient=True)
    return {name for node in nodes for name in node.tensors.values()}


def forward_graph(
    network: Network, objective: Objective, tensors: Mapping[str, Tensor], batch_shapes: Mapping[str, tuple[int, ...]]
) -> ForwardGraph:
    """`batch_shapes` has the full shape of each network input, and of the dense labels of each output."""
    graph = GraphBuilder()
    training = TrainingPass(rows=batch_shapes[network.inputs[0].name][0])
    shapes = network.shapes({each.name: batch_shapes[each.name][1:] for each in network.inputs})

    def declare(name: str) -> str:
        return graph.input(graph.name(f"tensor:{name}"), tensors[name].shape)

    nodes = network.leading_to(loss.output for loss in objective.losses)
    used = {name for node in nodes for name in node.tensors.values()}
    used |= {name for each in objective.penalties for name in each.parameters}
    tensor_values = {name: declare(name) for name, tensor in tensors.items() if name in used and tensor.is_float}
    inputs = {
        each.name: graph.input(graph.name(f"input:{each.name}"), batch_shapes[each.name], each.dtype)
        for each in network.inputs
    }
    values = lower_nodes(graph, nodes, shapes, inputs, tensor_values, training)

    graph.scope = "loss"
    labels, terms = {}, []
    for loss in objective.losses:
        node, shape = network.node_of(loss.output), batch_shapes[loss.output]
        assert shape[1:] == known(shapes[node.name])
        labels[loss.output] = graph.input(graph.name(f"labels:{loss.output}"), shape)
        site = LossSite(graph, values[node.name], labels[loss.output], shape, node.layer, values[node.inputs[0]])
        terms.append(lower_loss(loss, site))
    penalties = [lower_penalty(graph, penalty, tensor_values) for penalty in objective.penalties]

    def publish(name: str, value: str, shape: tuple[int, ...] = ()) -> str:
        return graph.output(graph.name(name), value, shape)

    minimized = publish("minimized", graph.fold("Add", (each.minimized for each in terms)))
    reported = publish("reported", graph.fold("Add", [*(each.reported for each in terms), *penalties]))
    new_buffers = {name: publish(f"new:{name}", new, tensors[name].shape) for name, new in training.new_buffers.items()}
    return ForwardGraph(
        model=graph.model(),
        minimized=minimized,
        reported=reported,
        batch=inputs | labels,
        tensors=tensor_values,
        new_buffers=new_buffers,
        counters=training.counters,
        masks=training.masks,
        detached=graph.detached,
    )
