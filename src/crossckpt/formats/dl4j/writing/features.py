"""Layers that work along the features: dense, embedding, softmax, PReLU and dropout."""

import math
from collections.abc import Callable

from crossckpt.core import layers as core
from crossckpt.core.network import Node
from crossckpt.core.shapes import element_count
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.draft import Axes, Draft, Value, Vertex, bind
from crossckpt.formats.dl4j.writing.java import Json
from crossckpt.formats.dl4j.writing.spatial import window_settings


def dense(draft: Draft, node: Node, layer: core.Dense) -> Value:
    source, features = node.inputs[0], draft.axis(node.inputs[0], -1)
    others = draft.long_axes(source, (axis for axis in draft.values[source].axes if axis != features))
    sizes = {"nin": layer.in_features, "nout": layer.out_features, "hasBias": layer.bias}
    if len(others) > 1:
        if len(others) > 3:
            raise NotHandledError("a dense layer over more than three further axes")
        ones, axes = (1,) * len(others), (features, *others)
        settings = window_settings(core.Window(ones, ones, ones, ((0, 0),) * len(others)))
        kind = "ConvolutionLayer" if len(others) == 2 else "Convolution3D"
        convolution = java.base_layer(kind, **sizes, **settings)
        return Value(draft.layer(node.name, draft.held(source, axes), convolution, bind(node)), axes)
    axes = (*others, features) if draft.values[source].axes[-1] == features else (features, *others)
    vertex = Vertex(node.name, [draft.held(source, axes)], java.base_layer("DenseLayer", **sizes), bindings=bind(node))
    if others:
        order = sequence_order(axes, features)
        vertex.wrappers.append(
            lambda inner: java.layer("recurrent.TimeDistributed", underlying=inner, rnnDataFormat=order)
        )
        vertex.sequence_order = order
    return Value(draft.add(vertex), axes)


def sequence_order(axes: Axes, features: int) -> str:
    """DL4J's name for the order of a sequence's axes."""
    return "NCW" if axes[0] == features else "NWC"


def embedding(draft: Draft, node: Node, layer: core.Embedding) -> Value:
    source, features = node.inputs[0], len(draft.shapes[node.name])
    steps = draft.long_axes(source, draft.values[source].axes)
    if len(steps) > 1:
        raise NotHandledError("an embedding of indices with several axes")
    if layer.padding_index is not None and node.tensors["weight"] not in draft.checkpoint.frozen:
        draft.notes.approximate(node.name, "DL4J has no padding index, so that row of the table is trained too")
    sizes = {"nin": layer.rows, "nout": layer.width, "hasBias": layer.bias}
    if not steps:
        held = draft.held(source, draft.values[source].axes[:1])
        return Value(draft.layer(node.name, held, java.base_layer("EmbeddingLayer", **sizes), bind(node)), (features,))
    length = draft.sizes(source, steps)[0] or 1
    conf = java.base_layer(
        "EmbeddingSequenceLayer", **sizes, inputLength=length, inferInputLength=True, outputFormat="NCW"
    )
    return Value(draft.layer(node.name, draft.held(source, steps), conf, bind(node)), (features, *steps))


def softmax(draft: Draft, node: Node, layer: core.Softmax) -> Value:
    if layer.log:
        raise NotHandledError("a log-softmax that does not end the network")
    conf = java.layer("ActivationLayer", activationFn=java.SOFTMAX)
    return along_features(draft, node, layer.axis, lambda source: draft.layer(node.name, source, conf))


def along_features(draft: Draft, node: Node, axis: int, add: Callable[[str], str]) -> Value:
    """Applies a layer for vectors along one axis. A sequence's steps become rows of the batch meanwhile."""
    source = node.inputs[0]
    first, *others = draft.axis_first(source, axis)
    axes = (first, *draft.long_axes(source, others))
    if len(axes) > 2:
        raise NotHandledError(f"{type(node.layer).__name__} over an image, before the end of the network")
    held = draft.held(source, axes)
    if len(axes) == 1:
        return Value(add(held), axes)
    rows = draft.preprocess(f"{node.name}_rows", held, java.preprocessor("RnnToFeedForward", rnnDataFormat="NCW"))
    back = java.preprocessor("FeedForwardToRnn", rnnDataFormat="NCW")
    return Value(draft.preprocess(f"{node.name}_steps", add(rows), back), axes)


def prelu(draft: Draft, node: Node, layer: core.PRelu) -> Value:
    """DL4J's PReLU cannot train shared slopes, so those scale the negative part as a depthwise convolution."""
    source, shape = node.inputs[0], draft.shapes[node.name]
    slopes = layer.shape or (layer.slopes, *[1] * (len(shape) - 1))
    if slopes == shape:
        conf = java.base_layer("PReLULayer", inputShape=list(slopes))
        return draft.made(node, draft.layer(node.name, draft.held(source), conf, bind(node)))
    axes = tuple(sorted(draft.all_axes(source), key=lambda axis: slopes[axis - 1] == 1))
    held, sizes, count = draft.held(source, axes), draft.sizes(source, axes), math.prod(slopes)
    relu = java.layer("ActivationLayer", activationFn=java.activation("ReLU"))
    positive = draft.layer(f"{node.name}_positive", held, relu)
    negative = draft.other(f"{node.name}_negative", [held, positive], "ElementWiseVertex", op="Subtract")
    cells = element_count(sizes)
    image = sizes if len(sizes) == 3 and sizes[0] == count else (count, cells and cells // count, 1)
    as_image = draft.reshape(f"{node.name}_image", negative, sizes, image)
    scaled = draft.layer(node.name, as_image, channel_scaling(count, has_bias=False), bind(node))
    parts = [positive, draft.reshape(f"{node.name}_back", scaled, image, sizes)]
    return Value(draft.other(f"{node.name}_sum", parts, "ElementWiseVertex", op="Add"), axes)


def channel_scaling(channels: int, *, has_bias: bool) -> Json:
    """A layer that multiplies each channel of an image by a weight. DL4J cannot train a depthwise one of 1 channel."""
    one_cell = window_settings(core.Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0))))
    if channels == 1:
        return java.base_layer("ConvolutionLayer", nin=1, nout=1, hasBias=has_bias, **one_cell)
    sizes = {"nin": channels, "nout": channels, "depthMultiplier": 1}
    return java.base_layer("DepthwiseConvolution2D", hasBias=has_bias, **sizes, **one_cell)


def dropout(draft: Draft, node: Node, layer: core.Dropout) -> Value:
    source = node.inputs[0]
    if not layer.rate:
        return draft.values[source]
    axes = draft.axis_first(source, 1) if layer.whole_channels else draft.values[source].axes
    kind = "SpatialDropout" if layer.whole_channels and len(axes) > 1 else "Dropout"
    dropping = {"@class": f"org.deeplearning4j.nn.conf.dropout.{kind}", "p": round(1 - layer.rate, 15)}
    conf = java.base_layer("DropoutLayer", idropout=dropping)
    return Value(draft.layer(node.name, draft.held(source, axes), conf), axes)
