"""Rules for ONNX's RNN, GRU and LSTM, which are unrolled."""

from collections.abc import Callable

from crossckpt.graph.exported.arithmetic import activation_of
from crossckpt.graph.exported.values import Call, NoGradientError

DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = 4, 5, 6, 7
_UNSUPPORTED = ("activation_alpha", "activation_beta", "clip", "input_forget", "layout")


def _recurrent(call: Call) -> list[str]:
    graph = call.graph
    unusual = [key for key in _UNSUPPORTED if call.settings.get(key)]
    if unusual := unusual + ["peepholes"] * call.has(_PEEPHOLES):
        raise NoGradientError(f"with {unusual[0]}")
    runs = [_Direction(call, index).run() for index in range(call.value(1).shape[0])]
    outputs = zip(*runs, strict=True)
    return [graph.op("Concat", *each, axis=int(at == 0)) if each[1:] else each[0] for at, each in enumerate(outputs)]


class _Direction:
    def __init__(self, call: Call, index: int) -> None:
        self.call, self.graph, self.index = call, call.graph, index
        self.size, defaults = call.value(2).shape[2], DEFAULT_ACTIVATIONS[call.kind]
        given = [each.decode() for each in call.settings.get("activations", [])]
        self.activations = given[index * len(defaults) :][: len(defaults)] or defaults
        self.recurrence = self.graph.op("Transpose", self._own(2), perm=[1, 0])
        width = call.value(2).shape[1]
        biases = self._own(3) if call.has(3) else call.zeros(2 * width)
        self.input_bias, self.hidden_bias = (self.graph.slice(biases, 0, at, at + width) for at in (0, width))

    def run(self) -> list[str]:
        """The whole sequence and the final states, each with an axis for the direction."""
        call, graph = self.call, self.graph
        length, rows, _ = call.shape
        flat = graph.op("Gemm", graph.reshape(call.x, length * rows, -1), self._own(1), self.input_bias, transB=1)
        slots = [_HIDDEN, _CELL] if call.kind == "LSTM" else [_HIDDEN]
        states = [self._own(slot) if call.has(slot) else call.zeros(rows, self.size) for slot in slots]
        step = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}[call.kind]
        outputs = {}
        for time in sorted(range(length), reverse=self.index == 1 or call.settings.get("direction") == "reverse"):
            before, states = states, step(graph.slice(flat, 0, time * rows, (time + 1) * rows), *states)
            outputs[time] = states[0]
            if call.has(_LENGTHS):
                is_real = graph.op(
                    "Greater", graph.reshape(call.name(_LENGTHS), rows, 1), graph.constant(time, "int32")
                )
                outputs[time] = graph.op("Where", is_real, states[0], 0.0)
                states = [graph.op("Where", is_real, *pair) for pair in zip(states, before, strict=True)]
        joined = graph.op("Concat", *(outputs[time] for time in range(length)), axis=0) if length > 1 else outputs[0]
        return [graph.reshape(joined, length, 1, rows, -1), *(graph.reshape(each, 1, rows, -1) for each in states)]

    def _own(self, operand: int) -> str:
        own = self.graph.slice(self.call.name(operand), 0, self.index, self.index + 1)
        return self.call.reshaped(own, self.call.value(operand).shape[1:])

    def _apply(self, number: int, *terms: str) -> str:
        name, total = self.activations[number], self.graph.fold("Add", terms)
        if name == "Sigmoid":
            return self.graph.op(name, total)
        if (layer := activation_of(name, {})) is None:
            raise NoGradientError(f"with the activation {name!r}")
        return self.call.as_layer(layer, total, (self.call.shape[1], self.size))

    def _project(self, hidden: str) -> str:
        return self.graph.op("Add", self.graph.op("MatMul", hidden, self.recurrence), self.hidden_bias)

    def _gates(self, value: str, count: int) -> list[str]:
        return [self.graph.slice(value, 1, at * self.size, (at + 1) * self.size) for at in range(count)]

    def _rnn(self, given: str, *states: str) -> list[str]:
        return [self._apply(0, given, self._project(states[0]))]

    def _gru(self, given: str, *states: str) -> list[str]:
        graph, hidden = self.graph, states[0]
        inputs, hiddens = self._gates(given, 3), self._gates(self._project(hidden), 3)
        update, reset = (self._apply(0, inputs[gate], hiddens[gate]) for gate in (0, 1))
        if self.call.settings.get("linear_before_reset"):
            recalled = graph.op("Mul", reset, hiddens[2])
        else:
            recalled = self._gates(self._project(graph.op("Mul", reset, hidden)), 3)[2]
        candidate = self._apply(1, inputs[2], recalled)
        return [graph.op("Add", candidate, graph.op("Mul", update, graph.op("Sub", hidden, candidate)))]

    def _lstm(self, given: str, *states: str) -> list[str]:
        graph, (hidden, cell) = self.graph, states
        *gates, candidate = graph.split(graph.op("Add", given, self._project(hidden)), 4, axis=1)
        into, out_of, forget = (self._apply(0, each) for each in gates)
        cell = graph.op("Add", graph.op("Mul", forget, cell), graph.op("Mul", into, self._apply(1, candidate)))
        return [graph.op("Mul", out_of, self._apply(2, cell)), cell]


RULES: dict[str, Callable[[Call], str | list[str]]] = dict.fromkeys(DEFAULT_ACTIVATIONS, _recurrent)
