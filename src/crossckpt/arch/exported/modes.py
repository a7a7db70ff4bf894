"""Stands between a module and torch: during an export, and while autograd gives the values to check it against."""

import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from crossckpt.arch.exported.noise import MEANS
from crossckpt.arch.exported.subject import ExportError
from crossckpt.arch.exported.substitutes import CHANNEL_DROPOUTS, RECURRENT, SUBSTITUTES, detached

_TO_PYTHON = {
    "__bool__",
    "__float__",
    "__index__",
    "__int__",
    "__array__",
    "item",
    "numpy",
    "tolist",
    "equal",
    "allclose",
}
_SHAPE_ONLY = {
    "__len__", "dim", "empty_like", "full_like", "ndim", "new_empty", "new_full", "new_ones", "new_zeros", "numel",
    "ones_like", "shape", "size", "zeros_like",
}  # fmt: skip
_FIRST_ONLY = {"expand_as", "reshape_as", "to", "type_as", "view_as"}
_RANDOM = ("rand", "bernoulli", "multinomial", "normal", "uniform")
_CHECKS = re.compile(r"\s*(assert\b|(torch\.)?_assert\()")
_TORCH = Path(torch.__file__).parent


class Exporting(TorchFunctionMode):
    """Applies the substitutes, and watches for what a trace would fix without saying so: a tensor that Python reads.

    If data, weights or chance decide its value, there is no graph. If shapes do, `guards` keeps what was presumed.
    """

    def __init__(self, varying: Iterable[Tensor], training: bool) -> None:
        super().__init__()
        self.guards: list[Tensor] = []
        self._training = training
        self._varying = {id(each): each for each in varying}
        self._uniform: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        operands = list(_tensors(args[:1] if name in _FIRST_ONLY else [args, kwargs]))
        varies = name.startswith(_RANDOM) or any(id(each) in self._varying for each in operands)
        if name in _TO_PYTHON:
            return self._read(func(*args, **kwargs), args[0], varies)
        if name == "lt" and args[0] is self._uniform and isinstance(args[1], int | float) and args[1] <= 0:
            return False  # LayerDrop at a rate of 0.
        if self._training and not torch.is_grad_enabled() and name not in _SHAPE_ONLY and name[-1:] != "_":
            args = [detached(each) if isinstance(each, Tensor) else each for each in args]
        result = SUBSTITUTES.get(func, func)(*args, **kwargs)
        self._uniform = result if name == "rand" else self._uniform
        if varies and name not in _SHAPE_ONLY:
            written = [args[0], args[0]._base] if name == "__setitem__" or (args and result is args[0]) else []
            self._varying |= {id(each): each for each in _tensors([result, written])}
        return result

    def _read(self, value: Any, tensor: Tensor, varies: bool) -> Any:
        frame = _caller()
        path, line = Path(frame.f_code.co_filename), frame.f_lineno
        only_checks = path.is_relative_to(_TORCH) and path.name != "batchnorm.py"
        if only_checks or _CHECKS.match(linecache.getline(str(path), line)):
            return value
        if varies:
            raise ExportError(f"Python reads a value that changes from step to step, at line {line} of {path.name}")
        if isinstance(value, bool | int | float):
            self.guards.append((tensor.bool() if isinstance(value, bool) else tensor).float() == float(value))
        return value


class WithoutDropout(TorchFunctionMode):
    """Keeps every element and draws no noise, as masks of ones do in the graph. All else is PyTorch's own.

    Sequences unpack to the length that they were packed from, and `unpacks` says that the module did not ask for that.
    """

    unpacks = False
    _length = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), kwargs or {}
        if func in (F.dropout, torch.dropout, *CHANNEL_DROPOUTS):
            return args[0] if args else kwargs["input"]
        if func is Tensor.bernoulli_:
            return args[0].fill_(args[1] if args[1:] else kwargs.get("p", 0.5))
        if func is torch._pack_padded_sequence:
            self._length = args[0].size(int(args[2]))
        elif func is torch._pad_packed_sequence:
            self.unpacks |= _caller().f_locals.get("total_length") is None
            args[4] = max(args[4], self._length)
        elif func in RECURRENT:
            args[6 if isinstance(args[3], list | tuple) else 5] = 0.0
        elif at := {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}.get(func):
            args[at : at + 1] = [0.0] if args[at:] else []
            kwargs.pop("dropout_p", None)
        steady: Callable[..., Any] = MEANS.get(func, func)
        return steady(*args, **kwargs)


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def _tensors(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for each in nested.values() if isinstance(nested, dict) else nested:
            yield from _tensors(each)


def _caller() -> FrameType:
    frame = sys._getframe()
    dispatchers = (__file__, str(_TORCH / "_tensor.py"), str(_TORCH / "overrides.py"))
    while frame.f_back and frame.f_code.co_filename in dispatchers:
        frame = frame.f_back
    return frame
