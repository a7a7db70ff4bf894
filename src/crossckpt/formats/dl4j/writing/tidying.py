"""Joins vertices into the layers that a DL4J user would write, and keeps DL4J from overwriting shared values."""

from collections import Counter

from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.draft import Draft, Vertex

_ACTIVATING = ("DenseLayer", "ConvolutionLayer", "Convolution3D", "DepthwiseConvolution2D", "EmbeddingLayer")
_IN_PLACE = ("ActivationLayer", "DropoutLayer", "PReLULayer")


def tidy(draft: Draft, outputs: list[str]) -> list[str]:
    """Rewrites `draft.vertices`, and gives the names that the outputs then have."""
    readers = Counter([*outputs, *(name for vertex in draft.vertices for name in vertex.inputs)])
    pending, draft.vertices = draft.vertices, []
    kept: dict[str, Vertex] = {}
    for vertex in pending:
        own_name, source = vertex.name, vertex.inputs[0]
        is_shared = readers[source] > 1
        before = None if is_shared else kept.get(source)
        vertex.inputs = [kept[name].name if name in kept else name for name in vertex.inputs]
        if before and _absorbs(before, vertex, draft):
            kept[own_name] = before
            continue
        if before and vertex.layer and not before.kind:
            vertex.preprocessor, vertex.inputs = before.preprocessor, before.inputs
            draft.vertices.remove(before)
            is_shared = before.reads_shared
        elif vertex.kind == "LastTimeStepVertex" and vertex.sequence_order == "NWC":
            vertex.inputs = [draft.swap(f"{own_name}_swap", vertex.inputs[0], 2, 1, 2)]
        elif not vertex.kind and before and not before.kind:
            is_shared = before.reads_shared
        vertex.reads_shared = is_shared
        if is_shared and vertex.kind in _IN_PLACE:
            vertex.inputs = [draft.other(f"{own_name}_copy", vertex.inputs, "ScaleVertex", scaleFactor=1.0)]
        if len(set(vertex.inputs)) < len(vertex.inputs):
            _separate(draft, vertex)
        draft.vertices.append(vertex)
        kept[own_name] = vertex
    return [kept[name].name for name in outputs]


def _separate(draft: Draft, vertex: Vertex) -> None:
    """DL4J wires a vertex to each of its sources only once."""
    for index, name in enumerate(vertex.inputs):
        if name in vertex.inputs[:index]:
            vertex.inputs[index] = draft.other(f"{vertex.name}_copy", [name], "ScaleVertex", scaleFactor=1.0)


def _absorbs(before: Vertex, vertex: Vertex, draft: Draft) -> bool:
    """Makes `before` do the work of its only reader, if it can."""
    if before.layer is None:
        return False
    is_linear = before.layer.get("activationFn") == java.IDENTITY
    if vertex.kind == "LastTimeStepVertex" and before.is_recurrent and before.sequence_order == vertex.sequence_order:
        before.wrappers.append(lambda inner: java.layer("recurrent.LastTimeStep", underlying=inner))
        before.sequence_order = ""
        return True
    if vertex.layer is None or vertex.stops_gradient:
        return False
    function = vertex.layer.get("activationFn")
    if vertex.kind == "ActivationLayer" and before.kind in _ACTIVATING and is_linear:
        before.layer["activationFn"] = function
        return True
    if vertex.kind not in ("LossLayer", "RnnLossLayer") or before.kind != "DenseLayer" or "g" in before.bindings:
        return False
    is_aligned = before.sequence_order == vertex.layer.get("rnnDataFormat", "")
    keeps_name = not draft.output_names or before.name.rpartition("_")[0] == vertex.name
    if not (is_aligned and keeps_name and (is_linear or function == java.IDENTITY)):
        return False
    if draft.output_names:
        before.name = vertex.name
    settings = {"lossFn": vertex.layer["lossFn"]} | ({"activationFn": function} if is_linear else {})
    if before.sequence_order:
        settings["rnnDataFormat"] = before.sequence_order
    before.layer |= java.layer("RnnOutputLayer" if before.sequence_order else "OutputLayer", **settings)
    before.wrappers, before.freezing = [], "never"
    return True
