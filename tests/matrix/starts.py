"""Runs that each real framework saved part-way, with its outputs then and its next losses."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from tests.formats.pytorch import torch_runs
from tests.matrix import models
from tests.support import FIXTURES
from tools import djl_oracle

NETWORKS, OPTIMIZERS = ("mlp", "cnn", "residual", "lstm"), ("sgd", "adam")
RUNS = [(network, optimizer) for network in NETWORKS for optimizer in OPTIMIZERS]
STEPS, WARM_UP, BATCH = 10, 6, 4
_CLASSIFIERS = ("cnn", "lstm")


@dataclass
class Start:
    """`output` is for the first batch. `y` has the output's shape, so classes are one-hot rows."""

    path: Path
    x: np.ndarray
    y: np.ndarray
    batch_size: int
    output: np.ndarray
    losses: np.ndarray
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        rows = STEPS * self.batch_size
        self.x, self.y = (np.resize(each, (rows, *each.shape[1:])) for each in (self.x, self.y))
        self.output, self.losses = self.output[: self.batch_size], np.asarray(self.losses[:STEPS])
        assert len(self.losses) == STEPS


def draw(network, shape, steps):
    random, rows = np.random.default_rng(steps), steps * BATCH
    y = np.eye(3)[random.integers(3, size=rows)] if network in _CLASSIFIERS else random.normal(size=(rows, 3))
    return random.normal(size=(rows, *shape)).astype(np.float32), y.astype(np.float32)


def batches(x, y, size):
    return list(zip(torch.tensor(x).split(size), torch.tensor(y).split(size), strict=True))


def from_pytorch(folder):
    shapes = {"mlp": (5,), "cnn": (2, 7, 6), "residual": (2, 5, 4), "lstm": (5, 3)}
    for network, rule in RUNS:
        torch.manual_seed(0)
        model, classifies = getattr(models, network)(), network in _CLASSIFIERS
        parameters = model.parameters()
        optimizer = torch.optim.SGD(parameters, 0.05) if rule == "sgd" else torch.optim.Adam(parameters, 0.01)
        measure = torch.nn.functional.cross_entropy if classifies else torch.nn.functional.mse_loss

        def loss(model, x, y, measure=measure):
            return measure(model(x), y)

        torch_runs.train(model, optimizer, batches(*draw(network, shapes[network], WARM_UP), BATCH), loss)
        path = torch_runs.save(folder / f"{network}_{rule}.pt", model, optimizer, iteration=WARM_UP)
        x, y = draw(network, shapes[network], STEPS)
        output = model.eval()(torch.tensor(x)).detach().numpy()
        losses = torch_runs.train(model.train(), optimizer, batches(x, y, BATCH), loss)
        options = {
            "arch": f"{models.__file__}:{network}",
            "input_shape": shapes[network],
            "loss": "cross-entropy" if classifies else "mse",
        }
        yield Start(path, x, y, BATCH, output, losses, options)


def from_dl4j(folder):
    names = {"cnn": "lenet_bn", "lstm": "last_step"}
    for network, rule in RUNS:
        case = FIXTURES / "dl4j" / f"{names.get(network, network)}_{rule}".replace("last_step_sgd", "last_step")
        data, expected = np.load(case / "data.npz"), np.load(case / "expected.npz")
        # A zip stores no image size or sequence length.
        options = {"input_shape": data["x"].shape[1:]}
        size = int(expected["batch_size"])
        yield Start(case / "model.zip", data["x"], data["y"], size, expected["output"], expected["losses"], options)


def from_nntrainer(folder):
    for network, rule in RUNS:
        case = FIXTURES / "nntrainer/matrix" / f"{network}_{rule}"
        run = np.load(case / "run.npz")
        yield Start(case / "model.bin", run["x"], run["y"], int(run["batch_size"]), run["output"], run["losses"])


def from_djl(folder):
    blocks = {"mlp": "mlp:5,7,6,3", "cnn": "cnn_bn", "residual": "residual", "lstm": "lstm_last_step"}
    shapes, jobs, arrays = {"mlp": (5,), "cnn": (2, 7, 6), "residual": (5,), "lstm": (5, 3)}, [], []
    for network, rule in RUNS:
        rate = djl_oracle.fixed(0.05 if rule == "sgd" else 0.01)
        optimizer = djl_oracle.described(rule.capitalize(), learningRateTracker=rate)
        loss = djl_oracle.described("SoftmaxCrossEntropyLoss", sparseLabel=False) if network in _CLASSIFIERS else None
        before, after = (dict(zip("xy", draw(network, shapes[network], n), strict=True)) for n in (WARM_UP, STEPS))
        job = djl_oracle.Job(blocks[network], loss=loss, optimizer=optimizer, batch_size=BATCH, seed=1)
        job.data(before).initialize().train(WARM_UP).save(folder, f"{network}_{rule}")
        jobs.append(job.data(after).predict(BATCH).train(STEPS))
        arrays.append(after)
    for data, result in zip(arrays, djl_oracle.run(jobs), strict=True):
        # DJL leaves a sequence's length free, and nntrainer cannot.
        options = {"input_shape": data["x"].shape[1:]}
        yield Start(result.saved[0], data["x"], data["y"], BATCH, result.outputs[0], result.losses[WARM_UP:], options)


SOURCES = {"pytorch": from_pytorch, "dl4j": from_dl4j, "djl": from_djl, "nntrainer": from_nntrainer}
