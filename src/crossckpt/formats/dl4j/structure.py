"""From DL4J's vertices to a Network, and to the list of what the flat vectors hold."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from crossckpt.core import layers as core
from crossckpt.core.network import Network, Output
from crossckpt.formats.dl4j.assembly import Assembly, Value
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.inputs import implied_inputs
from crossckpt.formats.dl4j.layers import decode_layer
from crossckpt.formats.dl4j.parts import LAYER_PACKAGE, Decoded, Flow, Part, Site, Stored
from crossckpt.formats.dl4j.releases import Release
from crossckpt.formats.dl4j.topology import Topology, Vertex
from crossckpt.formats.dl4j.vertices import decode_preprocessor, decode_vertex

# "frozen" stops the gradient, "frozen_with_backprop" passes it on, and "unreached" lies wholly behind frozen layers.
Status = Literal["trained", "frozen", "frozen_with_backprop", "unreached"]

_FREEZERS: dict[str, Status] = {"FrozenLayer": "frozen", "FrozenLayerWithBackprop": "frozen_with_backprop"}
_WRAPPERS = ("Bidirectional", "LastTimeStep", "MaskZeroLayer", "TimeDistributed")


@dataclass
class Unit:
    """A decoded vertex. `layer` is its settings without any wrapper; `tensors` is by name, in storage order."""

    vertex: Vertex
    layer: Conf | None
    status: Status
    parts: list[Part]
    stored: tuple[Stored, ...]
    flow: Flow
    wrappers: list[Conf]
    tensors: dict[str, Stored] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return self.layer.class_in(LAYER_PACKAGE) if self.layer else ""


def decode_unit(vertex: Vertex, flows: Sequence[Flow], release: Release) -> Unit:
    """`flows` describes the vertex's inputs."""
    layer, status, wrappers = _unwrapped(vertex)
    if len({flow.folded for flow in flows}) > 1:
        raise NotHandledError("inputs of which only some have their time steps made into rows")
    flow, parts, stored = next((each for each in flows if each.rank), flows[0]), list[Part](), tuple[Stored, ...]()

    def add(decoded: Decoded) -> None:
        nonlocal flow, stored
        parts.extend(decoded.parts)
        flow, stored = decoded.flow or flow, stored + decoded.stored

    if vertex.other:
        add(decode_vertex(Site(vertex.other, flow, release), len(flows)))
    elif len(flows) > 1:
        raise NotHandledError("a layer with several inputs")
    if vertex.preprocessor:
        width = layer.count("nin") if layer and layer.raw.get("nin") else None
        add(decode_preprocessor(Site(vertex.preprocessor, flow, release), width))
    if layer:
        add(decode_layer(Site(layer, flow, release, drops=status == "trained"), wrappers))
    return Unit(vertex, layer, status, parts or [Part(core.Activation("identity"))], stored, flow, wrappers)


def build_network(topology: Topology, units: list[Unit]) -> Network:
    """Also settles each unit's status and tensor names."""
    _mark_unreached(topology, units)
    assembly = Assembly(topology.inputs, [unit.vertex.name for unit in units])
    values = {name: Value(name) for name in topology.inputs}
    after_training: set[str] = set()
    for unit in units:
        vertex, parts = unit.vertex, unit.parts
        if (unit.status == "trained" and unit.stored) or after_training.intersection(vertex.inputs):
            after_training.add(vertex.name)
            parts = [*parts, Part(core.StopGradient(), "_stop")] if unit.status == "frozen" else parts
        inputs, is_output = [values[name] for name in vertex.inputs], vertex.name in topology.outputs.values()
        parts = [_as_run(part, unit.status) for part in parts]
        values[vertex.name], node_names = assembly.add(vertex.name, parts, inputs, is_output)
        unit.tensors = {f"{node_names[each.suffix]}.{each.role}": each for each in unit.stored}
    outputs = tuple(Output(name, values[vertex].node) for name, vertex in topology.outputs.items())
    return Network(implied_inputs(topology.inputs, assembly.nodes, assembly.ranks), tuple(assembly.nodes), outputs)


def _unwrapped(vertex: Vertex) -> tuple[Conf | None, Status, list[Conf]]:
    if vertex.layer_conf is None:
        return None, "frozen" if vertex.is_frozen_vertex else "trained", []
    if vertex.is_frozen_vertex:
        raise NotHandledError("a layer inside a FrozenVertex")
    layer, freezers, wrappers = vertex.layer_conf.child("layer"), set[Status](), list[Conf]()
    while (kind := layer.class_in(LAYER_PACKAGE)) in (*_FREEZERS, *_WRAPPERS):
        if kind in _FREEZERS:
            freezers.add(_FREEZERS[kind])
        else:
            wrappers.append(layer)
        layer = layer.child(next((key for key in ("fwd", "underlying") if layer.has(key)), "layer"))
    if len(freezers) > 1:
        raise NotHandledError("one kind of frozen wrapper inside the other")
    return layer, freezers.pop() if freezers else "trained", wrappers


def _mark_unreached(topology: Topology, units: list[Unit]) -> None:
    reached = set(topology.outputs.values())
    for unit in reversed(units):
        if unit.vertex.name in reached and unit.status != "frozen":
            reached.update(unit.vertex.inputs)
        elif unit.status == "trained":
            unit.status = "unreached"


def _as_run(part: Part, status: Status) -> Part:
    layer = part.layer
    if not isinstance(layer, core.BatchNorm) or status == "trained":
        return part
    # DL4J moves the running statistics in the backward pass, which an unreached layer never has.
    layer = replace(layer, momentum=0.0) if status == "unreached" else replace(layer, frozen_statistics=True)
    return dataclasses.replace(part, layer=layer)
