"""configuration.json to all that it determines. Reading and writing both take the flat vectors' layout from here."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from crossckpt.core.errors import MismatchError, UnsupportedError
from crossckpt.core.layers import Softmax
from crossckpt.core.layout import Layout
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import Optimizer
from crossckpt.formats.dl4j import training
from crossckpt.formats.dl4j.archive import CONFIGURATION
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.losses import loss_of, summed_over_batch
from crossckpt.formats.dl4j.quirks import overwriting_in_inference
from crossckpt.formats.dl4j.structure import Unit, build_network, decode_unit
from crossckpt.formats.dl4j.topology import Topology, topology_of
from crossckpt.formats.dl4j.training import Parameter


@dataclass(frozen=True)
class Slice:
    """A stretch of a flat vector: the tensor `name` itself, or one of its optimizer slots."""

    name: str
    layout: Layout
    slot: str = ""


@dataclass(frozen=True)
class Parsed:
    """`coefficients` and `state` fill coefficients.bin and updaterState.bin, in order and without gaps."""

    network: Network
    objective: Objective | None
    optimizer: Optimizer | None
    buffers: frozenset[str]
    frozen: frozenset[str]
    iteration: int
    epoch: int
    coefficients: list[Slice]
    state: list[Slice]
    parameters: list[Parameter]
    units: list[Unit]
    mini_batch: bool


class Refusals:
    """Collects all that is not handled, so that one error can name it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._places: dict[str, list[str]] = {}

    @contextlib.contextmanager
    def at(self, place: str) -> Iterator[None]:
        try:
            yield
        except NotHandledError as error:
            self._places.setdefault(str(error), []).append(place)

    def raise_if_any(self) -> None:
        if self._places:
            lines = [f"  {what}, in {', '.join(places)}" for what, places in self._places.items()]
            advice = "docs/dl4j.md in crossckpt's repository lists what is."
            raise UnsupportedError("\n".join([f"{self._source} uses what is not supported:", *lines, advice]))


def parse(configuration: dict[str, Any], source: str, release: str | None = None) -> Parsed:
    """`source` names the zip in errors. `release` is what follows the @ in --from."""
    root, refusals = Conf(configuration, f"{source}: {CONFIGURATION}"), Refusals(source)
    topology = topology_of(root)
    units, losses = _decode(root, topology, refusals)
    network = build_network(topology, units)
    mini_batch = topology.settings.get("miniBatch", bool, True)
    parameters = list(training.parameters_of(units))
    losses = _fitted(losses, network, mini_batch, root, refusals)
    has_workspace = root.get("inferenceWorkspaceMode", str, "ENABLED") != "NONE"
    for unit in overwriting_in_inference(units, topology.inputs, has_workspace):
        with refusals.at(repr(unit.vertex.name)):
            raise NotHandledError("an ActivationLayer that overwrites, in inference, what a later vertex reads")
    refusals.raise_if_any()
    iteration = root.count("iterationCount", 0, least=0)
    buffers = frozenset(each.name for each in parameters if each.stored.treatment == "statistic")
    return Parsed(
        network=network,
        objective=Objective(tuple(losses), training.score_penalties(parameters)) if losses else None,
        optimizer=training.optimizer_of(parameters, units, iteration),
        buffers=buffers,
        frozen=frozenset(each.name for each in parameters if each.unit.status != "trained") - buffers,
        iteration=iteration,
        epoch=root.count("epochCount", 0, least=0),
        coefficients=[Slice(each.name, each.stored.layout) for each in parameters],
        state=[Slice(each.name, each.stored.layout, slot) for each, slot in training.state_order(parameters)],
        parameters=parameters,
        units=units,
        mini_batch=mini_batch,
    )


def _decode(root: Conf, topology: Topology, refusals: Refusals) -> tuple[list[Unit], list[Loss]]:
    with refusals.at("the network's settings"):
        algorithm = topology.settings.get("optimizationAlgo", str, "STOCHASTIC_GRADIENT_DESCENT")
        if algorithm != "STOCHASTIC_GRADIENT_DESCENT":
            raise NotHandledError(f"the optimization algorithm {algorithm}")
        if topology.settings.has("stepFunction"):
            raise NotHandledError("a step function")
        if root.get("backpropType", str, "Standard") != "Standard":
            raise NotHandledError(f"the backprop type {root.raw['backpropType']}")
    units, losses = [], {}
    output_of = {vertex: output for output, vertex in topology.outputs.items()}
    read_vertices = {name for vertex in topology.vertices for name in vertex.inputs}
    for vertex in topology.vertices:
        with refusals.at(repr(vertex.name)):
            unit = decode_unit(vertex)
            units.append(unit)
            training.check_settings(unit)
            if vertex.name in output_of and unit.layer and unit.layer.has("lossFn"):
                if vertex.name in read_vertices:
                    raise NotHandledError("an output layer that feeds another layer")
                losses[output_of[vertex.name]] = loss_of(unit.layer, output_of[vertex.name])
    refusals.raise_if_any()
    # DL4J cannot train a network with an output that has no loss.
    return units, [losses[name] for name in topology.outputs] if len(losses) == len(topology.outputs) else []


def _fitted(losses: list[Loss], network: Network, mini_batch: bool, root: Conf, refusals: Refusals) -> list[Loss]:
    """Checks what only the shapes can tell, and gives the losses their scale."""
    try:
        shapes = network.shapes()
    except MismatchError as error:
        raise UnsupportedError(
            f"{root.place}: {error}. Broadcasting, and a preprocessor on a value that does not need it, are not "
            "supported. If DL4J cannot run this network either, save it again."
        ) from None
    for node in network.nodes:
        with refusals.at(repr(node.name)):
            if isinstance(node.layer, Softmax) and len(shapes[node.name]) != 1:
                raise NotHandledError("a softmax over images")
    fitted = []
    for loss in losses:
        shape = shapes[network.node_of(loss.output).name]
        with refusals.at(repr(loss.output)):
            if len(shape) != 1 or shape[0] is None:
                raise NotHandledError("a loss on an output that is not a vector of known width")
            if loss.weights is not None and (
                len(loss.weights) != shape[0] or not all(map(math.isfinite, loss.weights))
            ):
                raise root.invalid(f"expected {shape[0]} finite loss weights, found {list(loss.weights)}")
            fitted.append(loss if mini_batch else summed_over_batch(loss, shape[0]))
    return fitted
