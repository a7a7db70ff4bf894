"""What no recorded run covers. The references are numpy and PyTorch, written from nntrainer's source code.

Each .bin here is laid out by hand, so that the layout is not checked against our own writer.
"""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import crossckpt
from crossckpt.core import layers as core
from crossckpt.core import rules
from crossckpt.core.checkpoint import Run
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.objective import Loss
from tests import vocabulary
from tests.builders import chain, checkpoint_of
from tests.formats.nntrainer.recorded import kinds, outputs_of
from tests.support import relative_error

ROWS, RATE = 4, 0.1
SGD = f"[Optimizer]\ntype = sgd\nlearning_rate = {RATE}\n"


def pair(folder, shape, sections, stored, *, model="", optimizer=SGD, tail=bytes(8)):
    """`sections` has a line for each layer: its name, its type, and then keys."""
    text = f"[Model]\nloss = mse\nbatch_size = {ROWS}\n{model}\n{optimizer}[x]\ntype = input\ninput_shape = {shape}\n"
    for name, kind, *keys in map(str.split, sections.strip().splitlines()):
        text += "\n".join([f"[{name}]", f"type = {kind}", *keys, ""])
    (folder / "m.ini").write_text(text)
    (folder / "m.bin").write_bytes(b"".join(each.tobytes() for each in stored) + tail)
    return folder / "m.bin"


def drawn(*shapes):
    random = np.random.default_rng(len(shapes))
    return [random.uniform(-0.7, 0.7, shape).astype("<f4") for shape in shapes]


def gru_reset_before(x, w_ih, w_hh, b_ih, b_hh):
    h, outputs = torch.zeros(len(x), 1, 2), []
    for step in x.unbind(2):
        a = step @ w_ih + b_ih + b_hh
        z, r = torch.sigmoid(a[..., :4] + h @ w_hh[:, :4]).chunk(2, -1)
        h = z * h + (1 - z) * torch.relu(a[..., 4:] + (r * h) @ w_hh[:, 4:])
        outputs.append(h)
    return torch.stack(outputs, 2)


def lstm_with_other_activations(x, w_ih, w_hh, bias):
    h = c = torch.zeros(len(x), 1, 2)
    for step in x.unbind(2):
        i, f, g, o = (step @ w_ih + h @ w_hh + bias).chunk(4, -1)
        c = f.tanh() * c + i.tanh() * g.sigmoid()
        h = o.tanh() * c.sigmoid()
    return h[:, None]


def heads(x, *tensors):
    q, k, v = (
        (x @ w + b).reshape(-1, 5, 2, 2).transpose(1, 2) for w, b in zip(tensors[:6:2], tensors[1::2], strict=False)
    )
    joined = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(-1, 1, 5, 4)
    return joined @ tensors[6] + tensors[7]


def plain_attention(x, w):
    y = x @ w
    return (y @ y.transpose(2, 3)).softmax(-1) @ y


def split_branches(x, stem, early, twice_b, twice_a):
    first, second = (x @ stem).chunk(2, -1)
    return first @ early + second @ twice_a + second @ twice_b


def operations(x, a, b):
    y = (-(x @ a) * (x @ b) - x @ b).repeat_interleave(2, 2).repeat_interleave(3, 3)
    return y.mean(1, keepdim=True).sum(2, keepdim=True)


DENSE = "fully_connected disable_bias=true"
SHARING = f"a {DENSE} unit=3 activation=tanh\nb {DENSE} unit=3 activation=tanh\nc {DENSE} unit=3 shared_from=a"
CASES = {
    "gru": (
        "1:5:3",
        "g gru unit=2 reset_after=false return_sequences=true hidden_state_activation=relu",
        [(3, 6), (2, 6), (6,), (6,)],
        gru_reset_before,
    ),
    "lstm": (
        "1:5:3",
        "l lstm unit=2 integrate_bias=true hidden_state_activation=sigmoid recurrent_activation=tanh",
        [(3, 8), (2, 8), (8,)],
        lstm_with_other_activations,
    ),
    "heads": (
        "1:5:3",
        "m multi_head_attention input_layers=x,x,x num_heads=2 projected_key_dim=2 output_shape=6",
        [(3, 4), (4,)] * 3 + [(4, 6), (6,)],
        heads,
    ),
    "attention": ("1:5:3", f"f {DENSE} unit=4\na attention input_layers=f,f", [(3, 4)], plain_attention),
    # The multiout after s(1) comes before `early` in nntrainer's list, so its branch is stored later.
    "split": (
        "1:1:3",
        f"""stem {DENSE} unit=4
            s split axis=3 split_number=2
            early {DENSE} unit=3 input_layers=s(0)
            twice_a {DENSE} unit=3 input_layers=s(1)
            twice_b {DENSE} unit=3 input_layers=s(1)
            sum addition input_layers=early,twice_a,twice_b""",
        [(3, 4), (2, 3), (2, 3), (2, 3)],
        split_branches,
    ),
    "operations": (
        "2:2:3",
        f"""b {DENSE} unit=2
            a {DENSE} unit=2 input_layers=x
            n negative
            m multiply input_layers=n,b
            s subtract input_layers=m,b inplace=false
            u upsample2d upsample=nearest kernel_size=2,3
            r reduce_mean axis=1
            t reduce_sum axis=2""",
        [(3, 2), (3, 2)],
        operations,
    ),
    "shared": ("1:1:3", SHARING, [(3, 3), (3, 3)], lambda x, a, b: ((x @ a).tanh() @ b).tanh() @ a),
}


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_five_steps_are_those_of_the_reference(name, tmp_path):
    shape, sections, shapes, forward = CASES[name]
    stored, random = drawn(*shapes), np.random.default_rng(0)
    source = crossckpt.load(pair(tmp_path, shape, sections, stored), source_format="nntrainer@0.5")
    weights = [torch.tensor(each, requires_grad=True) for each in stored]
    x = random.normal(size=(5 * ROWS, *map(int, shape.split(":")))).astype("f4")
    expected = forward(torch.tensor(x), *weights).detach().numpy()
    assert source.findings == ()
    assert relative_error(outputs_of(source, x, tmp_path), expected) < 1e-5

    y, optimizer = random.normal(size=expected.shape).astype("f4"), torch.optim.SGD(weights, RATE)
    for rows, labels in zip(torch.tensor(x).split(ROWS), torch.tensor(y).split(ROWS), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(forward(rows, *weights), labels).backward()
        optimizer.step()
    trainer = crossckpt.Trainer(source)
    trainer.train({"x": x, "y": y}, steps=5, shuffle=False)
    found = np.frombuffer(trainer.save(tmp_path / "next.bin").files[0].read_bytes()[:-8], "<f4")
    assert relative_error(found, np.concatenate([each.detach().numpy().ravel() for each in weights])) < 1e-5


def test_a_shared_tensor_lies_where_the_release_puts_it(tmp_path):
    a, b, m, v = drawn(*[(3, 3)] * 4)
    path = pair(tmp_path, "1:1:3", SHARING, [b, a])
    assert kinds(crossckpt.load(path).findings) == {("assumed", "a.weight")}
    np.testing.assert_array_equal(crossckpt.load(path, source_format="nntrainer@0.6").tensors["a.weight"].numpy(), a.T)

    # With moments, the size tells: 0.6 has none for the shared tensor.
    tail = b"adam" + m.tobytes() + v.tobytes() + bytes(8)
    late = crossckpt.load(pair(tmp_path, "1:1:3", SHARING, [b, a], optimizer="[Optimizer]\ntype = adam\n", tail=tail))
    np.testing.assert_array_equal(late.slots["b.weight"]["first_moment"].numpy(), m.T)
    assert crossckpt.save(late, tmp_path / "same.bin").files[0].read_bytes() == path.read_bytes()
    early = crossckpt.save(late, tmp_path / "old.bin", target_format="nntrainer@0.5").files[0].read_bytes()
    assert early == a.tobytes() + b.tobytes() + b"adam" + bytes(72) + tail[4:]


@pytest.mark.parametrize(("types", "bias_type"), [("FP16-FP16", "<f2"), ("FP16-FP32", "<f4")])
def test_half_precision_is_read_as_it_is_and_written_back(types, bias_type, tmp_path):
    weight, bias, *moments = drawn((3, 3), (3,), (3, 3), (3, 3), (3,), (3,))
    stored = [weight.astype("<f2"), bias.astype(bias_type)]
    tail = b"adam" + b"".join(np.abs(each).tobytes() for each in moments) + bytes(8)
    settings = {"model": f"model_tensor_type = {types}", "optimizer": "[Optimizer]\ntype = adam\n", "tail": tail}
    path = pair(tmp_path, "1:1:3", "f fully_connected unit=3", stored, **settings)
    source = crossckpt.load(path)
    assert kinds(source.findings) == {("approximated", "precision")}
    x = np.eye(4, 3, dtype="f4").reshape(4, 1, 1, 3)
    assert relative_error(outputs_of(source, x, tmp_path), x @ stored[0].astype("f4") + stored[1]) < 1e-6
    np.testing.assert_array_equal(source.slots["f.bias"]["second_moment"].numpy(), np.abs(moments[3]))
    assert crossckpt.save(source, tmp_path / "same.bin").files[0].read_bytes() == path.read_bytes()
    wide = crossckpt.save(source, tmp_path / "wide.bin", target_format="nntrainer@0.6").files[0].read_bytes()
    assert wide == b"".join(each.astype("<f4").tobytes() for each in stored) + tail


TWICE = Node.of("a", core.Dense(3, 3), "in")
WRITTEN = {
    **{
        name: vocabulary.NETWORKS[name]
        for name in ("slices", "relu_gru", "reset_before", "attention", "packed_attention")
    },
    "upsample": vocabulary.chain(vocabulary.IMAGE, vocabulary.MIX, core.Upsample((2, 3)), core.Softmax(1)),
    "merges": vocabulary.chain((3,), core.Dense(3, 3), core.Elementwise("multiply"), core.Elementwise("subtract")),
    "crop_and_upsample": vocabulary.NETWORKS["crop_and_upsample"],
    "sum": vocabulary.chain(vocabulary.IMAGE, vocabulary.MIX, core.GlobalPool("sum")),
    "product": Network(
        (Input("in", (3,)),),
        (TWICE, Node.of("b", core.Elementwise("multiply"), "a", "in", "a")),
        (Output("out", "b"),),
    ),
    "first_step": vocabulary.chain((5, 3), core.Dense(3, 4), core.ScaleShift(-1), core.Select(1, 0), core.Dense(4, 2)),
    "bare": vocabulary.chain((5, 3), core.Dense(3, 4), core.SelfAttention(4, 1, 4, 4, projects=False, causal=True)),
    "twice": Network((Input("in", (3,)),), (TWICE, replace(TWICE, name="b", inputs=("a",))), (Output("out", "b"),)),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_foreign_run_keeps_its_outputs_and_its_next_steps(name, tmp_path):
    network, random = WRITTEN[name], np.random.default_rng(0)
    start = checkpoint_of(network, Loss("out", "squared_error", "rows"), rules.Adam(epsilon=1e-3), 0.01)
    x = random.normal(size=(5 * ROWS, *network.inputs[0].shape)).astype("f4")
    y = random.normal(size=(len(x), *network.shapes()[network.outputs[0].node])).astype("f4")
    trainer = crossckpt.Trainer(start)
    trainer.train({"x": x, "y": y}, steps=5, batch_size=ROWS, shuffle=False)
    target = "nntrainer@0.5" if name == "twice" else None
    back = crossckpt.load(trainer.save(tmp_path / "m.bin", target_format=target).files[0])
    rows = x.reshape(-1, *back.network.inputs[0].shape)
    found = outputs_of(back, rows, tmp_path)
    assert relative_error(found.reshape(y.shape), outputs_of(trainer.checkpoint, x, tmp_path)) < 1e-5
    losses = crossckpt.Trainer(back).train({"x": rows, "y": y.reshape(found.shape)}, steps=5, shuffle=False)
    assert (
        relative_error(np.multiply(losses, y[0].size), trainer.train({"x": x, "y": y}, steps=5, shuffle=False)) < 1e-4
    )


@pytest.mark.parametrize("name", sorted(vocabulary.NETWORKS.keys() - WRITTEN.keys()))
def test_the_rest_of_the_vocabulary_is_refused(name, tmp_path):
    source = checkpoint_of(vocabulary.NETWORKS[name], Loss("out", "squared_error", "rows"))
    with pytest.raises(crossckpt.UnsupportedError, match=r"\n  l\d \("):
        crossckpt.save(source, tmp_path / "m.bin")


def test_classes_before_the_time_axis_are_turned_to_the_end(tmp_path):
    network = chain((3, 5), core.Permute((2, 1)), core.Dense(3, 4), core.Permute((2, 1)), core.Softmax(1))
    source = checkpoint_of(
        network, Loss("output", "cross_entropy", "rows", 1, "probabilities"), run=Run(batch_size=ROWS)
    )
    result, random = crossckpt.save(source, tmp_path / "m.bin", strict=True), np.random.default_rng(0)
    assert any("classes on the last axis" in each.detail for each in result.findings)
    x, y = random.normal(size=(20, 3, 5)).astype("f4"), np.eye(4, dtype="f4")[random.integers(4, size=(20, 5))]
    found = crossckpt.Trainer(result.files[0]).train({"x": x[:, None], "y": y[:, None]}, steps=5, shuffle=False)
    expected = crossckpt.Trainer(source).train({"x": x, "y": y.transpose(0, 2, 1)}, steps=5, shuffle=False)
    assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        *((rule, "approximated") for rule in (rules.AmsGrad(), rules.Nadam(), rules.RmsProp())),
        *((rule, "dropped") for rule in (rules.AdaMax(), rules.AdaBelief(), rules.AdaGrad(), rules.AdaDelta())),
    ],
)
def test_a_rule_that_nntrainer_lacks_is_reported(rule, kind, tmp_path):
    result = crossckpt.save(checkpoint_of(chain((3,), core.Dense(3, 2)), rule=rule), tmp_path / "m.bin")
    assert [(each.kind, each.subject) for each in result.findings if each.kind != "interface"] == [(kind, "optimizer")]
    assert (crossckpt.load(result.files[0]).optimizer is None) == (kind == "dropped")
