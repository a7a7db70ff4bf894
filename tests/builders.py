"""Small checkpoints made in code."""

import numpy as np

from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import Group, Optimizer, Sgd
from crossckpt.core.schedules import Constant
from crossckpt.core.tensor import Tensor

SQUARED_ERROR = Loss("output", "squared_error", "elements")


def chain(shape, *layers, dtype="float32"):
    """A network of the layers in a row, named l0, l1, ..."""
    nodes = [Node.of(f"l{index}", layer, f"l{index - 1}" if index else "input") for index, layer in enumerate(layers)]
    return Network((Input("input", shape, dtype),), tuple(nodes), (Output("output", nodes[-1].name),))


def checkpoint_of(network, loss=SQUARED_ERROR, rule=None, rate=1.0, seed=0, **fields):
    """Random tensors for a network. With the default rule and rate, a step subtracts exactly the gradient."""
    random, specs = np.random.default_rng(seed), network.tensor_specs()

    def draw(name, shape):
        if name.endswith("num_batches_tracked"):
            return np.array(3)
        low = 0.5 if name.endswith("running_var") else -0.8
        return random.uniform(low, low + 1.6, shape).astype(np.float32)

    buffers = frozenset(name for name, spec in specs.items() if spec.is_buffer)
    group = Group(tuple(name for name in specs if name not in buffers), rule or Sgd(), Constant(rate))
    defaults = {"objective": Objective((loss,)), "optimizer": Optimizer((group,)), "origin": Origin("pytorch")}
    tensors = {name: Tensor.of(draw(name, spec.shape)) for name, spec in specs.items()}
    return Checkpoint(tensors=tensors, buffers=buffers, network=network, **defaults | fields)


def values(checkpoint):
    """Every tensor and slot, as arrays."""
    slots = {f"{name}/{slot}": each for name, own in checkpoint.slots.items() for slot, each in own.items()}
    return {name: tensor.numpy() for name, tensor in {**checkpoint.tensors, **slots}.items()}
