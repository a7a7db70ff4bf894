"""A whole ONNX graph as one layer, for a network outside the vocabulary."""

from typing import Literal

from crossckpt.core.layers.base import BaseLayer, TensorSpec
from crossckpt.core.record import Count, Record, Size
from crossckpt.core.shapes import Shape, ShapeError, agree, show

# "distribution" sums to 1 over the classes; "probability" only lies within [0, 1].
OutputKind = Literal["distribution", "log_distribution", "probability", "unbounded"]


class Port(Record, frozen=True):
    """An input or output of a graph. In `shape`, a name is a free size, the same wherever that name stands.

    limit: an input's indices are looked up in a table of this many rows.
    default: what fills an input for which the data has no array, as with an attention mask.
    is_boolean: the module takes this input as booleans, and the graph as 0 and 1.
    kind: what an output's values are by construction.
    """

    shape: tuple[Size | str, ...]
    limit: Size | None = None
    default: int | None = None
    kind: OutputKind = "unbounded"
    is_boolean: bool = False

    @property
    def row(self) -> Shape:
        return tuple(None if isinstance(size, str) else size for size in self.shape)


class GraphTensor(Record, frozen=True):
    """`trained_by` numbers the outputs whose gradient reaches the tensor. One that is not `is_read` only counts."""

    shape: tuple[Count, ...]
    is_buffer: bool = False
    trained_by: tuple[Count, ...] = ()
    is_read: bool = True


class Exported(BaseLayer, frozen=True):
    """The layer's value is the graph's first output. A `FurtherOutput` that reads the layer gives each of the others.

    graph: the training pass, as an ONNX model of opset 17 with no weights. It takes the layer's inputs as `x0`, `x1`,
        ... and each tensor as `t0`, `t1`, ... in the sorted order of their roles. It gives `y0`, `y1`, ..., the buffer
        `t3` after the step as `new3`, and as `guard0`, ... what must be true of a batch's shape.
    inference_graph: the same for eval mode, where that differs.
    counters: the buffers that go up by one in a step, listed once for each time.
    drops: training draws random masks.
    reason: what kept the network from being layers.
    """

    graph: bytes
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    tensors: dict[str, GraphTensor]
    inference_graph: bytes | None = None
    counters: tuple[str, ...] = ()
    drops: bool = False
    reason: str = ""

    def __post_init__(self) -> None:
        free = {size for port in self.inputs for size in port.shape if isinstance(size, str)}
        if not self.outputs or any(isinstance(n, str) and n not in free for port in self.outputs for n in port.shape):
            raise ValueError("a graph needs outputs, whose free sizes are those of its inputs")
        if not all(name in self.tensors and self.tensors[name].is_buffer for name in self.counters):
            raise ValueError("a counter must be one of the graph's buffers")

    def __repr__(self) -> str:
        return f"Exported({len(self.graph)} bytes of ONNX, {len(self.tensors)} tensors)"

    def __hash__(self) -> int:
        return hash(self.graph)

    def tensor_specs(self) -> dict[str, TensorSpec]:
        return {role: TensorSpec(each.shape, each.is_buffer) for role, each in sorted(self.tensors.items())}

    def output_shape(self, inputs: tuple[Shape, ...]) -> Shape:
        return self.output_shapes(inputs)[0]

    def output_shapes(self, inputs: tuple[Shape, ...]) -> list[Shape]:
        if len(inputs) != len(self.inputs):
            raise ShapeError(f"takes {len(self.inputs)} inputs, found {len(inputs)}")
        free: dict[str, int] = {}
        for port, shape in zip(self.inputs, inputs, strict=True):
            for name, size in zip(port.shape, agree(port.row, shape), strict=True):
                if isinstance(name, str) and size is not None and free.setdefault(name, size) != size:
                    raise ShapeError(f"expects inputs of one length, found rows of {', '.join(map(show, inputs))}")
        return [tuple(free.get(n) if isinstance(n, str) else n for n in port.shape) for port in self.outputs]


class FurtherOutput(BaseLayer, frozen=True):
    """Output number `index` of the `Exported` layer that it reads. `Network.shapes` works out its shape."""

    index: Size
