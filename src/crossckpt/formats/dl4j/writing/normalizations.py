"""Normalizations."""

import math

import numpy as np

from crossckpt.core import layers as core
from crossckpt.core.network import Node
from crossckpt.core.shapes import Shape, element_count
from crossckpt.core.tensor import Array, Tensor
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.draft import Binding, Draft, Value, Vertex, bind
from crossckpt.formats.dl4j.writing.features import along_features, channel_scaling

# DL4J's own layer norm has no epsilon that shows in float32.
_NO_EPSILON = 1e-20
_WIDEST_COMPOSED_NORM = 4096


def batch_norm(draft: Draft, node: Node, layer: core.BatchNorm) -> Value:
    is_trained = any(node.tensors.get(role) in draft.checkpoint.trainable for role in ("weight", "bias"))
    is_still = layer.frozen_statistics and not is_trained
    if layer.frozen_statistics and is_trained:
        detail = "DL4J cannot train a batch norm on frozen statistics, so it normalizes by each batch and moves them"
        draft.notes.approximate(node.name, detail)
    elif layer.unbiased and layer.momentum and not is_still:
        detail = (
            "DL4J puts the biased batch variance into the running one, the source the unbiased; losses are the same"
        )
        draft.notes.approximate(node.name, detail)
    conf = java.base_layer(
        "BatchNormalization", nin=layer.channels, nout=layer.channels, eps=layer.epsilon, minibatch=True,
        decay=round(1 - layer.momentum, 15), gamma=1.0, beta=0.0, lockGammaBeta=not layer.affine,
        useLogStd=layer.variance_form == "log10_std", cnn2DFormat="NCHW", cudnnAllowFallback=True,
    )  # fmt: skip
    bindings = {
        role: Binding((name,), "statistic" if role.startswith("running") else "norm")
        for role, name in node.tensors.items()
        if role != "num_batches_tracked"
    }

    def add(source: str) -> str:
        return draft.add(
            Vertex(node.name, [source], conf, bindings=bindings, freezing="always" if is_still else "never")
        )

    source = node.inputs[0]
    axes = draft.axis_first(source, layer.axis)
    if len(axes) <= 2:
        return along_features(draft, node, layer.axis, add)
    held, shape = draft.held(source, axes), draft.sizes(source, axes)
    if len(axes) == 3:
        return Value(add(held), axes)
    normalized = add(draft.as_image(f"{node.name}_image", held, shape))
    return Value(draft.reshape(f"{node.name}_volume", normalized, (None,) * 3, shape), axes)


def layer_norm(draft: Draft, node: Node, layer: core.LayerNorm) -> Value:
    source = node.inputs[0]
    before, value = draft.vertex_named(draft.values[source].vertex), draft.values[source]
    is_own = layer.epsilon <= _NO_EPSILON and layer.affine and len(layer.shape) == 1 and draft.is_only_reader(node)
    if is_own and before and before.layer and before.kind == "DenseLayer" and not before.layer["hasBias"]:
        roles = bind(node)
        before.layer |= {"hasLayerNorm": True, "hasBias": layer.bias}
        before.bindings |= {"g": roles.pop("weight"), **roles}
        return value
    if len(layer.shape) > 1 or layer.shape[0] > _WIDEST_COMPOSED_NORM:
        raise NotHandledError(f"a layer norm over several axes, or over more than {_WIDEST_COMPOSED_NORM} features")
    value = along_features(draft, node, -1, lambda rows: _standardized(draft, node.name, rows, layer))
    if not layer.affine:
        return value
    sizes = draft.sizes(node.name, value.axes)
    return Value(_per_channel(draft, node, value.vertex, sizes, layer.shape[0]), value.axes)


def _standardized(draft: Draft, name: str, rows: str, layer: core.LayerNorm) -> str:
    """A fixed dense layer centres the features and appends sqrt(width * epsilon), which so enters their L2 norm."""
    (width,) = layer.shape

    def centring() -> Array:
        return np.vstack([np.eye(width) - 1 / width, np.zeros(width)])

    appended = Tensor.of(np.append(np.zeros(width), math.sqrt(width * layer.epsilon)))
    bindings = {
        "weight": Binding((), "weight", constant=Tensor((width + 1, width), "float64", centring)),
        "bias": Binding((), "bias", constant=appended),
    }
    draft.notes.add(
        "interface", name, "DL4J's layer norm has no epsilon, so a fixed matrix and vertices compute this one"
    )
    dense = java.base_layer("DenseLayer", nin=width, nout=width + 1, hasBias=True)
    unit = draft.other(
        f"{name}_unit", [draft.layer(f"{name}_centre", rows, dense, bindings)], "L2NormalizeVertex", eps=1e-12
    )
    own = draft.other(f"{name}_features", [unit], "SubsetVertex", **{"from": 0, "to": width - 1})
    return draft.other(f"{name}_standard", [own], "ScaleVertex", scaleFactor=math.sqrt(width))


def _per_channel(draft: Draft, node: Node, source: str, sizes: Shape, channels: int) -> str:
    """The node's weight and bias, applied along the first of these sizes."""
    image = (channels, element_count(sizes[1:]), 1)
    bindings, as_image = bind(node), draft.reshape(f"{node.name}_image", source, sizes, image)
    scaled = draft.layer(node.name, as_image, channel_scaling(channels, has_bias="bias" in bindings), bindings)
    return draft.reshape(f"{node.name}_back", scaled, image, sizes)


def local_response_norm(draft: Draft, node: Node, layer: core.LocalResponseNorm) -> Value:
    if layer.size % 2 == 0 or len(draft.shapes[node.name]) != 3:
        raise NotHandledError("local response normalization with an even size, or not over images")
    alpha = layer.alpha / layer.size if layer.averages else layer.alpha
    conf = java.layer(
        "LocalResponseNormalization", n=layer.size, k=layer.k, alpha=alpha, beta=layer.beta, dataFormat="NCHW"
    )
    return draft.made(node, draft.layer(node.name, draft.held(node.inputs[0]), conf))


def l2_normalize(draft: Draft, node: Node, layer: core.L2Normalize) -> Value:
    source = node.inputs[0]
    value, over = draft.values[source], {draft.axis(source, axis) for axis in layer.axes}
    if over and not over.issuperset(draft.long_axes(source, value.axes)):
        raise NotHandledError("L2 normalization over only some axes")
    return Value(draft.other(node.name, [value.vertex], "L2NormalizeVertex", eps=layer.epsilon), value.axes)
