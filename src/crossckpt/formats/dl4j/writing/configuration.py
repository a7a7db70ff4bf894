"""configuration.json for DL4J 1.0.0-M2.1: a MultiLayerNetwork for a chain of layers, and else a ComputationGraph."""

from collections.abc import Iterator

from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.draft import Draft, Vertex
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
    root = shared | {
        "backpropType": "TruncatedBPTT" if segment else "Standard", "tbpttFwdLength": segment or 20,
        "tbpttBackLength": segment or 20, "inferenceWorkspaceMode": "ENABLED", "trainingWorkspaceMode": "ENABLED",
        "validateOutputLayerConfig": False,
    }  # fmt: skip
    confs = {
        vertex.name: own | {"layer": layer, "variables": _variables(vertex)}
        for vertex, layer in _layers(vertices, training)
    }
    names = [*inputs, *(vertex.name for vertex in vertices)]
    is_chain = [vertex.inputs for vertex in vertices] == [[name] for name in names[:-1]] and len(outputs) == 1
    was_graph = "vertices" in checkpoint.origin.settings.get("configuration", ())
    if is_chain and len(confs) == len(vertices) and not (checkpoint.origin.format == "dl4j" and was_graph):
        preprocessors = {str(index): each.preprocessor for index, each in enumerate(vertices) if each.preprocessor}
        return root | {"confs": list(confs.values()), "inputPreProcessors": preprocessors}
    return root | {
        "defaultConfiguration": own,
        "networkInputs": inputs,
        "networkOutputs": outputs,
        "topologicalOrder": list(range(len(names))),
        "topologicalOrderStr": names,
        "vertexInputs": {vertex.name: vertex.inputs for vertex in vertices},
        "vertices": {vertex.name: _vertex(vertex, confs.get(vertex.name)) for vertex in vertices},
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


def _vertex(vertex: Vertex, conf: Json | None) -> Json:
    if conf:
        return java.vertex("LayerVertex", layerConf=conf, preProcessor=vertex.preprocessor, outputVertex=False)
    return vertex.other or java.vertex("PreprocessorVertex", preProcessor=vertex.preprocessor)


def _layers(vertices: list[Vertex], training: Training) -> Iterator[tuple[Vertex, Json]]:
    # The vertices that a gradient must pass back through. A batch norm moves its statistics in the backward pass.
    needs_gradient: set[str] = set()
    for vertex in vertices:
        passes_back = not needs_gradient.isdisjoint(vertex.inputs) and not vertex.stops_gradient
        is_unused = bool(vertex.bindings) and not training.trains(vertex)
        is_frozen = vertex.freezing == "always" or (vertex.freezing == "unused" and is_unused)
        if passes_back or (vertex.bindings and not is_frozen):
            needs_gradient.add(vertex.name)
        if vertex.layer is None:
            continue
        named = {"layerName": vertex.name}
        layer = vertex.layer | named | (training.settings(vertex) if vertex.bindings else {})
        if vertex.kind == "SelfAttentionLayer" and vertex.bindings:
            layer["updater"] = layer.pop("iupdater")
        for wrap in vertex.wrappers:
            layer = wrap(layer) | named
        if is_frozen and passes_back:
            layer = java.layer("misc.FrozenLayerWithBackprop", underlying=layer, **named)
        elif is_frozen:
            layer = java.layer("misc.FrozenLayer", layer=layer, **named)
        yield vertex, layer
