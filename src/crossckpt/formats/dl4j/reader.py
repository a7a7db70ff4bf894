"""DL4J zip to Checkpoint."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import msgspec

from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.errors import Mismatch, MismatchError, UnreadableError, UnsupportedError
from crossckpt.core.exchange import Hints
from crossckpt.core.files import zip_names
from crossckpt.core.findings import Finding, dropout_findings
from crossckpt.core.layers import Softmax
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.tensor import Tensor
from crossckpt.formats.dl4j import training
from crossckpt.formats.dl4j.archive import (
    COEFFICIENTS,
    CONFIGURATION,
    CURE,
    NORMALIZER,
    UPDATER_STATE,
    Archive,
    FlatVector,
    folder_in,
)
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.dialects import OLDEST_SUPPORTED, older_release
from crossckpt.formats.dl4j.losses import loss_of, summed_over_batch
from crossckpt.formats.dl4j.normalizers import read_normalizer
from crossckpt.formats.dl4j.quirks import overwriting_in_inference, quirk_findings
from crossckpt.formats.dl4j.structure import Unit, build_network, decode_unit
from crossckpt.formats.dl4j.topology import Topology, topology_of
from crossckpt.formats.dl4j.training import Parameter

_UNDERSTOOD_ENTRIES = (CONFIGURATION, COEFFICIENTS, UPDATER_STATE, NORMALIZER, "noParams.marker")


class _Refusals:
    """Collects all that is not handled, so that one error can name it."""

    def __init__(self, path: Path) -> None:
        self._path = path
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
            raise UnsupportedError("\n".join([f"{self._path} uses what is not supported:", *lines, advice]))


def recognizes(path: Path) -> bool:
    return path.is_file() and folder_in(zip_names(path)) is not None


def read(path: Path, hints: Hints) -> Checkpoint:
    archive, refusals = Archive(path), _Refusals(path)
    root = _configuration(archive)
    topology = topology_of(root)
    units, losses = _decode(root, topology, refusals)
    network = build_network(topology, units)
    mini_batch = topology.settings.get("miniBatch", bool, True)
    parameters = list(training.parameters_of(units))
    tensors = _read_tensors(archive, parameters)
    losses = _fitted(losses, network, mini_batch, root, refusals)
    has_workspace = root.get("inferenceWorkspaceMode", str, "ENABLED") != "NONE"
    for unit in overwriting_in_inference(units, topology.inputs, has_workspace):
        with refusals.at(repr(unit.vertex.name)):
            raise NotHandledError("an ActivationLayer that overwrites, in inference, what a later vertex reads")
    normalizer = {}
    if NORMALIZER in archive.entries:
        with refusals.at(NORMALIZER):
            normalizer = read_normalizer(archive, network)
    refusals.raise_if_any()

    slots, findings = _read_slots(archive, parameters)
    findings += quirk_findings(units, parameters, slots, mini_batch)
    findings += dropout_findings(network.nodes)
    for entry in archive.entries:
        if entry not in _UNDERSTOOD_ENTRIES and not entry.startswith(("__MACOSX/", ".")):
            findings.append(Finding("dropped", entry, "this entry is not read; Java-serialized objects never are"))
    iteration = root.count("iterationCount", 0, least=0)
    buffers = frozenset(each.name for each in parameters if each.stored.treatment == "statistic")
    return Checkpoint(
        tensors=tensors,
        buffers=buffers,
        frozen=frozenset(each.name for each in parameters if each.unit.status != "trained") - buffers,
        network=network,
        objective=Objective(tuple(losses), training.score_penalties(parameters)) if losses else None,
        optimizer=training.optimizer_of(parameters, units, iteration),
        slots=slots,
        normalizer=normalizer,
        iteration=iteration,
        epoch=root.count("epochCount", 0, least=0),
        origin=Origin("dl4j", {"configuration": root.raw, "vertex_order": list(root.raw.get("vertices") or ())}),
        findings=tuple(findings),
    )


def _configuration(archive: Archive) -> Conf:
    place, text = f"{archive.path}: {CONFIGURATION}", archive.content(CONFIGURATION)
    try:
        decoded = text.decode("utf-8-sig")
    except UnicodeDecodeError:
        decoded = text.decode("latin-1")  # Java writes in the platform's charset. Only layer names can be affected.
    try:
        raw = msgspec.json.decode(decoded)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UnreadableError(f"{place}: expected JSON, found something else ({error}). {CURE}") from error
    if not isinstance(raw, dict) or not {"confs", "vertices"} & set(raw):
        raise UnreadableError(f"{place}: expected a MultiLayerNetwork or a ComputationGraph, found other JSON. {CURE}")
    root = Conf(raw, place)
    if release := older_release(root, text):
        raise UnsupportedError(
            f"{archive.path}: expected DL4J version {OLDEST_SUPPORTED} or later, found version {release}. "
            "Restore and save it in a newer DL4J; it then trains as that release would."
        )
    return root


def _decode(root: Conf, topology: Topology, refusals: _Refusals) -> tuple[list[Unit], list[Loss]]:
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


def _fitted(losses: list[Loss], network: Network, mini_batch: bool, root: Conf, refusals: _Refusals) -> list[Loss]:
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


def _read_tensors(archive: Archive, parameters: list[Parameter]) -> dict[str, Tensor]:
    if not parameters:
        return {}
    vector = _vector(archive, COEFFICIENTS, sum(each.stored.layout.size for each in parameters))
    tensors, offset = {}, 0
    for each in parameters:
        layout = each.stored.layout
        tensors[each.name] = layout.decode(vector.slice(offset, layout.size))
        offset += layout.size
    return tensors


def _read_slots(archive: Archive, parameters: list[Parameter]) -> tuple[dict[str, dict[str, Tensor]], list[Finding]]:
    offsets, length = training.slot_offsets(parameters)
    if not length:
        return {}, []
    if UPDATER_STATE not in archive.entries:
        detail = (
            "the zip was saved without it, so it starts at zero with the iteration count kept, as in DL4J; "
            "--fresh-optimizer restarts the count too"
        )
        return {}, [Finding("assumed", "optimizer state", detail)]
    vector = _vector(archive, UPDATER_STATE, length)
    layouts = {each.name: each.stored.layout for each in parameters}
    return {
        name: {slot: layouts[name].decode(vector.slice(start, layouts[name].size)) for slot, start in starts.items()}
        for name, starts in offsets.items()
    }, []


def _vector(archive: Archive, entry: str, length: int) -> FlatVector:
    vector = FlatVector(archive, entry)
    if vector.length != length:
        raise MismatchError(
            f"{archive.path}: {CONFIGURATION} describes {length} values, and {entry} holds {vector.length}. "
            "They come from different networks; save the model again from DL4J.",
            [Mismatch("size", entry, length, vector.length)],
        )
    return vector
