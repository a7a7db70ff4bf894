"""Splits a `.params` file into its records, without the Java blocks that wrote them.

The body is a run of records with no names, counts or end mark. A depth-first search tries each form at each offset, and
accepts only a path that ends on the last byte. No offset is tried twice, so it takes linear time.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from crossckpt.core.errors import UnreadableError, UnsupportedError
from crossckpt.core.files import Buffer, map_file
from crossckpt.core.tensor import Tensor
from crossckpt.formats.djl.metadata import forms_of
from crossckpt.formats.djl.parameters import INITIALIZED, Found, read_parameters
from crossckpt.formats.djl.records import CUSTOM, BlockRecord, Header
from crossckpt.formats.djl.stream import Cursor, Misread, encode_shape, encode_text

MAGIC = b"DJL@"
LONGEST_OWN_METADATA = 4096
_SIGNS_OF_A_TENSOR = (b"NDAR", b"DENSE", b"FLOAT")


class StubError(UnreadableError):
    """The file ends where DJL's save fails."""


@dataclass(frozen=True)
class ParamsFile:
    """`skipped_metadata`: some block has metadata of its own design, which was passed over to reach its tensors."""

    header: Header | None
    blocks: tuple[BlockRecord, ...]
    tensors: tuple[Tensor, ...]
    buffer: Buffer
    skipped_metadata: bool


@dataclass(frozen=True)
class _Step:
    block: BlockRecord
    parameters: list[Found]
    end: int


def parse(path: Path) -> ParamsFile:
    cursor = Cursor(map_file(path))
    try:
        header = _read_header(cursor, path) if cursor.peek(4) == MAGIC else None
        try:
            steps, skipped = _Search(cursor.buffer, path, skips_metadata=False).run(cursor.offset), False
        except Misread as first:
            try:
                steps, skipped = _Search(cursor.buffer, path, skips_metadata=True).run(cursor.offset), True
            except Misread as second:
                raise max(first, second, key=lambda each: each.offset) from None
        tensors = [
            each.tensor(cursor.buffer) for step in steps for each in step.parameters if each.record.name is not None
        ]
        if not tensors:
            raise Misread(len(cursor.buffer), "a parameter", "the end of the file")
    except Misread as error:
        raise UnreadableError(f"{path}: this DJL file is damaged or cut short: {error}. Copy it again.") from None
    return ParamsFile(header, tuple(step.block for step in steps), tuple(tensors), cursor.buffer, skipped)


def new_header(
    name: str, data_type: str, inputs: tuple[tuple[str, tuple[int, ...]], ...], properties: tuple[tuple[str, str], ...]
) -> Header:
    parts = [MAGIC, struct.pack(">i", 1), encode_text(name), encode_text(data_type), struct.pack(">i", len(inputs))]
    parts += [encode_text(label) + encode_shape(shape) for label, shape in inputs]
    parts += [struct.pack(">i", len(properties)), *(encode_text(key) + encode_text(value) for key, value in properties)]
    return Header(name, data_type, inputs, properties, b"".join(parts).hex())


def _read_header(cursor: Cursor, path: Path) -> Header:
    cursor.skip(len(MAGIC), "the signature")
    cursor.number(">i", "file version 1", 1, 1)
    name, data_type = cursor.text("the model's name"), cursor.text("the data type")
    if not cursor.left:
        raise StubError(
            f"{path} holds no weights: it ends after its first {cursor.offset} bytes. That is what DJL's model.save "
            'leaves when it fails with "key value size mismatch", which happens when nothing calls trainer.initialize '
            "after model.load. In Java, call load, newTrainer and then trainer.initialize(inputShape), or resume with "
            "the helper that `crossckpt djl-helper` prints. Delete this file, since DJL loads the highest number."
        )
    count = cursor.number(">i", "the number of inputs", 0, cursor.left)
    inputs = tuple((cursor.text("an input's name"), cursor.shape()) for _ in range(count))
    count = cursor.number(">i", "the number of properties", 0, cursor.left)
    properties = tuple((cursor.text("a property's name"), cursor.text("a property's value")) for _ in range(count))
    return Header(name, data_type, inputs, properties, cursor.buffer[: cursor.offset].hex())


class _Search:
    def __init__(self, buffer: Buffer, path: Path, *, skips_metadata: bool) -> None:
        self._buffer, self._path, self._skips_metadata = buffer, path, skips_metadata
        self._furthest = Misread(0, "a block", "none")
        self._runs: dict[int, tuple[list[Found], int] | None] = {}

    def run(self, start: int) -> list[_Step]:
        steps: list[_Step] = []
        choices, tried = [self._records_at(start)], {start}
        while choices:
            step = next(choices[-1], None)
            if step is None:
                choices.pop()
                del steps[-1:]
            elif step.end == len(self._buffer):
                return [*steps, step]
            elif step.end not in tried:
                tried.add(step.end)
                steps.append(step)
                choices.append(self._records_at(step.end))
        raise self._furthest

    def _records_at(self, start: int) -> Iterator[_Step]:
        head = self._buffer[start : start + 13]
        if head[:1] == b"\1" and head[9:] == b"PK\3\4":
            raise UnsupportedError(
                f"{self._path}: at byte {start} it embeds a whole TorchScript module, whose layers crossckpt cannot "
                "read. Rebuild that part from DJL's own blocks, or convert the module's original PyTorch checkpoint."
            )
        if head[:1] in (b"", b"\0"):
            self._note(Misread(start, "a block or a parameter", head[:4] or "the end of the file"))
            return
        for form in forms_of(head[0]):
            cursor = Cursor(self._buffer, start + 1)
            try:
                shapes = form.read(cursor)
            except Misread as error:
                self._note(error)
                continue
            if run := self._parameters_at(cursor.offset):
                records = tuple(each.record for each in run[0])
                if kind := form.kind_of(records):
                    yield _Step(BlockRecord(kind, shapes, self._buffer[start : cursor.offset].hex(), records), *run)
        if self._skips_metadata:
            yield from self._past_unknown_metadata(start)

    def _past_unknown_metadata(self, start: int) -> Iterator[_Step]:
        end = self._buffer.find(INITIALIZED + b"\1", start + 1, start + LONGEST_OWN_METADATA)
        skipped = self._buffer[start : max(end, start)]
        # A damaged parameter must not pass for metadata, or its tensor would vanish.
        if skipped and not any(sign in skipped for sign in _SIGNS_OF_A_TENSOR) and (run := self._parameters_at(end)):
            yield _Step(BlockRecord(CUSTOM, (), skipped.hex(), tuple(each.record for each in run[0])), *run)

    def _parameters_at(self, start: int) -> tuple[list[Found], int] | None:
        if start not in self._runs:
            cursor = Cursor(self._buffer, start)
            try:
                self._runs[start] = (read_parameters(cursor), cursor.offset)
            except Misread as error:
                self._runs[start] = None
                self._note(error)
        return self._runs[start]

    def _note(self, error: Misread) -> None:
        if error.offset > self._furthest.offset:
            self._furthest = error
