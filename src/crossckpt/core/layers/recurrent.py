"""Recurrent layers."""

from typing import Literal

from crossckpt.core.layers.base import BaseLayer, TensorSpec
from crossckpt.core.record import Size
from crossckpt.core.shapes import Shape, agree

GATE_COUNTS = {"lstm": 4, "gru": 3, "rnn": 1}


class Recurrent(BaseLayer, frozen=True):
    """PyTorch's LSTM (gates i, f, g, o), GRU (r, z, n) or RNN, from [batch, time, features] to the whole sequence.

    The state starts at zero. With `biases` 1 there is only `bias_ih`. Only a plain RNN has a choice of activation.
    """

    cell: Literal["lstm", "gru", "rnn"]
    input_size: Size
    hidden_size: Size
    depth: Size = 1
    bidirectional: bool = False
    biases: Literal[0, 1, 2] = 2
    activation: Literal["tanh", "relu"] = "tanh"

    def __post_init__(self) -> None:
        if self.cell != "rnn" and self.activation != "tanh":
            raise ValueError(f"an {self.cell} uses tanh")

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
        return specs

    def _shape_after(self, shape: Shape) -> Shape:
        return (agree((None, self.input_size), shape)[0], self.output_size)
