"""What a table cannot say by itself, settled against the network."""

import dataclasses
import math

from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network
from crossckpt.core.objective import Objective
from crossckpt.core.shapes import known, position, show
from crossckpt.train.data_files.named import NamedArrays


def fitted_table(data: NamedArrays, network: Network, objective: Objective) -> NamedArrays:
    """Other data passes unchanged."""
    if not data.is_table:
        return data
    if len(network.inputs) > 1 or len(objective.losses) > 1:
        raise MismatchError(f"{data.title} has one input and one output, and the model has more. Use an .npz.")
    target, loss = network.inputs[0], objective.losses[0]
    x, findings = data.arrays["x"], list(data.findings)
    sizes = known(target.shape) or target.example
    if sizes and math.prod(sizes) != x.shape[1] and known(target.shape):
        raise MismatchError(
            f"{data.title} does not fit the model: expected {math.prod(sizes)} columns of inputs, found {x.shape[1]}. "
            "Leave out those that are not inputs, such as an id, with --ignore-column.",
            [Mismatch("shape", target.name, list(sizes), [x.shape[1]])],
        )
    if sizes and math.prod(sizes) == x.shape[1]:
        x = x.reshape(len(x), *sizes)
        if sum(size > 1 for size in sizes) > 1:
            detail = (
                f"a row's columns fill {show(sizes)} with the last axis running fastest (an .npz can say otherwise)"
            )
            findings.append(Finding("assumed", target.name, detail))
    if names := data.sorted_classes:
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
