"""The module that is being exported, run without changing its buffers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from crossckpt.arch.torch_module.inventory import Inventory

Shapes = Sequence[tuple[int, ...]]
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class ExportError(Exception):
    """Why the module has no faithful graph. The message completes "it cannot be exported, since ..."."""


@dataclass(frozen=True)
class Argument:
    """An input of `forward`, and a row's shape that it takes. Booleans reach the graph as int64, like indices."""

    name: str
    shape: tuple[int, ...]
    kind: Literal["float", "index", "bool"] = "float"
    limit: int | None = None
    default: int | None = None

    def example(self, rows: int, shape: tuple[int, ...]) -> Tensor:
        if self.kind == "float":
            return torch.randn(rows, *shape)
        if self.kind == "index" and self.limit and self.default is None:
            return torch.randint(self.limit, (rows, *shape))
        if not shape and self.kind == "index":
            return torch.ones(rows, dtype=torch.int64)  # Valid as a length too.
        values = torch.randint(2, (rows, *shape))
        if shape and shape[-1] > 1:  # Whichever value a mask hides with, some position stays in view.
            values[..., 0], values[..., -1] = 1, 0
        return values


@dataclass(frozen=True)
class Outcome:
    outputs: dict[str, Tensor]
    new_buffers: dict[str, Tensor]


class Subject:
    """Takes the module over: it goes to float32 on the CPU, and its values are changed so as to hide no error."""

    def __init__(self, module: nn.Module, call: Callable[[Sequence[Tensor]], object] | None = None) -> None:
        entries = module.state_dict(keep_vars=True)
        for name, each in entries.items():
            if nn.parameter.is_lazy(each) or getattr(each, "is_meta", False):
                raise ExportError(f"{name} has no values yet")
            if any(getattr(each, kind, None) for kind in _GRADIENT_HOOKS):
                raise ExportError(f"{name} has a gradient hook")
        if shared := Inventory(module).overlapping():
            raise ExportError(f"{shared[0]} shares memory with another parameter")
        self.module, self._call = module.cpu().float(), call or (lambda inputs: module(*inputs))
        self.inventory, entries = Inventory(module), module.state_dict(keep_vars=True)
        self.tensors: dict[str, Tensor] = {name: entries[name] for name in sorted(self.inventory.specs)}
        self.parameters = [name for name, each in self.tensors.items() if isinstance(each, nn.Parameter)]
        self.parameters = [name for name in self.parameters if self.tensors[name].is_floating_point()]
        self._left_in_eval = [each for each in module.modules() if module.training and not each.training]
        for name, each in self.tensors.items():
            varies = name in self.parameters or name.endswith(("running_mean", "running_var"))
            if varies and each.numel() and each.min() == each.max():
                each.data += 0.1 * torch.rand_like(each)
        for name in self.parameters:
            self.tensors[name].requires_grad_(True)

    def run(self, arguments: Sequence[Argument], inputs: Sequence[Tensor], training: bool) -> Outcome:
        self.module.train(training)
        for child in self._left_in_eval:
            child.training = False
        given = [x.bool() if each.kind == "bool" else x.clone() for each, x in zip(arguments, inputs, strict=True)]
        with self._own_buffers() as changed:
            return Outcome(dict(_flattened(self._call(given), "")), changed)

    @contextlib.contextmanager
    def _own_buffers(self) -> Iterator[dict[str, Tensor]]:
        """Lends the module copies of its buffers. Afterwards the dict has those that it changed."""
        tables = [child._buffers for child in self.module.modules()]
        places = [
            (table, key, name) for table in tables for key in table if (name := self.inventory.name_of(table[key]))
        ]
        copies = {name: self.tensors[name].clone() for _, _, name in places}
        versions = {name: each._version for name, each in copies.items()}
        changed: dict[str, Tensor] = {}
        for table, key, name in places:
            table[key] = copies[name]
        try:
            yield changed
        finally:
            for table, key, name in places:
                now, table[key] = table[key], self.tensors[name]
                if now is None:
                    continue
                is_written = now is not copies[name] or now._version != versions[name]
                # batch_norm writes its statistics without saying so.
                if is_written or not (torch._C._is_tracing() or torch.allclose(now, self.tensors[name], 0, 0, True)):
                    changed[name] = now


def examples(arguments: Sequence[Argument], rows: int, shapes: Shapes | None = None) -> list[Tensor]:
    shapes = shapes or [each.shape for each in arguments]
    return [each.example(rows, shape) for each, shape in zip(arguments, shapes, strict=True)]


def _flattened(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Tensors by the names that the tracer gives them: a dict's keys, or else `output`, or `output_0` and so on."""
    if isinstance(result, Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, each in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from _flattened(each, f"{name}_{key}" if name else str(key))
    elif isinstance(result, list | tuple):
        for index, each in enumerate(result):
            yield from _flattened(each, f"{name or 'output'}_{index}" if result[1:] else name)
