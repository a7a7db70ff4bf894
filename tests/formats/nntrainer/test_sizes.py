"""Telling a .bin's layouts apart, finding its .ini, and saying why the two do not fit."""

import numpy as np
import pytest

import crossckpt
from tests.builders import values
from tests.formats.nntrainer.recorded import Case, counters, kinds

CASE = Case("fc_adam_softmax")
FULL, WEIGHTS_END = CASE.bytes_of(), CASE.offset_of("marker")
WEIGHTS, MOMENTS, COUNTERS = FULL[:WEIGHTS_END], FULL[WEIGHTS_END + 4 : -8], FULL[-8:]
# content, whether it has moments, its iteration, what must be reported
LAYOUTS = {
    "weights only": (WEIGHTS, False, 0, {("assumed", "counters")}),
    "marker only": (WEIGHTS + b"adam", False, 0, {("assumed", "counters")}),
    "release 0.3": (WEIGHTS + COUNTERS, False, 3, {("assumed", "optimizer")}),
    "no moments": (WEIGHTS + b"adam" + COUNTERS, False, 3, {("assumed", "optimizer")}),
    "named sgd": (WEIGHTS + b"\3\0\0\0\0\0\0\0sgd" + COUNTERS, False, 3, {("assumed", "optimizer")}),
    "named adam": (WEIGHTS + b"\4\0\0\0\0\0\0\0adam" + MOMENTS + COUNTERS, True, 3, set()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_and_comes_back_as_it_was(layout, tmp_path):
    content, has_moments, iteration, findings = LAYOUTS[layout]
    checkpoint = crossckpt.load(CASE.copy_to(tmp_path, content=content))
    expected = {name: array for name, array in values(CASE.load()).items() if has_moments or "/" not in name}
    np.testing.assert_equal(values(checkpoint), expected)
    assert (checkpoint.iteration, kinds(checkpoint.findings)) == (iteration, findings)
    crossckpt.save(checkpoint, tmp_path / "m.crossckpt")
    crossckpt.convert(tmp_path / "m.crossckpt", tmp_path / "back.bin")
    assert (tmp_path / "back.bin").read_bytes() == content


@pytest.mark.parametrize("layout", ["weights only", "release 0.3", "no moments"])
def test_a_short_layout_grows_when_there_is_state_to_keep_or_a_release_is_named(layout, tmp_path):
    content, _, iteration, _ = LAYOUTS[layout]
    trainer = crossckpt.Trainer(CASE.copy_to(tmp_path, content=content))
    trainer.save(tmp_path / "named.bin", target_format="nntrainer@0.5")
    assert (tmp_path / "named.bin").read_bytes()[:-8] == WEIGHTS + b"adam" + bytes(len(MOMENTS))
    trainer.train(CASE.arrays("data"), steps=2)
    trainer.save(tmp_path / "trained.bin")
    assert counters((tmp_path / "trained.bin").read_bytes())[1] == iteration + 2
    np.testing.assert_equal(values(crossckpt.load(tmp_path / "trained.bin")), values(trainer.checkpoint))


def test_a_file_cut_anywhere_else_is_an_error(tmp_path):
    path, whole = CASE.copy_to(tmp_path), {WEIGHTS_END, WEIGHTS_END + 4}
    for size in sorted({*range(4, len(FULL), 4), *range(1, len(FULL), 37)} - whole):
        path.write_bytes(FULL[:size])
        is_plainly_cut = size > WEIGHTS_END or size % 4
        with pytest.raises(crossckpt.UnreadableError if is_plainly_cut else crossckpt.MismatchError) as caught:
            crossckpt.load(path)
        assert f"expected {len(FULL)} bytes" in str(caught.value)
        assert f"found {size} bytes" in str(caught.value)


@pytest.mark.parametrize(
    ("size", "place"),
    [(130, "hidden.bias (bytes 120 to 144)"), (400, "the second moment of hidden.weight"), (692, "the counters")],
)
def test_the_error_says_where_the_file_ends(size, place, cli, tmp_path):
    outcome = cli("convert", CASE.copy_to(tmp_path, content=FULL[:size]), tmp_path / "out.bin", "--json")
    assert outcome.code == 3
    assert f"ends in {place}" in outcome.json["error"]["message"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.bin", "m.ini"]


HALF = np.frombuffer(WEIGHTS, "<f4").astype("<f2").tobytes()


@pytest.mark.parametrize(
    ("edits", "content", "cause"),
    [
        ([("Unit = 3", "Unit = 10")], FULL, "[out] with unit = 3, not 10"),
        ([("Unit = 3", "Unit = 2")], WEIGHTS + COUNTERS, "[out] with unit = 3, not 2"),
        ([("Unit = 3", "Unit = 4")], WEIGHTS, "weights only"),
        ([("Unit = 6", "Unit = 7")], FULL, f"{WEIGHTS_END} bytes of weights, so it is of another network"),
        ([("Unit = 6", "Unit = 6\ntrainable = false")], FULL, "[hidden] with trainable = true"),
        ([("Type = Adam", "Type = sgd"), ("Epsilon", "#")], FULL, "another optimizer: adam"),
        ([], HALF + b"adam" + MOMENTS + COUNTERS, "half precision"),
        ([], HALF + b"\0\0", "cut short"),
        ([], WEIGHTS + MOMENTS + COUNTERS, "another optimizer"),
        ([], FULL + bytes(4), "4 too many"),
        # These have the size of a layout, and only their content gives them away.
        ([], WEIGHTS + WEIGHTS[:8], "another .ini"),
        ([], WEIGHTS[:-8] + COUNTERS, "another .ini"),
        ([], WEIGHTS[:-4] + b"adam" + COUNTERS, "another network"),
    ],
)
def test_a_misfit_is_a_size_mismatch_with_its_likely_cause(edits, content, cause, tmp_path):
    with pytest.raises(crossckpt.MismatchError) as caught:
        crossckpt.load(CASE.copy_to(tmp_path, *edits, content=content))
    ((kind, expected, found),) = [(each.kind, each.expected, each.found) for each in caught.value.mismatches]
    assert (kind, found) == ("size", len(content))
    assert all(text in str(caught.value) for text in [cause, f"expected {expected} bytes", f"found {found} bytes"])


def test_one_recurrent_bias_is_a_cause_and_release_0_3_reads_it(tmp_path):
    case = Case("rnn")
    stored = case.tensors_in(case.bytes_of())
    content = b"".join(
        each.tobytes() for (name, role), each in stored.items() if role == "weight" and name != "rnn1:bias_hh"
    )
    path = case.copy_to(tmp_path, content=content + COUNTERS)
    with pytest.raises(crossckpt.MismatchError, match=r"nntrainer@0\.3"):
        crossckpt.load(path)
    read = crossckpt.load(path, source_format="nntrainer@0.3")
    assert np.array_equal(read.tensors["fc.bias"].numpy(), stored["fc:bias", "weight"])


def test_a_frozen_layer_that_0_5_0_left_out_is_not_made_up(tmp_path):
    case = Case("fc_frozen")
    content = b"".join(
        each.tobytes()
        for (name, role), each in case.tensors_in(case.bytes_of()).items()
        if role == "weight" and "frozen" not in name
    )
    path = case.copy_to(
        tmp_path, ("loss = mse", "loss = mse\nclip_grad_by_norm = 1"), content=content + b"adam" + COUNTERS
    )
    with pytest.raises(crossckpt.UnreadableError, match=r"frozen layer \[frozen\].*clip_grad_by_norm"):
        crossckpt.load(path)


def test_an_ini_for_inference_keeps_the_files_adam_state(tmp_path):
    section = "[optimizer]\nType = Adam\nLearning_Rate = 1e-2\nEpsilon"
    checkpoint = crossckpt.load(CASE.copy_to(tmp_path, (section, "#")))
    np.testing.assert_equal(values(checkpoint), values(CASE.load()))
    assert kinds(checkpoint.findings) == {("assumed", "optimizer")}


def test_a_bin_without_its_ini_says_so_and_guesses_none(cli):
    outcome = cli("inspect", CASE.folder / "start.bin", "--json")
    assert outcome.code == 2
    assert all(text in outcome.json["error"]["message"] for text in ["start.ini", "model.ini", "--arch"])


def test_save_path_joins_the_two_files_from_either_side(tmp_path):
    CASE.copy_to(tmp_path, ("Epochs", 'Save_Path = "run.bin"\nEpochs')).rename(tmp_path / "run.bin")
    assert [crossckpt.load(tmp_path / name).iteration for name in ["run.bin", "m.ini"]] == [3, 3]
    (tmp_path / "m.bin").write_bytes(FULL)
    with pytest.raises(crossckpt.UsageError, match=r"run\.bin and m\.bin"):
        crossckpt.load(tmp_path / "m.ini")


def test_a_chain_needs_no_ini_if_arch_describes_it(tmp_path):
    read = crossckpt.load(CASE.folder / "start.bin", arch="mlp:5,6,3")
    np.testing.assert_equal(list(values(read).values()), list(values(CASE.load()).values()))
    assert (read.iteration, read.run.batch_size) == (3, None)


def test_another_arch_takes_the_loss_to_its_logits_and_reports_a_difference(tmp_path):
    path = CASE.copy_to(tmp_path)
    trainer = crossckpt.Trainer(path, arch="mlp:5,6,3")
    losses = trainer.train(CASE.arrays("data"), shuffle=False)
    np.testing.assert_allclose(losses, CASE.arrays("expected")["losses"], rtol=1e-5)
    assert {finding.kind for finding in trainer.findings} == {"interface"}
    other = crossckpt.load(CASE.copy_to(tmp_path, ("ReLU", "tanh")), arch="mlp:5,6,3")
    assert ("approximated", "network") in kinds(other.findings)
    with pytest.raises(crossckpt.MismatchError) as caught:
        crossckpt.load(path, arch="mlp:5,6,4")
    assert {each.kind for each in caught.value.mismatches} == {"shape"}
