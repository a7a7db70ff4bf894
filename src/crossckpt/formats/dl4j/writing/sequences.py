"""Recurrent layers and attention."""

from crossckpt.core import layers as core
from crossckpt.core.network import Node
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.activations import note_kinks, own_function
from crossckpt.formats.dl4j.writing.draft import Binding, Draft, Value, Vertex
from crossckpt.formats.dl4j.writing.features import sequence_order
from crossckpt.formats.dl4j.writing.java import Json

_TIME, _FEATURES = 1, 2


def recurrent(draft: Draft, node: Node, layer: core.Recurrent) -> Value:
    if layer.cell == "gru":
        raise NotHandledError("a GRU")
    masking = _own_mask(draft, node) if layer.masked else None
    if masking and layer.depth > 1:
        raise NotHandledError("a mask on stacked recurrent layers")
    source = node.inputs[0]
    axes = (_FEATURES, _TIME) if draft.values[source].axes == (_FEATURES, _TIME) else (_TIME, _FEATURES)
    order, last = sequence_order(axes, _FEATURES), draft.held(source, axes)
    settings: Json = {"activationFn": _function(draft, node, layer.candidate_activation), "rnnDataFormat": order}
    if layer.cell == "lstm":
        gates = _function(draft, node, layer.gate_activation or core.Activation("sigmoid"))
        settings |= {"gateActivationFn": gates, "forgetGateBiasInit": 1.0, "helperAllowFallback": True}
    kind = "recurrent.SimpleRnn" if layer.cell == "rnn" else "GravesLSTM" if layer.peepholes else "LSTM"
    for level in range(layer.depth):
        conf = java.base_layer(kind, nin=layer.output_size if level else layer.input_size, nout=layer.hidden_size)
        name = f"{node.name}_l{level}" if layer.depth > 1 else node.name
        vertex = Vertex(name, [last], conf | settings, bindings=_bindings(node, layer, level), sequence_order=order)
        if layer.bidirectional:
            vertex.wrappers.append(
                lambda inner: java.layer("recurrent.Bidirectional", fwd=inner, bwd=inner, mode="CONCAT")
            )
        if masking:
            vertex.wrappers.append(
                lambda inner: java.layer("util.MaskZeroLayer", underlying=inner, maskingValue=masking.value)
            )
        last = draft.add(vertex)
    return Value(last, axes)


def mask_of(draft: Draft, node: Node, layer: core.MaskOf) -> Value:
    """DL4J has a mask only inside a MaskZeroLayer, which the recurrent layer that reads this one becomes."""
    readers = [each for each in draft.network.nodes if node.name in each.inputs]
    if not readers or any(each.inputs[0] == node.name for each in readers):
        raise NotHandledError("a mask that is used as data")
    return draft.made(node, node.name)


def _own_mask(draft: Draft, node: Node) -> core.MaskOf:
    mask = draft.nodes.get(node.inputs[1])
    if not (mask and isinstance(mask.layer, core.MaskOf) and mask.inputs == node.inputs[:1]):
        raise NotHandledError("a mask that does not come from the recurrent layer's own input")
    return mask.layer


def last_step(draft: Draft, node: Node, layer: core.LastStep) -> Value:
    before, vertex = draft.nodes.get(node.inputs[0]), draft.vertex_named(draft.values[node.inputs[0]].vertex)
    has_same_mask = before is not None and before.inputs[1:] == node.inputs[1:]
    if not (vertex and vertex.is_recurrent and has_same_mask and draft.is_only_reader(node)):
        raise NotHandledError("a last unmasked step that does not directly follow the masked recurrent layer")
    vertex.wrappers.append(lambda inner: java.layer("recurrent.LastTimeStep", underlying=inner))
    vertex.sequence_order = ""
    return draft.made(node, vertex.name)


def _function(draft: Draft, node: Node, activation: core.Activation) -> Json:
    function = own_function(activation)
    if function is None:
        raise NotHandledError(f"a recurrent layer with the activation {activation.kind} as set here")
    note_kinks(draft, node.name, activation)
    return function


def _bindings(node: Node, layer: core.Recurrent, level: int) -> dict[str, Binding]:
    """DL4J has one bias, which takes the sum of two."""
    bindings = {}
    for ours, theirs in zip(layer.role_suffixes(level), layer.role_suffixes(0), strict=True):
        for role in ["weight_ih", "weight_hh", *["weight_peephole"] * layer.peepholes]:
            bindings[role + theirs] = Binding((node.tensors[role + ours],), "weight")
        biases = tuple(node.tensors[role + ours] for role in ["bias_ih", "bias_hh"][: layer.biases])
        bindings["bias_ih" + theirs] = Binding(biases, "bias")
    return bindings


def self_attention(draft: Draft, node: Node, layer: core.SelfAttention) -> Value:
    lacks = {"biases": layer.bias and layer.projects, "a causal mask": layer.causal, "a mask": layer.masked}
    if missing := [what for what, has in lacks.items() if has]:
        raise NotHandledError(f"self-attention with {' and '.join(missing)}")
    if not layer.projects and layer.heads > 1:
        raise NotHandledError("self-attention with several heads and no projections")
    if layer.dropout:
        draft.notes.approximate(node.name, "DL4J does not drop attention weights")
    bindings = {role: Binding((name,), "weight") for role, name in node.tensors.items()}
    if layer.packed and layer.projects:
        for third, part in enumerate(["query", "key", "value"]):
            rows = slice(third * layer.width, (third + 1) * layer.width)
            bindings[f"{part}.weight"] = Binding((node.tensors["in_proj_weight"],), "weight", rows)
        del bindings["in_proj_weight"]
    projection = [layer.heads, layer.head_size, layer.in_features]
    shapes = {"Wq": projection, "Wk": projection, "Wv": projection, "Wo": [layer.width, layer.out_features]}
    conf = java.layer(
        "SelfAttentionLayer", nin=layer.in_features, nout=layer.out_features, nheads=layer.heads,
        headSize=layer.head_size, projectInput=layer.projects, weightInit="XAVIER",
        layerParams={"weightParams": shapes if layer.projects else {}, "biasParams": {}},
    )  # fmt: skip
    axes = (_FEATURES, _TIME)
    return Value(draft.layer(node.name, draft.held(node.inputs[0], axes), conf, bindings), axes)
