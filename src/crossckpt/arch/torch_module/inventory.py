"""A module's tensors, under the names of its state dict."""

import torch
from torch import nn

from crossckpt.core.layers import TensorSpec


class Inventory:
    """A tied tensor goes by its first name, as in `named_parameters()`."""

    def __init__(self, module: nn.Module) -> None:
        entries = module.state_dict(keep_vars=True).items()
        self._tensors = {key: value for key, value in entries if isinstance(value, torch.Tensor)}
        self._names: dict[int, str] = {}
        firsts = {key: self._names.setdefault(id(tensor), key) for key, tensor in self._tensors.items()}
        self.aliases = {key: first for key, first in firsts.items() if key != first}
        own = {key: tensor for key, tensor in self._tensors.items() if key not in self.aliases}
        self.specs = {
            key: TensorSpec(tuple(each.shape), not isinstance(each, nn.Parameter)) for key, each in own.items()
        }
        self.frozen = frozenset(key for key in own if not self.specs[key].is_buffer and not own[key].requires_grad)
        self.dtype = next((each.dtype for each in own.values() if each.is_floating_point()), torch.float32)
        self.device = next((each.device for each in own.values()), torch.device("cpu"))
        self._versions = {key: tensor._version for key, tensor in own.items()}

    def name_of(self, tensor: object) -> str | None:
        return self._names.get(id(tensor))

    def changed_in(self, module: nn.Module) -> list[str]:
        """The tensors that were replaced or written to since the inventory was taken."""
        now = module.state_dict(keep_vars=True)
        pairs = ((key, now.get(key), version) for key, version in self._versions.items())
        return [key for key, tensor, version in pairs if tensor is not self._tensors[key] or tensor._version != version]

    def overlapping(self) -> list[str]:
        """Distinct parameters on the same memory: each has its own optimizer state, and both updates land on it."""
        owners: dict[int, str] = {}
        starts = ((key, self._tensors[key].data_ptr()) for key, spec in self.specs.items() if not spec.is_buffer)
        return [key for key, start in starts if start and owners.setdefault(start, key) != key]
