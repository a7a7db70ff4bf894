"""Exporting checks itself against autograd, so an export that succeeds is a comparison that passed."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from crossckpt.arch.exported import exporting, substitutes
from crossckpt.arch.exported.arguments import settle_arguments
from crossckpt.arch.exported.conversion import exported_architecture
from crossckpt.arch.exported.subject import Subject
from crossckpt.core.errors import MismatchError, UnsupportedError
from crossckpt.engine import probing
from crossckpt.graph.exported import rewriting
from tests.exported import modules
from tests.support import relative_error


def export(build, shape=None):
    with exporting("m.py:Model"):
        subject = Subject(build())
        return subject, exported_architecture(subject, settle_arguments(subject, "m.py:Model", shape)[0], "")


def step(subject, network, x, masks=None):
    tensors = {name: each.detach().numpy() for name, each in subject.tensors.items()}
    shape = network.shapes({"input": x.shape[1:]})[network.outputs[0].node]
    return probing.gradients(network, tensors, {"input": x}, {"output": np.ones((len(x), *shape), "float32")}, masks)


@pytest.mark.parametrize("name", modules.EXPORTABLE)
def test_outputs_and_gradients_agree_with_autograd(name):
    network = export(modules.EXPORTABLE[name])[1].network
    assert network.tensors_trained_by(each.name for each in network.outputs)
    if name in ("language", "lstm", "gru", "rnn", "causal attention"):
        assert all(each.shape[0] is None for each in network.inputs)
    assert network.exported[0].drops == (name in ("language", "lstm", "causal attention", "norms and pads", "noise"))


@pytest.mark.parametrize("message", modules.REFUSED)
def test_what_a_graph_cannot_hold_is_refused(message):
    with pytest.raises(UnsupportedError, match=message):
        export(modules.REFUSED[message])


def test_the_check_sees_a_wrong_gradient(monkeypatch):
    monkeypatch.setitem(substitutes.SUBSTITUTES, F.embedding, lambda x, weight, **_: F.embedding(x, weight))
    with pytest.raises(UnsupportedError, match=r"gradient of embed\.weight is off"):
        export(modules.Language)


def test_the_check_sees_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(rewriting.RULES, "Elu", lambda call: call.graph.op("Mul", call.x, 1.0))
    with pytest.raises(UnsupportedError, match="graph's output 0 is off"):
        export(modules.after_linear(F.elu))


def test_a_python_loop_fixes_the_length():
    architecture = export(modules.EXPORTABLE["loop"])[1]
    assert architecture.network.inputs[0].shape == (5, 3)
    assert [each.kind for each in architecture.findings] == ["interface"]


def test_a_branch_on_a_shape_is_not_followed_blindly():
    subject, architecture = export(modules.after_linear(lambda x: x.sin() if x.size(1) < 20 else x.cos()))
    step(subject, architecture.network, np.ones((2, 19, 6), "float32"))
    with pytest.raises(MismatchError, match="another path"):
        step(subject, architecture.network, np.ones((2, 20, 6), "float32"))


def test_only_the_loss_of_an_output_trains_its_head():
    network = export(modules.TwoHeads)[1].network
    assert {name.partition(".")[0] for name in network.tensors_trained_by(["right"])} == {"mix", "right"}
    assert [port.kind for port in network.exported[0].outputs] == ["unbounded", "probability"]


def test_dropout_takes_our_masks_where_pytorch_draws_its_own(monkeypatch):
    def build():
        block = torch.nn.TransformerEncoderLayer(4, 2, 6, 0.25, batch_first=True)
        block.dropout1.p = 0.5
        block.self_attn.register_forward_pre_hook(lambda _, a, k: (a, k | {"need_weights": True}), with_kwargs=True)
        return modules.Wrapped((5, 4), lambda m, x: m.block(x), block=block)

    subject, architecture = export(build)
    rng, drawn = np.random.default_rng(0), []

    def draw(mask):
        drawn.append((mask.rate, ((rng.random(mask.shape) > mask.rate) / (1 - mask.rate)).astype("float32")))
        return drawn[-1][1]

    def replay(x, p, *_, **__):
        rate, mask = drawn.pop(0)
        assert rate == p
        return x * torch.from_numpy(mask).reshape(x.shape)

    x = rng.normal(size=(2, 5, 4)).astype("float32")
    found = step(subject, architecture.network, x, draw)
    assert len(drawn) == 4
    monkeypatch.setattr(F, "dropout", replay)
    assert relative_error(found.outputs["output"], subject.module.train()(torch.from_numpy(x)).detach()) < 1e-5
    assert not drawn


def test_noise_is_standard_normal():
    subject, architecture = export(modules.after_linear(lambda x: x * 0 + torch.randn_like(x), (100, 50)))
    rng = np.random.default_rng(0)

    def draw(mask):
        return ((rng.random(mask.shape) > mask.rate) / (1 - mask.rate)).astype("float32")

    noise = step(subject, architecture.network, np.ones((8, 100, 50), "float32"), draw).outputs["output"]
    expected = [-2.326, -1.282, 0, 0.524, 2.326]
    assert np.allclose(np.quantile(noise, [0.01, 0.1, 0.5, 0.7, 0.99]), expected, atol=0.06)
    assert [each.kind for each in architecture.findings] == ["dropped", "approximated"]


def test_unpacking_with_no_length_is_reported():
    assert [each.subject for each in export(modules.EXPORTABLE["packed gru"])[1].findings] == ["pad_packed_sequence"]


def test_equal_modules_give_equal_graphs():
    first, second = (export(modules.Images, (2, 5, 6))[1].network for _ in range(2))
    assert first == second
