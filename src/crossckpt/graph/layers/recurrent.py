"""Recurrent layers: ONNX's own operators for inference at any length, unrolled for training."""

from typing import Any

from crossckpt.core.layers import Recurrent
from crossckpt.core.layers.recurrent import GATE_COUNTS
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers.site import Site

# ONNX's gates (i, o, f, c and z, r, h) as positions among PyTorch's.
_ONNX_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn": (0,)}


def recurrent(layer: Recurrent, site: Site) -> str:
    graph = site.graph
    run = _unrolled if site.training else _fused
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
        "rnn": {"activations": [layer.activation.title()]},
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
    graph = site.graph
    rows, length, _ = site.full_shape
    weights = {
        side: graph.op("Transpose", site.tensors[f"weight_{side}{suffix}"], perm=[1, 0]) for side in ["ih", "hh"]
    }

    def project(value: str, side: str) -> str:
        product, bias = graph.op("MatMul", value, weights[side]), site.tensors.get(f"bias_{side}{suffix}")
        return graph.op("Add", product, bias) if bias else product

    from_inputs = _split(graph, project(graph.reshape(sequence, length * rows, -1), "ih"), length, axis=0)
    hidden = cell = graph.constant([[0] * layer.hidden_size] * rows)
    outputs = {}
    for time in sorted(range(length), reverse=suffix.endswith("reverse")):
        from_input, from_hidden = from_inputs[time], project(hidden, "hh")
        if layer.cell == "lstm":
            hidden, cell = _lstm_step(graph, graph.op("Add", from_input, from_hidden), cell)
        elif layer.cell == "gru":
            hidden = _gru_step(graph, from_input, from_hidden, hidden)
        else:
            hidden = graph.op(layer.activation.title(), graph.op("Add", from_input, from_hidden))
        outputs[time] = hidden
    joined = graph.op("Concat", *(outputs[time] for time in range(length)), axis=0) if length > 1 else hidden
    return graph.reshape(joined, length, rows, layer.hidden_size)


def _lstm_step(graph: GraphBuilder, gates: str, cell: str) -> tuple[str, str]:
    input_gate, forget_gate, candidate, output_gate = _split(graph, gates, 4, axis=1)
    kept = graph.op("Mul", graph.op("Sigmoid", forget_gate), cell)
    cell = graph.op("Add", kept, graph.op("Mul", graph.op("Sigmoid", input_gate), graph.op("Tanh", candidate)))
    return graph.op("Mul", graph.op("Sigmoid", output_gate), graph.op("Tanh", cell)), cell


def _gru_step(graph: GraphBuilder, from_input: str, from_hidden: str, hidden: str) -> str:
    inputs, hiddens = _split(graph, from_input, 3, axis=1), _split(graph, from_hidden, 3, axis=1)
    reset, update = (graph.op("Sigmoid", graph.op("Add", inputs[gate], hiddens[gate])) for gate in (0, 1))
    candidate = graph.op("Tanh", graph.op("Add", inputs[2], graph.op("Mul", reset, hiddens[2])))
    return graph.op("Add", candidate, graph.op("Mul", update, graph.op("Sub", hidden, candidate)))


def _split(graph: GraphBuilder, value: str, parts: int, axis: int) -> list[str]:
    return graph.op_with_outputs("Split", parts, value, axis=axis) if parts > 1 else [value]
