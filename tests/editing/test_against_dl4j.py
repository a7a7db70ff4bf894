"""The same eight plans in DL4J's TransferLearning and here; then DL4J trains our results."""

from pathlib import Path

import numpy as np
import pytest

import crossckpt
from crossckpt.core import layers
from tests.support import relative_error
from tools import dl4j_oracle

pytestmark = pytest.mark.java


def head(editor, classes, name, **settings):
    return editor.add("dense", classes, name=name, activation="softmax", **settings)


PLANS = {
    "new_head": ("mlp", lambda e: head(e.freeze_through(1).remove_output_layer(), 2, "layer3")),
    "wider": ("mlp", lambda e: e.freeze_through("layer0").set_width("layer1", 9)),
    "deeper": (
        "mlp",
        lambda e: head(
            e.freeze_through(1)
            .remove_last(2)
            .add("dense", 8, name="layer2", activation="tanh")
            .add("dense", 5, name="layer3", activation="tanh"),
            2,
            "layer4",
        ),
    ),
    "more_classes": ("cnn", lambda e: e.freeze_through(3).set_width(5, 5)),
    "shorter": ("cnn", lambda e: head(e.freeze_through(1).remove_last(3), 2, "layer3").flatten_before("layer3")),
    "one_branch": ("graph", lambda e: e.freeze_through("left").set_width("neck", 8)),
    "swapped_vertex": (
        "graph",
        lambda e: e.freeze_through("stem").remove("right").add("dense", 6, name="right", activation="tanh"),
    ),
    "two_heads": (
        "graph",
        lambda e: (
            e.freeze_through("sum")
            .remove("out", keep_connections=False)
            .add_input("extra", [2])
            .add("concat", ["neck", "extra"], name="joined")
            .add("dense", 2, name="kind", inputs="joined", activation="softmax")
            .add("dense", 5, name="size", inputs="sum", activation="softmax")
            .set_outputs("kind", "size")
        ),
    ),
}
ROWS = {"mlp": (5,), "cnn": (2, 7, 8), "graph": (5,)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    dl4j_oracle.run_source(Path(__file__).with_name("TransferPlans.java"), folder)
    random, recordings = np.random.default_rng(0), []
    for name, (source, _) in PLANS.items():
        edited = edit(folder, name)
        crossckpt.save(edited, folder / f"our_{name}.zip")
        network = crossckpt.load(folder / f"our_{name}.zip").network
        rows = {each.name: ROWS[source] if index == 0 else (2,) for index, each in enumerate(network.inputs)}
        data = {key: random.normal(size=(20, *row)).astype(np.float32) for key, row in rows.items()}
        for output in network.outputs:
            classes = network.shapes(rows)[output.node][0]
            data[output.name] = np.eye(classes, dtype=np.float32)[random.integers(classes, size=20)]
        np.savez(folder / f"{name}.npz", **(dict(zip("xy", data.values(), strict=True)) if len(data) == 2 else data))
        recordings.append(
            dl4j_oracle.Recording(folder / f"our_{name}.zip", folder / f"{name}.npz", folder / name, 4, 5)
        )
    dl4j_oracle.record_all(recordings)
    return folder


def edit(folder, name):
    source, plan = PLANS[name]
    editor = crossckpt.Editor(folder / f"{source}.zip", input_shape=ROWS[source])
    return plan(editor.fine_tune(lr=0.002, seed=2)).build()


def structure(checkpoint):
    def settled(layer):
        return {layers.Flatten: layers.Flatten(), layers.Softmax: layers.Softmax()}.get(type(layer), layer)

    return {node.name: (settled(node.layer), node.inputs) for node in checkpoint.network.nodes}


def kept(checkpoint, source):
    both = checkpoint.tensors.keys() & source.tensors.keys()
    return {name for name in both if np.array_equal(checkpoint.tensors[name].numpy(), source.tensors[name].numpy())}


@pytest.mark.parametrize("name", PLANS)
def test_the_structure_frozen_set_and_kept_weights_are_dl4js(folder, name):
    source = crossckpt.load(folder / f"{PLANS[name][0]}.zip")
    ours, theirs = edit(folder, name), crossckpt.load(folder / f"{name}.zip")
    assert structure(ours) == structure(theirs)
    assert [each.node for each in ours.network.outputs] == [each.node for each in theirs.network.outputs]
    assert ours.frozen == theirs.frozen != set()
    assert set() < kept(ours, source) == kept(theirs, source) < set(ours.tensors)
    assert {ours.optimizer.group_by_parameter()[each].schedule.rate(0, 0) for each in ours.trainable} == {0.002}


@pytest.mark.parametrize("name", PLANS)
def test_dl4j_trains_our_result_and_leaves_the_frozen_weights(folder, name):
    with np.load(folder / name / "expected.npz") as recorded:
        keys = [key.removeprefix("start/") for key in recorded if key.startswith("start/")]
        still = [
            recorded[f"start/{key}"]
            for key in keys
            if np.array_equal(*(recorded[f"{at}/{key}"] for at in ("start", "final")))
        ]
        losses = recorded["losses"]
    edited = edit(folder, name)
    expected = [edited.tensors[each].numpy() for each in edited.frozen | edited.buffers]
    assert sorted(np.sort(each, None).tolist() for each in still) == sorted(
        np.sort(each, None).tolist() for each in expected
    )
    here = crossckpt.Trainer(folder / f"our_{name}.zip").train(
        folder / f"{name}.npz", steps=5, batch_size=4, shuffle=False
    )
    assert relative_error(here, losses) < 1e-4
