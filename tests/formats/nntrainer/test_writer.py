"""What the writer refuses, what it reports, and how it treats the files beside its output."""

import configparser
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import crossckpt
from crossckpt.core import layers as core
from crossckpt.core import schedules
from crossckpt.core.checkpoint import Run
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam, ClipNorm, ClipValue, Group, Momentum, Optimizer, Regularization, Sgd
from tests.builders import chain, checkpoint_of, values
from tests.formats.nntrainer import torch_models
from tests.formats.nntrainer.recorded import Case, outputs_of
from tests.support import folder_bytes, relative_error

CASE = Case("fc_adam_softmax")
MLP = chain((5,), core.Dense(5, 4), core.Activation("tanh"), core.Dense(4, 3))
NAMES = tuple(MLP.tensor_specs())
WINDOW = core.Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))


def inexact(result):
    return [(each.kind, each.subject) for each in result.findings if each.kind != "interface"]


def sections(path):
    """Read by the standard library, not by our own parser."""
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(path, encoding="utf-8")
    return {name: dict(parser[name]) for name in parser.sections()}


def with_optimizer(*groups, **settings):
    return checkpoint_of(MLP, optimizer=Optimizer(groups, **settings))


def group(rule=None, names=NAMES, rate=0.1, **regularization):
    return Group(names, rule or Sgd(), schedules.Constant(rate), Regularization(**regularization))


def test_every_layer_that_would_change_the_outputs_is_named_and_nothing_is_written(cli, tmp_path):
    layers = [
        core.Conv(2, 2, WINDOW, groups=2),
        core.Activation("leaky_relu", 0.2),
        core.Pool("average", WINDOW, count_padding=True),
        core.Activation("relu"),
        core.PRelu(),
        core.Softmax(1, log=True),
        core.Activation("gelu"),
        core.GlobalPool("max", keep_dims=True),
        core.Conv(2, 2, WINDOW),
    ]
    crossckpt.save(checkpoint_of(chain((2, 4, 5), *layers)), tmp_path / "m.crossckpt")
    outcome = cli("convert", tmp_path / "m.crossckpt", tmp_path / "m.bin", "--to", "nntrainer@0.5", "--json")
    named = [line.split()[0].strip(":") for line in outcome.json["error"]["message"].splitlines()[1:-1]]
    assert (outcome.code, sorted(named)) == (4, ["l0", "l1", "l2", "l4", "l5", "l6", "l8"])
    assert [path.name for path in tmp_path.iterdir()] == ["m.crossckpt"]


def test_a_free_axis_needs_input_shape(tmp_path):
    crossckpt.save(checkpoint_of(chain((None, 3), core.Recurrent("gru", 3, 2))), tmp_path / "m.crossckpt")
    with pytest.raises(crossckpt.UnsupportedError, match="--input-shape"):
        crossckpt.convert(tmp_path / "m.crossckpt", tmp_path / "m.bin")
    crossckpt.convert(tmp_path / "m.crossckpt", tmp_path / "m.bin", input_shape=(6, 3))
    assert sections(tmp_path / "m.ini")["input"]["input_shape"] == "1:6:3"


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((2, 4, 5), [core.ZeroPad(((0, 2), (1, 0))), core.Conv(2, 3, WINDOW), core.GlobalPool("average")]),
        ((2, 3, 4), [core.Permute((2, 3, 1)), core.Flatten(), core.Dense(24, 2)]),
        ((3, 4), [core.Dense(4, 4), core.BatchNorm(3, affine=False, variance_form="log10_std", unbiased=False)]),
        ((3, 4), [core.LayerNorm((3, 4), affine=False), core.Activation("identity"), core.Reshape((2, 6))]),
        ((3, 4), [core.Recurrent("lstm", 4, 2, depth=2, bidirectional=True, biases=1), core.Select(1, -1)]),
    ],
)
def test_a_layer_that_nntrainer_spells_differently_keeps_its_outputs(shape, layers, tmp_path):
    source, x = checkpoint_of(chain(shape, *layers)), np.random.default_rng(0).normal(size=(3, *shape))
    crossckpt.save(source, tmp_path / "m.bin")
    read = crossckpt.load(tmp_path / "m.bin")
    found, expected = (
        outputs_of(read, x.reshape(3, *read.network.inputs[0].shape), tmp_path),
        outputs_of(source, x, tmp_path),
    )
    assert relative_error(found.reshape(expected.shape), expected) < 1e-5


EVERY = ", ".join(NAMES)


@pytest.mark.parametrize(
    ("source", "findings"),
    [
        (with_optimizer(group(Adam(), l2=0.1)), []),
        (with_optimizer(group(decay=0.1)), []),
        (with_optimizer(group(Adam(), decay=0.1)), [("approximated", EVERY)]),
        (with_optimizer(group(l1=0.1)), [("approximated", EVERY)]),
        (with_optimizer(group(Momentum(0.9))), [("approximated", "optimizer")]),
        (
            with_optimizer(group(names=NAMES[:2]), group(names=NAMES[2:], rate=1)),
            [("approximated", "l2.weight, l2.bias")],
        ),
        (with_optimizer(group(), clipping=(ClipValue(NAMES, -1, 1),)), [("dropped", "clipping")]),
        (with_optimizer(group(), clipping=(ClipNorm(NAMES[:3], 1.0),)), [("approximated", "l2.bias")]),
        (with_optimizer(group(Adam()), steps={"l0.bias": 2}), [("approximated", "l0.bias")]),
        (checkpoint_of(MLP, frozen=frozenset(NAMES[:2])), []),
        (checkpoint_of(MLP, frozen=frozenset(NAMES[:1])), [("approximated", "l0.weight")]),
        (checkpoint_of(MLP, Loss("output", "absolute_error", "elements")), [("dropped", "loss")]),
        (checkpoint_of(MLP, Loss("output", "cross_entropy", "rows", weights=(1, 2, 3))), [("approximated", "loss")]),
        (checkpoint_of(MLP, Loss("output", "squared_error", "nothing")), [("assumed", "batch size")]),
        (checkpoint_of(MLP, Loss("output", "squared_error", "nothing"), run=Run(batch_size=4)), []),
        (checkpoint_of(chain((5,), core.Dense(5, 4), core.Dropout(0.5))), [("approximated", "l1")]),
        (checkpoint_of(chain((5,), core.Dense(5, 4), core.BatchNorm(4))), [("approximated", "l1")]),
        (checkpoint_of(chain((5,), core.Dense(5, 4), core.BatchNorm(4, unbiased=False, counts_batches=True))), []),
    ],
)
def test_the_steps_are_the_sources_or_the_difference_is_reported(source, findings, tmp_path):
    assert inexact(crossckpt.save(source, tmp_path / "m.bin")) == findings
    if not findings:
        random = np.random.default_rng(0)
        width = source.network.shapes()[source.network.outputs[0].node][0]
        data = {"x": random.normal(size=(12, 5)), "y": random.normal(size=(12, width))}
        ends = []
        for trainer in [crossckpt.Trainer(source), crossckpt.Trainer(tmp_path / "m.bin")]:
            trainer.train(data, steps=2, batch_size=4)
            ends.append({name: tensor.numpy() for name, tensor in trainer.checkpoint.tensors.items()})
        assert max(relative_error(ends[1][name], array) for name, array in ends[0].items()) < 1e-4


def test_equal_column_weights_go_into_the_rate(tmp_path):
    source = checkpoint_of(MLP, Loss("output", "squared_error", "rows", weights=(0.25,) * 3))
    crossckpt.save(source, tmp_path / "m.bin", strict=True)
    assert float(sections(tmp_path / "m.ini")["LearningRateScheduler"]["learning_rate"]) == 0.75


def test_momentum_and_a_tied_weight_are_reported_lost(tmp_path):
    first = Node.of("a", core.Dense(3, 3, bias=False), "input")
    network = Network(
        (Input("input", (3,)),), (first, replace(first, name="b", inputs=("a",))), (Output("output", "b"),)
    )
    source = checkpoint_of(network, rule=Momentum(0.9))
    source = dataclasses.replace(source, slots={"a.weight": {"momentum": source.tensors["a.weight"]}})
    result = crossckpt.save(source, tmp_path / "m.bin")
    assert inexact(result) == [
        ("approximated", "b.weight"),
        ("approximated", "optimizer"),
        ("dropped", "optimizer state"),
    ]
    assert (tmp_path / "m.bin").read_bytes() == source.tensors["a.weight"].numpy().T.tobytes() * 2 + bytes(8)


def test_clipping_spares_a_batch_norm_where_0_5_would_lose_its_statistics(tmp_path):
    source = checkpoint_of(chain((5,), core.Dense(5, 4), core.BatchNorm(4, unbiased=False)))
    clipping = (ClipNorm(source.trainable, 1.0),)
    source = dataclasses.replace(source, optimizer=replace(source.optimizer, clipping=clipping))
    assert inexact(crossckpt.save(source, tmp_path / "a.bin")) == [("approximated", "l1.weight, l1.bias")]
    assert inexact(crossckpt.save(source, tmp_path / "b.bin", target_format="nntrainer@0.6")) == []
    clipped = [
        [name for name, keys in sections(tmp_path / each).items() if "clip_grad_by_norm" in keys]
        for each in ["a.ini", "b.ini"]
    ]
    assert clipped == [["l0"], ["l0", "l1"]]


@pytest.mark.parametrize(
    ("schedule", "release", "exact_until"),
    [
        (schedules.Constant(4e-7), "0.4", None),
        (schedules.Exponential(0.1, 0.9, 2.5), "0.5", None),
        (schedules.Piecewise((0, 1, 20), (0.3, 0.2, 0.1)), "0.5", None),
        (schedules.Exponential(0.1, 0.9, 3, staircase=True), "0.5", 150),
        (schedules.Exponential(0.1, 0.9, unit="epoch"), "0.5", 8),
        (schedules.Cosine(0.1, 0.01, 50, restarts=True), "0.6", None),
        (schedules.Cosine(0.1, 0.01, 50, restarts=True), "0.5", 8),
        (schedules.Cosine(0.1, 0.01, 50), "0.6", 50),
        (schedules.Polynomial(0.1, 0.01, 50), "0.6", None),
        (schedules.Polynomial(0.1, 0.01, 50, power=2), "0.6", 8),
    ],
)
def test_a_schedule_gives_the_same_rates_or_is_reported(schedule, release, exact_until, tmp_path):
    source = dataclasses.replace(with_optimizer(Group(NAMES, Sgd(), schedule)), iteration=7, epoch=2)
    result = crossckpt.save(source, tmp_path / "m.bin", target_format=f"nntrainer@{release}")
    assert inexact(result) == ([("approximated", "learning rate")] if exact_until else [])
    written = crossckpt.load(tmp_path / "m.bin").optimizer.groups[0].schedule
    rates = [[each.rate(step, 2) for step in range(7, exact_until or 300)] for each in (written, schedule)]
    np.testing.assert_allclose(*rates, rtol=1e-8)


@pytest.mark.parametrize(("target", "setting"), [("nntrainer", "false"), ("nntrainer@0.5", None)])
def test_memory_optimization_is_off_where_it_would_spoil_a_gradient(target, setting, tmp_path):
    network = chain((5,), core.Dense(5, 4), core.Activation("relu"), core.BatchNorm(4, unbiased=False))
    assert inexact(crossckpt.save(checkpoint_of(network), tmp_path / "m.bin", target_format=target)) == []
    assert sections(tmp_path / "m.ini")["Model"].get("memory_optimization") == setting
    assert crossckpt.load(tmp_path / "m.bin", source_format=target).findings == ()


def test_release_0_3_gets_weights_and_counters_and_only_what_it_has(tmp_path):
    result = crossckpt.save(CASE.load(), tmp_path / "m.bin", target_format="nntrainer@0.3")
    assert (tmp_path / "m.bin").read_bytes() == CASE.bytes_of()[: CASE.offset_of("marker")] + CASE.bytes_of()[-8:]
    assert inexact(result) == [("dropped", "optimizer state")]
    assert "LearningRateScheduler" not in sections(tmp_path / "m.ini")
    with pytest.raises(crossckpt.UnsupportedError, match=r"gru.*nntrainer@0\.4"):
        crossckpt.save(Case("gru").load(), tmp_path / "g.bin", target_format="nntrainer@0.3")
    with pytest.raises(crossckpt.UsageError, match=r"0\.3, 0\.4, 0\.5 or 0\.6"):
        crossckpt.save(CASE.load(), tmp_path / "g.bin", target_format="nntrainer@9")


@pytest.mark.parametrize("name", ["m.bin", "model", "run.1/model"])
def test_the_ini_resumes_and_keeps_the_users_other_settings(name, tmp_path):
    edits = [("Continue_Train = true", ""), ("Unit = 6", "Unit = 6\nweight_initializer = he_normal")]
    source = crossckpt.load(CASE.copy_to(tmp_path, *edits, content=CASE.bytes_of("end.bin")), lr=4e-7)
    out = tmp_path / "out" / name
    crossckpt.save(source, out, target_format="nntrainer")
    written = sections(out.with_suffix(".ini"))
    assert [written["Model"][key] for key in ["continue_train", "epochs", "save_path"]] == ["true", "3", out.name]
    assert float(written["LearningRateScheduler"]["learning_rate"]) == 4e-7
    assert written["hidden"]["weight_initializer"] == "he_normal"
    assert crossckpt.load(out).iteration == 8


def test_a_file_name_that_is_syntax_stays_out_of_the_ini(tmp_path):
    result = crossckpt.save(CASE.load(), tmp_path / "a b|epochs=1.bin")
    assert "save_path" not in sections(tmp_path / "a b|epochs=1.ini")["Model"]
    assert [each.kind for each in result.findings] == ["interface"]


HOSTILE = ["Model", "a\n[Optimizer]\ntype = sgd", "a\\", "x | unit=9", "_a", "A", "a", "\u2028é#;"]


@given(st.lists(st.sampled_from(HOSTILE) | st.text(min_size=1, max_size=12), min_size=3, max_size=3, unique=True))
def test_names_stay_text_and_come_back(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("names")
    nodes = Node.of(names[1], core.Dense(2, 3), names[0]), Node.of(names[2], core.Dense(3, 1), names[1])
    source = checkpoint_of(Network((Input(names[0], (2,)),), nodes, (Output("output", names[2]),)), rule=Adam())
    crossckpt.save(source, folder / "m.bin")
    written = sections(folder / "m.ini")
    types = ["NeuralNetwork", "adam", "constant", "input", "fully_connected", "fully_connected"]
    assert [keys["type"] for keys in written.values()] == types
    assert all(name.isascii() and name[0].isalnum() and name == name.lower() for name in list(written)[3:])
    assert list(crossckpt.load(folder / "m.bin").tensors) == list(source.tensors)


@pytest.mark.parametrize("edit", [("ReLU", "tanh"), ("1e-2", "0.5"), ("[In]", "my notes")])
def test_the_users_own_ini_is_never_replaced(edit, cli, tmp_path):
    CASE.copy_to(tmp_path, edit)
    before = folder_bytes(tmp_path)
    outcome = cli("convert", CASE.folder / "end.bin", tmp_path / "m.bin", "--arch", CASE.ini, "--force")
    assert (outcome.code, folder_bytes(tmp_path)) == (2, before)


@pytest.mark.parametrize(("epochs", "needed"), [(9, []), (2, ["epochs = 3"])])
def test_a_run_resumes_in_place_beside_the_users_own_ini(epochs, needed, cli, tmp_path):
    path = CASE.copy_to(tmp_path, ("Epochs = 2", f"Epochs = {epochs}"))
    text = (tmp_path / "m.ini").read_bytes()
    command = ["resume-train", path, "--data", CASE.folder / "data.npz", "--no-shuffle", "--out", path, "--json"]
    assert (cli(*command).code, path.read_bytes()) == (2, CASE.bytes_of())
    outcome = cli(*command, "--force", "--save-every", 2)
    assert (outcome.json["files"], (tmp_path / "m.ini").read_bytes()) == ([str(path)], text)
    assert [each["detail"].partition("[Model] has ")[2] for each in outcome.json["findings"]] == needed
    found, expected = CASE.tensors_in(path.read_bytes()), CASE.tensors_in(CASE.bytes_of("end.bin"))
    assert max(relative_error(found[key], array) for key, array in expected.items()) < 1e-4


@pytest.mark.parametrize(
    ("absent", "flags", "batch_size"),
    [
        ([], [], "32"),
        (["objective"], ["--loss"], "32"),
        (["optimizer"], ["--optimizer"], "32"),
        (["objective", "optimizer"], ["--loss and --optimizer"], "1"),
    ],
)
def test_an_ini_that_nntrainer_cannot_train_with_names_the_flags(absent, flags, batch_size, tmp_path):
    result = crossckpt.save(dataclasses.replace(checkpoint_of(MLP), **dict.fromkeys(absent)), tmp_path / "m.bin")
    assert [each.detail.partition("pass ")[2] for each in result.findings if each.subject == "training"] == flags
    assert sections(tmp_path / "m.ini")["Model"]["batch_size"] == batch_size


def test_an_optimizers_state_comes_back_in_the_order_of_a_module_that_defines_its_head_first(tmp_path):
    model = torch_models.HeadFirst()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "source.pt")
    crossckpt.convert(tmp_path / "source.pt", tmp_path / "m.bin", arch=f"{torch_models.__file__}:HeadFirst")
    crossckpt.convert(tmp_path / "m.bin", tmp_path / "back.pt")
    found = torch.load(tmp_path / "back.pt", weights_only=True)["optimizer"]["state"]
    torch.testing.assert_close(found, optimizer.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "findings"), [((2, 4, 6), []), ((2, 6, 4), [("approximated", "network")])])
def test_an_arch_that_takes_the_same_tensors_over_other_rows_is_reported(shape, findings, tmp_path):
    layers = core.Conv(2, 2, WINDOW), core.Flatten(), core.Dense(48, 2)
    crossckpt.save(checkpoint_of(chain((2, 4, 6), *layers)), tmp_path / "m.bin")
    crossckpt.save(checkpoint_of(chain(shape, *layers)), tmp_path / "arch.crossckpt")
    assert inexact(crossckpt.load(tmp_path / "m.bin", arch=str(tmp_path / "arch.crossckpt"))) == findings


def test_a_device_may_rewrite_the_bin_but_another_runs_is_detected(tmp_path):
    path = tmp_path / "m.bin"
    crossckpt.save(CASE.load(), path)
    path.write_bytes(CASE.bytes_of("end.bin"))
    np.testing.assert_equal(values(crossckpt.load(path)), values(CASE.load("end.bin")))
    path.write_bytes(Case("fc_adam_clip").bytes_of())
    with pytest.raises(crossckpt.UnreadableError, match=r"another run's.*--arch"):
        crossckpt.load(path)
    assert crossckpt.load(path, arch=str(tmp_path / "m.ini")).iteration == 3
