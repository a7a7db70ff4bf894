"""Against a real DL4J, started now."""

import numpy as np
import pytest

import crossckpt
from tests.formats.dl4j.cases import FOLDER, MAIN, Recorded
from tests.support import onnx_outputs, relative_error
from tools import dl4j_oracle

pytestmark = pytest.mark.java


def assert_resumes_as_recorded(source, data, recorded, batch_size):
    expected = np.load(recorded / "expected.npz")
    trainer = crossckpt.Trainer(source)
    losses = trainer.train(data, steps=len(expected["losses"]), batch_size=batch_size, shuffle=False)
    assert relative_error(losses, expected["losses"]) < 1e-4
    assert (trainer.iteration, trainer.epoch) == (expected["iteration"], expected["epoch"])
    return trainer.checkpoint


def test_networks_that_dl4j_builds_and_saves_now_resume_as_it_does(tmp_path):
    dl4j_oracle.build(MAIN, tmp_path)
    for case in MAIN:
        run = Recorded(tmp_path / case)
        end = assert_resumes_as_recorded(run.zip, run.data, run.folder, run.batch_size)
        for name, expected in run.tensors("final").items():
            assert relative_error(end.tensors[name].numpy(), expected) < 1e-4
        assert relative_error(Recorded(case).expected["losses"], run.expected["losses"]) < 1e-4


def test_short_batches_and_epoch_ends_go_as_in_dl4j(tmp_path):
    cases = ["lenet_bn_nesterovs", "schedule_map_epoch", "l1_l2", "minibatch_false"]
    for case in cases:
        np.savez(tmp_path / f"{case}.npz", **{name: array[:13] for name, array in Recorded(case).data.items()})
    jobs = [(FOLDER / case / "model.zip", tmp_path / f"{case}.npz", tmp_path / case, 5) for case in cases]
    dl4j_oracle.record_all([dl4j_oracle.Recording(*job, 10) for job in jobs])
    for job in jobs:
        assert_resumes_as_recorded(*job)


@pytest.mark.parametrize(
    "name",
    ["beta4_lenet_nesterovs_trained", "beta7_mnist_mlp_schedule", "beta7_resnet_adam_trained", "m11_resnet_hash_order"],
)
def test_public_models_give_dl4js_outputs_and_next_losses(name, corpus, tmp_path):
    source, random = corpus / f"dl4j/{name}.zip", np.random.default_rng(0)
    network = crossckpt.load(source).network
    # These models take black-and-white images, or game boards of zeros and ones.
    x = random.integers(2, size=(40, *(size or 3 for size in network.inputs[0].shape))).astype(np.float32)
    labels = {}
    for output in network.outputs:
        (width,) = network.shapes()[output.node]
        labels[output.name] = np.eye(width)[random.integers(width, size=40)] if width > 1 else random.random((40, 1))
    data = {"x": x, "y": labels["output"]} if "output" in labels else {network.inputs[0].name: x, **labels}
    np.savez(tmp_path / "d.npz", **{key: array.astype(np.float32) for key, array in data.items()})
    dl4j_oracle.record(source, tmp_path / "d.npz", tmp_path / "dl4j", 8, 5)

    expected = np.load(tmp_path / "dl4j/expected.npz")
    crossckpt.convert(source, tmp_path / "m.crossckpt")
    for output, found in onnx_outputs(tmp_path / "m.crossckpt/model.onnx", x[:8]).items():
        assert relative_error(found, expected["output" if len(labels) == 1 else f"output/{output}"]) < 1e-5
    assert_resumes_as_recorded(tmp_path / "m.crossckpt", tmp_path / "d.npz", tmp_path / "dl4j", 8)
