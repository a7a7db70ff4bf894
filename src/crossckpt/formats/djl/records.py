"""All that a `.params` file holds besides the values. It is the origin's settings, so that the file can be rebuilt.

`encoded` is always the bytes as found, in hex. The other fields are what those bytes say.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.description import to_plain
from crossckpt.core.record import Record
from crossckpt.core.tensor import DType

Hex = Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{2})*$")]
Sizes = tuple[int, ...]

SEQUENTIAL = "Sequential"
# An activation, a pool, a flatten, a Dropout, a ParallelBlock and an old SequentialBlock all leave the same record.
BARE = "Block"
CUSTOM = "Custom"
# DJL names its next save after a loaded `Epoch`, and so would replace a good file. It only passes the other one on.
DJL_EPOCH, OWN_EPOCH = "Epoch", "CompletedEpochs"


class Header(Record, frozen=True):
    name: str
    data_type: str
    inputs: tuple[tuple[str, Sizes], ...]
    properties: tuple[tuple[str, str], ...]
    encoded: Hex

    @property
    def epoch(self) -> int:
        stated = (dict(self.properties).get(key, "") for key in (DJL_EPOCH, OWN_EPOCH))
        return next((int(text) for text in stated if re.fullmatch(r"[0-9]{1,10}", text)), 0)


class ParameterRecord(Record, frozen=True):
    """What precedes a tensor's values. An uninitialized parameter has no name, and no values."""

    name: str | None
    shape: Sizes
    dtype: DType
    encoded: Hex
    big_endian: bool = False


class BlockRecord(Record, frozen=True):
    """`input_shapes` include the batch axis, and are empty where the record has none."""

    kind: str
    input_shapes: tuple[Sizes, ...]
    encoded: Hex
    parameters: tuple[ParameterRecord, ...] = ()

    @property
    def stored(self) -> list[ParameterRecord]:
        return [each for each in self.parameters if each.name is not None]

    @property
    def row_shapes(self) -> tuple[Sizes, ...]:
        """The shape of one row of each input, if all are definite."""
        rows = tuple(shape[1:] for shape in self.input_shapes)
        return rows if all(min(row, default=1) > 0 for row in rows) else ()

    @property
    def row_shape(self) -> Sizes | None:
        """The shape of one row of the only input."""
        shapes = self.input_shapes
        return shapes[0][1:] if len(shapes) == 1 and min(shapes[0][1:], default=0) > 0 else None


class Dialect(Record, frozen=True):
    """header: none for what `Block.saveParameters` wrote.

    tensor_names: the checkpoint's name for each stored parameter, in the file's order.
    iteration, epoch: the counters when it was read. If they have moved, the `Epoch` property is out of date.
    loss_holds_head: the network's final softmax or sigmoid has no block, because DJL's loss applies it.
    dense_labels: the run's cross entropy took one-hot rows, not class indices.
    mxnet_only: the run's optimizer is one that only DJL's MXNet engine runs.
    """

    header: Header | None
    blocks: tuple[BlockRecord, ...]
    tensor_names: tuple[str, ...]
    iteration: int = 0
    epoch: int = 0
    loss_holds_head: bool = False
    dense_labels: bool = False
    mxnet_only: bool = False

    @property
    def row_shape(self) -> Sizes | None:
        return self.blocks[0].row_shape

    def named_blocks(self) -> Iterator[tuple[BlockRecord, list[str]]]:
        """Each block, with the names of its tensors."""
        names = iter(self.tensor_names)
        for block in self.blocks:
            yield block, [next(names) for _ in block.stored]

    def settings(self) -> dict[str, Any]:
        settings = to_plain(self)
        assert isinstance(settings, dict)
        return settings


def dialect_of(checkpoint: Checkpoint) -> Dialect | None:
    """The records of the DJL file that a checkpoint came from, if it did."""
    if checkpoint.origin.format != "djl":
        return None
    try:
        dialect = msgspec.convert(checkpoint.origin.settings, Dialect)
    except msgspec.ValidationError:
        return None
    return dialect if 0 < len(dialect.tensor_names) == sum(len(block.stored) for block in dialect.blocks) else None
