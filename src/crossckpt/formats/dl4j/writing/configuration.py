"""configuration.json for DL4J 1.0.0-M2.1: a MultiLayerNetwork for a chain of layers, and else a ComputationGraph."""

from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.draft import Draft, Vertex
from crossckpt.formats.dl4j.writing.freezing import Freezer, freezers_of
from crossckpt.formats.dl4j.writing.java import Json
from crossckpt.formats.dl4j.writing.training import Training


def configuration_of(draft: Draft, outputs: list[str], training: Training, data_type: str, *, mini_batch: bool) -> Json:
    checkpoint, vertices, inputs = draft.checkpoint, draft.vertices, [each.name for each in draft.network.inputs]
    counters = {"iterationCount": checkpoint.iteration, "epochCount": checkpoint.epoch}
    shared = {"cacheMode": "NONE", "dataType": data_type, **counters}
    own = shared | {
        "maxNumLineSearchIterations": 5, "miniBatch": mini_batch, "minimize": True, "variables": [],
        "optimizationAlgo": "STOCHASTIC_GRADIENT_DESCENT", "seed": (checkpoint.run.seed or 0) % 2**63,
    }  # fmt: skip
    segment = checkpoint.objective.segment_length if checkpoint.objective else None
    if segment and any(vertex.sequence_order == "NWC" for vertex in vertices):
        detail = "DL4J cuts only [batch, features, time] into segments, so it takes one step for each whole batch"
        draft.notes.approximate("truncated BPTT", detail)
        segment = None
    root = shared | {
        "backpropType": "TruncatedBPTT" if segment else "Standard", "tbpttFwdLength": segment or 20,
        "tbpttBackLength": segment or 20, "inferenceWorkspaceMode": "ENABLED", "trainingWorkspaceMode": "ENABLED",
        "validateOutputLayerConfig": False,
    }  # fmt: skip
    names = [*inputs, *(vertex.name for vertex in vertices)]
    is_chain = [vertex.inputs for vertex in vertices] == [[name] for name in names[:-1]] and len(outputs) == 1
    was_graph = checkpoint.origin.format == "dl4j" and checkpoint.origin.settings.get("vertex_order")
    is_graph = bool(was_graph) or not is_chain or not all(vertex.layer for vertex in vertices)
    freezers = freezers_of(draft, outputs, training, is_graph=is_graph)
    confs = {
        vertex.name: own | {"layer": _layer(vertex, training, freezers), "variables": _variables(vertex)}
        for vertex in vertices
        if vertex.layer
    }
    if not is_graph:
        preprocessors = {str(index): each.preprocessor for index, each in enumerate(vertices) if each.preprocessor}
        return root | {"confs": list(confs.values()), "inputPreProcessors": preprocessors}
    return root | {
        "defaultConfiguration": own,
        "networkInputs": inputs,
        "networkOutputs": outputs,
        "topologicalOrder": list(range(len(names))),
        "topologicalOrderStr": names,
        "vertexInputs": {vertex.name: vertex.inputs for vertex in vertices},
        "vertices": {vertex.name: _vertex(vertex, confs.get(vertex.name), freezers) for vertex in vertices},
    }


def _variables(vertex: Vertex) -> list[str]:
    """DL4J lists a layer's parameters anew, but first sets a batch norm's `useLogStd` by whether "var" is listed."""
    keys = {
        "weight": "gamma",
        "bias": "beta",
        "running_mean": "mean",
        "running_var": "var",
        "running_log10_std": "log10stdev",
    }
    return [keys[role] for role in vertex.bindings] if vertex.kind == "BatchNormalization" else []


def _vertex(vertex: Vertex, conf: Json | None, freezers: dict[str, Freezer]) -> Json:
    if conf:
        return java.vertex("LayerVertex", layerConf=conf, preProcessor=vertex.preprocessor, outputVertex=False)
    plain = vertex.other or java.vertex("PreprocessorVertex", preProcessor=vertex.preprocessor)
    return java.vertex("FrozenVertex", underlying=plain) if vertex.name in freezers else plain


def _layer(vertex: Vertex, training: Training, freezers: dict[str, Freezer]) -> Json:
    assert vertex.layer
    named = {"layerName": vertex.name}
    layer = vertex.layer | named | (training.settings(vertex) if vertex.bindings else {})
    if vertex.kind == "SelfAttentionLayer" and vertex.bindings:
        layer["updater"] = layer.pop("iupdater")
    for wrap in vertex.wrappers:
        layer = wrap(layer) | named
    if freezer := freezers.get(vertex.name):
        return java.layer(f"misc.{freezer}", **{"layer" if freezer == "FrozenLayer" else "underlying": layer}, **named)
    return layer
