"""Where a run's memory lies and its kernels run."""

import math
import os
from typing import Any

import numpy as np

from crossckpt.core.tensor import Array
from crossckpt.engine import Device

# Vector kernels round the same way in every run only if their operands start at the same place in a cache line.
ALIGNMENT = 64


class Hardware:
    """The CPU, and the base of a GPU. On either, the host can read and write every array in place.

    is_remote: the host's access is slow, so whatever touches all weights in every step must be a graph.
    """

    device: Device = "cpu"
    index = 0
    is_remote = False

    @property
    def provider(self) -> tuple[str, dict[str, str]]:
        return "CPUExecutionProvider", {}

    def zeros(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        raw = self._zero_bytes(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT)
        return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)

    def _zero_bytes(self, count: int) -> Array:
        return np.zeros(count, np.uint8)


CPU = Hardware()


def hardware_of(device: Device) -> Hardware:
    """Raises if the device cannot be used."""
    if device == "cpu":
        return CPU
    from crossckpt.engine.cuda import Gpu

    return Gpu()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def asked_threads() -> int | None:
    """torchrun sets this variable so that ranks do not compete for cores. onnxruntime does not read it."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(threads), cores()) or None if threads.isdecimal() else None
