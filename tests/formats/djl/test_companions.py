"""The sidecar, the YAML and the Java class: written together, and used only with their own file."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

import crossckpt
from crossckpt.core.checkpoint import Origin
from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.layers import LayerNorm
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam, ClipNorm, Momentum, Regularization
from crossckpt.core.schedules import Exponential, Inverse
from tests.builders import checkpoint_of
from tests.formats.djl.foreign_runs import new_run, trained
from tests.formats.djl.saved_runs import DJL, XOR, assert_continues_as_djl, findings_of
from tests.support import folder_bytes, relative_error
from tools.djl_oracle import XOR_DATA, read_description, sidecar_of

NORMED = (
    "input: [5]\nlayers: [dense: 4, batch_norm: {affine: no, variance_form: log10_std, counts_batches: yes}, prelu]"
)


def edited(case, folder, change):
    """A copy of a fixture, after `change` has had its sidecar's description."""
    params, description = folder / "model-0000.params", read_description(DJL / case / "model-0000.params")
    shutil.copy(DJL / case / params.name, params)
    version = change(description) or "1"
    metadata = {"format": "crossckpt-djl-sidecar", "version": version, "description": json.dumps(description)}
    save_file(load_file(sidecar_of(DJL / case / params.name)), sidecar_of(params), metadata)
    return params


def test_a_foreign_run_comes_back_exactly_although_djl_cannot_hold_it(tmp_path):
    run = new_run(NORMED, rule=Momentum(0.9, nesterov=True), schedule=Inverse(0.01, 0.1, 1))
    trainer = crossckpt.Trainer(run)
    trainer.train({"x": np.eye(12, 5, dtype="f4"), "y": np.eye(12, 4, dtype="f4")}, steps=4, batch_size=4, seed=7)
    result = trainer.save(tmp_path / "m-0000.params")
    assert [path.name for path in result.files] == [
        "m-0000.params",
        "m-0000.sidecar.safetensors",
        "m-0000.yaml",
        "M0000.java",
    ]
    back = dataclasses.replace(crossckpt.load(result.files[0]), origin=run.origin)
    assert back.run.position.rows == 4
    crossckpt.save(back, tmp_path / "back.crossckpt")
    trainer.save(tmp_path / "direct.crossckpt")
    assert folder_bytes(tmp_path / "back.crossckpt") == folder_bytes(tmp_path / "direct.crossckpt")

    crossckpt.convert(result.files[0], tmp_path / "copy-0000.params")
    assert (tmp_path / "copy-0000.params").read_bytes() == result.files[0].read_bytes()
    sidecar_of(result.files[0]).unlink()
    variance = crossckpt.load(result.files[0]).tensors["batch_norm1.running_var"].numpy()
    assert relative_error(variance, 10 ** (2 * back.tensors["batch_norm1.running_log10_std"].numpy())) < 1e-6


@pytest.mark.parametrize(
    ("settings", "subject"),
    [
        ({"rule": Adam()}, "optimizer"),
        ({"rule": Momentum(0.9, nesterov=True)}, "optimizer"),
        ({"schedule": Exponential(0.01, 0.9)}, "optimizer"),
        ({"rule": Adam(epsilon_added_to="raw"), "schedule": Exponential(0.01, 0.9, unit="epoch")}, "learning rate"),
        ({"regularization": Regularization(l1=0.1)}, "regularization"),
        ({"regularization": Regularization(decay=0.1)}, "regularization"),
        ({"clipping": (ClipNorm(("dense1.weight",), 1.0),)}, "clipping"),
        ({"loss": Loss("output", "squared_error", "nothing")}, "loss"),
    ],
)
def test_what_djl_would_do_differently_is_reported(settings, subject, tmp_path):
    run = trained(new_run(**settings), 2)[0]
    with pytest.raises(UnsupportedError):
        crossckpt.save(run, tmp_path / "m-0000.params", strict=True)
    assert not list(tmp_path.iterdir())
    assert findings_of(crossckpt.save(run, tmp_path / "m-0000.params")) == [
        ("approximated", subject),
        ("interface", "Java class"),
    ]


def test_every_layer_that_djl_cannot_hold_is_named(tmp_path):
    tensors = {"weight": "a.weight", "bias": "b.bias"}
    nodes = Node.of("a", LayerNorm((3,)), "input"), Node("b", LayerNorm((3,)), ("a",), tensors)
    network = Network((Input("input", (3,)),), nodes, (Output("output", "b"),))
    with pytest.raises(UnsupportedError, match=r"(?s)'a'.*shares tensors with 'b'.*'b'.*shares tensors with 'a'"):
        crossckpt.save(checkpoint_of(network), tmp_path / "m-0000.params")
    assert not list(tmp_path.iterdir())


def test_an_open_axis_gets_a_stand_in_size_unless_the_padding_depends_on_it(tmp_path):
    yaml = "input: [1, any, any]\nlayers: [conv: {out_channels: 2, kernel: 3, %s}, flatten: {expects: [2, 4, 9]}]"
    params = crossckpt.save(new_run(yaml % "stride: 1"), tmp_path / "m-0000.params").files[0]
    assert crossckpt.load(params).origin.settings["header"]["inputs"] == [["data0", [1, 1, 6, 11]]]
    with pytest.raises(UnsupportedError, match="--input-shape"):
        crossckpt.save(new_run(yaml % "stride: 2, padding: same"), tmp_path / "n-0000.params")


def test_a_sum_over_an_open_axis_is_exact_for_the_size_that_is_given(tmp_path):
    run = new_run("input: [any, 5]\nlayers: [dense: 3]", Loss("output", "squared_error", "rows"))
    assert ("approximated", "loss") in findings_of(crossckpt.save(run, tmp_path / "m-0000.params"))
    network = replace(run.network, inputs=(replace(run.network.inputs[0], example=(7, 5)),))
    params = crossckpt.save(dataclasses.replace(run, network=network), tmp_path / "n-0000.params", strict=True).files[0]
    assert read_description(params)["loss"]["settings"]["weight"] == 21


@pytest.mark.parametrize(
    ("loss", "weight"),
    [
        (Loss("output", "squared_error", "rows", weights=(0.25,) * 3), 0.75),
        (Loss("output", "cross_entropy", "label_weights", weights=(0.25,) * 3), 1),
    ],
)
def test_equal_column_weights_are_the_loss_s_weight(loss, weight, tmp_path):
    params = crossckpt.save(new_run(loss=loss), tmp_path / "m-0000.params", strict=True).files[0]
    assert read_description(params)["loss"]["settings"]["weight"] == weight


def test_stale_companions_are_reported_and_not_used(tmp_path):
    params = crossckpt.save(trained(new_run(), 2)[0], tmp_path / "m-0000.params").files[0]
    params.write_bytes(params.read_bytes()[:-4] + bytes(4))
    checkpoint = crossckpt.load(params)
    assert (checkpoint.network, checkpoint.optimizer, checkpoint.iteration) == (None, None, 0)
    assert findings_of(checkpoint) == [("dropped", "m-0000.sidecar.safetensors"), ("dropped", "m-0000.yaml")]


def test_the_yaml_alone_restores_the_network_in_the_file_s_order(tmp_path):
    run = new_run("input: [3]\nlayers: [dense: 3, dense: {out_features: 3, from: input}, subtract: [dense2, dense1]]")
    params = crossckpt.save(run, tmp_path / "m-0000.params").files[0]
    sidecar_of(params).unlink()
    for back in (crossckpt.load(params), crossckpt.load(params, arch=str(tmp_path / "m-0000.yaml"))):
        assert set(back.network.nodes[-1].inputs) == {"dense1", "dense2"}
        for name, tensor in run.tensors.items():
            np.testing.assert_array_equal(back.tensors[name].numpy(), tensor.numpy())


def test_replacing_a_file_leaves_no_stale_sidecar(tmp_path):
    params = crossckpt.save(new_run(), tmp_path / "m-0000.params").files[0]
    crossckpt.convert(XOR, params, force=True)
    assert crossckpt.load(params).findings == ()


@pytest.mark.parametrize("name", ["M0000.java", "m-0000.yaml"])
def test_the_user_s_own_file_is_never_replaced(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="did not generate"):
        crossckpt.save(new_run(), tmp_path / "m-0000.params", force=True)
    assert folder_bytes(tmp_path) == {name: b"mine"}


def test_a_name_that_djl_will_not_load_is_reported(tmp_path):
    names = ["m.params", "m-3.params", "m-10000.params", "m-0005.params", "m-0004.params"]
    reported = [bool(crossckpt.convert(XOR, tmp_path / name).findings) for name in names]
    assert reported == [True, True, True, False, True]


def test_training_removes_the_epoch_that_would_name_djl_s_next_save(tmp_path, cli):
    no_properties = b"\0?\0?\0\0\0\0"
    with_epoch = XOR.read_bytes().replace(no_properties, b"\0?\0?\0\0\0\2\0\5Epoch\0\x017\0\4Loss\0\x030,5", 1)
    (tmp_path / "m-0007.params").write_bytes(with_epoch)
    options = {"arch": "mlp:2,10,10,10,1", "loss": "l2", "epochs": 2}
    crossckpt.resume_train(tmp_path, XOR_DATA, tmp_path / "m-0009.params", **options)
    listed = cli("inspect", tmp_path, "--json").json
    assert (listed["epoch"], listed["properties"]) == (9, {"Loss": "0,5", "CompletedEpochs": "9"})
    sidecar_of(tmp_path / "m-0009.params").unlink()
    assert crossckpt.load(tmp_path).epoch == 9


def test_a_drift_and_a_module_s_keys_outlast_a_stay_in_djl(tmp_path):
    drift = Finding("approximated", "loss", "the source computes it otherwise")
    run = new_run("input: [5]\nlayers: [dense: {out_features: 3, name: head, tensors: {weight: w, bias: b}}]")
    crossckpt.save(dataclasses.replace(run, origin=Origin("pytorch", departures=(drift,))), tmp_path / "m-0000.params")
    assert crossckpt.convert(tmp_path / "m-0000.params", tmp_path / "m.pt").findings == (drift,)
    assert list(torch.load(tmp_path / "m.pt")["model"]) == ["w", "b"]


def test_loss_and_optimizer_flags_mean_djl_s_formulas(tmp_path):
    def first_loss(name):
        return crossckpt.Trainer(XOR, arch="mlp:2,10,10,10,1", loss=name).train(XOR_DATA, steps=1)[0]

    assert first_loss("l2") == first_loss("mse") / 2 > 0
    for case, flags in [("mlp_adam", ("l2", "adam")), ("loss_softmax_sparse", ("cross-entropy", "momentum"))]:
        saved = crossckpt.load(DJL / case)
        bare = shutil.copy(DJL / case / "model-0000.params", tmp_path)
        rate = saved.optimizer.groups[0].schedule.value
        chosen = crossckpt.load(bare, arch="mlp:5,7,6,3", loss=flags[0], optimizer=flags[1], lr=rate)
        assert (chosen.objective, chosen.optimizer.groups) == (saved.objective, saved.optimizer.groups)
        assert ["starts fresh" in finding.detail for finding in chosen.findings] == [True]


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda d: d["optimizer"].update({"class": "ai.djl.training.optimizer.RmsProp"}), ("dropped", "optimizer")),
        (
            lambda d: d["optimizer"]["settings"].update(learningRateTracker={"class": "Own"}),
            ("assumed", "learning rate"),
        ),
        (lambda d: d["optimizer"]["updateCounts"].update({"02Linear_bias": 3}), ("approximated", "02Linear.bias")),
        (lambda d: d["loss"].update({"class": "ai.djl.training.loss.QuantileL1Loss"}), ("dropped", "loss")),
        (lambda d: d["network"].update(ownForward=True), ("dropped", "network")),
        (lambda d: d["network"]["children"].pop(2) and None, ("dropped", "network")),
        (lambda d: d.update(devices=2), ("approximated", "optimizer")),
    ],
)
def test_a_part_that_cannot_be_run_is_reported(change, finding, tmp_path):
    assert findings_of(crossckpt.load(edited("mlp_adam", tmp_path, change))) == [finding]


def test_a_lambda_is_known_by_its_sample_and_not_by_its_name(tmp_path):
    def mislabel(description):
        description["network"]["children"][1]["function"].update(name="ReLU", captured=[0.5])
        description["added later"] = 1

    assert_continues_as_djl(edited("anonymous_activations", tmp_path, mislabel), "anonymous_activations")


def test_state_from_the_mxnet_engine_has_the_opposite_sign(tmp_path):
    params = edited("momentum_decay_clip", tmp_path, lambda d: d.update(engine="MXNet"))
    assert crossckpt.load(params).optimizer.clipping[0].low == -0.02
    written = crossckpt.convert(params, tmp_path / "out-0000.params").files[1]
    before = load_file(sidecar_of(params))["optimizer/02Linear_bias/momentumStates"]
    np.testing.assert_array_equal(load_file(written)["optimizer/02Linear.bias/momentumStates"], -before)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda d: "2", 4),
        (lambda d: d["parameters"].pop() and None, 3),
        (lambda d: d["optimizer"].update(numUpdate=-1), 3),
        (lambda d: d["optimizer"]["state"]["02Linear_bias"].pop("means") and None, 3),
        (lambda d: d["optimizer"]["state"]["02Linear_bias"].update(means="probe/input/0"), 3),
        (lambda d: d["probe"].update(inputs=["missing"]), 3),
    ],
)
def test_a_damaged_or_newer_sidecar_is_refused(change, code, tmp_path, cli):
    outcome = cli("inspect", edited("mlp_adam", tmp_path, change))
    assert (outcome.code, "model-0000.sidecar.safetensors" in outcome.stderr) == (code, True)


def test_a_cut_sidecar_is_refused(tmp_path, cli):
    sidecar = sidecar_of(edited("mlp_adam", tmp_path, lambda d: None))
    whole = sidecar.read_bytes()
    for length in (0, 5, 300, len(whole) - 1):
        sidecar.write_bytes(whole[:length])
        assert cli("inspect", tmp_path).code == 3
