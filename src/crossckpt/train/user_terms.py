"""A user's own regularizer. torch differentiates its terms, and onnxruntime carries that on through the network."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from crossckpt.core.errors import MachineError, UsageError
from crossckpt.core.recipe import UserTerms
from crossckpt.core.tensor import Array


@dataclass(frozen=True)
class Seen:
    """What a user's function is given. All arrays are torch tensors; `activations` and `weights` carry gradients."""

    inputs: Mapping[str, Any]
    labels: Mapping[str, Any]
    domains: Any
    activations: Mapping[str, Any]
    weights: Mapping[str, Any]
    iteration: int
    epoch: int

    @property
    def x(self) -> Any:
        return next(iter(self.inputs.values()))

    @property
    def y(self) -> Any:
        return next(iter(self.labels.values()))


class Custom(UserTerms, frozen=True, tag="custom"):
    """`function(seen)` returns a tensor, or a dict of them by name. A tensor that is not a scalar is averaged."""

    function: Callable[[Seen], Any]

    def stored(self) -> UserTerms:
        settings = {name: getattr(self, name) for name in UserTerms.__struct_fields__}
        name = self.name or getattr(self.function, "__name__", "").strip("<>") or type(self.function).__name__
        return msgspec.structs.replace(UserTerms(**settings), name=name)


@dataclass(frozen=True)
class Outcome:
    terms: dict[str, float]
    slopes: dict[str, Array]
    gradients: dict[str, Array]


class _Leaves(Mapping[str, Any]):
    """Copies an array into torch when it is first asked for, so that a large model's other weights cost nothing."""

    def __init__(self, names: list[str], fetch: Callable[[str], Any], advice: str) -> None:
        self._names, self._fetch, self._advice = names, fetch, advice
        self.used: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self.used:
            if name not in self._names:
                raise KeyError(f"{name!r}: {self._advice}")
            tensor = self._fetch(name)
            self.used[name] = tensor.requires_grad_(tensor.is_floating_point())
        return self.used[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def gradients(self) -> dict[str, Array]:
        return {name: leaf.grad.numpy() for name, leaf in self.used.items() if leaf.grad is not None}


def evaluate(
    function: Callable[[Seen], Any],
    title: str,
    factors: Mapping[str, float],
    plain: Seen,
    weight: Callable[[str], Array],
) -> Outcome:
    """`plain` holds numpy arrays, and in `weights` only the names. The gradients are of sum(factor * term)."""
    try:
        import torch
    except ImportError as error:
        raise MachineError(f"Regularizer {title!r} is written in torch, which is missing. Install torch.") from error

    def copied(array: Array) -> Any:
        return torch.from_numpy(np.array(array, np.int64 if array.dtype.kind in "iu" else np.float32))

    activations = _Leaves(list(plain.activations), lambda name: copied(plain.activations[name]), "add it to `layers`")
    weights = _Leaves(list(plain.weights), lambda name: copied(weight(name)), "the checkpoint has no such tensor")
    domains = plain.domains
    if domains is not None:
        domains = copied(domains if domains.dtype.kind in "biu" else np.unique(domains, return_inverse=True)[1])
    inputs, labels = ({name: copied(each) for name, each in own.items()} for own in (plain.inputs, plain.labels))
    with torch.enable_grad():
        result = function(Seen(inputs, labels, domains, activations, weights, plain.iteration, plain.epoch))
        named = {f"{title}.{name}": each for name, each in result.items()} if isinstance(result, Mapping) else None
        terms = {title: result} if named is None else named
        for name, term in terms.items():
            if not (torch.is_tensor(term) and term.is_floating_point()):
                raise UsageError(f"Regularizer {name!r}: expected a torch tensor of floats, found {term!r:.60}.")
        terms = {name: term.mean() for name, term in terms.items()}
        total: Any = sum(term * factors.get(name, 0.0) for name, term in terms.items())
        if terms and total.requires_grad:
            total.backward()
    return Outcome({name: term.item() for name, term in terms.items()}, activations.gradients(), weights.gradients())
