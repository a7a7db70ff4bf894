"""Chooses the form that an ONNX model takes, and holds each against the file's own outputs."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np
import onnx
from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.errors import CrossckptError, UnsupportedError
from crossckpt.core.findings import Finding
from crossckpt.core.layers import BatchNorm
from crossckpt.core.network import Network
from crossckpt.core.tensor import Array, Tensor
from crossckpt.formats.onnx.as_graph import graph_network, with_copied_batch
from crossckpt.formats.onnx.examples import Example, Interface, interface_of
from crossckpt.formats.onnx.file import Opened, open_model
from crossckpt.formats.onnx.lifting import lift
from crossckpt.formats.onnx.lifting.flows import NoLayerError
from crossckpt.formats.onnx.opsets import in_opset_17
from crossckpt.graph.builder import element_type
from crossckpt.graph.exported.stored import first_line
from crossckpt.graph.inference import NETWORK_KEY


def checkpoint_of(path: Path, input_shape: tuple[int, ...] | None) -> Checkpoint:
    opened = open_model(path)
    model, interface = in_opset_17(opened), interface_of(opened, input_shape)
    if own := _described(opened, interface):
        return own
    try:
        network, tensors = lift(model.graph, opened, interface)
        if problem := _disagreement(interface, network, tensors):
            raise NoLayerError(f"as layers, it {problem}")
        findings: list[Finding] = []
    except NoLayerError as error:
        (network, findings), tensors = graph_network(opened, model, interface, str(error)), opened.weights
        if problem := _disagreement(interface, network, tensors):
            raise UnsupportedError(f"{path}: brought to opset 17 and float32, it {problem}. Export it so.") from None
        if not findings and (problem := _disagreement(interface, _in_eval_mode(network), tensors, as_in_training=True)):
            raise UnsupportedError(f"{path}: rewritten for training, it {problem}. Please report this.") from None
        if freed := interface.rows and _with_free_batch(opened, model, interface, str(error)):
            network = freed
        elif interface.rows:
            detail = f"the file fixes it at {interface.rows}, and another fails; export it with a dynamic batch axis"
            findings.append(Finding("interface", "batch size", detail))
    has_names = opened.model.producer_name == "pytorch" and tensors.keys() == opened.weights.keys()
    return _checkpoint(network, tensors, [*findings, *_doubts(opened, interface, network)], has_names)


def _in_eval_mode(network: Network) -> Network:
    first, *others = network.nodes
    layer = replace(network.exported[0], graph=network.exported[0].inference_graph or network.exported[0].graph)
    return replace(network, nodes=(replace(first, layer=layer), *others))


def _with_free_batch(opened: Opened, model: onnx.ModelProto, interface: Interface, reason: str) -> Network | None:
    """Usually only the reshapes hold the batch size. Two of the file's batches in one show whether that is so."""

    def doubled(arrays: Mapping[str, Array], names: Iterable[str]) -> dict[str, Array]:
        return {name: np.concatenate([arrays[name], arrays[name][::-1]]) for name in names}

    twice = [
        Example(doubled(each.inputs, each.inputs), doubled(each.outputs, interface.outputs))
        for each in interface.examples
    ]
    network = graph_network(opened, with_copied_batch(model, interface.rows), interface, reason)[0]
    wider = dataclasses.replace(interface, examples=(*interface.examples, *twice))
    return None if _disagreement(wider, network, opened.weights) else network


def _described(opened: Opened, interface: Interface) -> Checkpoint | None:
    """A file of our own carries its network, which holds unless someone has changed the graph since."""
    text = next((each.value for each in opened.model.metadata_props if each.key == NETWORK_KEY), None)
    with contextlib.suppress(msgspec.MsgspecError, CrossckptError, RecursionError):
        network = msgspec.json.decode(text or "", type=Network)
        specs = network.tensor_specs()
        network_ends = [each.name for each in network.inputs] + [each.name for each in network.outputs]
        counters = {
            name: Tensor.zeros((), "int64") for name, each in specs.items() if each.is_buffer and not each.shape
        }
        tensors = {name: each for name in specs if (each := opened.weights.get(name, counters.get(name)))}
        checkpoint = _checkpoint(network, tensors, [], False)
        ends = [*(each.name for each in interface.inputs), *interface.outputs]
        if ends == network_ends and not _disagreement(interface, network, tensors):
            return checkpoint
    return None


def _disagreement(
    interface: Interface, network: Network, tensors: Mapping[str, Tensor], *, as_in_training: bool = False
) -> str | None:
    try:
        error = interface.error(network, tensors, as_in_training=as_in_training)
    except Exception as failure:  # onnxruntime's errors share no base.
        return f"fails ({first_line(failure)})"
    return None if error <= interface.tolerance else f"is off by {error:.1e} of the file's outputs"


def _checkpoint(
    network: Network, tensors: Mapping[str, Tensor], findings: list[Finding], has_names: bool
) -> Checkpoint:
    buffers = frozenset(name for name, spec in network.tensor_specs().items() if spec.is_buffer)
    origin = Origin("onnx", has_module_names=has_names)
    return Checkpoint(tensors=tensors, network=network, buffers=buffers, origin=origin, findings=tuple(findings))


def _doubts(opened: Opened, interface: Interface, network: Network) -> Iterator[Finding]:
    if interface.left_out:
        detail = "the network has only the outputs that are floats with the batch on axis 0"
        yield Finding("dropped", ", ".join(interface.left_out), detail)
    for declared, each in zip(opened.inputs, interface.inputs, strict=True):
        dims, kind = declared.type.tensor_type.shape.dim[1:], declared.type.tensor_type.elem_type
        if any(size and dim.dim_value <= 0 for size, dim in zip(each.shape, dims, strict=False)):
            detail = f"its free sizes are fixed at {list(each.shape)}, which --input-shape sets"
            yield Finding("interface", each.name, detail)
        if kind != element_type(each.dtype):
            yield Finding("interface", each.name, f"it is fed as {each.dtype}")
    if network.exported:
        detail = "the file does not say which tensors are learned, so all arrays of floats are, but running statistics"
        yield Finding("assumed", "parameters", detail)
    if scalings := [node.name for node in network.nodes if getattr(node.layer, "frozen_statistics", False)]:
        detail = "a scale and shift for each channel is taken as a batch norm with frozen statistics, and so is learned"
        yield Finding("assumed", ", ".join(scalings), detail)
    norms = [node for node in network.nodes if isinstance(node.layer, BatchNorm) and not node.layer.frozen_statistics]
    if norms or any(each.is_buffer for layer in network.exported for each in layer.tensors.values()):
        detail = "training uses each batch's statistics, and moves the running ones at the file's momentum"
        yield Finding("assumed", "batch norm", detail)
