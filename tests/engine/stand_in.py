"""Builds CUDA libraries that keep memory and compute nothing.

With them the installed CUDA provider loads without a GPU, places each node by its own table of kernels and types, and
runs the host's side of every kernel.
"""

import collections
import os
import subprocess
from importlib import metadata
from pathlib import Path

from crossckpt.engine import cuda

PROVIDER_FILE = Path(
    next(metadata.distributions(name="onnxruntime-training"), metadata.distribution("numpy")).locate_file(
        "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    )
)
_ALLOCATE = "(void **p, size_t n) { *p = aligned_alloc(256, n + 256 - n % 256); memset(*p, 0, n); return 0; }"
_COPY = "(void *to, void *from, size_t n) { memmove(to, from, n); return 0; }"
_SET = "(void *p, int value, size_t n) { memset(p, value, n); return 0; }"
_FREE = "(void *p) { free(p); return 0; }"
_HANDLE = "(void **handle) { *handle = malloc(8); return 0; }"
_SIZE = "(void *a, void *b, void *c, void *d, void *e, void *f, size_t *n) { *n = 0; return 0; }"
# Handle, four descriptors, the number wanted, and where to put the number found and the results.
_ALGORITHM = (
    "(void *a, void *b, void *c, void *d, void *e, int f, int *n, int *p) { *n = 1; memset(p, 0, 32); return 0; }"
)
# The provider kills the process unless the driver has these.
_LOOKED_UP = {
    "cuFuncSetAttribute", "cuGetErrorName", "cuLaunchCooperativeKernel", "cuLaunchKernel", "cuLinkAddData_v2",
    "cuLinkAddFile_v2", "cuLinkComplete", "cuLinkCreate_v2", "cuLinkDestroy", "cuModuleGetFunction", "cuModuleLoadData",
    "cuModuleUnload", "cuDeviceGetAttribute", "cuFuncSetCacheConfig",
}  # fmt: skip
# Any other function returns 0, which is success.
_BODIES = {
    **dict.fromkeys(["cudaMalloc", "cudaMallocHost", "cudaHostAlloc", "cudaMallocManaged"], _ALLOCATE),
    **dict.fromkeys(["cudaMemcpy", "cudaMemcpyAsync"], _COPY),
    **dict.fromkeys(["cudaMemset", "cudaMemsetAsync"], _SET),
    **dict.fromkeys(["cudaFree", "cudaFreeHost"], _FREE),
    **dict.fromkeys(["cudaStreamCreateWithFlags", "cudaEventCreate", "cudaEventCreateWithFlags"], _HANDLE),
    **dict.fromkeys(["cublasCreate_v2", "cublasLtCreate"], _HANDLE),
    **{f"cudnnGetConvolution{way}WorkspaceSize": _SIZE for way in ("Forward", "BackwardData", "BackwardFilter")},
    **{f"cudnnGetConvolution{way}Algorithm_v7": _ALGORITHM for way in ("Forward", "BackwardData", "BackwardFilter")},
    "cudaGetDeviceCount": '(int *n) { *n = 1; return getenv("STAND_IN_HAS_NO_GPU") ? 100 : 0; }',
    "cudnnCreate": '(void **handle) { *handle = malloc(8); return getenv("STAND_IN_LACKS_CUDNN") != 0; }',
    "cudnnGetErrorString": '() { return (long) "CUDNN_STATUS_NOT_INITIALIZED"; }',
    "cudaGetDevice": "(int *index) { *index = 0; return 0; }",
    "cudaGetErrorString": '(int status) { return (long) "no CUDA-capable device is detected"; }',
    "cudaGetErrorName": '(int status) { return (long) "cudaErrorNoDevice"; }',
    "cudaMemGetInfo": "(size_t *free, size_t *total) { *free = *total = 1L << 34; return 0; }",
    "cudaDeviceGetAttribute": "(int *value) { *value = 32; return 0; }",
    "cudaFuncGetAttributes": "(int *p) { for (int i = 0; i < 12; i++) p[i] = 80; return 0; }",
    "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags": "(int *n) { *n = 1; return 0; }",
    # cudaDeviceProp as ints: 77 is the warp size, 80 to 86 the limits of blocks and grids, 90 the major version.
    "cudaGetDeviceProperties": "(int *p) { for (int i = 0; i < 180; i++) p[i] = i < 72 ? 0 : 1024;"
    " p[74] = 49152; p[75] = 0; p[77] = 32; p[90] = 8; p[91] = 0; return 0; }",
}


def build(folder):
    """Gives the environment in which a Python process finds the libraries as it would NVIDIA's wheels."""
    listing = subprocess.run(
        ["nm", "-D", "--undefined-only", PROVIDER_FILE], capture_output=True, text=True, check=True
    )
    wanted = collections.defaultdict(set, {"libcudart.so.11.0": {"cudaMallocManaged"}, cuda.DRIVER: _LOOKED_UP})
    for symbol in listing.stdout.split():
        name, _, library = symbol.partition("@")
        wanted[library].add(name)
    places = {name: folder / "nvidia" / package / "lib" for name, package in cuda.LIBRARIES.items()}
    for library, place in (places | {cuda.DRIVER: folder}).items():
        place.mkdir(parents=True, exist_ok=True)
        functions = (f"long {name}{_BODIES.get(name, '() { return 0; }')}" for name in sorted(wanted[library]))
        source = "\n".join(["#include <stdlib.h>", "#include <string.h>", *functions])
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver", "-o", place / library]
        subprocess.run(["cc", "-x", "c", "-", *flags], input=source, text=True, check=True)
    return os.environ | {
        name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH")
    }
