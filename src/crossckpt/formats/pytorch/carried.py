"""Small values that go back into a file as they came, such as a scheduler's state, in a form that JSON can hold.

A pickled object is never carried: a file that crossckpt writes names no class but torch's own.
"""

import base64
import math
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from crossckpt.core.errors import UnreadableError
from crossckpt.core.tensor import DType, Tensor, numpy_dtype, raw_bytes
from crossckpt.formats.pytorch.stored import StoredTensor, Tally, kind_of
from crossckpt.formats.pytorch.unpickler import Placeholder

_TAG = "$"
_MOST_DEPTH = 24
_MOST_VALUES = 200_000
_MOST_TENSOR_BYTES = 1 << 16


def packed(value: object) -> Any:
    """Raises ValueError for what cannot be carried."""
    budget = iter(range(_MOST_VALUES))

    def pack(each: object, depth: int) -> object:
        if depth > _MOST_DEPTH or next(budget, None) is None:
            raise ValueError("it is too large or too deeply nested")
        match each:
            case float() if not math.isfinite(each):
                return {_TAG: "float", "of": repr(each)}
            case int() if abs(each) >= 2**63:
                return {_TAG: "int", "of": str(each)}
            case str():
                return each.encode().decode()  # Refuses a lone surrogate, as JSON does.
            case None | int() | float():
                return each
            case list():
                return [pack(item, depth + 1) for item in each]
            case tuple():
                return {_TAG: "tuple", "of": pack(list(each), depth)}
            case dict() if isinstance(each, Tally) or _TAG in each or not all(isinstance(key, str) for key in each):
                pairs = pack([list(pair) for pair in each.items()], depth)
                return {_TAG: "tally" if isinstance(each, Tally) else "dict", "of": pairs}
            case dict():
                return {pack(key, depth): pack(item, depth + 1) for key, item in each.items()}
            case Placeholder() if each.entries:
                return pack(each.entries, depth + 1)
            case StoredTensor() if each.lazy().nbytes <= _MOST_TENSOR_BYTES:
                content = base64.b64encode(raw_bytes(each.lazy().numpy())).decode()
                return {_TAG: "tensor", "of": [each.dtype, list(each.shape), content]}
        raise ValueError(f"it holds {kind_of(each)}")

    return pack(value, 0)


def packed_entries(entries: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, object]]:
    """The entries that can be carried, and the others."""
    kept, lost = {}, {}
    for key, value in entries.items():
        try:
            if not isinstance(key, str) or packed(key) == _TAG:
                raise ValueError(key)
            kept[key] = packed(value)
        except ValueError:
            lost[str(key)] = value
    return kept, lost


def unpacked(value: Any) -> Any:
    try:
        return _unpack(value)
    except (ValueError, TypeError, KeyError) as error:
        raise UnreadableError(
            f"expected PyTorch's settings in the run's origin, found damaged ones ({error}). Convert the source again."
        ) from error


def _unpack(value: Any) -> Any:
    if isinstance(value, list):
        return [_unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: _unpack(item) for key, item in value.items()}
    kind, content = value[_TAG], _unpack(value["of"])
    if kind == "tensor" and content[0] in get_args(DType):
        return Tensor.of(np.frombuffer(base64.b64decode(content[2]), numpy_dtype(content[0])).reshape(content[1]))
    return {"float": float, "int": int, "tuple": tuple, "dict": dict, "tally": Tally}[kind](content)
