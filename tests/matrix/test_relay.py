"""DL4J to PyTorch to DJL to nntrainer to a bundle, and back to DL4J."""

import numpy as np
import pytest

import crossckpt
from tests.support import FIXTURES, onnx_outputs, relative_error
from tools import dl4j_oracle

CASES = ["mlp_sgd", "mlp_adam", "lenet_bn_sgd", "lenet_bn_adam"]
STEPS = 10


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    """By case: the folder that holds the last zip, the data as that zip takes it, and what DL4J first recorded."""
    ends = {}
    for case in CASES:
        source, folder = FIXTURES / "dl4j" / case / "model.zip", tmp_path_factory.mktemp(case)
        data, expected = dict(np.load(source.with_name("data.npz"))), np.load(source.with_name("expected.npz"))
        for name in ["a.pt", "b-0000.params", "c.bin", "d.crossckpt", "e.zip"]:
            crossckpt.convert(source, folder / name)
            source = folder / name
        # nntrainer gives every input three axes.
        data["x"] = data["x"].reshape(-1, *crossckpt.load(source).network.inputs[0].shape)
        np.savez(folder / "data.npz", **data)
        ends[case] = folder, data, expected
    return ends


@pytest.mark.parametrize("case", CASES)
def test_the_last_zip_keeps_the_outputs_and_the_counters(case, relayed):
    folder, data, expected = relayed[case]
    last, first = crossckpt.load(folder / "e.zip"), crossckpt.load(FIXTURES / "dl4j" / case / "model.zip")
    crossckpt.save(last, folder / "e.onnx")
    (output,) = onnx_outputs(folder / "e.onnx", data["x"][: expected["batch_size"]]).values()
    assert relative_error(output, expected["output"]) < 1e-5
    assert (last.iteration, last.epoch) == (first.iteration, first.epoch)


@pytest.mark.java
def test_dl4j_goes_on_from_the_last_zip_as_from_the_first(relayed):
    dl4j_oracle.record_all(
        dl4j_oracle.Recording(folder / "e.zip", folder / "data.npz", folder, expected["batch_size"], STEPS)
        for folder, _, expected in relayed.values()
    )
    for case, (folder, _, expected) in relayed.items():
        found = np.load(folder / "expected.npz")
        assert relative_error(found["output"], expected["output"]) < 1e-5, case
        assert relative_error(found["losses"], expected["losses"][:STEPS]) < 1e-4, case
