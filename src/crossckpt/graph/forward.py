"""The forward passes of a run, each for one batch shape. The engine derives the backward passes from them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.network import Output
from crossckpt.core.objective import Loss, Penalty
from crossckpt.core.recipe import Distance, Miro, Regularizer, UserTerms
from crossckpt.graph import keys
from crossckpt.graph.layers.site import Carry, Mask
from crossckpt.graph.losses import Terms, lower_penalty
from crossckpt.graph.regularizers import TERMS, learned_key
from crossckpt.graph.regularizers.places import layers_of, logits_layer, loss_of
from crossckpt.graph.scaffold import Mode, Scaffold, Shapes

Reading = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class ForwardGraph:
    """The model, and the ONNX names of its parts. Tensors are inputs, so that their memory stays the caller's.

    feeds: by key, the input and its dtype. readings: by key, the output and its shape.
    """

    model: onnx.ModelProto
    minimized: str
    reported: str
    feeds: Mapping[str, tuple[str, str]]
    readings: dict[str, Reading]
    tensors: dict[str, str]
    new_buffers: dict[str, str]
    counters: list[str]
    masks: list[Mask]
    carries: list[Carry]
    detached: dict[str, str]


def tensors_with_gradient(checkpoint: Checkpoint) -> set[str]:
    """As in PyTorch, a step leaves the other tensors alone, decay included."""
    network, objective = checkpoint.network, checkpoint.objective
    assert network and objective
    records, names = checkpoint.recipe.regularizers, set[str]()
    further = {keys.layer(name): Output(keys.layer(name), name) for name in _layers_of(records)}
    network = replace(network, outputs=(*network.outputs, *further.values()))
    for record in records:
        if isinstance(record, Distance):
            names.update(record.parameters)
        elif isinstance(record, Miro):
            names.update(keys.kept(learned_key(record.title, layer)) for layer in record.layers)
    return names | network.tensors_trained_by([*(loss.output for loss in objective.losses), *further])


def step_graph(checkpoint: Checkpoint, shapes: Shapes) -> ForwardGraph:
    """What a training step minimizes and reports. The regularizers' terms are readings, and not in `reported`."""
    records = checkpoint.recipe.regularizers
    scaffold = Scaffold(checkpoint, shapes, "training", _layers_of(records))
    graph, losses = scaffold.graph, [_shared(scaffold, loss) for loss in scaffold.objective.losses]
    penalties = [_penalty(scaffold, penalty) for penalty in scaffold.objective.penalties]
    minimized, terms = [each.minimized for each in losses], _terms(scaffold, records)
    minimized += [graph.op("Mul", term, scaffold.fed(keys.factor(title))) for title, term in terms.items()]
    for layer in dict.fromkeys(_layers_of(each for each in records if isinstance(each, UserTerms))):
        minimized.append(graph.total(graph.op("Mul", scaffold.values[layer], scaffold.fed(keys.slope(layer)))))
    reported = graph.fold("Add", [*(each.reported for each in losses), *penalties])
    readings: dict[str, Reading] = {keys.term(title): (term, ()) for title, term in terms.items()}
    return _finished(scaffold, readings, graph.fold("Add", minimized), reported)


def reading_graph(
    checkpoint: Checkpoint, shapes: Shapes, mode: Mode, layers: Sequence[str], with_terms: bool
) -> ForwardGraph:
    """Reads layers, each loss and optionally the regularizers' terms. It has the dropout masks of a step."""
    records = checkpoint.recipe.regularizers if mode == "training" else ()
    scaffold = Scaffold(checkpoint, shapes, mode, [*_layers_of(records), *layers])
    readings = {keys.layer(name): (scaffold.values[name], scaffold.shape_of(name)) for name in layers}
    readings |= {keys.loss(loss.output): (_shared(scaffold, loss).reported, ()) for loss in scaffold.objective.losses}
    readings |= {keys.term(title): (term, ()) for title, term in _terms(scaffold, records * with_terms).items()}
    return _finished(scaffold, readings)


def attack_graph(checkpoint: Checkpoint, shapes: Shapes, output: str) -> ForwardGraph:
    """The summed cross entropy between the fed targets and an output's logits."""
    scaffold = Scaffold(checkpoint, shapes, "steady")
    graph, loss = scaffold.graph, loss_of(scaffold.objective, output)
    layer = logits_layer(scaffold.network, loss)
    logs = graph.op("LogSoftmax", scaffold.values[layer], axis=loss.class_axis % len(scaffold.shape_of(layer)))
    return _finished(scaffold, {}, graph.op("Neg", graph.total(graph.op("Mul", logs, scaffold.fed(keys.TARGETS)))))


def _layers_of(records: Iterable[Regularizer]) -> list[str]:
    return [layer for record in records for layer in layers_of(record)]


def _terms(scaffold: Scaffold, records: Iterable[Regularizer]) -> dict[str, str]:
    return {each.title: TERMS[type(each)](each, scaffold) for each in records if not isinstance(each, UserTerms)}


def _shared(scaffold: Scaffold, loss: Loss) -> Terms:
    key = keys.share(loss.output)
    if not scaffold.is_fed(key):
        return scaffold.loss(loss, scaffold.values)
    sums, share = scaffold.loss(replace(loss, divide_by="nothing"), scaffold.values), scaffold.fed(key)
    return Terms(scaffold.graph.op("Mul", sums.reported, share), scaffold.graph.op("Mul", sums.minimized, share))


def _penalty(scaffold: Scaffold, penalty: Penalty) -> str:
    graph, key = scaffold.graph, keys.penalty_share(penalty.divided_by_rows)
    tensors = {name: scaffold.tensor(name) for name in penalty.parameters}
    if not scaffold.is_fed(key):
        return lower_penalty(graph, penalty, tensors, scaffold.rows)
    return graph.op("Mul", lower_penalty(graph, penalty, tensors), scaffold.fed(key))


def _finished(
    scaffold: Scaffold, readings: Mapping[str, Reading], minimized: str = "", reported: str = ""
) -> ForwardGraph:
    graph, training = scaffold.graph, scaffold.training
    input_shapes = {each.name: [n.dim_value for n in each.type.tensor_type.shape.dim] for each in graph.graph.input}

    def publish(name: str, value: str, shape: Sequence[int] = ()) -> str:
        return graph.output(graph.name(name), value, shape)

    new_buffers = {
        name: publish(f"new:{name}", value, input_shapes[scaffold.tensor(name)])
        for name, value in (training.new_buffers.items() if reported else ())
    }
    return ForwardGraph(
        minimized=minimized and publish("minimized", minimized),
        reported=reported and publish("reported", reported),
        feeds=scaffold.feeds,
        readings={key: (publish(f"read:{key}", value, shape), shape) for key, (value, shape) in readings.items()},
        tensors=scaffold.tensors,
        new_buffers=new_buffers,
        counters=training.counters,
        masks=training.masks,
        carries=[Carry(c.name, publish("carried", c.value, c.shape), c.shape) for c in training.carries or ()],
        detached=graph.detached,
        model=graph.model(),
    )
