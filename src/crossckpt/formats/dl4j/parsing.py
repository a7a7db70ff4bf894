"""configuration.json to all that it determines. Reading and writing both take the flat vectors' layout from here."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from crossckpt.core.errors import MismatchError, UnsupportedError
from crossckpt.core.findings import Finding
from crossckpt.core.layout import Layout
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import Optimizer
from crossckpt.formats.dl4j import training
from crossckpt.formats.dl4j.archive import CONFIGURATION
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.losses import loss_of, scaled
from crossckpt.formats.dl4j.old_dialect import restated
from crossckpt.formats.dl4j.parts import Flow, Site
from crossckpt.formats.dl4j.quirks import overwriting_in_inference
from crossckpt.formats.dl4j.releases import Release, release_of
from crossckpt.formats.dl4j.run_settings import setting_findings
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
    findings: tuple[Finding, ...] = ()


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
    """`source` names the zip in errors. `release` is what follows the @ in --from, as kept in `origin`."""
    era, refusals = release_of(configuration, source, release), Refusals(source)
    root = restated(Conf(configuration, f"{source}: {CONFIGURATION}"), era)
    topology = topology_of(root)
    units, losses = _decode(topology, era, refusals)
    with refusals.at("the network's inputs"):
        network = build_network(topology, units)
    refusals.raise_if_any()
    mini_batch = topology.settings.get("miniBatch", bool, True)
    # Up to beta2 the updater was given the batch's summed gradient, and its result was divided.
    divides_last = era < Release.BETA3 or (era == Release.BETA3 and root.get("legacyBatchScaledL2", bool, True))
    on_sums = mini_batch and divides_last
    parameters = list(training.parameters_of(units, era, on_sums))
    losses = _fitted(losses, network, mini_batch, root, refusals)
    has_workspace = root.get("inferenceWorkspaceMode", str, "ENABLED") != "NONE"
    for unit in overwriting_in_inference(units, topology.inputs, has_workspace):
        with refusals.at(repr(unit.vertex.name)):
            raise NotHandledError("an ActivationLayer that overwrites, in inference, what a later vertex reads")
    refusals.raise_if_any()
    iteration = root.count("iterationCount", 0, least=0)
    buffers = frozenset(each.name for each in parameters if each.stored.treatment == "statistic")
    penalties, segment = training.score_penalties(parameters, on_sums), _segment_length(root, units)
    state = training.state_order(parameters, era, list(root.raw.get("vertices") or ()))
    return Parsed(
        network=network,
        objective=Objective(tuple(losses), penalties, segment) if losses else None,
        optimizer=training.optimizer_of(parameters, units, iteration, on_sums),
        buffers=buffers,
        frozen=frozenset(each.name for each in parameters if each.unit.status != "trained") - buffers,
        iteration=iteration,
        epoch=root.count("epochCount", 0, least=0),
        coefficients=[Slice(each.name, each.stored.layout) for each in parameters],
        state=[Slice(each.name, each.stored.layout, slot) for each, slot in state],
        parameters=parameters,
        units=units,
        mini_batch=mini_batch,
        findings=tuple(setting_findings(root, topology.settings, units, era, segment)),
    )


def _decode(topology: Topology, release: Release, refusals: Refusals) -> tuple[list[Unit], list[Loss]]:
    with refusals.at("the network's settings"):
        algorithm = topology.settings.get("optimizationAlgo", str, "STOCHASTIC_GRADIENT_DESCENT")
        if algorithm != "STOCHASTIC_GRADIENT_DESCENT":
            raise NotHandledError(f"the optimization algorithm {algorithm}")
        if topology.settings.has("stepFunction"):
            raise NotHandledError("a step function")
    units, losses, flows = [], {}, dict[str, Flow]()
    output_of = {vertex: output for output, vertex in topology.outputs.items()}
    read_vertices = {name for vertex in topology.vertices for name in vertex.inputs}
    for vertex in topology.vertices:
        with refusals.at(repr(vertex.name)):
            unit = decode_unit(vertex, [flows.get(name, Flow()) for name in vertex.inputs], release)
            units.append(unit)
            flows[vertex.name] = unit.flow
            training.check_settings(unit, release)
            if vertex.name in output_of and unit.flow.folded:
                raise NotHandledError("an output whose rows are time steps; RnnOutputLayer keeps them a sequence")
            if vertex.name in output_of and unit.layer and unit.layer.has("lossFn"):
                if vertex.name in read_vertices or unit.wrappers:
                    raise NotHandledError("an output layer that is wrapped, or feeds another layer")
                loss, site = loss_of(unit.layer, output_of[vertex.name]), Site(unit.layer, unit.flow, release)
                losses[loss.output] = replace(loss, class_axis=unit.flow.rank or 1) if site.channels_last else loss
    refusals.raise_if_any()
    # DL4J cannot train a network with an output that has no loss.
    return units, [losses[name] for name in topology.outputs] if len(losses) == len(topology.outputs) else []


def _segment_length(root: Conf, units: list[Unit]) -> int | None:
    kind = root.get("backpropType", str, "Standard")
    if kind not in ("Standard", "TruncatedBPTT"):
        raise root.invalid(f"expected 'backpropType' to be Standard or TruncatedBPTT, found {kind!r}")
    ends = [unit for unit in units if unit.layer and unit.layer.has("lossFn")]
    is_cut = kind == "TruncatedBPTT" and all(unit.flow.rank == 2 for unit in ends)
    return root.count("tbpttFwdLength", 20) if is_cut else None


def _fitted(losses: list[Loss], network: Network, mini_batch: bool, root: Conf, refusals: Refusals) -> list[Loss]:
    """Checks what only the shapes can tell, and gives the losses their scale."""
    try:
        shapes = network.shapes()
    except MismatchError as error:
        raise UnsupportedError(
            f"{root.place}: {error}. Broadcasting is not supported. "
            "If DL4J cannot run this network either, save it again."
        ) from None
    fitted = []
    for loss in losses:
        shape = shapes[network.node_of(loss.output).name]
        with refusals.at(repr(loss.output)):
            width = shape[loss.class_axis - 1] if loss.class_axis <= len(shape) else None
            if width is None:
                raise NotHandledError("a loss on an output of unknown width")
            if loss.weights is not None and (len(loss.weights) != width or not all(map(math.isfinite, loss.weights))):
                raise root.invalid(f"expected {width} finite loss weights, found {list(loss.weights)}")
            fitted.append(scaled(loss, width, len(shape) == 1, mini_batch))
    return fitted
