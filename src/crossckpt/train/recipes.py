"""A recipe from code, a mapping, a YAML file or the text of a flag, checked and in its stored form."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from crossckpt.containers.text import read_text
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnreadableError, UsageError
from crossckpt.core.recipe import BuiltIn, Recipe
from crossckpt.train.user_terms import Custom, Seen

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]
Functions = dict[str, Callable[[Seen], Any]]

BUILT_IN_NAMES = [kind.__struct_config__.tag for kind in BuiltIn.__args__]
_NULL = ("none", "null", "~", "")
_OFF = (*_NULL, "off", "false", "no", False, None)


def with_recipe(checkpoint: Checkpoint, given: RecipeLike | None) -> tuple[Checkpoint, Functions]:
    """A regularizer that keeps its name and type keeps its progress, and its ratios unless its term changes."""
    recipe, functions = _resolved(given, checkpoint.recipe)
    before, progress = {each.title: each for each in checkpoint.recipe.regularizers}, checkpoint.progress
    carried_over = {}
    for record in recipe.regularizers:
        old, own = before.get(record.title), progress.regularizers.get(record.title)
        if old and own and type(old) is type(record):
            weights = {
                name: getattr(old, name) for name in ("multiplier", "multipliers", "warmup") if hasattr(old, name)
            }
            carried_over[record.title] = own if replace(record, **weights) == old else replace(own, ratios=None)
    gone = tuple(f"{what}/{title}/" for title in before.keys() - carried_over for what in ("start", "learned"))
    kept = {key: each for key, each in checkpoint.kept.items() if not key.removeprefix("slots/").startswith(gone)}
    progress = replace(progress, regularizers=carried_over)
    return dataclasses.replace(checkpoint, recipe=recipe, progress=progress, kept=kept), functions


def _resolved(given: RecipeLike | None, own: Recipe) -> tuple[Recipe, Functions]:
    """A Recipe replaces the run's `own`. A mapping or a file replaces only the keys that it has."""
    if given is None:
        return own, {}
    title = "The recipe"
    if isinstance(given, Recipe):
        changes = msgspec.structs.asdict(given)
    elif isinstance(given, Mapping):
        changes = dict(given)
    else:
        title, changes = str(given), read_recipe(Path(given))
    functions: Functions = {}
    try:
        for key, nothing in [("regularizers", ()), ("monitor", None)]:
            if key in changes and changes[key] in (None, *_NULL):
                changes[key] = nothing
        if isinstance(entries := changes.get("regularizers"), list | tuple):
            functions = {each.stored().title: each.function for each in entries if isinstance(each, Custom)}
            changes["regularizers"] = [_regularizer(each) for each in entries]
        if "average" in changes:
            changes["average"] = _average(changes["average"])
        if changes.get("patience", 1) in (0, "0", *_OFF):
            changes["patience"] = None
        plain = msgspec.to_builtins(msgspec.structs.asdict(own) | changes, enc_hook=_number)
        recipe = msgspec.convert(_with_whole_decimals(plain), Recipe, strict=False)
        _require_finite(msgspec.to_builtins(recipe), "$")
        if odd := [each.title for each in recipe.regularizers if each.title == "task" or {".", "/"} & {*each.title}]:
            raise TypeError(f"expected a regularizer's name other than 'task' and without . or /, found {odd[0]!r}")
    except (msgspec.ValidationError, TypeError, RecursionError) as error:
        raise UsageError(f"{title} is not valid: {error}. docs/regularizers.md lists its keys.") from None
    return recipe, functions


def read_recipe(path: Path) -> dict[str, Any]:
    if (text := read_text(path)) is None:
        raise UnreadableError(f"{path}: expected a recipe in a text file of up to 4 MB, found something else.")
    content = _parsed(text, str(path))
    if not isinstance(content, dict):
        raise UsageError(
            f"{path}: expected keys such as `regularizers:`, found {repr(content)[:60] if content else 'none'}."
        )
    return content


def _regularizer(entry: object) -> object:
    if isinstance(entry, Custom):
        entry = entry.stored()
    if isinstance(entry, str):
        entry = _from_text(entry)
    if isinstance(entry, msgspec.Struct):
        entry = msgspec.to_builtins(entry, enc_hook=_number)
    if not isinstance(entry, Mapping):
        raise TypeError(f"expected a regularizer, found {entry!r:.60}; wrap a function of your own in Custom")
    if isinstance(entry.get("type"), str):
        entry = {**entry, "type": entry["type"].lower()}
    if entry.get("type") not in [*BUILT_IN_NAMES, "user"]:
        raise TypeError(f"expected a regularizer's type ({', '.join(BUILT_IN_NAMES)}), found {entry.get('type')!r}")
    entry = {
        **entry,
        **{key: None for key in ("low", "high", "warmup") if str(entry.get(key)) in _NULL and key in entry},
    }
    entry |= {key: [entry[key]] for key in ("layers", "parameters") if isinstance(entry.get(key), str)}
    if blank := [key for key, value in entry.items() if value == "" and key != "name"]:
        raise TypeError(f"expected a value for `{blank[0]}`, found none")
    warmup = entry.get("warmup")
    return {**entry, "warmup": {"length": warmup}} if isinstance(warmup, str | int) else entry


def _from_text(text: str) -> object:
    """`coral`, `coral=0.5` or `coral=0.5,layer=fc1,warmup={length=200,unit=batch}`."""
    first, _, rest = text.partition(",")
    kind, has_multiplier, multiplier = first.partition("=")
    try:
        settings = _parsed("{" + re.sub(r"\s*=\s*", ": ", rest).replace(",", ", ") + "}", "--regularize")
    except UnreadableError:
        raise UsageError(f"--regularize: expected NAME[=MULTIPLIER][,KEY=VALUE...], found {text!r}.") from None
    return {"type": kind.strip().lower(), **({"multiplier": multiplier} if has_multiplier else {}), **settings}


def _average(value: object) -> object:
    if isinstance(value, Mapping | msgspec.Struct):
        return value
    return None if value in _OFF else {} if value in ("epoch", "true", True) else {"decay": value}


def _parsed(text: str, source: str) -> Any:
    """Every scalar stays text until its field says what it is: a layer may be called 0, and 1e-3 is a number."""
    from crossckpt.containers.network_yaml import document  # Imports yaml.

    return document.unlocated(document.parse(text, source))


def _with_whole_decimals(plain: object) -> object:
    """msgspec reads numbers as JSON spells them, which `.5` and `5.` are not."""
    if isinstance(plain, dict):
        return {key: _with_whole_decimals(value) for key, value in plain.items()}
    if isinstance(plain, list | tuple):
        return [_with_whole_decimals(value) for value in plain]
    is_short = isinstance(plain, str) and re.fullmatch(r"-?(\.[0-9]+|[0-9]+\.)([eE][-+]?[0-9]+)?", plain)
    return float(str(plain)) if is_short else plain


def _number(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"expected plain data, found {value!r:.60}")


def _require_finite(plain: object, place: str) -> None:
    if isinstance(plain, float) and not math.isfinite(plain):
        raise TypeError(f"expected a finite number at `{place}`, found {plain}")
    if isinstance(plain, dict | list | tuple):
        for key, value in plain.items() if isinstance(plain, dict) else enumerate(plain):
            _require_finite(value, f"{place}.{key}")
