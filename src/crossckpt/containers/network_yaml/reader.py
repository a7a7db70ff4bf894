"""YAML to Architecture."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from crossckpt.containers.network_yaml.document import parse
from crossckpt.containers.network_yaml.kinds import KINDS
from crossckpt.containers.network_yaml.settings import build_layer
from crossckpt.core.errors import MismatchError, UnreadableError, UsageError
from crossckpt.core.exchange import Architecture
from crossckpt.core.layers import TensorSpec
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.shapes import Shape, ShapeError

CHECKSUM_KEY = "params_sha256"
_TOP_KEYS = ("input", "inputs", "layers", "outputs", CHECKSUM_KEY)
_PLACING_KEYS = ("name", "from", "tensors")
_UNKNOWN_SIZES = ("null", "~", "any", "-1")


class _Problem(Exception):
    """What is wrong, and the value where it is."""

    def __init__(self, message: str, where: object) -> None:
        super().__init__(message)
        self.line = getattr(where, "line", 0)


@dataclass(frozen=True)
class _Entry:
    word: str
    settings: dict[str, Any]
    name: str | None
    inputs: list[str] | None
    tensors: dict[str, str]
    line: int


def read_network(
    text: str, source: str, input_shape: tuple[int, ...] | None = None, recorded_shape: tuple[int, ...] | None = None
) -> Architecture:
    """`input_shape` wins over the text's own input, and `recorded_shape` serves where there is neither."""
    document = parse(text, source)
    try:
        if not isinstance(document, dict) or not isinstance(document.get("layers"), list) or not document["layers"]:
            raise _Problem("expected `layers:` and a list such as `- dense: 10`, found none", document)
        _require_known(document, _TOP_KEYS, "key", document)
        entries = [_entry(item) for item in document["layers"]]
        inputs = _inputs(document, input_shape, recorded_shape, source)
        return _architecture(inputs, entries, document.get("outputs"), source)
    except _Problem as problem:
        raise UnreadableError(f"{source}{f', line {problem.line}' if problem.line else ''}: {problem}.") from None


def _entry(item: Any) -> _Entry:
    keys = {item: ""} if isinstance(item, str) else item
    if not isinstance(keys, dict) or not keys:
        raise _Problem("expected a layer such as `relu` or `dense: 10`, found a list or nothing", item)
    first = next((key for key in keys if _word(key) in KINDS), next(iter(keys)))
    word, value = _word(first), keys[first]
    _require_known([word], KINDS, "layer", item)
    kind, settings = KINDS[word], {key: each for key, each in keys.items() if key != first}
    if not isinstance(value, dict) and value != "" and kind.main is None:
        raise _Problem(f"expected {word} to be alone or to have named settings, found the value {value!r}", item)
    inner = value if isinstance(value, dict) else {} if value == "" else {kind.main: value}
    if repeated := inner.keys() & settings.keys():
        raise _Problem(f"expected each setting of {word} once, found {repeated.pop()} twice", item)
    settings |= inner
    _require_known(settings, [*kind.keys, *_PLACING_KEYS], f"setting of {word}", item)
    name, inputs, tensors = settings.pop("name", None), settings.pop("from", None), settings.pop("tensors", {})
    inputs = [inputs] if isinstance(inputs, str) else inputs
    well_formed = isinstance(tensors, dict) and (inputs is None or (isinstance(inputs, list) and inputs))
    if not well_formed or not _are_names([*([] if name is None else [name]), *(inputs or []), *tensors.values()]):
        raise _Problem("expected a word for `name`, words for `from`, and role: word pairs for `tensors`", item)
    return _Entry(
        word,
        settings,
        name and str(name),
        inputs and [str(each) for each in inputs],
        {role: str(each) for role, each in tensors.items()},
        item.line,
    )


def _word(text: str) -> str:
    return text.lower().replace("-", "_")


def _are_names(values: Collection[object]) -> bool:
    return all(isinstance(value, str) and value for value in values)


def _require_known(found: Collection[str], choices: Collection[str], what: str, where: object) -> None:
    for key in found:
        if key not in choices:
            close = difflib.get_close_matches(key, list(choices), 1, 0.7)
            advice = f"Did you mean {close[0]!r}? " if close else ""
            raise _Problem(f"{key[:60]!r} is no {what}. {advice}Expected one of: {', '.join(choices)}", where)


def _inputs(
    document: Mapping[str, Any], given: tuple[int, ...] | None, recorded: tuple[int, ...] | None, source: str
) -> dict[str, Shape]:
    declared = document.get("inputs", {"input": document["input"]} if "input" in document else {})
    if not isinstance(declared, dict) or "" in declared or {"input", "inputs"} <= document.keys():
        raise _Problem("expected either `input: [sizes]` or `inputs: {name: [sizes]}`", document)
    shapes = {name: _shape(sizes) for name, sizes in declared.items()}
    if given and len(shapes) > 1:
        raise UsageError(f"--input-shape describes one input, and {source} has {len(shapes)}. Leave it out.")
    if given or (recorded and not shapes):
        return {next(iter(shapes), "input"): given or recorded or ()}
    if not shapes:
        raise UsageError(f"{source} does not give the input's shape. Add a line like `input: [784]`, or --input-shape.")
    return shapes


def _shape(value: Any) -> Shape:
    sizes = value if isinstance(value, list) else [value]
    for size in sizes:
        if not isinstance(size, str) or not (size in _UNKNOWN_SIZES or re.fullmatch(r"[1-9][0-9]{0,11}", size)):
            raise _Problem(f"expected the sizes of one row, such as [1, 28, 28] or [any, 3], found {value!r}", size)
    return tuple(None if size in _UNKNOWN_SIZES else int(size) for size in sizes)


def _architecture(inputs: dict[str, Shape], entries: list[_Entry], outputs: Any, source: str) -> Architecture:
    shapes, nodes = dict(inputs), list[Node]()
    unique = UniqueNames([*inputs, *(entry.name for entry in entries if entry.name)])
    counts: dict[str, int] = {}
    specs: dict[str, TensorSpec] = {}
    for entry in entries:
        counts[entry.word] = counts.get(entry.word, 0) + 1
        name = entry.name or unique.claim(f"{entry.word}{counts[entry.word]}")
        reads = entry.inputs or [nodes[-1].name if nodes else next(iter(inputs))]
        if name in shapes:
            raise _Problem(f"expected a new name, found {name!r} again", entry)
        _require_known(reads, shapes, "input or earlier layer", entry)
        if KINDS[entry.word].main == "from" and len(reads) < 2:
            raise _Problem(f"expected the layers to combine, as in `{entry.word}: [a, b]`, found fewer than two", entry)
        try:
            layer = build_layer(KINDS[entry.word], entry.settings, shapes[reads[0]])
            shapes[name] = layer.output_shape(tuple(shapes[each] for each in reads))
        except ShapeError as error:
            raise MismatchError(f"{source}, line {entry.line}: layer {name!r} {error}") from None
        except ValueError as error:
            reason = str(error).replace("$.window.", "").replace("$.", "").replace("`str`", "something else")
            raise _Problem(f"{entry.word} is not valid: {reason}", entry) from None
        _require_known(entry.tensors, layer.tensor_specs(), f"tensor of {entry.word}", entry)
        tensors = {role: entry.tensors.get(role, f"{name}.{role}") for role in layer.tensor_specs()}
        if any(specs.setdefault(tensors[role], spec) != spec for role, spec in layer.tensor_specs().items()):
            raise _Problem("expected layers that share a tensor to agree on its shape", entry)
        nodes.append(Node(name, layer, tuple(reads), tensors))
    indices = _index_inputs(nodes)
    ends = tuple(Input(name, shape, "int64" if name in indices else "float32") for name, shape in inputs.items())
    try:
        network = Network(ends, tuple(nodes), _outputs(outputs, nodes))
    except ValueError as error:
        raise _Problem(str(error), outputs) from None
    used = {node.name for node in network.leading_to(output.name for output in network.outputs)}
    for entry, node in zip(entries, nodes, strict=True):
        # With no `outputs`, a loose end is a forgotten `from` more often than it is meant.
        if outputs is None and node.name not in used:
            raise _Problem(f"nothing reads layer {node.name!r}. Name it in a `from`, or list the `outputs`", entry)
    has_names = all(entry.name or entry.tensors for entry, node in zip(entries, nodes, strict=True) if node.tensors)
    return Architecture(network, specs, has_names=has_names)


def _index_inputs(nodes: list[Node]) -> set[str]:
    """What an embedding reads, and all that leads to it."""
    indices: set[str] = set()
    for node in reversed(nodes):
        if isinstance(node.layer, KINDS["embedding"].record) or node.name in indices:
            indices.update(node.inputs)
    return indices


def _outputs(declared: Any, nodes: list[Node]) -> tuple[Output, ...]:
    if declared is None:
        return (Output("output", nodes[-1].name),)
    if not isinstance(declared, dict) or not _are_names([*declared, *declared.values()]):
        raise _Problem("expected `outputs: {name: layer}`", declared)
    return tuple(Output(name, str(layer)) for name, layer in declared.items())
