"""The regularizers' random numbers. Like dropout's, they are a pure function of the seed and the iteration."""

import math

import numpy as np
import xxhash

from crossckpt.core.randomness import words
from crossckpt.core.tensor import Array


def uniform(count: int, seed: int, purpose: str, iteration: int) -> Array:
    """Within (0, 1)."""
    # The top bit keeps these streams apart from those of the row order and of dropout.
    stream = xxhash.xxh3_64_intdigest(purpose.encode(errors="replace")) | 1 << 63
    return ((words(count, seed, stream, iteration) >> np.uint64(12)) + 0.5) / 2.0**52


def normal(shape: tuple[int, ...], seed: int, purpose: str, iteration: int) -> Array:
    radius, angle = uniform(2 * math.prod(shape), seed, purpose, iteration).reshape(2, *shape)
    values: Array = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
    return values.astype(np.float32)


def seed_of_part(seed: int, part: int) -> int:
    """Each batch of a step, on each rank, draws its own numbers. The first has the run's seed."""
    return seed ^ (part * 0x9E3779B97F4A7C15 % 2**64)
