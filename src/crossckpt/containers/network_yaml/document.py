"""YAML as dicts, lists and text. No tag is followed, and no scalar is converted until its meaning is known."""

import re
from typing import Any

import yaml

from crossckpt.core.errors import UnreadableError
from crossckpt.core.limits import MOST_YAML_DEPTH


class Located(dict[str, Any]):
    """A mapping that knows its line."""

    line = 0


class Word(str):
    line = 0


def parse(text: str, source: str) -> Any:
    # Text copied from a page keeps the fence around it. Blank lines in its place keep the line numbers.
    text = re.sub(r"^```\w* *$", "", text, flags=re.MULTILINE)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None) or depth > MOST_YAML_DEPTH:
                line = event.start_mark.line + 1 if event.start_mark else 0
                raise _error(source, line, "plain values", "an alias, a tag or very deep nesting")
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        raise UnreadableError(
            f"{source}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem.splitlines()[0]}. "
            "Indent with spaces, and put a space after each colon."
        ) from error
    return None if root is None else _plain(root, source)


def unlocated(value: Any) -> Any:
    """The same data in exactly the built-in types."""
    if isinstance(value, dict):
        return {key: unlocated(each) for key, each in value.items()}
    if isinstance(value, list):
        return [unlocated(each) for each in value]
    return str(value) if isinstance(value, str) else value


def _plain(node: yaml.Node, source: str) -> Any:
    line = node.start_mark.line + 1
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, source) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        mapping = Located()
        mapping.line = line
        for key, value in node.value:
            if not isinstance(key.value, str) or key.value in mapping:
                found = f"{key.value!r} twice" if isinstance(key.value, str) else "a collection as a key"
                raise _error(source, key.start_mark.line + 1, "distinct words as keys", found)
            mapping[key.value] = _plain(value, source)
        return mapping
    word = Word(node.value)
    word.line = line
    return word


def _error(source: str, line: int, expected: str, found: str) -> UnreadableError:
    return UnreadableError(f"{source}, line {line}: expected {expected}, found {found}. Write each value out once.")
