"""Recognizes the helpers of a script that crossckpt generated. One that was edited is ordinary user code."""

import functools
import types
from typing import Any

from torch import nn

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
        if vars(candidate).keys() != vars(original).keys():
            return False
        candidate, original = vars(candidate)["forward"], vars(original)["forward"]
    found, expected = getattr(candidate, "__code__", None), original.__code__
    return (
        found is not None and _essence(found) == _essence(expected) and candidate.__defaults__ == original.__defaults__
    )


@functools.cache
def _original(name: str) -> Any:
    namespace: dict[str, Any] = {"nn": nn}
    # With the script's own imports in sight, since they change how Python compiles a call on a module.
    exec(f"import torch\nimport torch.nn.functional as F\n{LAYER_HELPERS[name]}", namespace)
    return namespace[name]


def _essence(code: types.CodeType) -> object:
    constants = [_essence(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return code.co_code, code.co_names, constants
