"""From DL4J's vertices to a Network, and to the list of what the flat vectors hold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from crossckpt.core import layers as core
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.shapes import Shape, ShapeError, agree
from crossckpt.formats.dl4j import layers
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.layers import Decoded, Part, Stored
from crossckpt.formats.dl4j.topology import Topology, Vertex

# "frozen" stops the gradient, "frozen_with_backprop" passes it on, and "unreached" lies wholly behind frozen layers.
Status = Literal["trained", "frozen", "frozen_with_backprop", "unreached"]

_WRAPPERS: dict[str, Status] = {"FrozenLayer": "frozen", "FrozenLayerWithBackprop": "frozen_with_backprop"}


@dataclass
class Unit:
    """A decoded vertex. `layer` is its settings without any wrapper; `tensors` is by name, in storage order."""

    vertex: Vertex
    layer: Conf | None
    status: Status
    parts: list[Part]
    stored: tuple[Stored, ...]
    tensors: dict[str, Stored] = field(default_factory=dict)


def decode_unit(vertex: Vertex) -> Unit:
    layer, status = _unwrapped(vertex)
    if vertex.other:
        decoded = layers.decode_vertex(vertex.other, len(vertex.inputs))
    elif len(vertex.inputs) > 1:
        raise NotHandledError("a layer with several inputs")
    else:
        decoded = layers.decode_layer(layer) if layer else Decoded(())
    parts = [layers.decode_preprocessor(vertex.preprocessor)] if vertex.preprocessor else []
    # Both frozen wrappers run their layer's forward pass as in inference.
    if layer and decoded.applies_dropout and status == "trained":
        parts += layers.dropout_parts(layer)
    parts += decoded.parts
    if layer and decoded.applies_activation:
        parts += layers.activation_parts(layer)
    return Unit(vertex, layer, status, parts or [Part(core.Activation("identity"))], decoded.stored)


def build_network(topology: Topology, units: list[Unit]) -> Network:
    """Also settles each unit's status and tensor names."""
    _mark_unreached(topology, units)
    names = UniqueNames([*topology.inputs, *(unit.vertex.name for unit in units)])
    last_node = {name: name for name in topology.inputs}
    after_training: set[str] = set()
    nodes = []
    for unit in units:
        vertex, parts = unit.vertex, unit.parts
        if (unit.status == "trained" and unit.stored) or after_training.intersection(vertex.inputs):
            after_training.add(vertex.name)
            parts = [*parts, Part(core.StopGradient(), "_stop")] if unit.status == "frozen" else parts
        inputs = tuple(last_node[name] for name in vertex.inputs)
        node_names = {}
        for part in parts:
            name = names.claim(vertex.name + part.suffix) if part.suffix and len(parts) > 1 else vertex.name
            nodes.append(Node.of(name, _as_run(part.layer, unit.status), *inputs))
            node_names[part.suffix], inputs = name, (name,)
        last_node[vertex.name] = inputs[0]
        unit.tensors = {f"{node_names[each.suffix]}.{each.role}": each for each in unit.stored}
    implied = _implied_shapes(nodes)
    return Network(
        tuple(Input(name, implied.get(name, (None,))) for name in topology.inputs),
        tuple(nodes),
        tuple(Output(name, last_node[vertex]) for name, vertex in topology.outputs.items()),
    )


def _unwrapped(vertex: Vertex) -> tuple[Conf | None, Status]:
    if vertex.layer_conf is None:
        return None, "frozen" if vertex.is_frozen_vertex else "trained"
    if vertex.is_frozen_vertex:
        raise NotHandledError("a layer inside a FrozenVertex")
    layer, wrappers = vertex.layer_conf.child("layer"), list[Status]()
    while (kind := layer.class_in(f"{layers.LAYER_PACKAGE}.misc")) in _WRAPPERS:
        wrappers.append(_WRAPPERS[kind])
        layer = layer.child("underlying" if layer.has("underlying") else "layer")
    if len(set(wrappers)) > 1:
        raise NotHandledError("one kind of frozen wrapper inside the other")
    return layer, wrappers[0] if wrappers else "trained"


def _mark_unreached(topology: Topology, units: list[Unit]) -> None:
    reached = set(topology.outputs.values())
    for unit in reversed(units):
        if unit.vertex.name in reached and unit.status != "frozen":
            reached.update(unit.vertex.inputs)
        elif unit.status == "trained":
            unit.status = "unreached"


def _as_run(layer: core.Layer, status: Status) -> core.Layer:
    if not isinstance(layer, core.BatchNorm) or status == "trained":
        return layer
    # DL4J moves the running statistics in the backward pass, which an unreached layer never has.
    return replace(layer, momentum=0.0) if status == "unreached" else replace(layer, frozen_statistics=True)


def _implied_shapes(nodes: list[Node]) -> dict[str, Shape]:
    """A zip stores no input shape, so work back from what the layers demand."""
    wanted: dict[str, Shape] = {}
    for node in reversed(nodes):
        shape = _shape_before(node.layer, wanted.get(node.name))
        for name in node.inputs if shape else ():
            try:
                wanted[name] = agree(wanted.get(name, shape or ()), shape or ())
            except ShapeError:
                continue  # The forward pass names the layer that does not fit.
    return wanted


def _shape_before(layer: core.Layer, after: Shape | None) -> Shape | None:
    channels, *spatial = after if after and len(after) == 3 else (after[0] if after else None, None, None)
    match layer:
        case core.Dense():
            return (layer.in_features,)
        case core.Reshape():
            return (math.prod(layer.shape),)
        case core.Flatten():
            return layer.expects or (None, None, None)
        case core.Conv():
            return (layer.in_channels, *_sizes_before(layer.window, spatial))
        case core.Pool():
            return (channels, *_sizes_before(layer.window, spatial))
        case core.GlobalPool():
            return (channels, None, None)
        case core.ZeroPad():
            return (channels, *_shifted(spatial, (-sum(pads) for pads in layer.padding)))
        case core.BatchNorm():
            return (layer.channels, *(after or ())[1:])
        case core.Concat():
            return after and (None, *after[1:])
    return after


def _sizes_before(window: core.Window, after: list[int | None]) -> Shape:
    """With a stride, several input sizes give the same output, and DL4J takes any of them."""
    sizes = [size if stride == 1 else None for size, stride in zip(after, window.stride, strict=True)]
    if window.padding == "same":
        return tuple(sizes)
    return _shifted(sizes, (extent - 1 - sum(pads) for extent, pads in zip(window.extent, window.padding, strict=True)))


def _shifted(sizes: list[int | None], changes: Iterable[int]) -> Shape:
    return tuple(
        size + change if size and size + change > 0 else None for size, change in zip(sizes, changes, strict=True)
    )
