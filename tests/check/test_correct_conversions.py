"""No alarm, whichever two formats a run is in."""

import pytest
from msgspec.structs import replace

import crossckpt
from crossckpt.core.layers import Activation, Dense
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Momentum
from tests.builders import checkpoint_of
from tests.check.runs import FILES, data_of, names, network_of, run_of, saved
from tests.support import FIXTURES
from tests.vocabulary import NETWORKS

# Saved by the real frameworks, and chosen for their parameterizations.
SOURCES = [
    "dl4j/lenet_bn_adam/model.zip",
    "dl4j/residual_nesterovs/model.zip",
    "dl4j/loss_l2/model.zip",
    "dl4j/loss_mcxent_weights/model.zip",
    "dl4j/half/model.zip",
    "dl4j/graph_two_inputs_two_outputs/model.zip",
    "djl/cnn_bn_momentum/model-0000.params",
    "djl/lstm_stacked/model-0000.params",
    "nntrainer/matrix/lstm_adam/model.bin",
    "nntrainer/matrix/cnn_sgd/model.bin",
    "pytorch/version-1/m.pt",
]
WEIGHTS_ONLY = [
    f"m.{each.name}" for each in crossckpt.formats.FORMATS if each.reads and each.name in ("onnx", "safetensors")
]


def conversions(source, folder):
    paths = []
    for number, name in enumerate([*FILES.values(), *WEIGHTS_ONLY]):
        try:
            crossckpt.convert(source, folder / str(number) / name)
        except crossckpt.UnsupportedError:
            continue
        paths.append(folder / str(number) / name)
    return paths


@pytest.mark.parametrize("source", SOURCES)
def test_a_real_run_agrees_with_each_of_its_conversions(source, tmp_path):
    paths = conversions(FIXTURES / source, tmp_path)
    assert len(paths) >= 2
    for path in paths:
        result = crossckpt.validate(FIXTURES / source, path)
        assert result.ok, (path.name, result.mismatches)
        assert result.max_abs_error < (1e-3 if "half" in source else 1e-4)


@pytest.mark.parametrize("kind", ["cnn", "lstm"])
def test_every_format_agrees_with_its_conversion_to_every_other(kind, tmp_path):
    for name in FILES:
        source = saved(run_of(kind), tmp_path, name)
        for path in conversions(source, tmp_path / f"from-{name}"):
            for pair in [(source, path), (path, source)][: 1 if kind == "lstm" else 2]:
                result = crossckpt.validate(*pair)
                assert result.ok, (pair, result.mismatches)


def test_both_sides_train_alike_in_every_format(tmp_path):
    source = FIXTURES / "dl4j/mlp_adam/model.zip"
    for path in conversions(source, tmp_path)[: len(FILES)]:
        result = crossckpt.validate(source, path, data=source.with_name("data.npz"), steps=8, batch_size=4)
        assert result.ok, (path.name, result.mismatches)
        assert len(result.losses["A"]) == len(result.losses["B"]) == 8
        assert ("B took 8 steps of 4 rows in PyTorch" in result.checked) == (path.suffix == ".pt")


def test_what_a_format_cannot_hold_is_a_finding_and_under_strict_a_mismatch(tmp_path):
    source = saved(run_of("cnn", rule=Momentum(0.9)), tmp_path, "bundle")
    crossckpt.convert(source, tmp_path / "m.bin")
    result = crossckpt.validate(source, tmp_path / "m.bin")
    assert result.ok
    assert any("becomes plain sgd" in each.detail for each in result.findings)
    assert any("gives probabilities" in each.detail for each in result.findings)
    assert ("missing_key", "fc1.weight/momentum") in names(crossckpt.validate(source, tmp_path / "m.bin", strict=True))
    assert not crossckpt.validate(source, tmp_path / "m.bin", data=data_of("cnn"), steps=5).ok


def test_tied_weights_agree_with_their_copies(tmp_path):
    network = network_of((5,), {"first": Dense(5, 5, False), "act": Activation("tanh"), "again": Dense(5, 5, False)})
    *before, last = network.nodes
    tied = replace(network, nodes=(*before, replace(last, tensors={"weight": "first.weight"})))
    source = saved(checkpoint_of(tied, aliases={"again.weight": "first.weight"}), tmp_path, "bundle")
    for path in conversions(source, tmp_path):
        result = crossckpt.validate(source, path)
        assert result.ok, (path.name, result.mismatches)


def test_every_layer_runs_on_both_sides(tmp_path):
    for name, network in NETWORKS.items():
        run = checkpoint_of(network, Loss("out", "squared_error", "elements"))
        crossckpt.save(run, tmp_path / name / "m.crossckpt")
        for path in conversions(tmp_path / name / "m.crossckpt", tmp_path / name)[1:]:
            result = crossckpt.validate(run, path)
            assert result.ok, (name, path.name, result.mismatches)
            assert path.suffix == ".safetensors" or any(each.stage == "outputs" for each in result.errors)
