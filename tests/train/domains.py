"""A small classifier with data from three domains, as a checkpoint and in plain PyTorch."""

import numpy as np
import torch
from torch import nn

from crossckpt.core import layers as core
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam
from tests.builders import chain, checkpoint_of

RATE = 0.02
CROSS_ENTROPY = Loss("output", "cross_entropy", "labels")
NETWORK = chain(
    (5,), core.Dense(5, 7), core.Activation("tanh"), core.Dense(7, 6), core.Activation("tanh"), core.Dense(6, 3)
)


def data(rows, seed=0):
    random = np.random.default_rng(seed)
    domain = random.integers(3, size=rows)
    x = (random.random((rows, 5)) * (1 + domain[:, None]) / 3).astype(np.float32)
    return {"x": x, "y": x[:, :3].argmax(1), "domain": domain}


def start(loss=CROSS_ENTROPY, network=NETWORK, **fields):
    return checkpoint_of(network, loss, Adam(), RATE, **fields)


def in_pytorch(checkpoint, *layers):
    """Its layers are numbered like the checkpoint's: `l2.weight` is `2.weight`."""
    model = nn.Sequential(*layers or (nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), nn.Tanh(), nn.Linear(6, 3)))
    model.load_state_dict({name[1:]: torch.tensor(each.numpy()) for name, each in checkpoint.tensors.items()})
    return model


def state_of(model):
    return {f"l{name}": tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def batches(arrays, size):
    rows = range(0, len(arrays["x"]), size)
    return [tuple(torch.tensor(array[row : row + size]) for array in arrays.values()) for row in rows]
