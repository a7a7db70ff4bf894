"""Lifts an ONNX graph of opset 17 into the layer vocabulary. The caller checks the result's outputs."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from crossckpt.core.errors import MismatchError
from crossckpt.core.layers import Activation
from crossckpt.core.network import Network, Output
from crossckpt.core.tensor import Array, Tensor
from crossckpt.formats.onnx.examples import Interface
from crossckpt.formats.onnx.file import FLOATS, Opened
from crossckpt.formats.onnx.lifting import pointwise, structure, weighted
from crossckpt.formats.onnx.lifting.flows import BATCH, FREE, Constant, Draft, Flow, NoLayerError, Step
from crossckpt.graph.exported import stored
from crossckpt.graph.exported.values import NoGradientError, evaluate

_RULES: dict[str, Callable[[Draft, Step], Flow | Sequence[Flow]]] = {
    **pointwise.RULES,
    **structure.RULES,
    **weighted.RULES,
}
_REARRANGING = {
    "Concat",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_VIEWS = {"Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def lift(graph: onnx.GraphProto, opened: Opened, interface: Interface) -> tuple[Network, dict[str, Tensor]]:
    """Raises NoLayerError, naming the first node that has no layer."""
    lifter = _Lifter(graph, opened, interface)
    for node in graph.node:
        lifter.visit(node)
    draft, outputs = lifter.draft, []
    for name in interface.outputs:
        if not isinstance(flow := lifter.value(name), Flow) or flow.halves:
            raise NoLayerError(f"output {name!r} is no layer's value")
        flow = draft.arranged(flow)
        outputs.append(
            Output(name, flow.node if flow.node in draft.nodes else draft.add(Activation("identity"), flow).node)
        )
    try:
        network = Network(interface.inputs, tuple(draft.nodes.values()), tuple(outputs))
        network = Network(network.inputs, network.leading_to(interface.outputs), network.outputs)
        network.shapes()
    except (ValueError, MismatchError) as error:
        raise NoLayerError(str(error)) from None
    return network, {name: draft.tensors[name] for name in network.tensor_specs()}


class _Lifter:
    def __init__(self, graph: onnx.GraphProto, opened: Opened, interface: Interface) -> None:
        self.draft, self._rows = Draft(interface.inputs), interface.rows
        self._values: dict[str, Flow | Constant | NoLayerError] = {
            name: Constant(each.numpy(), (name,)) for name, each in opened.weights.items()
        }
        labels = dict.fromkeys(size for port in interface.ports for size in port.shape if isinstance(size, str))
        free = {label: FREE[at % len(FREE)] for at, label in enumerate(labels)}
        for each, port in zip(interface.inputs, interface.ports, strict=True):
            sizes = (free[size] if isinstance(size, str) else size for size in port.shape)
            self._values[each.name] = self.draft.start(each.name, (BATCH, *sizes))
        self._readers = Counter(name for node in graph.node if node.op_type != "Shape" for name in node.input)
        self._readers.update(interface.outputs.keys())
        self._shared: set[str] = set()
        self._curves = pointwise.Curves()

    def value(self, name: str) -> Flow | Constant:
        value = self._values.get(name, NoLayerError(f"no layer gives {name!r}"))
        if isinstance(value, NoLayerError):
            raise value
        return value

    def visit(self, node: onnx.NodeProto) -> None:
        """A node that has no layer is no obstacle yet: it may be part of an activation, or lead to no output."""
        results: Sequence[Flow | Constant | NoLayerError]
        curve = self._curves.follow(node, self._values, _evaluated)
        try:
            inputs = [self.value(name) if name else None for name in node.input] if not curve else []
        except NoLayerError as error:
            results = [error] * len(node.output)
        else:
            try:
                results = (
                    [self.draft.add(curve[1], curve[0]).seen(curve[0].axes)] if curve else self._lifted(node, inputs)
                )
            except (NoLayerError, NoGradientError, ValueError, IndexError) as error:
                results = [NoLayerError(f"{node.name or node.output[0]} ({node.op_type}): {error}")] * len(node.output)
        self._values.update(zip(node.output, results, strict=False))
        if node.op_type in _VIEWS and self._is_shared(node.input[0]):
            self._shared.update(node.output)

    def _is_shared(self, name: str) -> bool:
        return self._readers[name] > 1 or name in self._shared

    def _lifted(self, node: onnx.NodeProto, inputs: list[Flow | Constant | None]) -> Sequence[Flow | Constant]:
        kind, settings, first = node.op_type, stored.attributes(node), inputs[0] if inputs else None
        if kind == "Constant" and "value" in settings:
            return [Constant(numpy_helper.to_array(settings["value"]))]
        if kind == "Shape" and first:
            shape = first.shape if isinstance(first, Flow) else first.data.shape
            return [Constant(np.array(shape[settings.get("start") : settings.get("end")], np.int64))]
        if kind == "CastLike" and first:
            return [first]
        constants = {name: each for name, each in zip(node.input, inputs, strict=True) if isinstance(each, Constant)}
        if not any(isinstance(each, Flow) for each in inputs):
            origins = tuple(dict.fromkeys(name for each in constants.values() for name in each.origins))
            if origins and kind == "Cast" and settings["to"] in FLOATS:
                return list(constants.values())
            if (
                (origins and kind not in _REARRANGING)
                or kind.startswith(("Random", "Bernoulli"))
                or any(stored.subgraphs(node))
            ):
                raise NoLayerError("it computes a weight from others, or by chance")
            return [
                Constant(each, origins)
                for each in _evaluated(node, {name: each.data for name, each in constants.items()})
            ]
        if kind not in _RULES:
            raise NoLayerError("no layer does this")
        flow = next(name for name, each in zip(node.input, inputs, strict=True) if isinstance(each, Flow))
        settings |= {"fixed_rows": self._rows}
        found = _RULES[kind](self.draft, Step(kind, node.name, inputs, settings, not self._is_shared(flow)))
        return [found] if isinstance(found, Flow) else found


def _evaluated(node: onnx.NodeProto, feeds: dict[str, Array]) -> list[Array]:
    try:
        return evaluate([node], feeds, node.output)
    except Exception as error:
        raise NoLayerError(f"it cannot be computed ({stored.first_line(error)})") from error
