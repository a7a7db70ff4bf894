"""What can follow a block's version byte. Nothing names the block, so each form is tried against what comes next."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from crossckpt.formats.djl.records import BARE, CUSTOM, SEQUENTIAL, ParameterRecord, Sizes
from crossckpt.formats.djl.stream import Cursor, Misread

Shapes = tuple[Sizes, ...]
RECURRENT_NAME = re.compile(r"([lr])_([0-9]{1,4})_(i2h|h2h)_(weight|bias)", re.IGNORECASE)
_ANY = 2**62
_CELLS = {4: "LSTM", 3: "GRU", 1: "RNN"}
_STATISTICS = ["runningMean", "runningVar"]


@dataclass(frozen=True)
class Form:
    """`read` gives the input shapes. `kind_of` names the block from its parameters, if they fit the form."""

    read: Callable[[Cursor], Shapes]
    kind_of: Callable[[Sequence[ParameterRecord]], str | None]


def _nothing(cursor: Cursor) -> Shapes:
    return ()


def _shapes_then(*steps: Callable[[Cursor], object]) -> Callable[[Cursor], Shapes]:
    def read(cursor: Cursor) -> Shapes:
        shapes = cursor.shapes()
        for step in steps:
            step(cursor)
        return shapes

    return read


def _some_shapes(cursor: Cursor) -> Shapes:
    """With none, any byte and four zeros would pass for a block."""
    if not (shapes := cursor.shapes()):
        raise Misread(cursor.offset - 4, "input shapes", "none")
    return shapes


def _flag(cursor: Cursor) -> int:
    return cursor.number("B", "a flag", 0, 1)


def _size(cursor: Cursor) -> int:
    return cursor.number(">q", "a size", -1, _ANY)


def _count(cursor: Cursor) -> int:
    return cursor.number(">i", "a count", 0, cursor.left)


def _type_name(cursor: Cursor) -> None:
    cursor.text("a data type")


def _vocabulary(cursor: Cursor) -> None:
    for _ in range(_count(cursor)):
        cursor.skip(_count(cursor) + 4, "a vocabulary entry")


def _only_size(cursor: Cursor) -> Shapes:
    _size(cursor)
    return ()


def _linear(*before_features: Callable[[Cursor], object]) -> Callable[[Cursor], Shapes]:
    def read(cursor: Cursor) -> Shapes:
        for step in before_features:
            step(cursor)
        features = _size(cursor)
        return ((*cursor.shape(), features),)

    return read


def _first_linear(cursor: Cursor) -> Shapes:
    features = cursor.shape()
    return (cursor.shape() + features,)


def _symbol(*, with_json: bool) -> Callable[[Cursor], Shapes]:
    def read(cursor: Cursor) -> Shapes:
        if with_json:
            length = _count(cursor)
            if cursor.peek(1) != b"{":
                raise Misread(cursor.offset, "a symbol's JSON", cursor.peek(1))
            cursor.skip(length, "a symbol's JSON")
        for _ in range(_count(cursor)):
            cursor.text("an input's name")
        return ()

    return read


def _with(kind: str, *choices: Sequence[str]) -> Callable[[Sequence[ParameterRecord]], str | None]:
    return lambda parameters: kind if [each.name for each in parameters] in [list(each) for each in choices] else None


def _convolution(suffix: str = "") -> Callable[[Sequence[ParameterRecord]], str | None]:
    def kind_of(parameters: Sequence[ParameterRecord]) -> str | None:
        fits = _LINEAR(parameters) and 3 <= len(parameters[0].shape) <= 5
        return f"Conv{len(parameters[0].shape) - 2}d{suffix}" if fits else None

    return kind_of


def _recurrent(parameters: Sequence[ParameterRecord]) -> str | None:
    if not all(RECURRENT_NAME.fullmatch(each.name or "") for each in parameters):
        return None
    shape = next((each.shape for each in parameters if (each.name or "").lower().endswith("h2h_weight")), ())
    return _CELLS.get(shape[0] // shape[1]) if len(shape) == 2 and shape[1] else None


def _symbol_kind(parameters: Sequence[ParameterRecord]) -> str | None:
    return "MxSymbolBlock" if parameters else None


_LINEAR = _with("Linear", ["weight"], ["weight", "bias"])
_BATCH_NORM = _with("BatchNorm", ["gamma", "beta", *_STATISTICS], _STATISTICS)
_EMBEDDING = _with("Embedding", ["embedding"])
_PRELU = _with("Prelu", ["alpha"])
_NO_PARAMETERS = _with(BARE, [])
_SHAPES = _shapes_then()
_BEFORE_SHAPES_WERE_KEPT = (_convolution(), _recurrent, _EMBEDDING, _PRELU, _NO_PARAMETERS)

_FORMS: dict[int, list[Form]] = {
    1: [
        Form(_shapes_then(Cursor.shape), _with("LayerNorm", ["gamma", "beta"])),
        Form(_SHAPES, _convolution("Transpose")),
        Form(_SHAPES, _with("IdEmbedding", ["embedding"])),
        Form(_first_linear, _LINEAR),
        Form(_linear(_size), _with("LinearCollection", ["weight"], ["weight", "bias"])),
        Form(_only_size, _BATCH_NORM),
    ],
    2: [
        Form(_shapes_then(_size), _BATCH_NORM),
        *(Form(_SHAPES, kind_of) for kind_of in _BEFORE_SHAPES_WERE_KEPT),
        Form(_linear(_flag), _LINEAR),
    ],
    3: [
        Form(_SHAPES, _convolution()),
        Form(_shapes_then(_flag), _with(SEQUENTIAL, [])),
        Form(_linear(_size, _flag), _LINEAR),
        Form(_shapes_then(_flag, _flag, _type_name, _vocabulary), _EMBEDDING),
    ],
    4: [Form(_linear(_size), _LINEAR), Form(_shapes_then(_flag, _type_name, _vocabulary), _EMBEDDING)],
    5: [Form(_shapes_then(_flag, _type_name), _EMBEDDING)],
    6: [Form(_shapes_then(_count), _EMBEDDING)],
}
_LAST_RESORTS: dict[int, list[Form]] = {
    1: [Form(_nothing, kind_of) for kind_of in _BEFORE_SHAPES_WERE_KEPT],
    2: [Form(_symbol(with_json=False), _symbol_kind)],
    3: [Form(_symbol(with_json=True), _symbol_kind)],
}


def forms_of(version: int) -> list[Form]:
    """The likeliest first. A user's block has any version, and by default records its input shapes."""
    return [*_FORMS.get(version, []), Form(_some_shapes, lambda parameters: CUSTOM), *_LAST_RESORTS.get(version, [])]
