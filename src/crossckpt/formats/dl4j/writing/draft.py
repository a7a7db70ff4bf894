"""A DL4J network under construction, and where each value of the source is in it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Network, Node
from crossckpt.core.shapes import Shape, element_count, known, position
from crossckpt.core.tensor import Tensor
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.java import Json

# The source's axes, numbered from 1, in the order in which DL4J holds them. One of size 1 may be missing, and `EXTRA`
# is an axis of size 1 that only DL4J has.
Axes = tuple[int, ...]
EXTRA = 0
_PREPROCESSORS = "org.deeplearning4j.preprocessors"


@dataclass(frozen=True, eq=False)
class Binding:
    """What fills a DL4J parameter: the sum of `sources`, or else `constant` or zeros.

    rows: the part of the sources, and of their slots, that it takes.
    """

    sources: tuple[str, ...]
    treatment: Literal["weight", "bias", "norm", "statistic"]
    rows: slice | None = None
    constant: Tensor | None = None


@dataclass(eq=False)
class Vertex:
    """A `layer`, another kind of vertex, or only a preprocessor. `bindings` is by the reader's role, or DL4J's key.

    wrappers: what goes around the layer, from the inside out.
    sequence_order: "NCW" or "NWC", for a layer that takes either.
    reads_shared: its input is, or is a view of, a value that something else reads too.
    freezing: whether a frozen wrapper goes around it "never", "always", or if "unused" by the optimizer.
    """

    name: str
    inputs: list[str]
    layer: Json | None = None
    other: Json | None = None
    preprocessor: Json | None = None
    bindings: dict[str, Binding] = field(default_factory=dict)
    wrappers: list[Callable[[Json], Json]] = field(default_factory=list)
    freezing: Literal["never", "unused", "always"] = "unused"
    stops_gradient: bool = False
    sequence_order: str = ""
    reads_shared: bool = False

    @property
    def kind(self) -> str:
        return java.kind_of(self.layer or self.other)

    @property
    def is_recurrent(self) -> bool:
        return self.kind in ("LSTM", "GravesLSTM", "SimpleRnn")


@dataclass(frozen=True)
class Value:
    vertex: str
    axes: Axes


class Notes:
    """Findings, with the subjects of equal ones joined."""

    def __init__(self) -> None:
        self._subjects: dict[Finding, dict[str, None]] = {}

    def add(self, kind: Literal["approximated", "dropped", "assumed", "interface"], subject: str, detail: str) -> None:
        self._subjects.setdefault(Finding(kind, "", detail), {})[subject] = None

    def approximate(self, subject: str, detail: str) -> None:
        self.add("approximated", subject, detail)

    @property
    def findings(self) -> list[Finding]:
        return [Finding(each.kind, ", ".join(subjects), each.detail) for each, subjects in self._subjects.items()]


class Draft:
    """A permutation only relabels a value's axes. It becomes a vertex when a layer needs another order."""

    def __init__(self, checkpoint: Checkpoint, network: Network) -> None:
        self.checkpoint, self.network, self.notes = checkpoint, network, Notes()
        self.nodes = {node.name: node for node in network.nodes}
        self.free_shapes = network.shapes()
        self.shapes = network.shapes({each.name: each.example for each in network.inputs if each.example})
        self.vertices: list[Vertex] = []
        self.values = {each.name: Value(each.name, self.all_axes(each.name) or (EXTRA,)) for each in network.inputs}
        # Several outputs keep their names, since labels are paired with them.
        self.output_names = [each.name for each in network.outputs] if len(network.outputs) > 1 else []
        self._names = UniqueNames([*self.values, *self.output_names])

    def all_axes(self, name: str) -> Axes:
        return tuple(range(1, len(self.shapes[name]) + 1))

    def axis(self, name: str, axis: int) -> int:
        return position(self.shapes[name], axis) + 1

    def sizes(self, name: str, axes: Iterable[int]) -> Shape:
        return tuple(1 if axis == EXTRA else self.shapes[name][axis - 1] for axis in axes)

    def long_axes(self, name: str, axes: Iterable[int]) -> Axes:
        """Those whose size is not 1."""
        return tuple(axis for axis in axes if axis != EXTRA and self.free_shapes[name][axis - 1] != 1)

    def vertex_named(self, name: str) -> Vertex | None:
        return next((each for each in self.vertices if each.name == name), None)

    def is_only_reader(self, node: Node) -> bool:
        """Whether the node's first input is a vertex's own result, which nothing else reads."""
        source, network = node.inputs[0], self.network
        readers = [each for each in network.nodes if source in each.inputs]
        aliases = [name for name, value in self.values.items() if value.vertex == self.values[source].vertex]
        return readers == [node] and aliases == [source] and all(each.node != source for each in network.outputs)

    def add(self, vertex: Vertex) -> str:
        vertex.name = self._names.claim(vertex.name)
        self.vertices.append(vertex)
        return vertex.name

    def layer(self, name: str, source: str, layer: Json, bindings: dict[str, Binding] | None = None) -> str:
        return self.add(Vertex(name, [source], layer, bindings=bindings or {}))

    def other(self, name: str, sources: Sequence[str], kind: str, **settings: object) -> str:
        return self.add(Vertex(name, list(sources), other=java.vertex(kind, **settings)))

    def preprocess(self, name: str, source: str, preprocessor: Json) -> str:
        return self.add(Vertex(name, [source], preprocessor=preprocessor))

    def held(self, name: str, axes: Axes | None = None) -> str:
        """A vertex that gives the source's value `name` with these axes, by default its own."""
        value, wanted = self.values[name], self.all_axes(name) if axes is None else axes
        vertex, order = value.vertex, list(value.axes)
        if sorted(order) != sorted(wanted):
            long_ones = iter(self.long_axes(name, order))
            order = [next(long_ones) if self.long_axes(name, [axis]) else axis for axis in wanted]
            vertex = self.reshape(f"{name}_reshape", vertex, self.sizes(name, value.axes), self.sizes(name, order))
        for index, axis in enumerate(wanted):
            if (found := order.index(axis, index)) != index:
                order[index], order[found] = axis, order[index]
                vertex = self.swap(f"{name}_swap", vertex, len(order), index + 1, found + 1)
        return vertex

    def swap(self, name: str, source: str, rank: int, first: int, second: int) -> str:
        """DL4J's backward pass repeats a permutation where it should invert it, so only swaps are sound."""
        indices = [{first: second, second: first}.get(axis, axis) for axis in range(rank + 1)]
        settings = {"@class": f"{_PREPROCESSORS}.PermutePreprocessor", "permutationIndices": indices}
        return self.preprocess(name, source, settings)

    def reshape(self, name: str, source: str, before: Shape, after: Shape) -> str:
        if before == after or len(before) == len(after) == 1:
            return source
        if len(before) == 3 and len(after) == 1:
            return self.preprocess(name, source, _image("CnnToFeedForward", known(before) or (0, 0, 0)))
        sizes = known(after)
        if sizes is None:
            raise NotHandledError("a change of shape where a size is free (--input-shape fixes it)")
        if len(before) == 1 and len(after) == 3:
            return self.preprocess(name, source, _image("FeedForwardToCnn", sizes))
        if start := known(before):
            shapes = {"inputShape": list(start), "targetShape": list(sizes), "hasMiniBatchDimension": False}
            return self.preprocess(name, source, {"@class": f"{_PREPROCESSORS}.ReshapePreprocessor", **shapes})
        return self.other(name, [source], "ReshapeVertex", reshapeOrder="c", newShape=[-1, *sizes])

    def as_image(self, name: str, source: str, shape: Shape) -> str:
        """[channels, ...] as [channels, cells, 1]."""
        return self.reshape(name, source, shape, (shape[0], element_count(shape[1:]), 1))

    def axis_first(self, name: str, axis: int) -> Axes:
        """The value's present axes, with this one moved to the front, where DL4J has its features."""
        first, present = self.axis(name, axis), self.values[name].axes
        return (first, *(each for each in present if each not in (first, EXTRA)))

    def made(self, node: Node, vertex: str, axes: Axes | None = None) -> Value:
        return Value(vertex, self.all_axes(node.name) if axes is None else axes)


def bind(node: Node) -> dict[str, Binding]:
    """For a layer whose roles are the same in DL4J."""
    return {role: Binding((name,), "bias" if role == "bias" else "weight") for role, name in node.tensors.items()}


def _image(kind: str, shape: Sequence[int]) -> Json:
    return java.preprocessor(kind, numChannels=shape[0], inputHeight=shape[1], inputWidth=shape[2])
