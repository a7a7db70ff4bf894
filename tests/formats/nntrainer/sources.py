"""The checkpoints that were written to fixtures/nntrainer/written."""

import dataclasses

import torch

import crossckpt
from crossckpt.core import layers
from crossckpt.core.checkpoint import Run
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam, ClipNorm, Group, Optimizer, Regularization, Sgd
from crossckpt.core.schedules import Exponential, Piecewise
from crossckpt.core.tensor import Tensor
from tests.builders import chain, checkpoint_of
from tests.formats.nntrainer import torch_models
from tests.formats.nntrainer.torch_models import BATCH, RUNS, STEPS, scattered

RESCALED = ["rescaled_adam", "rescaled_sgd"]


def arch_of(name):
    return f"{torch_models.__file__}:{RUNS[name][0].__name__}"


def from_torch(name, folder):
    """The run as crossckpt reads it from a .pt, with the live model and optimizer."""
    model, optimizer = torch_models.started(name)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1}, folder / "source.pt")
    source = crossckpt.load(folder / "source.pt", arch=arch_of(name), input_shape=RUNS[name][1], loss=RUNS[name][2])
    return dataclasses.replace(source, run=Run(batch_size=BATCH)), model, optimizer


def rescaled(name):
    """A run whose gradient is 4.5 times nntrainer's, with everything that such a factor touches, and its next data."""
    network = chain((5,), layers.Dense(5, 4), layers.Activation("tanh"), layers.Dense(4, 4), layers.Dense(4, 3))
    start = checkpoint_of(network, Loss("output", "squared_error", "rows", scale=0.5))
    trained = ("l0.weight", "l0.bias", "l3.weight", "l3.bias")
    if name == "rescaled_adam":
        rule, schedule, decay = Adam(0.8, 0.95, 0.05, "raw"), Exponential(0.03, 0.5, 2.5), 0.0
    else:
        rule, schedule, decay = Sgd(), Piecewise((0, 6, 8), (0.1, 0.05, 0.02)), 0.2
    groups = (
        Group(trained[::2], rule, schedule, Regularization(l2=0.3, decay=decay)),
        Group(trained[1::2], rule, schedule, Regularization(l2=0.1)),
    )
    start = dataclasses.replace(
        start,
        tensors={
            key: Tensor.of(scattered(each.shape, len(key) + each.size).numpy()) for key, each in start.tensors.items()
        },
        frozen=frozenset({"l2.weight", "l2.bias"}),
        optimizer=Optimizer(groups, clipping=(ClipNorm(trained, 4.0),), gradient_scale=3.0),
    )

    def data(seed):
        return {"x": scattered((BATCH * STEPS, 5), seed).numpy(), "y": scattered((BATCH * STEPS, 3), seed + 1).numpy()}

    trainer = crossckpt.Trainer(start)
    trainer.train(data(100), batch_size=BATCH, shuffle=False)
    return trainer.checkpoint, data(200)
