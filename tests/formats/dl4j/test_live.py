"""Against a real DL4J, started now."""

import numpy as np
import pytest

import crossckpt
from tests.formats.dl4j.cases import FOLDER, MAIN, Recorded
from tests.formats.dl4j.test_corpus import TRAINABLE, random_labels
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


def test_a_masked_lstm_trains_as_in_dl4j_where_no_gradient_meets_the_padding(tmp_path):
    run = Recorded("mask_zero_last_step")
    x = np.random.default_rng(0).normal(size=run.data["x"].shape).astype(np.float32)
    for row, sequence in enumerate(x):
        sequence[:, 1 + row % 7 :] = 0
    np.savez(tmp_path / "d.npz", x=x, y=run.data["y"])
    dl4j_oracle.record(run.zip, tmp_path / "d.npz", tmp_path / "dl4j", 4, 8)
    assert_resumes_as_recorded(run.zip, tmp_path / "d.npz", tmp_path / "dl4j", 4)


# Those that M2.1 runs as their own release did.
PUBLIC = [
    "beta4_lenet_nesterovs_trained",
    "beta7_cnn3d_nesterovs",
    "beta7_mnist_mlp_schedule",
    "beta7_resnet_adam_trained",
    "m11_resnet_hash_order",
    "m21_rnnoutput_sgd",
]


def test_public_models_give_dl4js_outputs_and_next_losses(corpus, tmp_path):
    random, outputs, jobs = np.random.default_rng(0), {}, []
    for name in PUBLIC:
        source, bundle = corpus / f"dl4j/{name}.zip", tmp_path / f"{name}.crossckpt"
        crossckpt.convert(source, bundle)
        # These models take black-and-white images, or game boards of zeros and ones.
        x = random.integers(2, size=(40, *TRAINABLE[name])).astype(np.float32)
        outputs[name] = onnx_outputs(bundle / "model.onnx", x)
        labels = {key: random_labels(random, value.shape) for key, value in outputs[name].items()}
        input_name = crossckpt.load(bundle).network.inputs[0].name
        np.savez(
            tmp_path / f"{name}.npz",
            **({"x": x, "y": labels["output"]} if "output" in labels else {input_name: x, **labels}),
        )
        jobs.append(dl4j_oracle.Recording(source, tmp_path / f"{name}.npz", tmp_path / name, 8, 5))
    dl4j_oracle.record_all(jobs)

    for name, job in zip(PUBLIC, jobs, strict=True):
        expected = np.load(job.out_dir / "expected.npz")
        for output, found in outputs[name].items():
            assert (
                relative_error(found[:8], expected["output" if len(outputs[name]) == 1 else f"output/{output}"]) < 1e-5
            ), name
        assert_resumes_as_recorded(tmp_path / f"{name}.crossckpt", job.data, job.out_dir, 8)
