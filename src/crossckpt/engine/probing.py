"""Runs a network once, through the lowerings that inference and training use, to check it against its source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from crossckpt.core.errors import MachineError
from crossckpt.core.network import Network
from crossckpt.core.tensor import Array, DType
from crossckpt.engine import runtime
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers import lower_nodes
from crossckpt.graph.layers.site import Mask, TrainingPass

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Step:
    outputs: dict[str, Array]
    gradients: dict[str, Array]
    new_buffers: dict[str, Array]


def can_train() -> bool:
    try:
        runtime.require_training()
    except MachineError:
        return False
    return True


def outputs(network: Network, tensors: Arrays, inputs: Arrays, *, as_in_training: bool = False) -> dict[str, Array]:
    """With `as_in_training`, the network must have no dropout."""
    training = TrainingPass(rows=len(next(iter(inputs.values())))) if as_in_training else None
    graph, feeds, ends = _lowered(network, tensors, inputs, training)
    return dict(
        zip(ends, runtime.run_once(runtime.runnable(graph.model(), graph.detached, "", ()), feeds), strict=True)
    )


def gradients(
    network: Network, tensors: Arrays, inputs: Arrays, weights: Arrays, masks: Callable[[Mask], Array] | None = None
) -> Step:
    """Of the sum of each output times its weights. `masks` draws dropout's masks; without it all is kept."""
    training = TrainingPass(rows=len(next(iter(inputs.values()))))
    graph, feeds, ends = _lowered(network, tensors, inputs, training)
    feeds |= {mask.name: masks(mask) if masks else np.ones(mask.shape, np.float32) for mask in training.masks}
    feeds |= {graph.input(f"weights:{name}", each.shape): each for name, each in weights.items()}
    terms = (graph.total(graph.op("Mul", ends[name], f"weights:{name}")) for name in weights)
    total = graph.output("total", graph.fold("Add", terms), ())
    buffers = {
        name: graph.output(f"new:{name}", new, tensors[name].shape) for name, new in training.new_buffers.items()
    }
    values = {name: f"tensor:{name}" for name in sorted(network.tensors_trained_by(weights))}
    model = runtime.runnable(graph.model(), graph.detached, total, values.values())
    feeds = {each.name: feeds[each.name] for each in model.graph.input}
    found = dict(zip((each.name for each in model.graph.output), runtime.run_once(model, feeds), strict=True))
    return Step(
        {name: found[f"output:{name}"] for name in ends},
        {name: found[runtime.gradient_name(value)] for name, value in values.items()},
        {name: found[value] for name, value in buffers.items()},
    )


def _lowered(
    network: Network, tensors: Arrays, inputs: Arrays, training: TrainingPass | None
) -> tuple[GraphBuilder, dict[str, Array], dict[str, str]]:
    graph, feeds = GraphBuilder(), {}

    def declared(kind: str, arrays: Arrays) -> dict[str, str]:
        feeds.update({f"{kind}:{name}": each for name, each in arrays.items()})
        return {
            name: graph.input(f"{kind}:{name}", each.shape, cast(DType, each.dtype.name))
            for name, each in arrays.items()
        }

    shapes = network.shapes({name: each.shape[1:] for name, each in inputs.items()})
    operands = network.graph_operands()
    read = {
        name: tensors[name] for name in network.tensor_specs() if name in operands or tensors[name].dtype.kind == "f"
    }
    values = lower_nodes(graph, network.nodes, shapes, declared("input", inputs), declared("tensor", read), training)
    rows = len(next(iter(inputs.values())))
    for each in network.outputs:
        graph.output(f"output:{each.name}", values[each.node], (rows, *shapes[each.node]))
    return graph, feeds, {each.name: values[each.node] for each in network.outputs}
