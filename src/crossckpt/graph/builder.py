"""A thin way to write ONNX graphs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from crossckpt.core.names import UniqueNames
from crossckpt.core.tensor import DType
from crossckpt.graph.protos import Dimensions, element_type, from_array, make_node, make_tensor_value_info, messages

# onnxruntime-training 1.19 loads IR versions up to 10, and its gradients were checked at this opset.
OPSET = 17
IR_VERSION = 8

__all__ = ["IR_VERSION", "OPSET", "Dimensions", "GraphBuilder", "Operand", "element_type"]

Operand = str | float


class GraphBuilder:
    """Collects nodes. Values are referred to by name, and a Python number is a float32 constant."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.scope = ""
        self.graph = messages.GraphProto(name="crossckpt")
        self._names = UniqueNames(reserved)
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}
        # Stand-in input -> the value that it takes once the backward graph has been derived.
        self.detached: dict[str, str] = {}

    def subgraph(self) -> "GraphBuilder":
        """A builder for a loop's body, which may read this graph's values."""
        body = GraphBuilder()
        body.scope, body._names = self.scope, self._names
        return body

    def name(self, wanted: str) -> str:
        return self._names.claim(wanted)

    def input(self, name: str, shape: Dimensions, dtype: DType = "float32") -> str:
        self.graph.input.append(make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def output(self, name: str, value: str, shape: Dimensions) -> str:
        self.graph.node.append(make_node("Identity", [value], [name], name=name))
        self.graph.output.append(make_tensor_value_info(name, messages.TensorProto.FLOAT, shape))
        return name

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        return self.op_with_outputs(op_type, 1, *operands, **attributes)[0]

    def op_with_outputs(self, op_type: str, count: int, *operands: Operand, **attributes: Any) -> list[str]:
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        outputs = [self.name(f"{self.scope}/{op_type}") for _ in range(count)]
        self.graph.node.append(make_node(op_type, inputs, outputs, name=outputs[0], **attributes))
        return outputs

    def constant(self, values: Any, dtype: DType = "float32") -> str:
        array = np.asarray(values, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            # A node, so that the initializers of a graph are exactly the checkpoint's tensors.
            self._constants[key] = self.op("Constant", value=from_array(array))
        return self._constants[key]

    def ints(self, *values: int) -> str:
        return self.constant(values, "int64")

    def detach(self, value: str, shape: Sequence[int]) -> str:
        """The same value, with no gradient. ONNX has no such operator, so it poses as an input for a while."""
        stand_in = self.input(self.name(f"{self.scope}/detached"), shape)
        self.detached[stand_in] = value
        return stand_in

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.ints(*shape))

    def along(self, vector: str, axis: int, rank: int) -> str:
        """A vector, shaped to broadcast along one axis of a value of this rank."""
        trailing = rank - 1 - axis % rank
        return self.reshape(vector, -1, *[1] * trailing) if trailing else vector

    def slice(self, value: str, axis: int, start: int, stop: int | None) -> str:
        end = self.ints(2**63 - 1 if stop is None else stop)
        return self.op("Slice", value, self.ints(start), end, self.ints(axis))

    def split(self, value: str, parts: int, axis: int) -> list[str]:
        return self.op_with_outputs("Split", parts, value, axis=axis) if parts > 1 else [value]

    def as_float(self, value: str) -> str:
        return self.op("Cast", value, to=messages.TensorProto.FLOAT)

    def root(self, value: str, power: float = 2) -> str:
        """The root of a value that is not negative, with a gradient of 0 at 0 in place of NaN."""
        is_zero = self.op("LessOrEqual", value, 0.0)
        safe = self.op("Where", is_zero, 1.0, value)
        return self.op("Where", is_zero, 0.0, self.op("Sqrt", safe) if power == 2 else self.op("Pow", safe, 1 / power))

    def square(self, value: str) -> str:
        return self.op("Mul", value, value)

    def total(self, value: str) -> str:
        return self.op("ReduceSum", value, keepdims=0)

    def fold(self, op_type: str, values: Iterable[str]) -> str:
        """Combine values pairwise. The variadic operators have no gradient."""
        result, *rest = values
        for value in rest:
            result = self.op(op_type, result, value)
        return result

    def model(self) -> messages.ModelProto:
        opsets = [messages.OperatorSetIdProto(domain="", version=OPSET)]
        return messages.ModelProto(
            graph=self.graph, opset_import=opsets, ir_version=IR_VERSION, producer_name="crossckpt"
        )
