"""Runs and trains a side in real PyTorch. Importing this imports torch.

The code is the user's own module, or is generated afresh from the network. A script that lies beside a checkpoint is
never run unless --arch names it.
"""

import contextlib
import dataclasses
import inspect
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from crossckpt.arch.torch_module.user_code import built_module, describe_failure
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.tensor import Array, Tensor
from crossckpt.loading import load
from crossckpt.saving import save

Batch = tuple[Mapping[str, Array], Mapping[str, Array]]


def run_generated(checkpoint: Checkpoint, inputs: Mapping[str, Array]) -> list[Array]:
    with _written(checkpoint) as (script, saved, _), torch.no_grad():
        model = script["Model"]().eval()
        model.load_state_dict(saved["model"])
        return _arrays(model(*map(torch.tensor, inputs.values())))


def run_module(spec: str, checkpoint: Checkpoint, inputs: Mapping[str, Array]) -> list[Array]:
    assert checkpoint.network
    with _users_module(spec, checkpoint) as module, torch.no_grad():
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        module.eval()
        by_name = len(tensors) > 1 and tensors.keys() <= inspect.signature(module.forward).parameters.keys()
        result = module(**tensors) if by_name else module(*tensors.values())
        names = [output.name for output in checkpoint.network.outputs]
        return _arrays(
            [result[name] for name in names] if isinstance(result, Mapping) and {*names} <= {*result} else result
        )


def train(
    checkpoint: Checkpoint, spec: str | None, batches: Iterable[Batch | None]
) -> tuple[list[float], Checkpoint, str]:
    """The losses, the weights after them, and the code that ran. None among the batches is the end of an epoch."""
    with _written(checkpoint) as (script, saved, path), contextlib.ExitStack() as stack:
        model, runtime = script["Model"](), "PyTorch"
        # The generated loss asks for the values before a final softmax, which only the generated class can give.
        if spec and "logits" not in inspect.signature(model.forward).parameters:
            module = stack.enter_context(_users_module(spec, checkpoint))
            if module.state_dict().keys() == model.state_dict().keys():
                model, runtime = _without_dropout(module), f"PyTorch, as {spec}"
                for name, parameter in model.named_parameters():
                    parameter.requires_grad_(name not in checkpoint.frozen and parameter.is_floating_point())
        if runtime == "PyTorch":
            model.load_state_dict(saved["model"])
        optimizer = script["make_optimizer"](model)
        optimizer.load_state_dict(saved["optimizer"])
        losses = []
        for batch in batches:
            if batch is None:
                script.get("next_epoch", id)(optimizer)
                continue
            x, y = ({name: torch.tensor(array) for name, array in arrays.items()} for arrays in batch)
            optimizer.zero_grad()
            loss = script["loss"](model, x if len(x) > 1 else next(iter(x.values())), _labels(y, checkpoint))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        saved["model"] = model.state_dict()
        torch.save(saved | {"optimizer": optimizer.state_dict()}, path.with_name("trained.pt"))
        trained = load(path.with_name("trained.pt"))
        tensors = {name: Tensor.of(tensor.numpy().copy()) for name, tensor in trained.tensors.items()}
        return losses, dataclasses.replace(trained, tensors=tensors, slots={}), runtime


def _labels(labels: dict[str, torch.Tensor], checkpoint: Checkpoint) -> Any:
    assert checkpoint.network
    return labels if len(checkpoint.network.outputs) > 1 else next(iter(labels.values()))


@contextlib.contextmanager
def _written(checkpoint: Checkpoint) -> Iterator[tuple[dict[str, Any], dict[str, Any], Path]]:
    """What a conversion to PyTorch would give now: the names in its script, and the file as torch loads it."""
    with tempfile.TemporaryDirectory(prefix="crossckpt-") as folder, torch.random.fork_rng(devices=[]):
        path = Path(folder, "m.pt")
        # Without its origin's settings, the keys have no wrapper's prefix.
        origin = type(checkpoint.origin)(checkpoint.origin.format, has_module_names=checkpoint.origin.has_module_names)
        save(dataclasses.replace(checkpoint, origin=origin), path)
        if not path.with_suffix(".py").exists():
            raise UnsupportedError("no PyTorch code can be generated for this network")
        script: dict[str, Any] = {"__name__": "crossckpt_generated"}
        exec(compile(path.with_suffix(".py").read_bytes(), "<generated>", "exec"), script)
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Remarks on speed, about code that the user never sees.
            yield script, torch.load(path, weights_only=True), path


@contextlib.contextmanager
def _users_module(spec: str, checkpoint: Checkpoint) -> Iterator[torch.nn.Module]:
    with torch.random.fork_rng(devices=[]), built_module(spec) as module:
        module = module.cpu().float()
        stored = dict(checkpoint.tensors)
        stored |= {alias: stored[name] for alias, name in checkpoint.aliases.items()}
        try:
            own = module.state_dict()
            names = {key: key if key in stored else _unwrapped(key) for key in own}
            module.load_state_dict({key: torch.tensor(stored[name].numpy()) for key, name in names.items()})
            yield module
        except (RuntimeError, KeyError, TypeError, ValueError, IndexError) as error:
            raise UsageError(
                f"--arch {spec}: the module fails with {describe_failure(error, spec)}. "
                "Check --input-shape, and that the module runs on the CPU."
            ) from error


def _unwrapped(key: str) -> str:
    return key.replace("_orig_mod.", "").removeprefix("module.")


def _without_dropout(module: torch.nn.Module) -> torch.nn.Module:
    """Dropout called as a function follows `training`, so only the layers that keep statistics stay in that mode."""
    module.train()
    for each in module.modules():
        each.training &= isinstance(getattr(each, "running_mean", None), torch.Tensor)
    return module


def _arrays(result: Any) -> list[Array]:
    if isinstance(result, torch.Tensor):
        return [result.detach().float().numpy().copy()]
    items = result.values() if isinstance(result, Mapping) else result if isinstance(result, list | tuple) else ()
    return [array for item in items for array in _arrays(item)]
