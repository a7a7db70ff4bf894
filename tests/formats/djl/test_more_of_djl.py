"""Runs that start in real DJL with its rarer blocks, losses and optimizers, and take the next 5 steps here."""

import numpy as np
import pytest

import crossckpt
from crossckpt.formats.djl.probe import outputs_of
from tests.formats.djl.test_companions import edited
from tests.formats.djl.test_djl_refusals import java_network
from tests.support import relative_error
from tools.djl_oracle import CURRENT, MXNET, Job, described, fixed, run

ROWS, STEPS = 4, 5
MLP = ".add(linear(7)).add(Activation::tanh).add(linear(3))"
SHARED = {"learningRateTracker": fixed(0.02), "rescaleGrad": 0.5, "clipGrad": 0.05}
CONV = ".add(Conv2d.builder().setFilters(2).setKernelShape(new Shape(2, 1)).build())"
HEAD = ".add(Blocks.batchFlattenBlock()).add(linear(3))"
ATTENTION = (
    ".add(linear(4)).add(ai.djl.nn.transformer.ScaledDotProductAttentionBlock.builder().setEmbeddingSize(4)"
    ".setHeadCount(2).optAttentionProbsDropoutProb(0f).build())"
)
TRANSPOSED = (
    ".add(Conv2dTranspose.builder().setFilters(2).setKernelShape(new Shape(3, 2)).optStride(new Shape(2, 1))"
    ".optPadding(new Shape(1, 0)).optOutPadding(new Shape(1, 0)).build())"
)
P_NORMS = ".add(Pool.lpPool2dBlock(4f, new Shape(2, 3), new Shape(2, 1))).add(Pool.globalLpPool2dBlock(2f))"
LAMBDAS = (
    '.addSingleton(x -> x.get(":, :, 1:4")).addSingleton(x -> x.mul(0.3f).add(2f)).addSingleton(x -> x.repeat(3, 2))'
    ".addSingleton(x -> x.normalize(2, 1, 1e-12)).addSingleton(x -> x.pow(3))"
)
# The engine, the shape of a row, the blocks, and the job's settings.
CASES = {
    "nag": (MXNET, (5,), MLP, {"optimizer": described("Nag", momentum=0.8, **SHARED)}),
    "adagrad": (MXNET, (5,), MLP, {"optimizer": described("Adagrad", epsilon=1e-3, **SHARED)}),
    "rmsprop": (MXNET, (5,), MLP, {"optimizer": described("RmsProp", epsilon=1e-3, **SHARED)}),
    "centered": (MXNET, (5,), MLP, {"optimizer": described("RmsProp", epsilon=1e-3, centered=True, **SHARED)}),
    "transposed": (MXNET, (2, 3, 4), TRANSPOSED + HEAD, {}),
    "hinge": (CURRENT, (5,), MLP, {"loss": described("HingeLoss", margin=2, weight=0.5)}),
    "attention": (CURRENT, (3, 5), ATTENTION + HEAD, {"optimizer": described("Sgd", momentum=0.9, **SHARED)}),
    "lambdas": (CURRENT, (2, 6, 3), CONV + LAMBDAS + HEAD, {}),
    "p_norm": (CURRENT, (2, 5, 4), CONV + P_NORMS + HEAD, {}),
}
NEEDING_MXNET = ["nag", "adagrad", "rmsprop", "centered"]


def data_for(shape, seed):
    random = np.random.default_rng(seed)
    x, y = random.normal(size=(STEPS * ROWS, *shape)), random.choice([-1.0, 1.0], (STEPS * ROWS, 3))
    return {"x": x.astype("f4"), "y": y.astype("f4")}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("more"), {MXNET: {}, CURRENT: {}}
    for name, (engine, shape, blocks, settings) in CASES.items():
        job = Job(java_network(folder, name.title(), blocks), batch_size=ROWS, **settings).data(data_for(shape, 0))
        job.initialize().train(STEPS).save(folder, name)
        jobs[engine][name] = job.data(data_for(shape, 1)).predict().train(STEPS).weights()
    return {
        name: result
        for engine, own in jobs.items()
        for name, result in zip(own, run([*own.values()], engine), strict=True)
    }


@pytest.mark.java
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_the_next_steps_are_djl_s(results, name):
    result, data = results[name], data_for(CASES[name][1], 1)
    saved = crossckpt.load(result.saved[0])
    assert saved.findings == ()
    assert relative_error(outputs_of(saved.network, saved.tensors, [data["x"]])[0], result.outputs[0]) < 1e-5
    trainer = crossckpt.Trainer(saved)
    assert (
        relative_error(trainer.train(data, steps=STEPS, batch_size=ROWS, shuffle=False), result.losses[STEPS:]) < 1e-4
    )
    for (tensor, found), expected in zip(trainer.checkpoint.tensors.items(), result.weights[0].values(), strict=True):
        # A key's bias shifts all scores alike, so it stays at zero but for rounding.
        if not tensor.endswith("keyProjection.bias"):
            assert relative_error(found.numpy(), expected) < 1e-4, tensor


@pytest.mark.java
def test_a_run_goes_back_to_the_optimizer_that_only_mxnet_has(results, tmp_path):
    jobs = []
    for name in NEEDING_MXNET:
        params, *_, java = crossckpt.convert(
            results[name].saved[0], tmp_path / f"{name}-0000.params", strict=True
        ).files
        jobs.append(Job(java, own_config=True, batch_size=ROWS).resume(params).data(data_for((5,), 1)).train(STEPS))
    for name, result in zip(NEEDING_MXNET, run(jobs, MXNET), strict=True):
        assert result.notices == []
        assert relative_error(result.losses, results[name].losses[STEPS:]) < 1e-6


def test_adadelta_follows_a_numpy_reference_written_from_djl_s_source(tmp_path):
    """No engine of DJL runs it, so Adam's two moments are relabelled as its state."""

    def as_adadelta(description):
        optimizer = description["optimizer"]
        settings = {"rho": 0.8, "epsilon": 1e-3, "rescaleGrad": 0.5, "clipGrad": 0.02, "weightDecays": 0.1}
        optimizer.update({"class": "ai.djl.training.optimizer.Adadelta", "settings": settings})
        for slots in optimizer["state"].values():
            slots.update(accumG=slots["variances"], accumDelta=slots.pop("variances"))
            del slots["means"]

    params = edited("mlp_adam", tmp_path, as_adadelta)
    trainer, name = crossckpt.Trainer(params), "04Linear.weight"
    squares = updates = trainer.checkpoint.slots[name]["second_moment"].numpy().astype("f8")
    for step in range(STEPS):
        batch, before = {key: each[:ROWS] for key, each in data_for((5,), step).items()}, trainer.checkpoint
        crossckpt.save(before, tmp_path / f"{step}.safetensors")
        plain = crossckpt.Trainer(
            tmp_path / f"{step}.safetensors", arch=str(params), loss="mse", optimizer="sgd", lr=0.5
        )
        plain.train(batch, steps=1, batch_size=ROWS, shuffle=False)
        weight = before.tensors[name].numpy().astype("f8")
        gradient = np.clip(0.5 * (weight - plain.checkpoint.tensors[name].numpy()), -0.02, 0.02) + 0.1 * weight
        squares = 0.8 * squares + 0.2 * gradient**2
        update = np.sqrt(updates + 1e-3) / np.sqrt(squares + 1e-3) * gradient
        updates = 0.8 * updates + 0.2 * update**2
        trainer.train(batch, steps=1, batch_size=ROWS, shuffle=False)
        assert relative_error(weight - trainer.checkpoint.tensors[name].numpy(), update) < 1e-4
