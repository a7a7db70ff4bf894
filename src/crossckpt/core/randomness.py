"""Randomness that is a pure function of the seed and the counters, so that a run resumes with nothing stored."""

import math

import numpy as np

from crossckpt.core.tensor import Array

_SHUFFLE_STREAM = 0


def row_order(rows: int, seed: int, epoch: int) -> Array:
    return np.argsort(_words(rows, seed, _SHUFFLE_STREAM, epoch), kind="stable")


def keep_mask(shape: tuple[int, ...], drop_rate: float, seed: int, layer_number: int, iteration: int) -> Array:
    """True for each element that the network's `layer_number`-th dropout keeps."""
    words = _words(math.prod(shape), seed, _SHUFFLE_STREAM + 1 + layer_number, iteration)
    return (words >= np.uint64(drop_rate * 2.0**64)).reshape(shape)


def _words(count: int, seed: int, stream: int, counter: int) -> Array:
    # NumPy keeps a bit generator's raw output the same in every release, unlike the methods of Generator.
    key, start = np.array([seed, stream], np.uint64), np.array([0, 0, 0, counter], np.uint64)
    return np.random.Philox(key=key, counter=start).random_raw(count)
