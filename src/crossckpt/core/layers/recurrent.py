"""Recurrent layers."""

from typing import Literal

from crossckpt.core.layers.base import BaseLayer, TensorSpec, without_mask
from crossckpt.core.layers.pointwise import Activation
from crossckpt.core.limits import MOST_STACKED_LAYERS
from crossckpt.core.record import Size
from crossckpt.core.shapes import Shape, agree

GATE_COUNTS = {"lstm": 4, "gru": 3, "rnn": 1}


class Recurrent(BaseLayer, frozen=True):
    """PyTorch's LSTM (gates i, f, g, o), GRU (r, z, n) or RNN, from [batch, time, features] to the whole sequence.

    The state starts at zero. With `biases` 1 there is only `bias_ih`.

    activation: of the candidate, and in an LSTM of the cell on its way out too.
    gate_activation: in place of the sigmoid.
    peepholes: the rows of `weight_peephole` weigh the cell into the input, forget and output gates. The first two see
        the previous cell, and the last the new one.
    reset_after: a GRU's reset gate multiplies W h + b, as in PyTorch. Otherwise it multiplies h.
    masked: a second input of [batch, time] multiplies the output and the state at each step.
    """

    cell: Literal["lstm", "gru", "rnn"]
    input_size: Size
    hidden_size: Size
    depth: Size = 1
    bidirectional: bool = False
    biases: Literal[0, 1, 2] = 2
    activation: Literal["tanh", "relu"] | Activation = "tanh"
    gate_activation: Activation | None = None
    peepholes: bool = False
    reset_after: bool = True
    masked: bool = False

    def __post_init__(self) -> None:
        if (self.peepholes and self.cell != "lstm") or (not self.reset_after and self.cell != "gru"):
            raise ValueError("only an lstm has peepholes, and only a gru a reset gate")
        if self.gate_activation and self.cell == "rnn":
            raise ValueError("an rnn has no gates")
        if self.depth > MOST_STACKED_LAYERS:
            raise ValueError(f"expected at most {MOST_STACKED_LAYERS} stacked layers, found {self.depth}")

    @property
    def candidate_activation(self) -> Activation:
        return self.activation if isinstance(self.activation, Activation) else Activation(self.activation)

    @property
    def is_standard(self) -> bool:
        """Whether PyTorch's own module computes it."""
        activations = ["tanh", "relu"] if self.cell == "rnn" else ["tanh"]
        unusual = self.gate_activation or self.peepholes or self.masked or not self.reset_after
        return self.activation in activations and not unusual

    @property
    def output_size(self) -> int:
        return self.hidden_size * (2 if self.bidirectional else 1)

    def role_suffixes(self, level: int) -> list[str]:
        return [f"_l{level}", f"_l{level}_reverse"] if self.bidirectional else [f"_l{level}"]

    def tensor_specs(self) -> dict[str, TensorSpec]:
        rows = GATE_COUNTS[self.cell] * self.hidden_size
        specs = {}
        for level in range(self.depth):
            for suffix in self.role_suffixes(level):
                specs["weight_ih" + suffix] = TensorSpec((rows, self.output_size if level else self.input_size))
                specs["weight_hh" + suffix] = TensorSpec((rows, self.hidden_size))
                specs |= {bias + suffix: TensorSpec((rows,)) for bias in ["bias_ih", "bias_hh"][: self.biases]}
                if self.peepholes:
                    specs["weight_peephole" + suffix] = TensorSpec((3, self.hidden_size))
        return specs

    def output_shape(self, inputs: tuple[Shape, ...]) -> Shape:
        return super().output_shape(without_mask(inputs, self.masked))

    def _shape_after(self, shape: Shape) -> Shape:
        return (agree((None, self.input_size), shape)[0], self.output_size)
