"""Recurrent layers: ONNX's own operators or a loop for inference at any length, unrolled for training."""

from typing import Any

import numpy as np

from crossckpt.core.layers import Recurrent
from crossckpt.core.layers.recurrent import GATE_COUNTS
from crossckpt.graph.layers.cells import Cell
from crossckpt.graph.layers.site import Carry, Site

# ONNX's gates (i, o, f, c and z, r, h) as positions among PyTorch's.
_ONNX_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn": (0,)}


def recurrent(layer: Recurrent, site: Site) -> str:
    graph = site.graph
    run = _unrolled if site.training else _fused if layer.is_standard else _scanned
    sequence = graph.op("Transpose", site.x, perm=[1, 0, 2])
    for level in range(layer.depth):
        halves = [run(layer, site, sequence, suffix) for suffix in layer.role_suffixes(level)]
        sequence = graph.op("Concat", *halves, axis=2) if layer.bidirectional else halves[0]
    return graph.op("Transpose", sequence, perm=[1, 0, 2])


def _fused(layer: Recurrent, site: Site, sequence: str, suffix: str) -> str:
    graph, size = site.graph, layer.hidden_size

    def in_onnx_order(role: str) -> str:
        if role + suffix not in site.tensors:
            return graph.constant([[0] * size * GATE_COUNTS[layer.cell]])
        stored = site.tensors[role + suffix]
        gates = [graph.slice(stored, 0, gate * size, (gate + 1) * size) for gate in _ONNX_GATES[layer.cell]]
        return graph.op("Unsqueeze", graph.op("Concat", *gates, axis=0), graph.ints(0))

    settings: dict[str, dict[str, Any]] = {
        "lstm": {},
        "gru": {"linear_before_reset": 1},
        "rnn": {"activations": [layer.candidate_activation.kind.title()]},
    }
    outputs = graph.op(
        layer.cell.upper(),
        sequence,
        in_onnx_order("weight_ih"),
        in_onnx_order("weight_hh"),
        graph.op("Concat", in_onnx_order("bias_ih"), in_onnx_order("bias_hh"), axis=1),
        hidden_size=size,
        direction="reverse" if suffix.endswith("reverse") else "forward",
        **settings[layer.cell],
    )
    return graph.op("Squeeze", outputs, graph.ints(1))


def _unrolled(layer: Recurrent, site: Site, sequence: str, suffix: str) -> str:
    graph, training = site.graph, site.training
    assert training is not None
    rows, length, _ = site.full_shape
    cell, shape, backwards = Cell(layer, site, suffix), (rows, layer.hidden_size), suffix.endswith("reverse")
    from_inputs = graph.split(cell.from_input(graph.reshape(sequence, length * rows, -1)), length, axis=0)
    masks = graph.split(site.inputs[1], length, axis=1) if layer.masked else [None] * length
    carries = None if backwards else training.carries
    if carries is None:
        first = (graph.constant(np.zeros(shape)),) * cell.state_count
    else:
        first = tuple(graph.input(graph.name(f"{site.node.name}/state"), shape) for _ in range(cell.state_count))
    state, outputs = first, {}
    for time in sorted(range(length), reverse=backwards):
        state = cell.step(graph, from_inputs[time], state, masks[time])
        outputs[time] = state[0]
    if carries is not None:
        carries.extend(Carry(name, value, shape) for name, value in zip(first, state, strict=True))
    joined = graph.op("Concat", *(outputs[time] for time in range(length)), axis=0) if length > 1 else state[0]
    return graph.reshape(joined, length, rows, layer.hidden_size)


def _scanned(layer: Recurrent, site: Site, sequence: str, suffix: str) -> str:
    """A loop over time, for the cells that ONNX has no operator for."""
    graph, cell, size = site.graph, Cell(layer, site, suffix), layer.hidden_size
    scanned = [(cell.from_input(sequence), GATE_COUNTS[layer.cell] * size)]
    if layer.masked:
        scanned.append((graph.op("Transpose", site.mask_with_axes(2), perm=[1, 0, 2]), 1))
    body = graph.subgraph()
    state = tuple(body.input(body.name("state"), [None, size]) for _ in range(cell.state_count))
    from_input, *mask = (body.input(body.name("step"), [None, width]) for _, width in scanned)
    state = cell.step(body, from_input, state, *mask)
    for value in [*state, state[0]]:
        body.output(body.name("next"), value, [None, size])

    shape = graph.op("Concat", graph.op("Shape", sequence, start=1, end=2), graph.ints(size), axis=0)
    zeros, direction = [graph.op("ConstantOfShape", shape)] * len(state), int(suffix.endswith("reverse"))
    return graph.op_with_outputs(
        "Scan",
        len(state) + 1,
        *zeros,
        *(value for value, _ in scanned),
        body=body.graph,
        num_scan_inputs=len(scanned),
        scan_input_directions=[direction] * len(scanned),
        scan_output_directions=[direction],
    )[-1]
