"""`mlp:2,10,1`, which is DJL's Mlp: a flatten, then dense layers with ReLU between them and none at the end."""

import itertools
import math
import re

from crossckpt.core.errors import MismatchError, UsageError
from crossckpt.core.exchange import Architecture
from crossckpt.core.layers import Activation, Dense, Flatten
from crossckpt.core.network import Input, Network, Node, Output


def mlp_architecture(
    spec: str, input_shape: tuple[int, ...] | None, recorded_shape: tuple[int, ...] | None
) -> Architecture:
    words = [word.strip() for word in spec.partition(":")[2].split(",")]
    if len(words) < 2 or not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", word) for word in words):
        raise UsageError(f"--arch: expected the sizes from input to output, such as mlp:2,10,1, found {spec!r}.")
    sizes = [int(word) for word in words]
    if input_shape and math.prod(input_shape) != sizes[0]:
        raise MismatchError(
            f"--arch {spec} expects {sizes[0]} values in each row, found {math.prod(input_shape)} in --input-shape. "
            "Give one row's shape, without the batch axis."
        )
    if not input_shape:
        input_shape = recorded_shape if recorded_shape and math.prod(recorded_shape) == sizes[0] else (sizes[0],)
    nodes = [Node.of("flatten", Flatten(), "input")]
    for number, (inputs, outputs) in enumerate(itertools.pairwise(sizes), start=1):
        nodes.append(Node.of(f"dense{number}", Dense(inputs, outputs), nodes[-1].name))
        nodes.append(Node.of(f"relu{number}", Activation("relu"), nodes[-1].name))
    network = Network((Input("input", input_shape),), tuple(nodes[:-1]), (Output("output", nodes[-2].name),))
    return Architecture(network, network.tensor_specs(), has_names=False)
