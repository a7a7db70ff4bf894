"""Zips: torch.save's own, TorchScript, torch.export and Stable-Baselines3. The code in them is never run."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.findings import Finding
from crossckpt.core.limits import MOST_JSON_BYTES
from crossckpt.formats.pytorch import container
from crossckpt.formats.pytorch.container import Zip
from crossckpt.formats.pytorch.entries import is_optimizer, listed
from crossckpt.formats.pytorch.layouts.source import Source
from crossckpt.formats.pytorch.objects import Members, ModuleState, module_state
from crossckpt.formats.pytorch.stored import Storage, number, view_of
from crossckpt.formats.pytorch.unpickler import DamageError, Placeholder

_CLASS = re.compile(r"^class (\w+)\(Module\):\s+__parameters__ = \[(.*)\](?:\s+__buffers__ = \[(.*)\])?", re.MULTILINE)
_EXPORT_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64", 12: "bool",
    13: "bfloat16",
}  # fmt: skip
_POLICY = "policy.pth"
_ENTROPY_OPTIMIZER, _ENTROPY_VARIABLE = "ent_coef_optimizer", "log_ent_coef"


def recognizes(names: Sequence[str]) -> bool:
    return _POLICY in names or any(name.endswith("/archive_format") for name in names) or bool(_served(names))


def open_zip(archive: Zip, *, is_inner: bool = False) -> Source:
    if _POLICY in archive.entries:
        return _stable_baselines(archive)
    if archive.find("archive_format"):
        return _exported_program(archive)
    if archive.find("constants.pkl"):
        return _torchscript(archive)
    if not is_inner and not archive.find("data.pkl") and (name := _served(list(archive.entries))):
        content = memoryview(archive.loader(name)())
        if bytes(content[:2]) == b"PK":
            return open_zip(Zip(archive.path, content), is_inner=True)
        return Source(container.load(archive.path, content))
    return Source(archive.unpickled())


def _served(names: Sequence[str]) -> str | None:
    """DJL serves a TorchScript file from a zip, with its labels and properties."""
    models = [name for name in names if name.endswith(".pt") and not name.startswith("__MACOSX/")]
    return models[0] if len(models) == 1 else None


def _code_finding(kind: str) -> Finding:
    return Finding("dropped", "code", f"only the weights of {kind} are read; --arch gives them a network")


def _torchscript(archive: Zip) -> Source:
    @functools.cache
    def classes_in(module: str) -> dict[str, tuple[str, str]]:
        entry = archive.find(f"code/{module.replace('.', '/')}.py")
        text = archive.read(entry, MOST_JSON_BYTES).decode(errors="replace") if entry else ""
        return {name: (parameters, buffers) for name, parameters, buffers in _CLASS.findall(text)}

    def declared(value: object) -> tuple[str, str] | None:
        """A class's source text lists which of its attributes are parameters, and which are buffers."""
        module, _, name = value.name.rpartition(".") if isinstance(value, Placeholder) else ("", "", "")
        return classes_in(module).get(name) if module.startswith("__torch__") else None

    def members_of(module: object) -> Members:
        lists = declared(module)
        if not (lists and isinstance(module, Placeholder) and isinstance(attributes := module.state, dict)):
            raise UnsupportedError(
                f"{archive.path}: expected TorchScript modules with plain attributes, found {listed([module])}, as "
                "quantized ones have. Save the model before quantizing it."
            )
        parameters, buffers = ({key: attributes.get(key) for key in re.findall(r'"([^"]+)"', each)} for each in lists)
        return parameters, buffers, {name: each for name, each in attributes.items() if declared(each)}

    state = module_state(archive.unpickled(), members_of)
    if not state:
        raise UnsupportedError(
            f"{archive.path}: expected a TorchScript module with parameters, found none. Freezing turns them into "
            "constants without names: save the module before torch.jit.freeze."
        )
    return Source(state, findings=(_code_finding("a TorchScript archive"),))


class _Size(msgspec.Struct):
    as_int: int


class _TensorMeta(msgspec.Struct):
    dtype: int
    sizes: list[_Size]
    strides: list[_Size]
    storage_offset: _Size


class _Weight(msgspec.Struct):
    path_name: str
    is_param: bool
    use_pickle: bool
    tensor_meta: _TensorMeta


class _Weights(msgspec.Struct):
    config: dict[str, _Weight]


def _exported_program(archive: Zip) -> Source:
    lists = [name for name in archive.entries if name.endswith("_weights_config.json")]
    try:
        (name,) = lists
        weights = msgspec.json.decode(archive.read(name, MOST_JSON_BYTES), type=_Weights).config
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UnsupportedError(
            f"{archive.path}: expected a torch.export archive with one list of plain weights, found another kind. "
            "Load it in PyTorch and save its state_dict."
        ) from error
    state, storages = ModuleState(), dict[str, Storage]()
    for key, weight in weights.items():
        entry, meta = f"{name.rpartition('/')[0]}/{weight.path_name}", weight.tensor_meta
        if entry not in storages:
            size = archive.entries[entry].file_size if entry in archive.entries else 0
            storages[entry] = Storage(weight.path_name, "UntypedStorage", size)
            archive.fill(storages[entry], entry)
        dtype = "a subclass" if weight.use_pickle else _EXPORT_DTYPES.get(meta.dtype, f"type {meta.dtype}")
        shape, strides = ([each.as_int for each in sizes] for sizes in (meta.sizes, meta.strides))
        state[key] = view_of(storages[entry], dtype, [meta.storage_offset.as_int, shape, strides], [])
    state.buffers = frozenset(key for key, weight in weights.items() if not weight.is_param)
    return Source(state, is_sorted=True, findings=(_code_finding("a torch.export archive"),))


def _stable_baselines(archive: Zip) -> Source:
    members: dict[str, Any] = {
        name.removesuffix(".pth"): container.load(archive.path, archive.loader(name)())
        for name in archive.entries
        if name.endswith(".pth")
    }
    policy = members.pop("policy")
    if not isinstance(policy, dict):
        raise DamageError(f"expected a state dict in the entry {_POLICY!r}, found something else")
    for variables in (members.pop(name, None) for name in ("pytorch_variables", "tensors")):
        policy.update(variables if isinstance(variables, dict) else {})
    optimizers = [key for key, value in members.items() if is_optimizer(value)]
    scopes = {key: key.removesuffix("optimizer").removeprefix("policy.") for key in optimizers}
    scopes |= {_ENTROPY_OPTIMIZER: _ENTROPY_VARIABLE}
    detail = "the algorithm's settings, its loss and its rate schedule are not carried over, nor its pickles decoded"
    findings = (Finding("dropped", "data", detail),)
    # A target network is a trailing copy of another, and so has its shapes.
    targets = frozenset(key for key in policy if str(key).partition(".")[0].endswith("_target"))
    saved, clip_norm = {"model": policy, **members}, _clip_norm(archive)
    return Source(saved, scopes=scopes, frozen=targets, clip_norm=clip_norm, findings=findings)


def _clip_norm(archive: Zip) -> float | None:
    try:
        data = json.loads(archive.read("data", MOST_JSON_BYTES))
        # TRPO inherits the setting, at 0.
        return number(data.get("max_grad_norm")) or None
    except (ValueError, AttributeError, RecursionError):
        return None
