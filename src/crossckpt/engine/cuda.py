"""All that is particular to CUDA.

Arrays are managed memory: a page lies with whichever side touched it last. A step leaves weights, gradients and slots
alone on the host, so they stay on the GPU, and yet the rest of crossckpt reads them as numpy arrays.
"""

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from pathlib import Path

import numpy as np

from crossckpt.core.errors import MachineError
from crossckpt.core.tensor import Array
from crossckpt.engine import runtime
from crossckpt.engine.hardware import Hardware

PROVIDER = "CUDAExecutionProvider"
DRIVER = "libcuda.so.1"
_RUNTIME = "libcudart.so.11.0"
# What the provider links to, in loading order, and each one's folder in NVIDIA's wheels.
LIBRARIES = {
    _RUNTIME: "cuda_runtime",
    "libcublasLt.so.11": "cublas",
    "libcublas.so.11": "cublas",
    "libcurand.so.10": "curand",
    "libcufft.so.10": "cufft",
    "libcudnn.so.8": "cudnn",
}
_ATTACH_GLOBAL = 1


class Gpu(Hardware):
    """The first visible GPU, or under torchrun that of this rank."""

    device = "cuda"
    is_remote = True

    def __init__(self) -> None:
        rank = os.environ.get("LOCAL_RANK", "")
        self.index = int(rank) if rank.isdecimal() else 0
        if lacks := missing(self.index):
            raise MachineError(
                f"Cannot train on CUDA, and the CPU is not used instead. {' '.join(lacks)} Or pass --device cpu."
            )

    @property
    def provider(self) -> tuple[str, dict[str, str]]:
        # TF32 keeps 10 bits of each factor, and a search by timing can pick another algorithm in each run.
        return PROVIDER, {"device_id": str(self.index), "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}

    def _zero_bytes(self, count: int) -> Array:
        address, size = ctypes.c_void_p(), ctypes.c_size_t(count)
        _call("cudaSetDevice", self.index)
        _call("cudaMallocManaged", ctypes.byref(address), size, _ATTACH_GLOBAL)
        assert address.value
        memory = (ctypes.c_uint8 * count).from_address(address.value)
        weakref.finalize(memory, _runtime().cudaFree, address).atexit = False
        _call("cudaMemset", address, 0, size)
        _call("cudaDeviceSynchronize")
        return np.frombuffer(memoryview(memory), np.uint8)


def missing(index: int = 0) -> list[str]:
    """What stands in the way of training on this GPU, each with its remedy."""
    if PROVIDER not in runtime.providers():
        return ["The installed onnxruntime has no CUDA provider: that needs Linux x86-64 and Python 3.10 or 3.11."]
    lacks = []
    if absent := [name for name in LIBRARIES if library(name) is None]:
        lacks.append(f"These libraries are missing: {', '.join(absent)}. Install crossckpt[cuda].")
    # Without this check, the provider would kill the process.
    if library(DRIVER) is None:
        lacks.append(f"There is no NVIDIA driver ({DRIVER}). Install one, or start the container with --gpus.")
    if lacks:
        return lacks
    count = ctypes.c_int()
    try:
        _call("cudaGetDeviceCount", ctypes.byref(count))
    except MachineError as error:
        return [f"{error} Check nvidia-smi and CUDA_VISIBLE_DEVICES."]
    if index >= count.value:
        return [f"Expected at least {index + 1} GPUs, found {count.value}. Start one rank for each GPU."]
    return []


@functools.cache
def library(name: str) -> ctypes.CDLL | None:
    """From NVIDIA's wheels or else the system. Once it is loaded, the provider finds it by its name."""
    in_wheels = [Path(root, "nvidia", LIBRARIES[name], "lib", name) for root in sys.path if root and name in LIBRARIES]
    for place in [*in_wheels, name]:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(place))
    return None


def _runtime() -> ctypes.CDLL:
    loaded = library(_RUNTIME)
    assert loaded
    loaded.cudaGetErrorString.restype = ctypes.c_char_p
    return loaded


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_runtime(), function)(*arguments):
        raise MachineError(f"CUDA reports {_runtime().cudaGetErrorString(status).decode()!r} in {function}.")
