"""A checkpoint that came from DL4J and is unedited goes back with its own configuration, in its own dialect."""

from pathlib import Path

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import CrossckptError
from crossckpt.core.optimizer import Optimizer
from crossckpt.core.tensor import Tensor
from crossckpt.formats.dl4j.parsing import Parsed, Slice, parse
from crossckpt.formats.dl4j.writing.contents import Contents


def kept_contents(checkpoint: Checkpoint, path: Path) -> Contents | None:
    settings = checkpoint.origin.settings
    if checkpoint.origin.format != "dl4j" or not isinstance(settings.get("configuration"), dict):
        return None
    configuration = dict(settings["configuration"])
    try:
        if "vertices" in configuration:
            # A bundle sorts keys, and DL4J numbers the vertices by their order.
            configuration["vertices"] = {name: configuration["vertices"][name] for name in settings["vertex_order"]}
        headers = {entry: bytes.fromhex(text) for entry, text in settings.get("array_headers", {}).items()}
        parsed = parse(configuration, str(path), settings.get("release"))
    except (CrossckptError, KeyError, TypeError, ValueError, AttributeError):
        return None
    dtypes = {tensor.dtype for tensor in checkpoint.tensors.values()} or {"float32"}
    if len(dtypes) > 1 or not _describes(parsed, checkpoint):
        return None
    if checkpoint.iteration != parsed.iteration:
        configuration["iterationCount"] = checkpoint.iteration
    if checkpoint.epoch != parsed.epoch:
        configuration["epochCount"] = checkpoint.epoch
    coefficients = [each.layout.encode(checkpoint.tensors[each.name]) for each in parsed.coefficients]
    has_state = any(checkpoint.slots.values())
    state = [each.layout.encode(_slot(checkpoint, each)) for each in parsed.state] if has_state else []
    return Contents(configuration, dtypes.pop(), coefficients, state, headers=headers)


def _describes(parsed: Parsed, checkpoint: Checkpoint) -> bool:
    network, optimizer = checkpoint.network, checkpoint.optimizer
    counted = (
        name for group in (optimizer.groups if optimizer else ()) if group.rule.slots for name in group.parameters
    )
    steps = {optimizer.steps.get(name, 0) for name in counted if name not in checkpoint.frozen} if optimizer else set()
    return (
        network is not None
        and (network.nodes, network.outputs) == (parsed.network.nodes, parsed.network.outputs)
        and set(checkpoint.tensors) == {each.name for each in parsed.coefficients}
        and (checkpoint.objective, checkpoint.frozen) == (parsed.objective, parsed.frozen)
        and _without_steps(optimizer) == _without_steps(parsed.optimizer)
        and steps <= {checkpoint.iteration}
    )


def _without_steps(optimizer: Optimizer | None) -> Optimizer | None:
    return optimizer and replace(optimizer, steps={})


def _slot(checkpoint: Checkpoint, place: Slice) -> Tensor:
    if stored := checkpoint.slots.get(place.name, {}).get(place.slot):
        return stored
    assert checkpoint.optimizer
    start = checkpoint.optimizer.group_by_parameter()[place.name].rule.starting_values.get(place.slot, 0.0)
    return Tensor.zeros(place.layout.shape, checkpoint.tensors[place.name].dtype).map(lambda zeros: zeros + start)
