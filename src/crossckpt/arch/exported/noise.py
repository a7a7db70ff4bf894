"""Random numbers made from dropout masks, so that a run with noise in it resumes exactly.

With masks of ones, as in eval mode and in the check, each number is the mean of its distribution.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_BITS = 20


def _uniform(like: Tensor) -> Tensor:
    bits = F.dropout(torch.ones(*like.shape, _BITS), 0.5)  # Each is 0 or 2.
    return (bits * torch.tensor([0.5 ** (bit + 2) for bit in range(_BITS)])).sum(-1) + 0.5 ** (_BITS + 1)


def _normal(like: Tensor) -> Tensor:
    """By the Box-Muller transform."""
    return (-2 * _uniform(like).log()).sqrt() * torch.sin(2 * math.pi * (_uniform(like) - 0.5))


def _functions(
    uniform: Callable[[Tensor], Tensor], normal: Callable[[Tensor], Tensor]
) -> dict[Any, Callable[..., Tensor]]:
    def blank(*sizes: Any, size: Any = None, **_: Any) -> Tensor:
        return torch.zeros(*sizes) if sizes else torch.zeros(size)

    def around(mean: Any, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
        return (mean + std * normal(mean + std if size is None else blank(size))).detach()  # type: ignore[no-any-return]

    return {
        torch.rand: lambda *sizes, **options: uniform(blank(*sizes, **options)),
        torch.randn: lambda *sizes, **options: normal(blank(*sizes, **options)),
        torch.rand_like: lambda input, **_: uniform(input),
        torch.randn_like: lambda input, **_: normal(input),
        torch.normal: around,
        Tensor.normal_: lambda self, mean=0.0, std=1.0: self.copy_(mean + std * normal(self)),
        Tensor.uniform_: lambda self, low=0.0, to=1.0: self.copy_(low + (to - low) * uniform(self)),
    }


FROM_MASKS = _functions(_uniform, _normal)
MEANS = _functions(lambda like: torch.full(like.shape, 0.5), lambda like: torch.zeros(like.shape))
