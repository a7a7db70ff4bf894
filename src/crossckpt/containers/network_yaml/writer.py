"""Network to YAML, as a person would type it: without what is a default or follows from the shapes."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from crossckpt.containers.network_yaml.kinds import KINDS, word_for
from crossckpt.containers.network_yaml.settings import inferred_sizes
from crossckpt.core.layers import Activation, Layer, Pool, Window
from crossckpt.core.network import Network
from crossckpt.core.shapes import Shape


@dataclass
class Line:
    """One layer of the list."""

    word: str
    settings: dict[str, Any] = field(default_factory=dict)
    comment: str = ""

    def __str__(self) -> str:
        main = KINDS[self.word].main if self.word in KINDS else None
        value = self.settings[main] if main and list(self.settings) == [main] else self.settings
        text = f"  - {self.word}: {_flow(value)}" if self.settings else f"  - {self.word}"
        return f"{text:<44}  # {self.comment}" if self.comment else text


def write_lines(top: Mapping[str, Any], lines: Iterable[Line]) -> str:
    return "\n".join([*(f"{key}: {_flow(value)}" for key, value in top.items()), "layers:", *map(str, lines)]) + "\n"


def write_network(network: Network) -> str:
    shapes, lines, previous = network.shapes(), [], network.inputs[0].name
    for node in network.nodes:
        line = line_of(node.layer, shapes[node.inputs[0]])
        line.settings = {"name": node.name, **line.settings}
        if node.inputs != (previous,):
            line.settings["from"] = node.inputs
        if unusual := {role: name for role, name in node.tensors.items() if name != f"{node.name}.{role}"}:
            line.settings["tensors"] = unusual
        lines.append(line)
        previous = node.name
    inputs = {each.name: each.shape for each in network.inputs}
    top: dict[str, Any] = inputs if list(inputs) == ["input"] else {"inputs": inputs}
    return write_lines(top | {"outputs": {each.name: each.node for each in network.outputs}}, lines)


def line_of(layer: Layer, shape: Shape) -> Line:
    word = word_for(layer)
    kind, values = KINDS[word], msgspec.structs.asdict(layer)
    defaults = {each.name: each.default for each in msgspec.structs.fields(layer) if each.name not in kind.required}
    defaults |= {**kind.defaults, **inferred_sizes(kind.record, values, shape)}
    settings: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Window):
            settings |= _window_settings(value, is_pool=isinstance(layer, Pool))
        elif isinstance(value, Activation):
            inner = line_of(value, ())
            # A bare tanh or relu reads back as the word that the record has for it.
            is_word = not inner.settings and inner.word not in ("tanh", "relu")
            settings[name] = inner.word if is_word else {inner.word: inner.settings}
        elif name in kind.keys and value != defaults.get(name):
            settings[name] = value
    return Line(word, settings)


def _window_settings(window: Window, *, is_pool: bool) -> dict[str, Any]:
    def short(values: Iterable[Any]) -> Any:
        listed = list(values)
        return listed[0] if len(set(map(str, listed))) == 1 and isinstance(listed[0], int) else listed

    kernel = short(window.kernel)
    padding = window.padding if window.padding == "same" else short(map(short, window.padding))
    settings = {
        "kernel": kernel,
        "stride": short(window.stride),
        "dilation": short(window.dilation),
        "padding": padding,
    }
    defaults = {"stride": kernel if is_pool else 1, "dilation": 1, "padding": 0}
    return {key: value for key, value in settings.items() if value != defaults.get(key)}


def _flow(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if not isinstance(value, str):
        return "any" if value is None else json.dumps(value)
    if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.]*", value):
        return value
    return '"' + re.sub(r'[^ -~]|["\\]', lambda match: f"\\U{ord(match[0]):08x}", value) + '"'
