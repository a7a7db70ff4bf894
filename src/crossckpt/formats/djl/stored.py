"""The records of the file to write, and its bytes."""

from collections.abc import Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.tensor import DType, Tensor, item_size, numpy_dtype, raw_bytes
from crossckpt.formats.djl.native import Native
from crossckpt.formats.djl.parameters import new_parameter
from crossckpt.formats.djl.parser import new_header
from crossckpt.formats.djl.records import DJL_EPOCH, OWN_EPOCH, BlockRecord, Dialect
from crossckpt.formats.djl.tree import Tree


def new_dialect(tree: Tree, native: Native, model_name: str, *, loss_holds_head: bool) -> Dialect:
    """For the current release."""
    blocks, names = [], []
    for each in tree.walk():
        own = [each.node.tensors[role] for role in each.block.parameter_roles if each.node]
        shapes = [() if each.block.kind == "Prelu" else native.tensors[name].shape for name in own]
        parameters = (new_parameter(*pair, "float32") for pair in zip(each.block.parameters, shapes, strict=True))
        blocks.append(
            BlockRecord(
                each.block.kind,
                tuple((1, *row) for row in each.row_shapes),
                each.block.metadata.hex(),
                tuple(parameters),
            )
        )
        names += own
    inputs = tuple((f"data{number}", (1, *row)) for number, row in enumerate(tree.row_shapes))
    header = new_header(model_name, "FLOAT32", inputs, ())
    return Dialect(header, tuple(blocks), tuple(names), loss_holds_head=loss_holds_head)


def still_fits(dialect: Dialect, native: Native) -> bool:
    """Whether the file that a run came from has a place for each of its tensors, and no other."""
    records = [each for block in dialect.blocks for each in block.stored]
    return set(native.tensors) - native.made_up <= set(dialect.tensor_names) and all(
        name in native.tensors and native.tensors[name].shape in (record.shape, record.shape or (1,))
        for name, record in zip(dialect.tensor_names, records, strict=True)
    )


def with_present_epoch(dialect: Dialect, checkpoint: Checkpoint) -> Dialect:
    """Only a plain copy keeps DJL's own `Epoch` property."""
    header = dialect.header
    if header is None or (dialect.iteration, dialect.epoch) == (checkpoint.iteration, checkpoint.epoch):
        return dialect
    properties = tuple(pair for pair in header.properties if pair[0] not in (DJL_EPOCH, OWN_EPOCH))
    properties += ((OWN_EPOCH, str(checkpoint.epoch)),) if checkpoint.epoch else ()
    return replace(dialect, header=new_header(header.name, header.data_type, header.inputs, properties))


def stored_tensors(dialect: Dialect, native: Native) -> dict[str, Tensor]:
    records = [each for block in dialect.blocks for each in block.stored]
    pairs = zip(dialect.tensor_names, records, strict=True)
    return {name: as_stored(native.tensors[name], record.shape, record.dtype) for name, record in pairs}


def as_stored(tensor: Tensor, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """The tensor itself if it needs no change."""
    if (tensor.shape, tensor.dtype) == (shape, dtype):
        return tensor
    return Tensor(shape, dtype, lambda: np.asarray(tensor.numpy().reshape(shape), numpy_dtype(dtype)))


def file_pieces(dialect: Dialect, stored: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """One tensor is in memory at a time."""
    names = iter(dialect.tensor_names)
    yield bytes.fromhex(dialect.header.encoded if dialect.header else "")
    for block in dialect.blocks:
        yield bytes.fromhex(block.encoded)
        for record in block.parameters:
            yield bytes.fromhex(record.encoded)
            if record.name is not None:
                array = stored[next(names)].numpy()
                yield raw_bytes(array.view(f"u{item_size(record.dtype)}").byteswap() if record.big_endian else array)
