"""Recognizes the helpers of a script that crossckpt generated. One that was edited is ordinary user code."""

import functools
import types
from typing import Any

from crossckpt.formats.pytorch.script.helpers import LAYER_HELPERS


def is_helper(candidate: Any) -> bool:
    """For a function or a module class."""
    name = getattr(candidate, "__name__", None)
    if not isinstance(candidate, type | types.FunctionType) or name not in LAYER_HELPERS:
        return False
    original = _original(name)
    if isinstance(original, type):
        if not isinstance(candidate, type) or candidate.__bases__ != original.__bases__:
            return False
        methods = {name: each for name, each in vars(original).items() if isinstance(each, types.FunctionType)}
        has_same_names = vars(candidate).keys() == vars(original).keys()
        return has_same_names and all(_is_same(vars(candidate)[name], each) for name, each in methods.items())
    return _is_same(candidate, original)


def _is_same(candidate: Any, original: types.FunctionType) -> bool:
    found, expected = getattr(candidate, "__code__", None), original.__code__
    return (
        found is not None and _essence(found) == _essence(expected) and candidate.__defaults__ == original.__defaults__
    )


@functools.cache
def _original(name: str) -> Any:
    namespace: dict[str, Any] = {}
    # With the script's own imports in sight, since they change how Python compiles a call on a module.
    exec(f"import torch\nimport torch.nn.functional as F\nfrom torch import nn\n{LAYER_HELPERS[name]}", namespace)
    return namespace[name]


def _essence(code: types.CodeType) -> object:
    constants = [_essence(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return code.co_code, code.co_names, constants
