"""Declares modules and tensors so that the model's state dict has exactly the wanted keys."""

from collections.abc import Collection, Mapping

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.formats.pytorch.identifiers import is_identifier
from crossckpt.formats.pytorch.script.text import literal


class ModuleTree:
    """`constructors` gives the source for the module at each path, and `roles` the tensors that it makes itself."""

    def __init__(
        self, keys: Collection[str], constructors: Mapping[str, str], roles: Mapping[str, Collection[str]]
    ) -> None:
        self._keys, self._constructors = keys, constructors
        self._made_by_modules = {f"{path}.{role}": path for path in roles for role in roles[path]}
        holders = {key.rpartition(".")[0] for key in keys} | {""}
        children: dict[str, set[str]] = {}
        for parts in (key.split(".") for key in keys):
            for depth, part in enumerate(parts):
                children.setdefault(".".join(parts[:depth]), set()).add(part)
        self._numbered = {path for path in children if path not in holders and all(map(str.isdigit, children[path]))}

    def reference(self, path: str) -> str:
        if not path:
            return "self"
        parent, _, name = path.rpartition(".")
        if parent in self._numbered:
            return f"{self.reference(parent)}[{literal(name)}]"
        owner = self.reference(parent)
        return f"{owner}.{name}" if is_identifier(name) else f"getattr({owner}, {literal(name)})"

    def declarations(self, checkpoint: Checkpoint) -> list[str]:
        """In the order of the keys, which is then also the order of `parameters()`."""
        # A module makes its own children, as attention does its `out_proj`.
        inner = {key.rpartition(".")[0] for key, path in self._made_by_modules.items() if "." in key[len(path) + 1 :]}
        lines, declared = [], {"", *inner}

        def declare(path: str) -> None:
            if path not in declared:
                declare(path.rpartition(".")[0])
                declared.add(path)
                container = "nn.ModuleDict()" if path in self._numbered else "nn.Module()"
                lines.append(self._assignment(path, self._constructors.get(path, container)))

        for key in self._keys:
            declare(self._made_by_modules.get(key, key.rpartition(".")[0]))
            if key not in self._made_by_modules:
                lines.append(self._loose_tensor(key, checkpoint))
        lines += [self._assignment(alias, self.reference(name)) for alias, name in checkpoint.aliases.items()]
        fixed = checkpoint.frozen | {key for key in checkpoint.buffers if key in self._made_by_modules}
        specs = checkpoint.network.tensor_specs() if checkpoint.network else {}
        for key in (key for key in checkpoint.tensors if key in fixed and not (key in specs and specs[key].is_buffer)):
            if key.rpartition(".")[2].startswith("bias_hh") and not checkpoint.tensors[key].numpy().any():
                lines.append(f"nn.init.zeros_({self.reference(key)})")
            lines.append(f"{self.reference(key)}.requires_grad_(False)")
        return lines

    def _loose_tensor(self, key: str, checkpoint: Checkpoint) -> str:
        name = checkpoint.aliases.get(key, key)
        tensor, (parent, _, role) = checkpoint.tensors[name], key.rpartition(".")
        zeros = f"torch.zeros({literal(tensor.shape)}{'' if tensor.is_float else f', dtype=torch.{tensor.dtype}'})"
        if name in checkpoint.buffers:
            return f"{self.reference(parent)}.register_buffer({literal(role)}, {zeros})"
        return self._assignment(key, f"nn.Parameter({zeros}{'' if tensor.is_float else ', requires_grad=False'})")

    def _assignment(self, path: str, value: str) -> str:
        parent, _, name = path.rpartition(".")
        if parent in self._numbered or is_identifier(name):
            return f"{self.reference(path)} = {value}"
        if path in self._keys:
            return f"setattr({self.reference(parent)}, {literal(name)}, {value})"
        return f"{self.reference(parent)}.add_module({literal(name)}, {value})"
