import dataclasses
import json
import math
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import crossckpt
from crossckpt import Editor
from crossckpt.core import layers as core
from crossckpt.core.description import describe
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam, ClipNorm
from crossckpt.editing.blocks import blocks_of, stem_of
from tests.builders import chain, checkpoint_of, values
from tests.formats.dl4j.cases import READABLE
from tests.support import FIXTURES, folder_bytes

WINDOW = core.Window((3, 2), (1, 1), (1, 1), ((0, 0), (0, 0)))
CLASSES = Loss("output", "cross_entropy", "labels")


def data_for(checkpoint):
    random, network = np.random.default_rng(0), checkpoint.network
    x = random.normal(size=(8, *network.inputs[0].shape)).astype(np.float32)
    return {"x": x, "y": random.integers(network.shapes()[network.outputs[0].node][0], size=8)}


def trained(checkpoint, steps=2):
    trainer = crossckpt.Trainer(checkpoint)
    trainer.train(data_for(checkpoint), steps=steps, batch_size=4, shuffle=False)
    return trainer.checkpoint


@pytest.fixture(scope="module")
def cnn():
    network = chain(
        (2, 6, 7),
        core.Conv(2, 3, WINDOW, bias=False),
        core.BatchNorm(3),
        core.Activation("relu"),
        core.Conv(3, 6, WINDOW, groups=3),
        core.Flatten((6, 2, 5)),
        core.Dense(60, 5),
        core.Activation("tanh"),
        core.Dense(5, 4),
    )
    return trained(checkpoint_of(network, CLASSES, Adam(), 0.01))


@pytest.fixture(scope="module")
def graph():
    nodes = (
        Node.of("stem", core.Dense(3, 4), "input"),
        Node.of("a", core.Dense(4, 5), "stem"),
        Node.of("b", core.Dense(4, 5), "stem"),
        Node.of("sum", core.Elementwise("add"), "a", "b"),
        Node.of("join", core.Concat(), "sum", "stem"),
        Node.of("out", core.Dense(9, 2), "join"),
    )
    network = Network((Input("input", (3,)),), nodes, (Output("output", "out"),))
    return trained(checkpoint_of(network, CLASSES, Adam(), 0.01))


def changed_layers(before, after):
    old, new = values(before), values(after)
    return sorted({name.split(".")[0] for name in new if name not in old or not np.array_equal(old[name], new[name])})


def test_a_width_reaches_through_batch_norm_and_depthwise_layers_to_the_next_weights(cnn):
    edited = Editor(cnn).set_width("l0", 4).build()
    assert changed_layers(cnn, edited) == ["l0", "l1", "l3", "l5"]
    assert edited.tensors["l5.weight"].shape == (5, 80)
    assert edited.tensors["l1.running_var"].numpy().tolist() == [1] * 4
    assert edited.optimizer.steps == {"l7.weight": 2, "l7.bias": 2}
    assert set(edited.slots) == {"l7.weight", "l7.bias"}
    assert (edited.iteration, edited.findings) == (2, ())


def test_new_parameters_take_adams_first_step_and_the_others_go_on(cnn):
    edited = Editor(cnn).set_width("l7", 3).build()
    after = trained(edited, 1)
    moved = np.abs(after.tensors["l7.bias"].numpy() - edited.tensors["l7.bias"].numpy())
    assert moved == pytest.approx([0.01] * 3, rel=1e-4)
    assert (after.optimizer.steps["l7.bias"], after.optimizer.steps["l5.bias"]) == (1, 3)


def test_frozen_layers_and_their_statistics_stay_and_can_be_unfrozen(cnn):
    frozen = Editor(cnn).freeze_through("l3").build()
    assert changed_layers(cnn, trained(frozen)) == ["l5", "l7"]
    thawed = Editor(frozen).unfreeze().build()
    assert (thawed.network, thawed.frozen, thawed.optimizer) == (cnn.network, set(), cnn.optimizer)
    assert changed_layers(trained(cnn), trained(thawed)) == []


def test_freezing_takes_ancestors_and_not_siblings(graph):
    assert Editor(graph).freeze_through("a").build().frozen == {"stem.weight", "stem.bias", "a.weight", "a.bias"}
    assert Editor(graph).freeze("a", "out.bias").build().frozen == {"a.weight", "a.bias", "out.bias"}


def test_a_width_passes_through_merges(graph):
    edited = Editor(graph).set_width("a", 2).set_width("b", 2).build()
    assert (changed_layers(graph, edited), edited.tensors["out.weight"].shape) == (["a", "b", "out"], (2, 6))


def test_every_problem_is_listed_at_the_end(graph):
    editor = Editor(graph).set_width("a", 2).add("conv", 2, kernel=1).add("relu", name="loose", inputs="stem")
    with pytest.raises(crossckpt.MismatchError) as caught:
        editor.build()
    problems = str(caught.value).splitlines()[1:]
    assert len(problems) == 3
    assert "'sum' expects [2]" in problems[0] and "Give a and b one width" in problems[0]
    assert "'conv' is not valid" in problems[1] and "'loose'" in problems[2]


def test_a_removal_never_discards_the_weights_of_the_next_layer_unasked(graph):
    editor = Editor(graph).remove("sum", keep_connections=False)
    with pytest.raises(crossckpt.MismatchError, match=r"'out' expects \[9\].*reinitialize"):
        editor.build()
    edited = editor.reinitialize("out").build()
    assert edited.tensors["out.weight"].shape == (2, 4)
    assert [(each.kind, each.subject) for each in edited.findings] == [("dropped", "a, b")]


def test_a_removed_layer_is_bypassed_and_another_can_be_inserted(cnn):
    edited = Editor(cnn).remove("l6").add("dropout", 0.25, before="l5").build()
    inputs = {node.name: node.inputs for node in edited.network.nodes}
    assert (inputs["l7"], inputs["l5"], inputs["dropout"]) == (("l5",), ("dropout",), ("l4",))
    assert changed_layers(cnn, edited) == []


def test_a_new_head_keeps_the_loss_and_reads_its_softmax(cnn):
    edited = Editor(cnn).remove_output_layer().add("dense", 3, activation="softmax").build()
    assert edited.objective.losses == (replace(CLASSES, output_is="probabilities"),)
    assert [each.kind for each in edited.findings] == ["assumed"]
    assert Editor(edited).set_loss("mse").build().objective.losses[0].kind == "squared_error"


def test_fine_tune_settings_leave_frozen_layers_alone(cnn):
    settings = {
        "optimizer": "momentum",
        "lr": 0.5,
        "l2": 0.1,
        "dropout": 0.2,
        "activation": "leaky-relu:0.3",
        "seed": 7,
    }
    edited = Editor(cnn).fine_tune(**settings).freeze_through("l3").build()
    groups = edited.optimizer.group_by_parameter()
    found = {name: (each.rule.name, each.schedule.rate(0, 0), each.regularization.l2) for name, each in groups.items()}
    assert [found[name] for name in ("l0.weight", "l5.weight", "l5.bias")] == [
        ("adam", 0.01, 0),
        ("momentum", 0.5, 0.1),
        ("momentum", 0.5, 0),
    ]
    assert set(edited.slots) == edited.frozen
    layers = {node.name: node.layer for node in edited.network.nodes}
    assert (layers["l2"].kind, layers["l6"], edited.run.seed) == ("relu", core.Activation("leaky_relu", 0.3), 7)
    assert [name for name, layer in layers.items() if layer == core.Dropout(0.2)] == ["l5_dropout", "l7_dropout"]


@pytest.mark.parametrize(("by_layer", "sizes"), [(False, [10]), (True, [2] * 5)])
def test_new_layers_are_clipped_as_the_others_are(graph, by_layer, sizes):
    names = graph.trainable
    parts = [names[start : start + 2] for start in range(0, 8, 2)] if by_layer else [names]
    clipped = dataclasses.replace(
        graph, optimizer=replace(graph.optimizer, clipping=tuple(ClipNorm(p, 1) for p in parts))
    )
    assert [len(each.parameters) for each in Editor(clipped).add("dense", 2).build().optimizer.clipping] == sizes


@pytest.mark.parametrize(
    ("init", "mean", "variance"),
    [
        ("xavier", 0, 2 / 560),
        ("XAVIER_UNIFORM", 0, 2 / 560),
        ("he", 0, 2 / 60),
        ("lecun-uniform", 0, 1 / 60),
        ("pytorch", 0, 1 / 180),
        ("orthogonal", 0, 1 / 500),
        ("normal:1,0.5", 1, 0.25),
        ("uniform:-1,3", 1, 16 / 12),
        ("constant:2", 2, 0),
    ],
)
def test_initializers(cnn, init, mean, variance):
    edited = Editor(cnn).set_width("l5", 500, init, "zeros").build()
    weight = edited.tensors["l5.weight"].numpy()
    assert weight.mean() == pytest.approx(mean, abs=0.03 * math.sqrt(variance))
    assert weight.var() == pytest.approx(variance, rel=0.03)
    assert not edited.tensors["l7.weight"].numpy().any()


def test_the_seed_alone_decides_the_new_values(cnn):
    first, again, other = (Editor(cnn).set_width(-1, 3).fine_tune(seed=seed).build() for seed in (1, 1, 2))
    assert (changed_layers(first, again), changed_layers(first, other)) == ([], ["l7"])


def test_shared_weights_change_together_or_not_at_all():
    first = Node.of("first", core.Dense(3, 3), "input")
    nodes = (first, replace(first, name="second", inputs=("first",)))
    tied = checkpoint_of(Network((Input("input", (3,)),), nodes, (Output("output", "second"),)))
    with pytest.raises(crossckpt.MismatchError, match=r"share .first\.weight"):
        Editor(tied).set_width("second", 2).build()


@given(st.lists(st.tuples(st.sampled_from(["l0", "l5", "l7"]), st.integers(2, 6)), max_size=3), st.integers(0, 7))
def test_whatever_is_not_new_keeps_its_values_slots_and_count(cnn, widths, last_frozen):
    editor = Editor(cnn).freeze_through(last_frozen)
    for layer, width in widths:
        editor.set_width(layer, width)
    edited = editor.build()
    reached = {"l0": ["l0", "l1", "l3", "l5"], "l5": ["l5", "l7"], "l7": ["l7"]}
    fresh = {name for layer, _ in widths for name in reached[layer]}
    for name in set(cnn.tensors) - cnn.buffers:
        state = (edited.tensors[name] is cnn.tensors[name], name in edited.slots, name in edited.optimizer.steps)
        assert state == (name.split(".")[0] not in fresh,) * 3
        assert (name in edited.frozen) == (int(name[1]) <= last_frozen)


@pytest.mark.parametrize("target", ["m.crossckpt", "m.pt", "m.zip", "m-0001.params", "m.bin"])
def test_an_edit_reaches_every_format_frozen_in_its_own_form(cli, tmp_path, target):
    network = chain((3,), core.Dense(3, 5), core.Activation("relu"), core.Dense(5, 4), core.Dense(4, 2))
    source = tmp_path / "source.crossckpt"
    crossckpt.save(trained(checkpoint_of(network, CLASSES, Adam(), 0.01)), source)
    before = folder_bytes(source)
    result = cli("edit", source, tmp_path / target, "--freeze-through", "l0", "--set-width", "l3=6", "--json").json
    assert folder_bytes(source) == before
    written = crossckpt.load(tmp_path / target)
    assert sorted(written.tensors[name].size for name in written.frozen) == [5, 15]
    assert sorted(written.tensors[name].size for name in written.trainable) == [4, 6, 20, 24]
    counts = {written.optimizer.steps.get(name, 0) for name in written.trainable}
    is_reported = any("step" in each["detail"] and each["kind"] == "approximated" for each in result["findings"])
    assert counts == {0, 2} or is_reported


PLAN = """\
# A new head.
- fine-tune: {lr: 1e-3, dropout: .1}
- freeze_through: [l2]
- remove_output_layer
- set_width: {layer: l5, width: 6, init: he}
- add: {dense: 4, name: neck, activation: relu}
- add:
    kind: dense
    value: 3
    bias: no
- reshape_before: {layer: neck, shape: 6}
- set_loss: mse
"""


def test_a_plan_is_the_same_as_the_calls(cnn, tmp_path):
    (tmp_path / "plan.yaml").write_text(PLAN)
    planned = Editor(cnn).apply_plan(tmp_path / "plan.yaml").build()
    editor = Editor(cnn).fine_tune(lr=1e-3, dropout=0.1).freeze_through("l2").remove_output_layer()
    editor.set_width("l5", 6, "he").add("dense", 4, name="neck", activation="relu").add("dense", 3, bias=False)
    called = editor.reshape_before("neck", [6]).set_loss("mse").build()
    assert (planned.network, planned.optimizer, planned.objective) == (
        called.network,
        called.optimizer,
        called.objective,
    )
    assert changed_layers(planned, called) == []


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("- freze: l0", 3, "line 1: 'freze' is no step. Did you mean freeze?"),
        ("- unfreeze\n- freeze: l9x", 2, "line 2: freeze: The network has no layer 'l9x'"),
        ("- set_width: {layer: l0, width: wide}", 2, "expected a number for width"),
        ("- set_width: {layer: l0}", 2, "It takes: layer, width, init, next_init"),
        ("- set_width: [l2, 3]", 2, "no width of its own"),
        ("- add: {dense: 3, stride: 2}", 2, "found stride"),
        ("- add: {dense: 3, name: l0}", 2, "does not use yet"),
        ("- add: {dense: 3, init: 'normal:1'}", 2, "normal:MEAN,STD"),
        ("- fine_tune: {activation: 'relu:0.5'}", 2, "relu with no setting"),
        ("- fine_tune: {dropout: 1}", 2, "below 1"),
        ("- freeze_through:", 2, "Expected a layer"),
        ("- remove_last: 9", 2, "has reached the input"),
        ("- build", 3, "is no step"),
        ("", 3, "found none"),
    ],
)
def test_a_faulty_plan_is_placed_and_writes_nothing(cli, cnn, tmp_path, text, code, message):
    crossckpt.save(cnn, tmp_path / "source.crossckpt")
    (tmp_path / "plan.yaml").write_text(text)
    outcome = cli("edit", tmp_path / "source.crossckpt", tmp_path / "out.crossckpt", "--plan", tmp_path / "plan.yaml")
    assert (outcome.code, message in outcome.stderr, (tmp_path / "out.crossckpt").exists()) == (code, True, False), (
        outcome
    )


@pytest.mark.parametrize("case", READABLE)
def test_layers_are_counted_as_dl4j_counts_them_and_no_edit_changes_nothing(case):
    path = FIXTURES / "dl4j" / case / "model.zip"
    source = crossckpt.load(path)
    configuration = json.loads(zipfile.Path(path, "configuration.json").read_text())
    inputs = {each.name for each in source.network.inputs}
    names = [name for name in blocks_of(source.network) if stem_of(name) not in inputs]
    # The reader cancels this fixture's permute against the one of its time axis.
    cancelled = case == "preprocessor_permute_reshape"
    count = len(configuration.get("confs") or configuration["vertices"]) - cancelled
    assert len(names) == count, names
    edited = Editor(source).build()
    assert (describe(edited), edited.findings) == (describe(source), source.findings)


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_a_new_head_on_a_sequence_has_its_classes_last(activation):
    edited = (
        Editor(FIXTURES / "dl4j/lstm/model.zip").remove_output_layer().add("dense", 7, activation=activation).build()
    )
    assert edited.network.shapes()[edited.network.outputs[0].node] == (None, 7)
    assert edited.objective.losses[0].class_axis == -1
    assert "interface" in [each.kind for each in edited.findings]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("elu:1e-2", ("elu", 0.01)), ("gelu-tanh-cubed", ("gelu_tanh_cubed",)), ("clip:-1, 2", ("clip", -1, 2))],
)
def test_an_activation_with_dashes(cnn, text, expected):
    edited = Editor(cnn).add("dense", 2, activation=text).build()
    assert edited.network.nodes[-1].layer == core.Activation(*expected)
