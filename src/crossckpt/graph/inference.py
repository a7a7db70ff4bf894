"""The inference graph that goes into `model.onnx`."""

from collections.abc import Callable

import msgspec

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network
from crossckpt.core.shapes import Shape
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers import lower_nodes
from crossckpt.graph.protos import Dimensions, element_type, messages

# The metadata entry with the network as JSON, from which a reader has the layers back, dropout included.
NETWORK_KEY = "crossckpt.network"


def inference_model(
    checkpoint: Checkpoint, network: Network, store: Callable[[str, messages.TensorProto], None]
) -> messages.ModelProto:
    """`store` gives each initializer its bytes, or says where they are, from the tensor's name."""
    ends = [each.name for each in network.inputs] + [each.name for each in network.outputs]
    graph = GraphBuilder(reserved=ends)
    tensors = {}
    operands = network.graph_operands()
    for name in network.tensor_specs():
        tensor = checkpoint.tensors[name]
        if not tensor.is_float and name not in operands:
            continue
        value = graph.name(name)
        store(name, graph.graph.initializer.add(name=value, dims=tensor.shape, data_type=element_type(tensor.dtype)))
        tensors[name] = graph.as_float(value) if tensor.is_float and tensor.dtype != "float32" else value

    shapes = network.shapes()
    inputs = {
        each.name: graph.input(each.name, _dimensions(each.name, each.shape), each.dtype) for each in network.inputs
    }
    values = lower_nodes(graph, network.nodes, shapes, inputs, tensors, training=None)
    for output in network.outputs:
        graph.output(output.name, values[output.node], _dimensions(output.name, shapes[output.node]))
    model = graph.model()
    if not network.exported:
        # Converting turns an int in a float field into a float, so that equal networks give equal bytes.
        plain = msgspec.convert(msgspec.to_builtins(network), Network)
        model.metadata_props.add(key=NETWORK_KEY, value=msgspec.json.encode(plain, order="deterministic").decode())
    return model


def precision_findings(checkpoint: Checkpoint, subject: str) -> list[Finding]:
    """Graphs compute in float32, whatever the tensors are stored as."""
    names = _float_tensors(checkpoint, checkpoint.network) if checkpoint.network else []
    others = sorted({checkpoint.tensors[name].dtype for name in names} - {"float32"})
    detail = f"computes in float32, where the source's tensors are {' and '.join(others)}"
    return [Finding("approximated", subject, detail)] if others else []


def _float_tensors(checkpoint: Checkpoint, network: Network) -> list[str]:
    return [name for name in network.tensor_specs() if checkpoint.tensors[name].is_float]


def _dimensions(name: str, shape: Shape) -> Dimensions:
    return ["batch", *(size or f"{name}_axis{axis}" for axis, size in enumerate(shape, start=1))]
