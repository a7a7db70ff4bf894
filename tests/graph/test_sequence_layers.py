"""Attention, masks and the less usual recurrent cells, against real PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional
from torch.nn.utils import rnn

from crossckpt.core import layers as core
from crossckpt.core.network import Input, Network, Node, Output
from tests.builders import chain
from tests.graph.autograd import check, check_after_dense, rows

LENGTHS = torch.tensor([5, 2, 3])
REAL = torch.arange(5) < LENGTHS[:, None]


def check_masked(layer, function, swap=False):
    """`function(x, own)` stands for the layer, which is given a sequence of 6 features and the mask REAL."""
    nodes = [Node.of("mask", core.MaskOf(7), "input"), Node.of("front", core.Dense(2, 6), "input")]
    nodes += [Node.of("x", core.Permute((2, 1) if swap else (1, 2)), "front"), Node.of("l", layer, "x", "mask")]

    def reference(x, tensors, training):
        own = {name[2:]: tensor for name, tensor in tensors.items() if name.startswith("l.")}
        return function(functional.linear(x, tensors["front.weight"], tensors["front.bias"]), own)

    x = np.where(REAL[..., None], rows(5, 2), np.float32(7))
    x[0, 1, 0] = 7  # One feature does not make a step padding.
    check(Network((Input("input", (None, 2)),), tuple(nodes), (Output("output", "l"),)), x, reference)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_self_attention(causal, bias):
    module, hidden = nn.MultiheadAttention(6, 2, bias=bias, batch_first=True), torch.ones(5, 5).triu(1).bool()

    def function(x, own):
        return functional_call(module, own, (x, x, x, ~REAL), {"attn_mask": hidden if causal else None})[0]

    check_masked(core.SelfAttention(6, 2, 3, 6, bias, packed=True, causal=causal, masked=True), function)


@pytest.mark.parametrize("projects", [False, True])
def test_self_attention_with_separate_projections_or_none(projects):
    def function(x, own, training):
        def project(x, name):
            return functional.linear(x, own[f"{name}.weight"], own[f"{name}.bias"]) if projects else x

        parts = (project(x, name).unflatten(2, (2, -1)).transpose(1, 2) for name in ["query", "key", "value"])
        return project(functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2), "out_proj")

    layer = core.SelfAttention(6, 2, 4, 3) if projects else core.SelfAttention(6, 2, 3, 6, projects=False)
    check_after_dense((5, 6), layer, function)


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_a_masked_recurrent_layer_is_pytorchs_on_packed_sequences(cell):
    module = getattr(nn, cell.upper())(6, 4, 2, bidirectional=True)

    def function(x, own):
        packed = rnn.pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(functional_call(module, own, (packed,))[0], batch_first=True)[0]

    check_masked(core.Recurrent(cell, 6, 4, 2, bidirectional=True, masked=True), function)


@pytest.mark.parametrize(
    ("kind", "reduce"), [("max", torch.amax), ("average", torch.mean), ("sum", torch.sum), ("pnorm", torch.norm)]
)
def test_masked_pooling(kind, reduce):
    def function(x, own):
        return torch.stack([reduce(row[:length], dim=0) for row, length in zip(x, LENGTHS, strict=True)])

    check_masked(core.GlobalPool(kind, masked=True), function, swap=True)


def test_the_last_real_step():
    check_masked(core.LastStep(), lambda x, _: x[torch.arange(3), LENGTHS - 1])


def test_applying_a_mask():
    check_masked(core.ApplyMask(), lambda x, _: x * REAL[..., None])


def test_an_lstm_with_peepholes_and_other_activations():
    def function(x, own, training):
        hidden = cell = torch.zeros(3, 4)
        outputs, peep = [], own["weight_peephole_l0"]
        for step in x.unbind(1):
            i, f, g, o = (step @ own["weight_ih_l0"].T + hidden @ own["weight_hh_l0"].T + own["bias_ih_l0"]).chunk(4, 1)
            gate, squash = functional.hardsigmoid, functional.softsign
            cell = gate(f + peep[1] * cell) * cell + gate(i + peep[0] * cell) * squash(g)
            hidden = gate(o + peep[2] * cell) * squash(cell)
            outputs.append(hidden)
        return torch.stack(outputs, 1)

    functions = core.Activation("softsign"), core.Activation("hard_sigmoid", 1 / 6, 0.5)
    check_after_dense((5, 6), core.Recurrent("lstm", 6, 4, 1, False, 1, *functions, peepholes=True), function)


def test_a_gru_that_resets_before_the_product():
    def function(x, own, training):
        hidden, outputs = torch.zeros(3, 4), []
        for step in x.unbind(1):
            r, z, n = functional.linear(step, own["weight_ih_l0"], own["bias_ih_l0"]).chunk(3, 1)
            weights, biases = own["weight_hh_l0"].chunk(3), own["bias_hh_l0"].chunk(3)
            r, z = ((each + hidden @ weights[gate].T + biases[gate]).sigmoid() for gate, each in enumerate([r, z]))
            hidden = (1 - z) * (n + (r * hidden) @ weights[2].T + biases[2]).tanh() + z * hidden
            outputs.append(hidden)
        return torch.stack(outputs, 1)

    check_after_dense((5, 6), core.Recurrent("gru", 6, 4, reset_after=False), function)


def test_the_padding_row_of_an_embedding_has_no_gradient():
    def reference(x, tensors, training):
        return functional.embedding(x, tensors["l0.weight"], padding_idx=2) + tensors["l0.bias"]

    network = chain((None,), core.Embedding(7, 3, bias=True, padding_index=2), dtype="int64")
    check(network, np.array([[0, 6, 6, 2], [2, 1, 0, 0]]), reference)
