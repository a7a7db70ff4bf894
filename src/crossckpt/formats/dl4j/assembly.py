"""Strings parts into nodes.

A codec wraps its layer in permutations, from DL4J's order of axes and back. Here a permutation is put off until a layer
needs it, so those between two recurrent layers, or throughout a channels-last network, cancel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from crossckpt.core import layers as core
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Node
from crossckpt.formats.dl4j.parts import Part


@dataclass(frozen=True)
class Value:
    """A node's output, with `axes` as a permutation that is still to be applied."""

    node: str
    axes: tuple[int, ...] = ()

    def permuted(self, axes: tuple[int, ...]) -> "Value":
        joint = tuple(self.axes[axis - 1] for axis in axes) if self.axes else axes
        return Value(self.node, () if list(joint) == sorted(joint) else joint)


class Assembly:
    """`ranks` has the number of axes in a row of a node's input, where its part says."""

    def __init__(self, inputs: Sequence[str], vertices: Sequence[str]) -> None:
        self.nodes: list[Node] = []
        self.ranks: dict[str, int] = {}
        self._names = UniqueNames([*inputs, *vertices])
        self._settled: dict[Value, Value] = {}

    def add(
        self, vertex: str, parts: Sequence[Part], inputs: list[Value], is_output: bool
    ) -> tuple[Value, dict[str, str]]:
        """The vertex's value, and its nodes' names by suffix."""
        if is_output and all(isinstance(part.layer, core.Permute) for part in parts):
            parts = [*parts, Part(core.Activation("identity"))]
        is_alone = sum(not isinstance(part.layer, core.Permute) for part in parts) == 1
        running, results, names = inputs, dict[Part, Value](), dict[str, str]()
        for part in parts:
            reads = [value for each in part.reads for value in ([results[each]] if each else running)]
            if isinstance(part.layer, core.Permute) and len(reads[0].axes) in (0, len(part.layer.axes)):
                result = reads[0].permuted(part.layer.axes)
            else:
                names[part.suffix] = self._names.claim(vertex + part.suffix) if part.suffix and not is_alone else vertex
                # A loss looks for the softmax or sigmoid at the very end.
                result = self._node(names[part.suffix], part, reads, may_defer=not (is_output and part is parts[-1]))
            results[part], running = result, running if part.aside else [result]
        return self._settle(running[0]) if is_output else running[0], names

    def _node(self, name: str, part: Part, reads: list[Value], may_defer: bool) -> Value:
        axes = reads[0].axes
        layer = _before(part.layer, axes) if may_defer and axes and all(each.axes == axes for each in reads) else None
        if layer is None:
            layer, axes, reads = part.layer, (), [self._settle(each) for each in reads]
        self.nodes.append(Node.of(name, layer, *(each.node for each in reads)))
        if part.rank:
            self.ranks[name] = part.rank
        return Value(name, (*axes, len(axes) + 1) if axes and isinstance(layer, core.Embedding) else axes)

    def _settle(self, value: Value) -> Value:
        if value.axes and value not in self._settled:
            self._settled[value] = Value(self._names.claim(f"{value.node}_permute"))
            self.nodes.append(Node.of(self._settled[value].node, core.Permute(value.axes), value.node))
        return self._settled.get(value, value)


def _before(layer: core.Layer, axes: tuple[int, ...]) -> core.Layer | None:
    """The layer that does the same ahead of the permutation, if there is one."""
    match layer:
        case core.Activation() | core.ScaleShift() | core.StopGradient() | core.Elementwise() | core.Embedding():
            return layer
        case core.Dropout(whole_channels=False) | core.L2Normalize(axes=()):
            return layer
        case core.Concat() | core.Slice() if abs(layer.axis) <= len(axes):
            return replace(layer, axis=axes[layer.axis - 1 if layer.axis > 0 else layer.axis])
    return None
