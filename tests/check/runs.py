"""Small runs in mid-training, and ways to damage them."""

import dataclasses
import functools

import numpy as np
from msgspec.structs import replace

import crossckpt
from crossckpt.core.checkpoint import Origin
from crossckpt.core.exchange import Renames
from crossckpt.core.layers import Activation, BatchNorm, Conv, Dense, Flatten, Pool, Recurrent, Select, Window
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam
from crossckpt.core.tensor import Tensor
from crossckpt.renames import with_renames
from tests.builders import checkpoint_of

FILES = {"bundle": "m.crossckpt", "pytorch": "m.pt", "djl": "m-0001.params", "nntrainer": "m.bin", "dl4j": "m.zip"}


def window(kernel, stride=(1, 1)):
    return Window(kernel, stride, (1, 1), ((0, 0), (0, 0)))


LAYERS = {
    "cnn": {
        "conv": Conv(2, 3, window((3, 2)), bias=False),
        "norm": BatchNorm(3, counts_batches=True),
        "act": Activation("relu"),
        "pool": Pool("max", window((2, 2), (2, 2))),
        "flat": Flatten(),
        "fc1": Dense(18, 6),
        "act1": Activation("tanh"),
        "fc2": Dense(6, 6),
        "act2": Activation("tanh"),
        "fc3": Dense(6, 6),
        "act3": Activation("sigmoid"),
        "head": Dense(6, 4),
    },
    "lstm": {"lstm": Recurrent("lstm", 3, 4), "last": Select(1, -1), "head": Dense(4, 4)},
}
SHAPES = {"cnn": (2, 6, 7), "lstm": (5, 3)}


def network_of(shape, layers):
    nodes = [Node.of(name, layers[name], before) for before, name in zip(["input", *layers], layers, strict=False)]
    return Network((Input("input", shape),), tuple(nodes), (Output("output", nodes[-1].name),))


def data_of(kind):
    random = np.random.default_rng(1)
    return {"x": random.standard_normal((24, *SHAPES[kind])).astype("float32"), "y": random.integers(4, size=24)}


@functools.cache
def run_of(kind, steps=6, rule=None):
    network, loss = network_of(SHAPES[kind], LAYERS[kind]), Loss("output", "cross_entropy", "labels")
    trainer = crossckpt.Trainer(checkpoint_of(network, loss, rule or Adam(), 0.01, origin=Origin("pytorch")))
    trainer.train(data_of(kind), steps=steps, batch_size=8, shuffle=False)
    return trainer.checkpoint


def saved(run, folder, target):
    path = folder / target / FILES[target]
    crossckpt.save(run, path)
    return path


def with_values(run, change, *names):
    changed = {name: Tensor.of(np.ascontiguousarray(change(run.tensors[name].numpy()))) for name in names}
    return dataclasses.replace(run, tensors={**run.tensors, **changed})


def with_slots(run, name, slots):
    return dataclasses.replace(run, slots={**run.slots, name: slots})


def with_layer(run, name, **settings):
    nodes = [replace(n, layer=replace(n.layer, **settings)) if n.name == name else n for n in run.network.nodes]
    return dataclasses.replace(run, network=replace(run.network, nodes=tuple(nodes)))


def with_layers(run, layers):
    return dataclasses.replace(run, network=network_of(run.network.inputs[0].shape, layers))


def with_group(run, **settings):
    groups = tuple(replace(group, **settings) for group in run.optimizer.groups)
    return dataclasses.replace(run, optimizer=replace(run.optimizer, groups=groups))


def names(result):
    return [(each.kind, each.name) for each in result.mismatches]


def causes(result):
    return " ".join(f"{each.subject}: {each.cause}. {each.fix}" for each in result.diagnoses)


HOSTILE_NAMES = [
    "<script>document.title='ran'</script>",
    "../x",
    '"); import os #',
    '"); System.exit(3); //',
    "*/ \\u000a System.exit(3); /*",
    "\x1b[2J\nOK: A and B agree",
    "</svg><img src=x>",
    "'''\"\"\"\nimport os",
]


@functools.cache
def hostile_run():
    """The convolutional run, with those names on every layer that has tensors and on two that have none."""
    run = run_of("cnn")
    new = dict(zip(["conv", "norm", "fc1", "fc2", "fc3", "head", "act1", "pool"], HOSTILE_NAMES, strict=True))
    network = network_of(SHAPES["cnn"], {new.get(name, name): layer for name, layer in LAYERS["cnn"].items()})
    renames = dict(zip(run.network.tensor_specs(), network.tensor_specs(), strict=True))
    return dataclasses.replace(with_renames(run, Renames(renames), must_match=True), network=network)
