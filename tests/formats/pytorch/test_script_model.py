"""The generated model and loss, for what other frameworks have and torch lacks. The engine is the second opinion."""

import dataclasses
import subprocess
import sys
import typing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import crossckpt
from crossckpt.arch.torch_module import load_architecture
from crossckpt.core import layers
from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.layers import Activation, BatchNorm, Conv, Dense, Elementwise, Pool, Recurrent, Softmax
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.normalizer import MinMax, Standardize
from crossckpt.core.objective import Loss, Objective, Penalty
from crossckpt.core.optimizer import Group, Optimizer, Sgd
from crossckpt.core.schedules import Constant
from crossckpt.core.tensor import Tensor
from crossckpt.formats.pytorch.identifiers import MODULE_ATTRIBUTES
from tests import vocabulary
from tests.formats.pytorch.torch_runs import as_data, batches, findings_of, resume, train
from tests.support import relative_error
from tests.vocabulary import IMAGE, MIX, chain, window

MSE = Loss("out", "squared_error", "elements")


def run_of(network, *losses, penalties=(), origin="dl4j", **fields):
    random, specs = np.random.default_rng(0), network.tensor_specs()
    low = {name: 0.1 if spec.is_buffer else -0.7 for name, spec in specs.items()}
    parameters = tuple(name for name, spec in specs.items() if not spec.is_buffer)
    return Checkpoint(
        network=network,
        tensors={name: Tensor.of(random.uniform(low[name], 0.7, specs[name].shape).astype("f4")) for name in specs},
        buffers=frozenset(specs) - set(parameters),
        objective=Objective(losses or (MSE,), penalties),
        optimizer=Optimizer((Group(parameters, Sgd(), Constant(0.1)),)),
        origin=Origin(origin),
        **fields,
    )


def written(run, folder):
    crossckpt.save(run, folder / "m.pt")
    return resume(folder / "m.pt")


CHAINS = {
    "same_conv": (IMAGE, Conv(2, 3, window((3, 2), (2, 3), "same", (2, 1)))),
    "uneven_conv": (IMAGE, Conv(2, 3, window((3, 2), (2, 1), ((0, 2), (1, 0))))),
    "same_max": (IMAGE, MIX, Pool("max", window((2, 3), (2, 2), "same"))),
    "same_average": (IMAGE, MIX, Pool("average", window((3, 2), (2, 1), "same"))),
    "wide_padding": (IMAGE, MIX, Pool("average", window((3, 3), (1, 2), ((2, 2), (0, 1))), count_padding=True)),
    "global": (IMAGE, MIX, layers.ZeroPad(((1, 0), (0, 2))), layers.GlobalPool("max")),
    "biased_norm": (IMAGE, BatchNorm(2, 1e-3, 0.3, unbiased=False), MIX),
    "norm_on_last_axis": (IMAGE, BatchNorm(6, axis=-1, affine=False, unbiased=False), MIX),
    "frozen_norm": ((4,), BatchNorm(4, unbiased=False, frozen_statistics=True)),
    "one_bias_lstm": ((5, 3), Recurrent("lstm", 3, 4, 2, True, biases=1), layers.Select(1, -1)),
    "one_bias_gru": ((5, 3), Recurrent("gru", 3, 4, biases=1), layers.Permute((2, 1)), layers.Reshape((2, 10))),
    "stop_gradient": ((4,), Dense(4, 3), layers.StopGradient(), Dense(3, 2)),
    **{kind: ((4,), Dense(4, 4), Elementwise(kind)) for kind in ("average", "max", "subtract")},
    **{
        f"{kind}_{closed}": ((4,), Dense(4, 3), Activation(kind, 0.3, 0.5, closed))
        for kind in typing.get_args(layers.ActivationKind)
        for closed in (False, True)[: 1 + (kind in ("leaky_relu", "elu", "clip", "hard_sigmoid"))]
    },
}


NETWORKS = {name: chain(*each) for name, each in CHAINS.items()} | vocabulary.NETWORKS


def data_for(network):
    """Where there is a mask, rows end early or have a gap."""
    (source,) = network.inputs
    data = batches(5, source.shape, network.shapes()[network.outputs[0].node], tokens=7 * (source.dtype == "int64"))
    for x, _ in data if any(isinstance(node.layer, layers.MaskOf) for node in network.nodes) else ():
        x[0, 3:], x[1, 1:], x[2, 2] = 0, 0, 0
    return data


def test_every_kind_of_layer_is_tried():
    tried = {type(node.layer) for network in NETWORKS.values() for node in network.nodes}
    in_other_tests = {layers.Concat, layers.Dropout, layers.Flatten, layers.LayerNorm, Softmax}
    without_script = {each for each in typing.get_args(layers.Layer) if each.__module__.endswith("exported")}
    assert tried | in_other_tests | without_script == set(typing.get_args(layers.Layer))


@pytest.mark.parametrize("name", NETWORKS)
def test_the_script_its_trace_and_the_engine_take_the_same_steps(tmp_path, name):
    run, data = run_of(NETWORKS[name]), data_for(NETWORKS[name])
    if name.startswith("cube"):  # Larger inputs diverge.
        data = [(x / 4, y) for x, y in data]
    script, model, optimizer = written(run, tmp_path)
    losses = train(model, optimizer, data, script.loss)
    assert crossckpt.load(tmp_path / "m.pt").network == run.network
    for source in (run, crossckpt.load(tmp_path / "m.pt", arch=f"{tmp_path / 'm.py'}:Model")):
        assert source.findings == ()
        trainer = crossckpt.Trainer(source)
        assert relative_error(trainer.train(as_data(data), batch_size=6, shuffle=False), losses) < 1e-5
        for key, tensor in trainer.checkpoint.tensors.items():
            assert relative_error(tensor.numpy(), model.state_dict()[key]) < 1e-5


@pytest.mark.parametrize(("kind", "kinks"), [("leaky_relu", [0.0]), ("elu", [0.0]), ("clip", [0.25, 0.5])])
def test_a_unit_slope_on_a_kink_is_kept(tmp_path, kind, kinks):
    _, model, _ = written(run_of(chain((len(kinks),), Activation(kind, 0.25, 0.5, True), layers.PRelu())), tmp_path)
    x = torch.tensor([kinks], requires_grad=True)
    model.l1.weight.data.fill_(1)
    model(x).sum().backward()
    assert x.grad.tolist() == [[1.0] * len(kinks)]


@pytest.mark.parametrize("rows", [1, 5])
def test_a_log_std_norm_tracks_the_biased_variance_even_of_one_row(tmp_path, rows):
    run = run_of(chain((3,), BatchNorm(3, 1e-3, 0.25, unbiased=False, variance_form="log10_std")))
    tensors, x = {name: tensor.numpy() for name, tensor in run.tensors.items()}, torch.randn(rows, 3)
    _, model, _ = written(run, tmp_path)
    mean, variance = x.numpy().mean(0), x.numpy().var(0)
    expected = (x.numpy() - mean) / np.sqrt(variance + 1e-3) * tensors["l0.weight"] + tensors["l0.bias"]
    assert relative_error(model(x).detach(), expected) < 1e-5
    before = 10 ** (2 * tensors["l0.running_log10_std"])
    assert relative_error(model.l0.running_var, 0.75 * before + 0.25 * variance) < 1e-6
    assert relative_error(crossckpt.load(tmp_path / "m.pt").tensors["l0.running_var"].numpy(), before) < 1e-6


def test_a_second_bias_that_the_user_trained_is_read_back(tmp_path):
    _, model, _ = written(run_of(chain((5, 3), Recurrent("rnn", 3, 2, biases=1))), tmp_path)
    model.l0.bias_hh_l0.data += 1
    torch.save(torch.load(tmp_path / "m.pt") | {"model": model.state_dict()}, tmp_path / "m.pt")
    back = crossckpt.load(tmp_path / "m.pt")
    assert (back.network.nodes[0].layer.biases, back.tensors["l0.bias_hh_l0"].numpy().tolist()) == (2, [1, 1])


def softmax(z):
    return np.exp(z) / np.exp(z).sum(1, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def held(p):
    return np.clip(p, 0.3, 0.7)


def binary(p, y):
    return -y * np.log(p) - (1 - y) * np.log(1 - p)


PROBABILITIES, SIGMOID = {"output_is": "probabilities"}, Activation("sigmoid")
FLOOR = {**PROBABILITIES, "probability_floor": 0.3}
# The last layer, the loss, and by the values z before that layer: each element's term, and the gradient of their sum.
LOSSES = {
    "squared": (None, "squared_error", {}, lambda z, y: ((z - y) ** 2, 2 * (z - y))),
    "absolute": (None, "absolute_error", {}, lambda z, y: (abs(z - y), np.sign(z - y))),
    "logits": (None, "cross_entropy", {}, lambda z, y: (-y * np.log(softmax(z)), softmax(z) * y.sum(1)[:, None] - y)),
    "log": (None, "cross_entropy", {"output_is": "log_probabilities"}, lambda z, y: (-y * z, -y)),
    "softmax_with_shortcuts": (
        Softmax(1),
        "cross_entropy",
        {**FLOOR, "labels_sum_to_one": True},
        lambda z, y: (-y * np.log(held(softmax(z))), softmax(z) - y),
    ),
    "no_softmax": (
        SIGMOID,
        "cross_entropy",
        FLOOR,
        lambda z, y: (-y * np.log(held(p := sigmoid(z))), -y / held(p) * p * (1 - p)),
    ),
    "binary_logits": (None, "binary_cross_entropy", {}, lambda z, y: (binary(sigmoid(z), y), sigmoid(z) - y)),
    "binary": (SIGMOID, "binary_cross_entropy", PROBABILITIES, lambda z, y: (binary(sigmoid(z), y), sigmoid(z) - y)),
    "binary_floor": (
        SIGMOID,
        "binary_cross_entropy",
        FLOOR,
        lambda z, y: (binary(h := held(p := sigmoid(z)), y), (h - y) / (h * (1 - h)) * p * (1 - p)),
    ),
}


@pytest.mark.parametrize(("divide_by", "divisor"), [("elements", 24), ("rows", 4), ("labels", 8), ("nothing", 1)])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_the_sources_value_and_gradient(tmp_path, name, divide_by, divisor):
    last, kind, fields, formula = LOSSES[name]
    network = chain((3, 2), Dense(2, 2), *[last] * bool(last))
    script, model, _ = written(run_of(network, Loss("out", kind, divide_by, 0.5, **fields)), tmp_path)
    torch.manual_seed(0)
    x, y = 3 * torch.randn(4, 3, 2), torch.rand(4, 3, 2)
    terms, gradient = formula(model.l0(x).detach().double().numpy(), y.numpy())
    (loss := script.loss(model, x, y)).backward()
    assert relative_error(loss.item(), 0.5 * terms.sum() / divisor) < 1e-5
    assert relative_error(model.l0.weight.grad, np.einsum("bco,bci->oi", gradient, x) * 0.5 / divisor) < 1e-5


def test_classes_are_indices_or_rows_with_weights_and_penalties_have_no_gradient(tmp_path):
    loss = Loss("out", "cross_entropy", "labels", class_axis=-1, weights=(1.0, 2.0, 0.5), **PROBABILITIES)
    penalties = tuple(Penalty(("l0.weight",), measure, 0.1) for measure in ("sum_abs", "sum_squares", "l2_norm"))
    script, model, _ = written(run_of(chain((2, 4), Dense(4, 3), Softmax()), loss, penalties=penalties), tmp_path)
    x, y, w = torch.randn(5, 2, 4), torch.randint(3, (5, 2)), model.l0.weight
    weights = torch.tensor(loss.weights)
    bare = torch.nn.functional.cross_entropy(model.l0(x).movedim(-1, 1), y, weights, reduction="sum") / 10
    expected = bare + 0.1 * (w.abs().sum() + w.square().sum() + w.norm())
    for labels in (y, y[..., None].float(), torch.eye(3)[y]):
        found = script.loss(model, x, labels)
        assert relative_error(found.item(), expected.item()) < 1e-6
    assert relative_error(torch.autograd.grad(found, w)[0], torch.autograd.grad(bare, w)[0]) < 1e-5
    assert torch.allclose(model(x), model.l0(x).softmax(-1))
    with pytest.raises(ValueError, match="class indices"):
        script.loss(model, x, torch.rand(5, 2))


def test_several_inputs_and_outputs_go_by_name_or_by_order(tmp_path):
    nodes = (
        Node.of("join", layers.Concat(), "a b", "x"),
        Node.of("p", Dense(5, 3), "join"),
        Node.of("s", Softmax(), "p"),
    )
    outputs = (Output("spare", "join"), Output("policy", "s"), Output("value", "v"))
    network = Network((Input("a b", (2,)), Input("x", (3,))), (*nodes, Node.of("v", Dense(3, 1), "s")), outputs)
    losses = (Loss("value", "squared_error", "rows"), Loss("policy", "cross_entropy", "rows", **PROBABILITIES))
    script, model, _ = written(run_of(network, *losses), tmp_path)
    x, y = (torch.randn(4, 2), torch.randn(4, 3)), (torch.randint(3, (4,)), torch.randn(4))
    _, policy, value = model(*x)
    expected = (value[:, 0] - y[1]).square().mean() - policy[range(4), y[0]].log().mean()
    by_name = ({"x": x[1], "a b": x[0]}, {"value": y[1], "policy": y[0]})
    for arguments in ((x, y), (x, (None, *y)), by_name):
        assert relative_error(script.loss(model, *arguments).item(), expected.item()) < 1e-6
    traced = crossckpt.load(tmp_path / "m.pt", arch=f"{tmp_path / 'm.py'}:Model").network
    assert (traced.inputs, [each.name for each in traced.outputs]) == (network.inputs, ["spare", "policy", "value"])


def test_normalize_scales_inputs_and_labels(tmp_path):
    normalizer = {"in": Standardize((1.0, 2.0), (0.5, 0.0)), "out": MinMax((0.0,), (4.0,), -1.0, 1.0)}
    result = crossckpt.save(run_of(chain((2, 3), Dense(3, 3)), normalizer=normalizer), tmp_path / "m.pt")
    script, x = resume(tmp_path / "m.pt")[0], torch.randn(4, 2, 3)
    assert torch.allclose(script.normalize(x), torch.stack([(x[:, 0] - 1) * 2, x[:, 1] - 2], 1), atol=1e-6)
    assert torch.allclose(script.normalize(x, "out"), x / 2 - 1, atol=1e-6)
    assert findings_of(result) == [("interface", "in, out")]


AWKWARD = [
    '"); import os #',
    "forward",
    "class",
    "0",
    "a.b",
    "a_b",
    "self",
    "F",
    "x",
    "__x",
    "\ufb01",
    "fi",
    "'''\n",
    ".",
]


@given(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=6), min_size=4, max_size=4, unique=True), st.booleans())
def test_any_names_stay_text_and_come_back(tmp_path_factory, names, from_pytorch):
    names = [f"{name}!" if name == "in" else name for name in names]
    network = chain((2,), Dense(2, 2), Elementwise("add"), BatchNorm(2), Dense(2, 3), names=names)
    run, folder = run_of(network, origin="pytorch" if from_pytorch else "dl4j"), tmp_path_factory.mktemp("names")
    script, model, optimizer = written(run, folder)
    assert len(train(model, optimizer, batches(2, (2,), (3,)), script.loss)) == 2
    assert len(list(model.parameters())) == len(run.trainable)
    back = crossckpt.load(folder / "m.pt")
    assert (back.network, back.optimizer, list(back.tensors)) == (network, run.optimizer, list(run.tensors))


def test_every_attribute_of_a_module_is_avoided():
    assert {name for name in dir(torch.nn.Module()) if not name.startswith("_")} <= MODULE_ATTRIBUTES


def test_dropout_from_another_framework_is_reported(tmp_path):
    run = run_of(chain((4,), Dense(4, 3), layers.Dropout(0.5)))
    assert findings_of(crossckpt.save(run, tmp_path / "a.pt")) == [("approximated", "l1")]
    assert findings_of(crossckpt.save(dataclasses.replace(run, origin=Origin("pytorch")), tmp_path / "b.pt")) == []


def test_layers_that_torch_lacks_are_all_named(tmp_path):
    run = run_of(chain((2, 2, 2, 2, 2), BatchNorm(2), layers.GlobalPool("max")))
    with pytest.raises(UnsupportedError, match=r"(?s)'l0' \(BatchNorm\).*'l1' \(GlobalPool\)"):
        crossckpt.save(run, tmp_path / "m.pt")


def test_an_edited_helper_is_not_taken_for_the_original(tmp_path):
    written(run_of(chain((3,), BatchNorm(3, unbiased=False))), tmp_path)
    script = tmp_path / "m.py"
    script.write_text(script.read_text().replace("correction=0", "correction=1"))
    with pytest.raises(UnsupportedError, match="l0"):
        crossckpt.load(tmp_path / "m.pt", arch=f"{script}:Model")


@pytest.mark.parametrize("name", ["peepholes", "causal_attention"])
def test_an_edit_anywhere_in_a_helper_is_seen(tmp_path, name):
    written(run_of(NETWORKS[name]), tmp_path)
    script = tmp_path / "m.py"
    script.write_text(script.read_text().replace("o + into_o", "o - into_o").replace("triu(1)", "triu(2)"))
    with pytest.raises(UnsupportedError):
        load_architecture(f"{script}:Model", None)


def test_attention_drops_in_training_only_and_traces_so(tmp_path):
    layer = layers.SelfAttention(3, 2, 2, 3, dropout=0.5)
    _, model, _ = written(run_of(chain((5, 3), layer)), tmp_path)
    x = torch.randn(4, 5, 3)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))
    assert load_architecture(f"{tmp_path / 'm.py'}:Model", None).network.nodes[0].layer == layer


def test_an_edited_script_wins_over_the_description_with_a_finding(tmp_path):
    written(run_of(chain((3,), Dense(3, 2), Activation("relu"), names=["0", "1"])), tmp_path)
    script = tmp_path / "m.py"
    script.write_text(script.read_text().replace("F.relu", "torch.tanh"))
    back = crossckpt.load(tmp_path / "m.pt", arch=f"{script}:Model")
    assert (back.network.nodes[1].layer, findings_of(back)) == (Activation("tanh"), [("approximated", "network")])


def test_the_users_own_script_is_never_replaced(tmp_path):
    (tmp_path / "model.py").write_text("import torch")
    with pytest.raises(UsageError, match="did not generate"):
        crossckpt.save(run_of(chain((4,), Dense(4, 3))), tmp_path / "model.pt", force=True)


def test_reading_and_writing_import_no_torch_and_run_no_script(tmp_path):
    crossckpt.save(run_of(chain((4,), Dense(4, 3))), tmp_path / "m.pt")
    (tmp_path / "m.py").write_text("raise SystemExit(1)")
    code = "import crossckpt, sys; crossckpt.convert('m.pt', 'again/m.pt'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "again" / "m.pt").read_bytes() == (tmp_path / "m.pt").read_bytes()
