"""Packed sequences, whose shape the data decides, as padded ones with their lengths on the side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# ONNX's operator, its settings, and its gates as positions among PyTorch's.
_OPERATORS: dict[Any, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    torch.lstm: ("LSTM", {}, (0, 3, 1, 2)),
    torch.gru: ("GRU", {"linear_before_reset_i": 1}, (1, 0, 2)),
    torch.rnn_tanh: ("RNN", {}, (0,)),
    torch.rnn_relu: ("RNN", {"activations_s": ["Relu", "Relu"]}, (0,)),
}


def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    steps = input.transpose(0, 1) if batch_first else input
    batch_sizes: Any = torch.zeros(steps.size(0), dtype=torch.int64) + steps.size(1)
    batch_sizes.lengths = lengths
    return steps.flatten(0, 1), batch_sizes


def unpack(
    data: Tensor, batch_sizes: Any, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    steps = data.reshape(batch_sizes.size(0), -1, *data.shape[1:])
    is_padding = torch.arange(steps.size(0)).unsqueeze(1) >= batch_sizes.lengths
    steps = steps.masked_fill(is_padding.reshape(*is_padding.shape, *[1] * (data.dim() - 1)), padding_value)
    return steps.transpose(0, 1) if batch_first else steps, batch_sizes.lengths


def recurrent(function: Any, *arguments: Any) -> tuple[Tensor, ...]:
    data, batch_sizes, start, weights, biases, depth, rate, training, both = arguments
    kind, settings, gates = _OPERATORS[function]
    starts, ways, count = [start] if isinstance(start, Tensor) else list(start), 1 + both, 4 if biases else 2
    size = int(weights[1].size(1))
    if len(weights) != depth * ways * count:
        raise NotImplementedError("an LSTM with proj_size")

    def stacked(own: Sequence[Tensor], role: int) -> Tensor:
        return torch.stack(
            [torch.cat([each[at * size : (at + 1) * size] for at in gates]) for each in own[role::count]]
        )

    settings = {key: each[:ways] if isinstance(each, list) else each for key, each in settings.items()}
    settings |= {"hidden_size_i": size, "direction_s": "bidirectional" if both else "forward"}
    x, finals = data.reshape(batch_sizes.size(0), -1, data.size(1)), []
    for level in range(depth):
        own = weights[level * ways * count : (level + 1) * ways * count]
        bias = torch.cat([stacked(own, 2), stacked(own, 3)], 1) if biases else torch.zeros(ways, 2 * size * len(gates))
        x = F.dropout(x, rate) if training and rate and level else x
        states = [each[level * ways : (level + 1) * ways] for each in starts]
        operands = x, stacked(own, 0), stacked(own, 1), bias, batch_sizes.lengths.int(), *states
        sequence, *final = _operator(kind, settings, size).apply(*operands)
        x = sequence.transpose(1, 2).reshape(x.size(0), x.size(1), ways * size)
        finals.append(final)
    return (x.flatten(0, 1), *(torch.cat(each) for each in zip(*finals, strict=True)))


def _operator(kind: str, settings: dict[str, Any], size: int) -> Any:
    class Operator(torch.autograd.Function):
        """Only the shapes of its values matter to the trace."""

        apply = _APPLY

        @staticmethod
        def forward(context: Any, x: Tensor, weight: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
            return (x.new_zeros(x.size(0), weight.size(0), x.size(1), size), *(each.clone() for each in others[3:]))

        @staticmethod
        def symbolic(graph: Any, *operands: Any) -> Any:
            return graph.op(kind, *operands, outputs=len(operands) - 4, **settings)

    return Operator


_APPLY = vars(torch.autograd.Function)["apply"]  # An export replaces the inherited one.
