"""Runs that did not come from DJL, for the writer."""

import dataclasses

import numpy as np

import crossckpt
from crossckpt.containers.network_yaml.reader import read_network
from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import Group, Momentum, Optimizer, Regularization
from crossckpt.core.schedules import Constant
from crossckpt.core.tensor import Tensor

BATCH_SIZE = 4
MLP = "input: [5]\nlayers: [dense: 7, tanh, dense: 3]"
MSE = Loss("output", "squared_error", "elements")
MOMENTUM = Momentum(0.9)
RATE = Constant(0.01)


def new_run(yaml=MLP, loss=MSE, rule=MOMENTUM, schedule=RATE, regularization=None, **optimizer):
    network, random = read_network(yaml, "test").network, np.random.default_rng(0)
    specs = network.tensor_specs()

    def values(name, shape):
        if name.endswith("num_batches_tracked"):
            return np.zeros((), np.int64)
        return np.asarray(random.uniform(0.5 if name.endswith("_var") else -0.6, 0.6, shape), np.float32)

    parameters = tuple(name for name, spec in specs.items() if not spec.is_buffer)
    return Checkpoint(
        tensors={name: Tensor.of(values(name, spec.shape)) for name, spec in specs.items()},
        buffers=frozenset(specs) - set(parameters),
        network=network,
        objective=Objective((loss,)),
        optimizer=Optimizer((Group(parameters, rule, schedule, regularization or Regularization()),), **optimizer),
        origin=Origin("pytorch"),
    )


def bare_file(run, folder):
    """The run's .params, with nothing beside it."""
    params, *companions = crossckpt.save(run, folder / "m-0000.params").files
    for each in companions:
        each.unlink()
    return params


def data_for(run, steps):
    random, rows, start = np.random.default_rng(steps), steps * BATCH_SIZE, run.network.inputs[0]
    shape = (rows, *(size or 6 for size in start.shape))
    x = random.integers(5, size=shape) if start.dtype == "int64" else random.normal(size=shape).astype(np.float32)
    outputs = run.network.shapes()[run.network.outputs[0].node]
    labels = {
        "cross_entropy": random.integers(outputs[0], size=rows),
        "binary_cross_entropy": random.integers(2, size=(rows, *outputs)).astype(np.float32),
    }
    return {"x": x, "y": labels.get(run.objective.losses[0].kind, random.normal(size=(rows, *outputs)).astype("f4"))}


def trained(run, steps):
    """The run after these steps, and their losses."""
    trainer = crossckpt.Trainer(run)
    losses = trainer.train(data_for(run, steps), steps=steps, batch_size=BATCH_SIZE, shuffle=False)
    return dataclasses.replace(trainer.checkpoint, findings=()), losses
