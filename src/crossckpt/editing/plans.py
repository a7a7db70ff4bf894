"""A YAML plan: a list of the editor's methods, each with its arguments."""

import difflib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from crossckpt.containers.network_yaml.document import parse
from crossckpt.containers.network_yaml.kinds import KINDS
from crossckpt.containers.network_yaml.settings import scalars
from crossckpt.containers.text import read_text
from crossckpt.core.errors import UnreadableError, UsageError

STEPS = (
    "fine_tune", "set_loss", "freeze_through", "freeze", "unfreeze", "set_width", "reinitialize", "remove_output_layer",
    "remove_last", "remove", "add", "reshape_before", "flatten_before", "add_input", "set_outputs",
)  # fmt: skip


def apply(editor: object, path: Path) -> None:
    for word, value, line in _steps(path):
        try:
            _call(getattr(editor, word), _as_add(value) if word == "add" else value)
        except UsageError as error:
            raise UsageError(f"{path}, line {line}: {word}: {error}") from None


def _steps(path: Path) -> list[tuple[str, Any, int]]:
    text = read_text(path)
    document = None if text is None else parse(text, str(path))
    if isinstance(document, dict) and list(document) == ["steps"]:
        document = document["steps"]
    items = [document] if isinstance(document, dict) else document
    if not isinstance(items, list) or not items:
        raise UnreadableError(f"{path}: expected a list of steps such as `- freeze_through: LAYER`, found none.")
    steps = []
    for item in items:
        entries = {item: ""} if isinstance(item, str) else item
        if not isinstance(entries, dict):
            raise UnreadableError(f"{path}: expected each step to start with its name, found a list inside the list.")
        for key, value in entries.items():
            word, line = _word(key), getattr(value, "line", 0) or item.line
            if word not in STEPS:
                advice = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(word, STEPS, 1))
                raise UnreadableError(
                    f"{path}, line {line}: {key[:60]!r} is no step. {advice}Expected one of: {', '.join(STEPS)}. "
                    "Indent a step's settings under it."
                )
            steps.append((word, value, line))
    return steps


def _word(key: str) -> str:
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def _as_add(value: Any) -> Any:
    """As in a network's YAML, `{dense: 10, from: a}` may stand for `{kind: dense, value: 10, inputs: a}`."""
    if not isinstance(value, dict):
        return value
    named = {"inputs" if key == "from" else _word(key): each for key, each in value.items()}
    word = next((key for key in named if key in KINDS), None)
    if word is None or "kind" in named:
        return named
    inner = named.pop(word)
    return {"kind": word, **(_as_add(inner) if isinstance(inner, dict) else {"value": inner or None}), **named}


def _call(method: Callable[..., object], value: Any) -> None:
    signature = inspect.signature(method)
    is_named = isinstance(value, dict)
    positional = [] if is_named or value == "" else value if isinstance(value, list) else [value]
    if not value and method.__name__ in ("freeze", "freeze_through", "set_outputs"):
        raise UsageError("Expected a layer or a list of layers, found nothing.")
    try:
        bound = signature.bind(*positional, **{_word(key): each for key, each in value.items()} if is_named else {})
    except TypeError as error:
        names = ", ".join(name for name in signature.parameters if name != "settings") or "nothing"
        raise UsageError(f"{error}. It takes: {names}.") from None
    for name, given in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            bound.arguments[name] = tuple(_typed(name, each, str) for each in given)
        elif parameter.kind is not parameter.VAR_KEYWORD and parameter.annotation is not Any:
            bound.arguments[name] = _typed(name, given, parameter.annotation)
    method(*bound.args, **bound.kwargs)


def _typed(name: str, given: Any, annotation: Any) -> Any:
    takes_text = "str" in str(annotation)
    if name == "shape":
        given = [
            "null" if size in ("any", "~", "-1") else size for size in (given if isinstance(given, list) else [given])
        ]
    try:
        return msgspec.convert(_unlocated(given if takes_text else scalars(given)), annotation, strict=takes_text)
    except msgspec.ValidationError:
        expected = (
            "a name"
            if takes_text
            else "true or false"
            if annotation is bool
            else "sizes"
            if name == "shape"
            else "a number"
        )
        raise UsageError(f"expected {expected} for {name}, found {given!r}.") from None


def _unlocated(value: Any) -> Any:
    return (
        [_unlocated(each) for each in value]
        if isinstance(value, list)
        else str(value)
        if isinstance(value, str)
        else value
    )
