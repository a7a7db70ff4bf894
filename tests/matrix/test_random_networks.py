"""Random networks keep their outputs and slots through each format that can hold them."""

import dataclasses
import os

import numpy as np
import pytest

import crossckpt
from crossckpt.core.optimizer import Adam, Optimizer
from crossckpt.core.shapes import known
from crossckpt.core.tensor import Tensor
from tests.builders import checkpoint_of
from tests.matrix.drawing import network_of
from tests.matrix.targets import FILE_NAMES
from tests.support import onnx_outputs, relative_error

FILES = FILE_NAMES | {"bundle": "m.crossckpt"}
SEEDS = range(int(os.environ.get("CROSSCKPT_RANDOM_NETWORKS", "40")))
# Each slot is a function of its weight, element by element, so that it can be checked in any layout.
SLOTS = {"first_moment": lambda weight: weight / -2, "second_moment": lambda weight: weight * weight + 0.25}


def part_way(network):
    run = checkpoint_of(network, rule=Adam(epsilon=1e-7, epsilon_added_to="raw"), rate=0.01, iteration=5)
    slots = {
        name: {slot: Tensor.of(of(run.tensors[name].numpy())) for slot, of in SLOTS.items()} for name in run.trainable
    }
    return dataclasses.replace(run, slots=slots, optimizer=Optimizer(run.optimizer.groups, dict.fromkeys(slots, 5)))


def outputs(run, x, path):
    crossckpt.save(run, path)
    (output,) = onnx_outputs(path, x.reshape(len(x), *known(run.network.inputs[0].shape) or x.shape[1:])).values()
    return output.reshape(len(x), -1)


def moving(run):
    return [name for name in run.trainable if run.slots.get(name)]


def trained_values(run):
    return np.sort(np.concatenate([run.tensors[name].numpy().ravel() for name in moving(run)]))


def written(source, folder):
    """By format, the file of each that can hold the network."""
    paths = {}
    for target, name in FILES.items():
        try:
            crossckpt.save(source, folder / target / name)
            paths[target] = folder / target / name
        except crossckpt.UnsupportedError:
            assert target not in ("bundle", "pytorch")
    return paths


@pytest.mark.parametrize("seed", SEEDS)
def test_outputs_and_slots_are_unchanged(seed, tmp_path):
    source, random = part_way(network_of(seed)), np.random.default_rng(seed)
    (start,) = source.network.inputs
    x = random.integers(7, size=(3, *start.shape)) if start.dtype == "int64" else random.normal(size=(3, *start.shape))
    expected = outputs(source, x.astype(start.dtype), tmp_path / "source.onnx")
    for target, path in written(source, tmp_path).items():
        # A zip stores no input shape.
        back = crossckpt.load(path, **({"input_shape": start.shape} if target == "dl4j" else {}))
        assert relative_error(outputs(back, x.astype(start.dtype), tmp_path / f"{target}.onnx"), expected) < 1e-5, (
            target
        )
        assert np.array_equal(trained_values(back), trained_values(source)), target
        for parameter in moving(back):
            for slot, of in SLOTS.items():
                kept = back.slots[parameter][slot].numpy()
                assert np.array_equal(kept, of(back.tensors[parameter].numpy())), (target, parameter, slot)
        assert back.iteration == 5


def test_each_format_holds_its_share_of_the_networks(tmp_path):
    held = [target for seed in range(40) for target in written(part_way(network_of(seed)), tmp_path / str(seed))]
    assert min(map(held.count, FILES)) >= 5
