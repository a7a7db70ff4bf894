"""What the encoder of a layer is given."""

from collections.abc import Mapping
from dataclasses import dataclass

from crossckpt.core import layers as core
from crossckpt.core.findings import Finding
from crossckpt.core.network import Node
from crossckpt.core.shapes import position
from crossckpt.formats.nntrainer.outline import Outline, Placed
from crossckpt.formats.nntrainer.section import Dims, Note, as_dims


class Refusal(Exception):
    """nntrainer cannot compute what the layer does."""


@dataclass(frozen=True)
class Site:
    """A node with its inputs. `shapes` are theirs in the core, and `shape_after` is the node's."""

    outline: Outline
    node: Node
    values: list[Placed]
    shapes: list[tuple[int, ...]]
    shape_after: tuple[int, ...]
    is_output: bool
    ends_at_last_step: bool
    batches_ahead: Mapping[str, int]

    def rows(self, index: int = 0) -> Placed:
        """An input with its axes filled from the right."""
        return self.outline.reshaped(self.values[index], as_dims(self.shapes[index]))

    def image(self) -> Placed:
        """The input as channels, height and width, where one spatial axis is the width."""
        return self.outline.reshaped(self.values[0], as_image(self.shapes[0]))

    def add(self, values: Mapping[str, object], *sources: Placed, dims: Dims | None = None) -> Placed:
        node, is_line = self.node, isinstance(self.node.layer, core.Conv) and len(self.shapes[0]) == 2
        counter = node.tensors.get("num_batches_tracked")
        note = Note(node.name, node.tensors, is_line, self.batches_ahead.get(counter) if counter else None)
        return Placed(self.outline.add(node.name, values, sources, note), dims or as_dims(self.shape_after))

    def approximate(self, detail: str) -> None:
        self.outline.findings.append(Finding("approximated", self.node.name, detail))


def as_image(shape: tuple[int, ...]) -> Dims:
    return (shape[0], 1, shape[1]) if len(shape) == 2 else as_dims(shape)


def axis_number(shape: tuple[int, ...], axis: int) -> int:
    """nntrainer's number for an axis, once the rows are filled from the right."""
    return position(shape, axis) + 4 - len(shape)
