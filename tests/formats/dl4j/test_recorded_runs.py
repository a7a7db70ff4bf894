"""Against what real DL4J computed from the same zips."""

import numpy as np
import onnx
import pytest

import crossckpt
from tests.formats.dl4j.cases import (
    APPROXIMATED,
    EXACT,
    FOLDER,
    MAIN,
    READABLE,
    REFUSED,
    UNTRAINED,
    Recorded,
    rewritten,
    under,
)
from tests.support import onnx_outputs, relative_error

SLOT_NAMES = {
    "M": ["first_moment"],
    "V": ["second_moment", "momentum", "infinity_norm"],
    "V_HAT": ["max_second_moment"],
    "G": ["second_moment"],
    "grad": ["sum_of_squares"],
    "msg": ["second_moment"],
    "msdx": ["update_second_moment"],
}


def resumed(run, folder, **settings):
    """The losses and the final checkpoint, by way of a bundle."""
    crossckpt.convert(run.zip, folder / "start.crossckpt")
    losses = []
    crossckpt.resume_train(
        folder / "start.crossckpt",
        run.folder / "data.npz",
        folder / "end.crossckpt",
        steps=len(run.expected["losses"]),
        batch_size=run.batch_size,
        shuffle=False,
        on_step=lambda step: losses.append(step.loss),
        **settings,
    )
    return losses, crossckpt.load(folder / "end.crossckpt")


def weight_error(run, checkpoint):
    expected = run.tensors("final")
    assert set(expected) == set(checkpoint.tensors)
    return np.max([relative_error(checkpoint.tensors[name].numpy(), value) for name, value in expected.items()])


def recorded_slots(run, moment, checkpoint):
    """Pairs of our slot and DL4J's."""
    for key, value in under(dict(np.load(run.folder / "slots.npz")), moment).items():
        parameter, slot = key.split("/")
        for name, expected in run.renamed(parameter, value):
            (found,) = (tensor for own, tensor in checkpoint.slots[name].items() if own in SLOT_NAMES[slot])
            yield found.numpy(), expected


@pytest.mark.parametrize("case", [case for case in READABLE if not case.startswith(("masked_", "half"))])
def test_the_bundles_model_gives_dl4js_outputs(case, tmp_path):
    run = Recorded(case)
    crossckpt.convert(run.zip, tmp_path / "m.crossckpt")
    onnx.checker.check_model(tmp_path / "m.crossckpt/model.onnx", full_check=True)
    checkpoint = crossckpt.load(tmp_path / "m.crossckpt")
    inputs = {}
    for each in checkpoint.network.inputs:
        rows = run.data.get(each.name, run.data.get("x"))[: run.batch_size]
        scaling = checkpoint.normalizer.get(each.name)
        inputs[each.name] = (scaling.apply(rows) if scaling else rows).astype(each.dtype)

    outputs = onnx_outputs(tmp_path / "m.crossckpt/model.onnx", inputs)

    expected = under(run.expected, "output") or {next(iter(outputs)): run.expected["output"]}
    assert set(outputs) == set(expected)
    for name, value in expected.items():
        assert relative_error(outputs[name], value) < 1e-5


@pytest.mark.parametrize("case", READABLE)
def test_weights_and_slots_are_read_to_the_bit(case):
    run = Recorded(case)
    checkpoint = crossckpt.load(run.zip)
    assert set(checkpoint.tensors) == set(run.tensors("start"))
    for name, expected in run.tensors("start").items():
        np.testing.assert_array_equal(checkpoint.tensors[name].numpy(), expected)
    if checkpoint.slots:
        pairs = list(recorded_slots(run, "start", checkpoint))
        assert len(pairs) == sum(map(len, checkpoint.slots.values()))
        for found, expected in pairs:
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("case", EXACT)
def test_resuming_takes_dl4js_own_next_steps(case, tmp_path):
    run = Recorded(case)
    losses, end = resumed(run, tmp_path)
    assert relative_error(losses, run.expected["losses"]) < 1e-4
    assert weight_error(run, end) < 1e-4
    assert (end.iteration, end.epoch) == (run.expected["iteration"], run.expected["epoch"])
    if end.slots:
        assert np.max([relative_error(*pair) for pair in recorded_slots(run, "final", end)]) < 1e-4


@pytest.mark.parametrize("case", [case for case in MAIN if not case.endswith("sgd")])
def test_a_fresh_optimizer_takes_other_steps(case, tmp_path):
    run = Recorded(case)
    losses, end = resumed(run, tmp_path, fresh_optimizer=True)
    assert losses[0] == pytest.approx(run.expected["losses"][0], rel=1e-5)
    assert relative_error(losses, run.expected["losses"]) > 1e-3
    assert weight_error(run, end) > 1e-3
    assert end.iteration == 20


@pytest.mark.parametrize("case", EXACT)
def test_an_exact_read_has_no_findings(case):
    kinds = [finding.kind for finding in crossckpt.load(FOLDER / case / "model.zip").findings]
    assert kinds == (["assumed"] if case == "no_updater" or case.endswith("_unsaved") else [])


@pytest.mark.parametrize(("case", "word"), APPROXIMATED.items())
def test_a_run_that_will_drift_says_why_and_fails_strict(case, word, cli, tmp_path):
    source = FOLDER / case / "model.zip"
    assert cli("convert", source, tmp_path / "m.crossckpt", "--strict").code == 4
    assert not list(tmp_path.iterdir())
    finding = cli("convert", source, tmp_path / "m.crossckpt", "--json").json["findings"][0]
    assert finding["kind"] == "approximated"
    assert word in finding["detail"]
    assert finding in cli("inspect", tmp_path / "m.crossckpt", "--json").json["findings"]


@pytest.mark.parametrize("case", [case for case in APPROXIMATED if case not in ("dropout", *UNTRAINED)])
def test_no_finding_is_a_false_alarm(case, tmp_path):
    run = Recorded(case)
    losses, end = resumed(run, tmp_path)
    assert max(relative_error(losses, run.expected["losses"]), weight_error(run, end)) > 1e-3


@pytest.mark.parametrize("case", [case for case, word in APPROXIMATED.items() if word == "doubles"])
def test_a_doubled_gradient_is_all_that_differs_in_attention(case, tmp_path):
    def double_gradient(root):
        layers = [conf["layer"] for conf in root["confs"]]
        last = max(index for index, layer in enumerate(layers) if "Attention" in layer["@class"])
        for layer in layers[: last + 1]:
            (layer.get("iupdater") or layer["updater"])["learningRate"] *= 2
            for entry in layer["regularization"] or []:
                entry["l2"]["value"] /= 2

    run = Recorded(case)
    run.zip = rewritten(run.zip, tmp_path / "m.zip", double_gradient)
    losses, end = resumed(run, tmp_path)
    assert max(relative_error(losses, run.expected["losses"]), weight_error(run, end)) < 1e-4


@pytest.mark.parametrize("case", ["truncated", "truncated_graph"])
def test_segments_and_their_state_go_as_in_dl4j_until_its_gradient_forgets_the_state(case, tmp_path):
    run = Recorded(case)
    losses, end = resumed(run, tmp_path)
    assert relative_error(losses[:2], run.expected["losses"][:2]) < 1e-5
    assert (end.iteration, end.epoch) == (run.expected["iteration"], run.expected["epoch"])


def test_half_precision_stays_within_its_own_rounding_and_says_so(tmp_path):
    run = Recorded("half")
    assert {tensor.dtype for tensor in crossckpt.load(run.zip).tensors.values()} == {"float16"}
    losses, _ = resumed(run, tmp_path)
    assert relative_error(losses, run.expected["losses"]) < 2 * np.finfo(np.float16).eps
    assert any("float32" in finding.detail for finding in crossckpt.Trainer(run.zip).findings)


def test_a_ramp_that_dl4j_cannot_restore_goes_on_at_the_rate_given():
    run = Recorded("schedule_ramp")
    assert [(each.kind, "--lr" in each.detail) for each in crossckpt.load(run.zip).findings] == [("assumed", True)]
    # The recording is of the unbroken run, whose sixth step is at 6/9 of the full rate.
    losses = crossckpt.Trainer(crossckpt.load(run.zip, lr=0.02 * 6 / 9)).train(
        run.data, steps=2, batch_size=4, shuffle=False
    )
    assert relative_error(losses, run.expected["losses"][:2]) < 1e-5


@pytest.mark.parametrize(("case", "cause"), REFUSED.items())
def test_what_is_not_handled_is_refused_by_name(case, cause, cli, tmp_path):
    outcome = cli("convert", FOLDER / case / "model.zip", tmp_path / "m.crossckpt")
    assert outcome.code == 4
    assert cause in outcome.stderr
    assert not list(tmp_path.iterdir())
