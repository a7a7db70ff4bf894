"""What a table cannot say by itself, settled against the network."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from crossckpt.core.checkpoint import Run
from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network
from crossckpt.core.objective import Objective
from crossckpt.core.shapes import known, position, show
from crossckpt.train.data_files.columns import folded
from crossckpt.train.data_files.named import NamedArrays, class_key


def fitted_table(data: NamedArrays, network: Network, objective: Objective, run: Run) -> NamedArrays:
    """Other data passes unchanged. `run` has the classes and columns of the table before."""
    if not data.is_table:
        return data
    if len(network.inputs) > 1 or len(objective.losses) > 1:
        raise MismatchError(f"{data.title} has one input and one output, and the model has more. Use an .npz.")
    target, loss = network.inputs[0], objective.losses[0]
    if data.classes and data.sorted and run.classes:
        data = _numbered_as(data, run.classes)
    x, findings = data.arrays["x"], [*data.findings, *_moved_columns(data, run.columns)]
    sizes = known(target.shape) or target.example
    if sizes and math.prod(sizes) != x.shape[1] and known(target.shape):
        raise MismatchError(
            f"{data.title} does not fit the model: expected {math.prod(sizes)} columns of inputs, found {x.shape[1]}. "
            "Leave out those that are not inputs, such as an id, with --ignore-column.",
            [Mismatch("shape", target.name, list(sizes), [x.shape[1]])],
        )
    if not sizes and len(target.shape) > 1:
        raise MismatchError(
            f"{data.title} has flat rows of {x.shape[1]} values, and the model takes {show(target.shape)}. "
            "Give the shape that a row fills, with --input-shape."
        )
    if sizes and math.prod(sizes) == x.shape[1]:
        x = x.reshape(len(x), *sizes)
        if sum(size > 1 for size in sizes) > 1:
            detail = (
                f"a row's columns fill {show(sizes)} with the last axis running fastest (an .npz can say otherwise)"
            )
            findings.append(Finding("assumed", target.name, detail))
    if data.sorted and (names := data.classes):
        shape = network.shapes({target.name: x.shape[1:]})[network.node_of(loss.output).name]
        outputs = shape[position(shape, loss.class_axis)] if shape else 1
        # With a class missing from the file, the later ones would be numbered wrongly.
        if outputs and len(names) != max(outputs, 2):
            raise MismatchError(
                f"{data.title} does not fit the model: expected {max(outputs, 2)} classes, found {len(names)} "
                f"({', '.join(map(repr, names[:10]))}). List all the model's classes, in its order, with --classes."
            )
    arrays = {target.name: x, loss.output: data.arrays["y"]}
    return dataclasses.replace(data, arrays=arrays, findings=tuple(findings), is_table=False)


def _numbered_as(data: NamedArrays, classes: tuple[str, ...]) -> NamedArrays:
    numbers = {class_key(name): index for index, name in enumerate(classes)}
    if unknown := [name for name in data.classes if class_key(name) not in numbers]:
        raise MismatchError(
            f"{data.title} does not fit the model: expected the classes that it was trained on "
            f"({', '.join(map(repr, classes[:10]))}), found {unknown[0]!r}. For others, list them with --classes."
        )
    y = np.array([numbers[class_key(name)] for name in data.classes], np.int64)[data.arrays["y"]]
    findings = tuple(each for each in data.findings if each.subject != "classes")
    return dataclasses.replace(data, arrays={**data.arrays, "y": y}, findings=findings, classes=classes, sorted=False)


def _moved_columns(data: NamedArrays, before: tuple[str, ...]) -> Iterator[Finding]:
    known_names = set(map(folded, before))
    for found, expected in zip(data.columns, before, strict=False):
        if folded(found) != folded(expected) and folded(found) in known_names:
            detail = f"columns feed the model by position, and {found!r} stands where the run had {expected!r}"
            yield Finding("assumed", data.title, f"{detail}. Reorder them if that is not meant")
            return
