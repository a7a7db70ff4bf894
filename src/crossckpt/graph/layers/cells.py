"""One time step of a recurrent layer."""

from crossckpt.core.layers import Recurrent
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers.pointwise import activate
from crossckpt.graph.layers.site import Site

# The hidden state, and in an LSTM the cell after it.
State = tuple[str, ...]


class Cell:
    """One level and direction. What does not change over time is put in the site's graph, outside any loop."""

    def __init__(self, layer: Recurrent, site: Site, suffix: str) -> None:
        graph, self._layer, self._graph = site.graph, layer, site.graph
        self.state_count = 2 if layer.cell == "lstm" else 1
        own = {role.removesuffix(suffix): value for role, value in site.tensors.items() if role.endswith(suffix)}
        self._weights = {side: graph.op("Transpose", own[f"weight_{side}"], perm=[1, 0]) for side in ["ih", "hh"]}
        self._biases = {side: own.get(f"bias_{side}") for side in ["ih", "hh"]}
        self._peepholes = graph.split(own["weight_peephole"], 3, axis=0) if layer.peepholes else None
        if not layer.reset_after:
            bias = self._biases["hh"]
            for part, start, stop in [("gates", 0, 2 * layer.hidden_size), ("candidate", 2 * layer.hidden_size, None)]:
                self._weights[part] = graph.slice(self._weights["hh"], 1, start, stop)
                self._biases[part] = bias and graph.slice(bias, 0, start, stop)

    def from_input(self, x: str) -> str:
        """The input's share of every gate, for any number of steps at once."""
        return self._project(self._graph, x, "ih")

    def step(self, graph: GraphBuilder, from_input: str, state: State, mask: str | None = None) -> State:
        if self._layer.cell == "gru":
            state = (self._gru(graph, from_input, *state),)
        else:
            total = graph.op("Add", from_input, self._project(graph, state[0], "hh"))
            state = self._lstm(graph, total, state[1]) if self._layer.cell == "lstm" else (self._squash(graph, total),)
        return tuple(graph.op("Mul", each, mask) for each in state) if mask else state

    def _lstm(self, graph: GraphBuilder, gates: str, cell: str) -> State:
        def gate(value: str, peephole: int, seen: str) -> str:
            if self._peepholes:
                value = graph.op("Add", value, graph.op("Mul", seen, self._peepholes[peephole]))
            return self._gate(graph, value)

        input_gate, forget_gate, candidate, output_gate = graph.split(gates, 4, axis=1)
        kept = graph.op("Mul", gate(forget_gate, 1, cell), cell)
        cell = graph.op("Add", kept, graph.op("Mul", gate(input_gate, 0, cell), self._squash(graph, candidate)))
        return graph.op("Mul", gate(output_gate, 2, cell), self._squash(graph, cell)), cell

    def _gru(self, graph: GraphBuilder, from_input: str, hidden: str) -> str:
        after = self._layer.reset_after
        inputs = graph.split(from_input, 3, axis=1)
        hiddens = graph.split(self._project(graph, hidden, "hh" if after else "gates"), 3 if after else 2, axis=1)
        reset, update = (self._gate(graph, graph.op("Add", inputs[gate], hiddens[gate])) for gate in (0, 1))
        recalled = graph.op("Mul", reset, hiddens[2] if after else hidden)
        recalled = recalled if after else self._project(graph, recalled, "candidate")
        candidate = self._squash(graph, graph.op("Add", inputs[2], recalled))
        return graph.op("Add", candidate, graph.op("Mul", update, graph.op("Sub", hidden, candidate)))

    def _project(self, graph: GraphBuilder, value: str, side: str) -> str:
        product, bias = graph.op("MatMul", value, self._weights[side]), self._biases[side]
        return graph.op("Add", product, bias) if bias else product

    def _gate(self, graph: GraphBuilder, value: str) -> str:
        function = self._layer.gate_activation
        return activate(graph, value, function) if function else graph.op("Sigmoid", value)

    def _squash(self, graph: GraphBuilder, value: str) -> str:
        return activate(graph, value, self._layer.candidate_activation)
