"""Runs one side in inference mode, and keeps every layer's value."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from crossckpt.check.sides import Side
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.layers.exported import Exported
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Network, Output
from crossckpt.core.tensor import Array, Tensor


@dataclass(frozen=True)
class Activations:
    """`values` is by input and layer. `runtime` says what computed them."""

    values: dict[str, Array]
    runtime: str


def run_side(side: Side, inputs: Mapping[str, Array]) -> Activations:
    """PyTorch's side runs in PyTorch, so that a fault in crossckpt's own lowering cannot hide on both sides."""
    network = side.network
    feed = {each.name: np.ascontiguousarray(inputs[each.name], each.dtype) for each in network.inputs}
    exposed, values, runtime = _exposed(side.checkpoint, network), None, "onnxruntime"
    if (side.format == "pytorch" or side.module) and not network.exported:
        from crossckpt.check import in_pytorch

        try:
            values, runtime = in_pytorch.run_generated(exposed, feed), "PyTorch"
        except UnsupportedError:
            runtime = "onnxruntime, since no PyTorch code can be generated for it"
    if values is None and not (side.module and network.exported):
        values = _run_lowered(exposed, feed)
    assert exposed.network
    by_layer = {output.node: array for output, array in zip(exposed.network.outputs, values or (), strict=False)}
    if side.module:
        from crossckpt.check import in_pytorch

        shapes = network.shapes({name: array.shape[1:] for name, array in feed.items()})
        results = in_pytorch.run_module(side.module, in_float32(side.checkpoint), feed)
        for output, array in zip(network.outputs, results, strict=False):
            by_layer[output.node] = array.reshape(len(array), *(size or -1 for size in shapes[output.node]))
        runtime = f"PyTorch, as {side.module}"
    return Activations(feed | by_layer, runtime)


def in_float32(checkpoint: Checkpoint) -> Checkpoint:
    """Both sides compute at one precision, so that what differs is the model."""

    def cast(tensor: Tensor) -> Tensor:
        if not tensor.is_float or tensor.dtype == "float32":
            return tensor
        return Tensor(tensor.shape, "float32", lambda: tensor.numpy().astype(np.float32))

    return dataclasses.replace(
        checkpoint,
        tensors={name: cast(tensor) for name, tensor in checkpoint.tensors.items()},
        slots={name: {slot: cast(each) for slot, each in own.items()} for name, own in checkpoint.slots.items()},
    )


def _exposed(checkpoint: Checkpoint, network: Network) -> Checkpoint:
    """The network alone, with every layer that gives real numbers as an output."""
    nodes = network.leading_to(output.name for output in network.outputs)
    indices, names = {each.name for each in network.inputs if each.dtype != "float32"}, UniqueNames(network.shapes())
    for node in nodes:
        if indices.issuperset(node.inputs) and not node.tensors and not isinstance(node.layer, Exported):
            indices.add(node.name)
    outputs = tuple(Output(names.claim("value"), node.name) for node in nodes if node.name not in indices)
    return Checkpoint(
        tensors=in_float32(checkpoint).tensors,
        origin=checkpoint.origin,
        aliases=checkpoint.aliases,
        buffers=checkpoint.buffers,
        network=replace(network, nodes=nodes, outputs=outputs),
    )


def _run_lowered(checkpoint: Checkpoint, feed: Mapping[str, Array]) -> list[Array]:
    from onnx import TensorProto, helper  # Slow to import.

    from crossckpt.engine.runtime import run_once
    from crossckpt.graph.inference import inference_model

    weights: dict[str, Array] = {}

    def store(name: str, initializer: TensorProto) -> None:
        weights[initializer.name] = checkpoint.tensors[name].numpy()

    assert checkpoint.network
    model = inference_model(checkpoint, checkpoint.network, store)
    # As inputs, the weights do not count towards the 2 GB that a model may hold.
    graph = model.graph
    for index in reversed([index for index, each in enumerate(graph.initializer) if each.name in weights]):
        each = graph.initializer[index]
        graph.input.append(helper.make_tensor_value_info(each.name, each.data_type, list(each.dims)))
        del graph.initializer[index]
    return run_once(model, {**feed, **weights})
