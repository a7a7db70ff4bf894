"""What is known of a graph's values at one batch shape, and what a rewriting rule is given."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from crossckpt.core.layers import Layer
from crossckpt.core.network import Node
from crossckpt.core.tensor import Array
from crossckpt.graph.builder import OPSET
from crossckpt.graph.layers import LOWERINGS
from crossckpt.graph.layers.site import Site

FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


class NoGradientError(Exception):
    """The message completes "it has no gradient ...". The rewriter adds the operator."""


@dataclass
class Value:
    """`name` is empty for a constant that no node has needed yet. `sources` has a bit for each parameter behind it."""

    name: str
    shape: tuple[int, ...]
    dtype: int
    data: Array | None = None
    sources: int = 0

    @classmethod
    def of(cls, data: Array) -> "Value":
        return cls("", data.shape, onnx.helper.np_dtype_to_tensor_dtype(data.dtype), data)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Call:
    """One node. A rule gives the names of its first outputs, whose shapes are in `results`."""

    def __init__(
        self, site: Site, kind: str, inputs: list[Value | None], settings: dict[str, Any], results: list[Value]
    ) -> None:
        self.site, self.graph, self.kind = site, site.graph, kind
        self.inputs, self.settings, self.results = inputs, settings, results

    @property
    def x(self) -> str:
        return self.name(0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value(0).shape

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    @property
    def names(self) -> list[str]:
        return [self.name(index) if self.has(index) else "" for index in range(len(self.inputs))]

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def value(self, index: int) -> Value:
        value = self.inputs[index]
        assert value is not None
        return value

    def name(self, index: int) -> str:
        return name_of(self.value(index), self.site)

    def constant(self, index: int, default: Any = None) -> Any:
        """An operand that only shapes may decide, as a number or a list."""
        if not self.has(index):
            return default
        if (data := self.value(index).data) is None:
            raise NoGradientError(f"when the data decides its operand {index + 1}")
        return data.tolist()

    def axis(self, default: int) -> int:
        return int(self.settings.get("axis", default)) % len(self.shape)

    def reshaped(self, value: str, shape: tuple[int, ...]) -> str:
        return self.graph.op("Reshape", value, self.graph.ints(*shape), allowzero=int(0 in shape))

    def transposed(self, value: str, order: list[int]) -> str:
        # onnxruntime fuses any Transpose into a matrix product as if it swapped the axes.
        return value if order == sorted(order) else self.graph.op("Transpose", value, perm=order)

    def zeros(self, *shape: int) -> str:
        return self.graph.constant(np.zeros(shape))

    def as_layer(self, layer: Layer, x: str | None = None, shape: tuple[int, ...] | None = None, **tensors: str) -> str:
        """The lowering of a layer of the vocabulary, which knows its way around the engine's faults."""
        rows, *row = (self.shape if shape is None else shape) or (1,)
        assert self.site.training is not None
        node = Node.of(self.site.node.name, layer, "x")
        training = dataclasses.replace(self.site.training, rows=rows)
        return LOWERINGS[type(layer)](layer, Site(node, (x or self.x,), (tuple(row),), tensors, self.graph, training))


def evaluate(
    nodes: Sequence[onnx.NodeProto], feeds: dict[str, Array], outputs: Iterable[str], opset: int = OPSET
) -> list[Array]:
    """In NumPy. A node that cannot be computed may raise anything."""
    starts, ends = ([onnx.helper.make_empty_tensor_value_info(name) for name in each] for each in (feeds, outputs))
    with np.errstate(all="ignore"):
        arrays = ReferenceEvaluator(onnx.helper.make_graph(nodes, "", starts, ends), {"": opset}).run(None, feeds)
    return [np.asarray(each) for each in arrays]


def name_of(value: Value, site: Site) -> str:
    if not value.name:
        assert value.data is not None
        value.name = site.graph.constant(value.data, value.data.dtype.name)  # type: ignore[arg-type]
    return value.name
