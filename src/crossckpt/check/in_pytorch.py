"""Runs and trains a side in real PyTorch. Importing this imports torch.

The code is the user's own module, or is generated afresh from the network. A script that lies beside a checkpoint is
never run unless --arch names it.
"""

import contextlib
import dataclasses
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch

from crossckpt.arch.exported.modes import WithoutDropout
from crossckpt.arch.torch_module.tracing import unwrapped
from crossckpt.arch.torch_module.user_code import built_module, describe_failure
from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.layers import Activation
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.tensor import Array, Tensor
from crossckpt.loading import load
from crossckpt.saving import save

Batch = tuple[Mapping[str, Array], Mapping[str, Array]]
_Tensors = dict[str, torch.Tensor]


def run_generated(checkpoint: Checkpoint, inputs: Mapping[str, Array]) -> list[Array]:
    with _written(checkpoint) as (script, saved, _), torch.no_grad():
        model = script["Model"]().eval()
        model.load_state_dict(saved["model"])
        return _arrays(model(*map(torch.tensor, inputs.values())))


def run_module(spec: str, checkpoint: Checkpoint, inputs: Mapping[str, Array]) -> list[Array]:
    assert checkpoint.network
    with _users_module(spec, checkpoint) as module, torch.no_grad():
        return _arrays(_outputs(module.eval(), checkpoint.network, _tensors(inputs), spec))


def train_generated(checkpoint: Checkpoint, batches: Iterable[Batch | None]) -> tuple[list[float], Checkpoint]:
    """The losses, and the weights after them. None among the batches is the end of an epoch."""
    with _written(checkpoint) as (script, saved, path):
        model = script["Model"]()
        model.load_state_dict(saved["model"])
        losses = _steps(
            script, saved, model, lambda x, y: script["loss"](model, _alone(x), _labels(y, checkpoint)), batches
        )
        # Reading it back undoes what the writer did to names and forms.
        torch.save(saved | {"model": model.state_dict()}, path.with_name("trained.pt"))
        trained = load(path.with_name("trained.pt"))
        tensors = {name: Tensor.of(tensor.numpy().copy()) for name, tensor in trained.tensors.items()}
        return losses, dataclasses.replace(trained, tensors=tensors, slots={})


def train_module(spec: str, checkpoint: Checkpoint, batches: Iterable[Batch | None]) -> tuple[list[float], Checkpoint]:
    """The user's module, with a generated loss and optimizer. Those come from a network that hands on its inputs."""
    network = checkpoint.network
    assert network
    shapes, names = network.shapes(), UniqueNames(each.name for each in network.outputs)
    inputs = [Input(names.claim("given"), shapes[each.node]) for each in network.outputs]
    nodes = [Node(names.claim("same"), Activation("identity"), (each.name,)) for each in inputs]
    outputs = [Output(each.name, node.name) for each, node in zip(network.outputs, nodes, strict=True)]
    passing = dataclasses.replace(
        checkpoint, network=Network(tuple(inputs), tuple(nodes), tuple(outputs)), origin=Origin("pytorch")
    )
    with _written(passing) as (script, saved, _), _users_module(spec, checkpoint) as module:
        hand_on = script["Model"]()
        if not {*checkpoint.trainable} <= {*hand_on.state_dict()}:
            raise UnsupportedError("the generated optimizer would not find the module's parameters by name")
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in checkpoint.frozen and parameter.is_floating_point())

        def loss(x: _Tensors, y: _Tensors) -> torch.Tensor:
            with WithoutDropout():
                results = zip(inputs, _outputs(module, network, x, spec), strict=False)
            given = {
                each.name: value.reshape(len(value), *(value.shape[1:] or (1,) * len(each.shape)))
                for each, value in results
            }
            return cast(torch.Tensor, script["loss"](hand_on, _alone(given), _labels(y, checkpoint)))

        losses, state = (
            _steps(script, saved, module if module.training else module.train(), loss, batches),
            module.state_dict(),
        )
        tensors = {_unwrapped(key): Tensor.of(value.numpy().copy()) for key, value in state.items()}
        return losses, dataclasses.replace(
            checkpoint, tensors={name: tensors.get(name, each) for name, each in checkpoint.tensors.items()}
        )


def _steps(
    script: Mapping[str, Any],
    saved: Mapping[str, Any],
    model: torch.nn.Module,
    loss_of: Callable[[_Tensors, _Tensors], Any],
    batches: Iterable[Batch | None],
) -> list[float]:
    optimizer, losses = script["make_optimizer"](model), []
    optimizer.load_state_dict(saved["optimizer"])
    for batch in batches:
        if batch is not None:
            optimizer.zero_grad()
            loss = loss_of(_tensors(batch[0]), _tensors(batch[1]))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        elif "next_epoch" in script:
            script["next_epoch"](optimizer)
    return losses


def _outputs(module: torch.nn.Module, network: Network, inputs: _Tensors, spec: str) -> list[torch.Tensor]:
    # A graph takes booleans as whole numbers.
    given = {name: x.bool() if getattr(network.port_of(name), "is_boolean", False) else x for name, x in inputs.items()}
    result = module(**given) if spec.startswith("hf:") else module(*given.values())
    names = [output.name for output in network.outputs]
    return _flat([result[name] for name in names] if isinstance(result, Mapping) and {*names} <= {*result} else result)


def _tensors(arrays: Mapping[str, Array]) -> _Tensors:
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _alone(inputs: _Tensors) -> Any:
    return inputs if len(inputs) > 1 else next(iter(inputs.values()))


def _labels(labels: dict[str, torch.Tensor], checkpoint: Checkpoint) -> Any:
    assert checkpoint.network
    return labels if len(checkpoint.network.outputs) > 1 else next(iter(labels.values()))


@contextlib.contextmanager
def _written(checkpoint: Checkpoint) -> Iterator[tuple[dict[str, Any], dict[str, Any], Path]]:
    """What a conversion to PyTorch would give now: the names in its script, and the file as torch loads it."""
    with tempfile.TemporaryDirectory(prefix="crossckpt-") as folder, torch.random.fork_rng(devices=[]):
        path = Path(folder, "m.pt")
        # Without its origin's settings, the keys have no wrapper's prefix.
        origin = Origin(checkpoint.origin.format, has_module_names=checkpoint.origin.has_module_names)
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
    with torch.random.fork_rng(devices=[]), _built(spec) as built:
        module = unwrapped(built).cpu().float()
        stored = dict(checkpoint.tensors)
        stored |= {alias: stored[name] for alias, name in checkpoint.aliases.items()}
        try:
            own = module.state_dict()
            names = {key: key if key in stored else _unwrapped(key) for key in own}
            module.load_state_dict({key: torch.tensor(stored[name].numpy()) for key, name in names.items()})
            yield module
        except (RuntimeError, KeyError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise UsageError(
                f"--arch {spec}: the module fails with {describe_failure(error, spec)}. "
                "Check --input-shape, and that the module runs on the CPU."
            ) from error


def _built(spec: str) -> contextlib.AbstractContextManager[torch.nn.Module]:
    if not spec.startswith("hf:"):
        return built_module(spec)
    from crossckpt.arch.exported import hugging_face

    return contextlib.nullcontext(hugging_face.built_model(spec))


def _unwrapped(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _flat(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    items = result.values() if isinstance(result, Mapping) else result if isinstance(result, list | tuple) else ()
    return [tensor for item in items for tensor in _flat(item)]


def _arrays(result: Any) -> list[Array]:
    return [each.detach().float().numpy().copy() for each in _flat(result)]
