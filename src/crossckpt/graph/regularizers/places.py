"""Where in a network a regularizer acts."""

import difflib
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from crossckpt.core import recipe
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UsageError
from crossckpt.core.layers import Softmax
from crossckpt.core.layers.exported import Exported
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective


def settled(record: recipe.Regularizer, checkpoint: Checkpoint) -> recipe.Regularizer:
    """The record with every default place spelled out. Raises UsageError for one that the network lacks."""
    network, objective = checkpoint.network, checkpoint.objective
    assert network and objective
    try:
        if isinstance(record, recipe.Coral | recipe.Mmd | recipe.CausalIrl):
            record = replace(record, layer=record.layer or _feature_layer(network, objective))
        elif isinstance(record, recipe.Miro):
            record = replace(
                record, layers=tuple(dict.fromkeys(record.layers)) or (_feature_layer(network, objective),)
            )
        elif isinstance(record, recipe.Distance):
            names = dict.fromkeys(checkpoint.aliases.get(name, name) for name in record.parameters)
            _require_among("a parameter that trains", names, checkpoint.trainable)
            record = replace(record, parameters=tuple(names) or checkpoint.trainable)
        elif isinstance(record, recipe.Irm | recipe.Dial):
            logits_layer(network, loss_of(objective, record.output))
            if isinstance(record, recipe.Dial) and all(each.dtype != "float32" for each in network.inputs):
                raise UsageError("expected an input of real numbers to perturb, found only indices")
        _require_among("a layer", layers_of(record), [node.name for node in network.nodes])
    except UsageError as error:
        raise UsageError(f"Regularizer {record.title!r}: {error}.") from None
    return record


def layers_of(record: recipe.Regularizer) -> tuple[str, ...]:
    """The layers whose outputs a settled record names."""
    layer = getattr(record, "layer", None)
    return (layer,) if layer else getattr(record, "layers", ())


def loss_of(objective: Objective, output: str | None) -> Loss:
    """The cross entropy on the named output, or else the first."""
    for loss in objective.losses:
        if loss.kind == "cross_entropy" and output in (None, loss.output) and not loss.predicts_next:
            return loss
    found = ", ".join(f"{loss.kind} on {loss.output!r}" for loss in objective.losses)
    raise UsageError(f"expected a classifier's cross entropy{f' on {output!r}' if output else ''}, found {found}")


def logits_layer(network: Network, loss: Loss) -> str:
    node = network.node_of(loss.output)
    if isinstance(node.layer, Softmax) and loss.output_is != "logits":
        return node.inputs[0]
    if loss.output_is == "probabilities":
        raise UsageError(f"expected output {loss.output!r} to give logits or end in a softmax, found {node.layer}")
    return node.name


def _feature_layer(network: Network, objective: Objective) -> str:
    """What the head reads: the input of the last layer that has tensors."""
    heads = [node for node in network.leading_to([objective.losses[0].output]) if node.tensors]
    if heads and isinstance(heads[-1].layer, Exported):
        raise UsageError("the network is one exported graph, with no inner layer to take features from")
    if not heads or heads[-1].inputs[0] in {each.name for each in network.inputs}:
        raise UsageError("the network has no layer before its head to take features from. Name a layer")
    return heads[-1].inputs[0]


def _require_among(what: str, names: Iterable[str], present: Collection[str]) -> None:
    for name in names:
        if name not in present:
            nearest = ", ".join(difflib.get_close_matches(name, present, 6, 0))
            raise UsageError(f"expected {what}, such as {nearest}, found {name!r}. `crossckpt inspect` lists them")
