"""Randomness that is a pure function of the seed and the counters, so that a run resumes with nothing stored."""

import math
import threading

import numpy as np

from crossckpt.core.tensor import Array

_SHUFFLE_STREAM = 0
_local = threading.local()


def row_order(rows: int, seed: int, epoch: int) -> Array:
    return words(rows, seed, _SHUFFLE_STREAM, epoch).argsort(kind="stable")


def keep_mask(shape: tuple[int, ...], drop_rate: float, seed: int, layer_number: int, iteration: int) -> Array:
    """True for each element that the network's `layer_number`-th dropout keeps."""
    drawn = words(math.prod(shape), seed, _SHUFFLE_STREAM + 1 + layer_number, iteration)
    return (drawn >= np.uint64(drop_rate * 2.0**64)).reshape(shape)


def words(count: int, seed: int, stream: int, counter: int) -> Array:
    # NumPy keeps a bit generator's raw output the same in every release, unlike the methods of Generator.
    if not hasattr(_local, "generator"):
        # Making one takes longer than a small model's step.
        _local.generator = np.random.Philox(0)
        _local.state = _local.generator.state
    _local.state["state"] = {"counter": (0, 0, 0, counter), "key": (seed, stream)}
    _local.generator.state = _local.state
    drawn: Array = _local.generator.random_raw(count)
    return drawn
