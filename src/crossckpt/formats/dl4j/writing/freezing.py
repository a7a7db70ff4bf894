"""Which vertices go into a frozen wrapper. Both kinds run as in inference, and FrozenLayer ends the backward pass."""

from typing import Literal

from crossckpt.formats.dl4j.writing.draft import Draft
from crossckpt.formats.dl4j.writing.training import Training

Freezer = Literal["FrozenLayer", "FrozenLayerWithBackprop"]


def freezers_of(draft: Draft, outputs: list[str], training: Training, *, is_graph: bool) -> dict[str, Freezer]:
    freezers: dict[str, Freezer] = {}
    # What the backward pass must reach, or pass through. It is there that a batch norm moves its statistics.
    live: set[str] = set()
    for vertex in draft.vertices:
        passes_back = not live.isdisjoint(vertex.inputs) and not vertex.stops_gradient
        is_unused = bool(vertex.bindings) and not training.trains(vertex)
        if vertex.freezing == "always" or (vertex.freezing == "unused" and is_unused):
            freezers[vertex.name] = "FrozenLayerWithBackprop" if passes_back else "FrozenLayer"
        is_active = bool(vertex.bindings) or (is_graph and vertex.kind == "DropoutLayer")
        if passes_back or (is_active and vertex.name not in freezers):
            live.add(vertex.name)
    # A ComputationGraph throws at a vertex that gets no gradient, unless that is frozen too.
    reached = set(outputs)
    for vertex in reversed(draft.vertices if is_graph else []):
        if vertex.name not in reached:
            if vertex.name not in freezers and vertex.kind in ("BatchNormalization", "DropoutLayer"):
                draft.notes.approximate(vertex.name, "no gradient reaches it, so DL4J must run it as in inference")
            freezers[vertex.name] = "FrozenLayer"
        if freezers.get(vertex.name) != "FrozenLayer":
            reached.update(vertex.inputs)
    return freezers
