"""The few objects of a pickle that are rebuilt: tensors, dicts and numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np

from crossckpt.core.limits import MOST_AXES
from crossckpt.core.tensor import Array, DType, Tensor, item_size, numpy_dtype, raw_bytes
from crossckpt.formats.pytorch.unpickler import AttributedDict, DamageError, Placeholder

STORAGE_CLASSES: dict[DType, str] = {
    "float64": "DoubleStorage", "float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage",
    "int64": "LongStorage", "int32": "IntStorage", "int16": "ShortStorage", "int8": "CharStorage",
    "uint8": "ByteStorage", "bool": "BoolStorage",
}  # fmt: skip
_DTYPES: dict[str, DType] = {name: dtype for dtype, name in STORAGE_CLASSES.items()} | {"UntypedStorage": "uint8"}
_OTHER_ITEM_SIZES = {"ComplexFloatStorage": 8, "ComplexDoubleStorage": 16, "QInt32Storage": 4}
_NUMPY_SCALARS = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1")

# An expanded tensor repeats its storage, so its shape alone could ask for any amount of memory.
_MOST_REPEATED_ELEMENTS = 1 << 24
_MOST_PLAIN_DEPTH = 32
_MOST_PLAIN_VALUES = 2_000_000


@dataclass(eq=False)
class Storage:
    """A run of bytes in the file. The container sets `load` once it knows where they are."""

    key: str
    class_name: str
    count: int
    load: Callable[[], bytes | memoryview] = bytes
    big_endian: bool = False

    @property
    def nbytes(self) -> int:
        dtype = _DTYPES.get(self.class_name)
        return self.count * (item_size(dtype) if dtype else _OTHER_ITEM_SIZES.get(self.class_name, 1))


@dataclass(frozen=True)
class StoredTensor:
    """A view of a storage. Equal views are one tied tensor. is_frozen: it is a Parameter that takes no gradient."""

    storage: Storage
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_frozen: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, tensor: Tensor) -> "StoredTensor":
        """A tensor from elsewhere than a pickle."""
        storage = Storage("", "UntypedStorage", tensor.nbytes, lambda: raw_bytes(tensor.numpy()))
        return cls(storage, tensor.dtype, 0, tensor.shape, row_major_strides(tensor.shape))

    def lazy(self) -> Tensor:
        return Tensor(self.shape, self.dtype, self._load)

    def _load(self) -> Array:
        if 0 in self.shape:
            return np.zeros(self.shape, numpy_dtype(self.dtype))
        size = item_size(self.dtype)
        strides = [stride * size if count > 1 else 0 for count, stride in zip(self.shape, self.strides, strict=True)]
        words = np.ndarray(self.shape, f"u{size}", self.storage.load(), self.offset * size, strides)
        return (words.byteswap() if self.storage.big_endian else words).view(numpy_dtype(self.dtype))


class Tally(dict[Any, Any]):
    """A collections.Counter, as MultiStepLR keeps its milestones."""


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def rebuild(name: str, arguments: tuple[Any, ...]) -> object:
    """What a call in the pickle stands for."""
    match name, arguments:
        case "collections.OrderedDict", ():
            return AttributedDict()
        case "collections.OrderedDict", (list(pairs),):
            return AttributedDict((key, value) for key, value in pairs if isinstance(key, str | int))
        case "collections.defaultdict", _:
            return {}
        case "collections.Counter", (dict(counts),):
            return Tally(counts)
        case "torch.torch_version.TorchVersion", (str(version),):
            return version
        case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2", (Storage() as storage, *view):
            return view_of(storage, _DTYPES.get(storage.class_name, storage.class_name), view[:3], view[5:])
        case "torch._utils._rebuild_tensor_v3", (Storage() as storage, *view):
            return view_of(storage, view[5].name.removeprefix("torch."), view[:3], view[6:])
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (tensor, trains, *_):
            return replace(tensor, is_frozen=trains is False) if isinstance(tensor, StoredTensor) else tensor
        case "_codecs.encode", (str(text), "latin1"):
            return text.encode("latin1")
        case "numpy.core.multiarray.scalar" | "numpy._core.multiarray.scalar", (Placeholder() as dtype, content):
            return _numpy_scalar(dtype, content)
    return Placeholder(name, arguments)


def is_unreadable_tensor(value: object) -> bool:
    return isinstance(value, Placeholder) and value.name.startswith(("torch._utils.", "torch._tensor.", "tensor "))


def number(value: object) -> float | None:
    """A finite Python number, or the one in a tensor of one element."""
    if isinstance(value, StoredTensor) and math.prod(value.shape) == 1:
        value = value.lazy().numpy().item()
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def count(value: object) -> int | None:
    found = number(value)
    return int(found) if found is not None and 0 <= found < 2**63 and found == int(found) else None


def plain(value: object) -> Any:
    """A copy as JSON data. Raises ValueError for anything else, a list that holds itself included."""
    budget = iter(range(_MOST_PLAIN_VALUES))

    def copy(each: object, depth: int) -> object:
        if depth > _MOST_PLAIN_DEPTH or next(budget, None) is None:
            raise ValueError("it is too large or too deeply nested")
        if isinstance(each, dict) and all(isinstance(key, str) for key in each):
            return {key: copy(item, depth + 1) for key, item in each.items()}
        if isinstance(each, list | tuple):
            return [copy(item, depth + 1) for item in each]
        if each is None or isinstance(each, str):
            return each
        if (found := number(each)) is None:
            raise ValueError(f"it holds {kind_of(each)}")
        return found

    return copy(value, 0)


def placeholder_names(value: object) -> list[str]:
    """The classes and functions that a value's pickle names, none of which was imported or called."""
    names: dict[str, None] = {}
    seen, waiting = set(), [value]
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, Placeholder):
            names[each.name] = None
            waiting += [each.state, each.entries, each.arguments]
        elif isinstance(each, dict | list | tuple):
            waiting += reversed(each.values() if isinstance(each, dict) else each)
    return [name for name in names if "." in name]


def kind_of(value: object) -> str:
    if isinstance(value, Placeholder):
        return f"a pickled {value.name[:80]}"
    if isinstance(value, StoredTensor):
        return f"a tensor of shape {list(value.shape)}"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return "a dict" if isinstance(value, dict) else f"a {type(value).__name__}"


def view_of(storage: Storage, dtype: Any, view: list[Any], flags: list[Any]) -> object:
    """`view` is the offset, the shape and the strides, as the file states them."""
    if dtype not in get_args(DType):
        return Placeholder(f"tensor of {dtype}")
    if any(flags):
        return Placeholder("tensor with a pending negation")
    offset, shape, strides = view[0], tuple(view[1]), tuple(view[2])
    place = f"a tensor in storage {storage.key!r}"
    are_counts = all(type(each) is int and 0 <= each < 2**63 for each in (offset, *shape, *strides))
    if not are_counts or not len(shape) == len(strides) <= MOST_AXES:
        raise DamageError(f"expected an offset, a shape and strides for {place}, found something else")
    available = storage.nbytes // item_size(dtype)
    needed = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape and needed > available:
        raise DamageError(f"expected {needed} elements for {place} of shape {list(shape)}, found {available}")
    if math.prod(filter(None, shape)) > max(available, _MOST_REPEATED_ELEMENTS):
        raise DamageError(f"expected {place} to be about its {available} elements, found the shape {list(shape)}")
    return StoredTensor(storage, dtype, offset, shape, strides)


def _numpy_scalar(dtype: Placeholder, content: object) -> object:
    content = content.encode("latin1") if isinstance(content, str) else content
    match dtype.arguments, dtype.state, content:
        case (str(code), *_), (_, "<" | ">" | "|" as order, *_), bytes(data) if code in _NUMPY_SCALARS:
            return np.frombuffer(data, f"{order}{code}").item()
    return Placeholder("numpy scalar")
