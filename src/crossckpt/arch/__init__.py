"""Turns --arch into a network, and fits a file's tensors to it."""

import re

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.exchange import Architecture


def is_torch_module(spec: str) -> bool:
    return re.search(r"\.py(:[^/\\]*)?$", spec) is not None


def resolve(spec: str, input_shape: tuple[int, ...] | None) -> Architecture:
    if is_torch_module(spec):
        from crossckpt.arch.torch_module import load_architecture  # Imports torch.

        return load_architecture(spec, input_shape)
    raise UnsupportedError(f"--arch {spec}: expected file.py:callable, naming something that returns a torch module.")
