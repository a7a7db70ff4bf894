"""Other spellings of the same arithmetic, where a device's kernel is slow or missing. All shapes are concrete."""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from crossckpt.engine import Device
from crossckpt.graph.builder import GraphBuilder

# With fewer values, further operators cost more than they save.
_LEAST_WORTHWHILE = 1024


class _Site:
    """A graph that is being rewritten. New nodes go to `new`."""

    def __init__(self, model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]], outside: Iterable[str]) -> None:
        graph = model.graph
        self.shapes = shapes
        self.maker = {name: node for node in graph.node for name in node.output}
        read = (name for node in graph.node for name in node.input)
        self.readers = collections.Counter([*read, *(each.name for each in graph.output), *outside])
        self.new = GraphBuilder([*self.maker, *self.readers, *(node.name for node in graph.node)])
        self.new.scope = "rewritten"


# Gives the value that stands for the node's first output, or None to keep the node.
_Rule = Callable[[NodeProto, _Site], str | None]


def shapes_in(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    types = {each.name: each.type.tensor_type for each in (*model.graph.input, *model.graph.value_info)}
    shapes = {
        name: tuple(n.dim_value for n in each.shape.dim) for name, each in types.items() if each.HasField("shape")
    }
    return {name: shape for name, shape in shapes.items() if all(shape)}


def rewrite_forward(model: onnx.ModelProto, device: Device, read_elsewhere: Collection[str]) -> None:
    """Before the backward pass is derived. The model has its shapes, and is left without them."""
    _rewrite(model, _Site(model, shapes_in(model), read_elsewhere), _FORWARD[device])
    del model.graph.value_info[:]
    prune(model, read_elsewhere)


def rewrite_backward(model: onnx.ModelProto, device: Device, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """`shapes` has those of the forward pass."""
    _rewrite(model, _Site(model, shapes, ()), _BACKWARD[device])


def prune(model: onnx.ModelProto, read_elsewhere: Iterable[str] = ()) -> None:
    """Drops the nodes that lead to no output, which onnxruntime would run all the same."""
    nodes, needed = list(model.graph.node), set[int]()
    maker = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    wanted = [*read_elsewhere, *(each.name for each in model.graph.output)]
    while wanted:
        if (index := maker.get(wanted.pop())) is not None and index not in needed:
            needed.add(index)
            wanted += nodes[index].input
    del model.graph.node[:]
    model.graph.node.extend(nodes[index] for index in sorted(needed))


def _rewrite(model: onnx.ModelProto, site: _Site, rules: Mapping[str, _Rule]) -> None:
    nodes = site.new.graph.node
    for node in model.graph.node:
        if node.op_type in rules and (value := rules[node.op_type](node, site)):
            nodes.append(helper.make_node("Identity", [value], node.output[:1]))
        else:
            nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _pool_before_relu(node: NodeProto, site: _Site) -> str | None:
    """The two commute, and the Relu then has fewer values."""
    relu = site.maker.get(node.input[0])
    if not (relu and relu.op_type == "Relu" and site.readers[node.input[0]] == len(node.output) == 1):
        return None
    return site.new.op("Relu", site.new.op("MaxPool", relu.input[0], **_attributes(node)))


def _relu_gradient_as_product(node: NodeProto, site: _Site) -> str | None:
    """The kernel has a branch for each value, and mispredicts half of them.

    A product would not hide an infinite gradient, as from a root of 0. But a linear layer passes one on only in a step
    that is lost anyway.
    """
    gradient, output = node.input
    source = site.maker.get(gradient)
    while source and source.op_type in ("Reshape", "Identity"):
        source = site.maker.get(source.input[0])
    is_large = math.prod(site.shapes.get(output, ())) >= _LEAST_WORTHWHILE
    if not (is_large and source and source.op_type in ("Gemm", "ConvGrad")):
        return None
    return site.new.op("Mul", gradient, site.new.as_float(site.new.op("Greater", output, 0.0)))


def _transpose_once(node: NodeProto, site: _Site) -> str | None:
    """For a weight's gradient, the kernel would transpose its first factor again for every few hundred columns."""
    graph, settings, shape = site.new, _attributes(node), site.shapes.get(node.input[1])
    if not (settings.get("transA") and not settings.get("transB") and shape and shape[1] >= _LEAST_WORTHWHILE):
        return None
    # With two axes, onnxruntime would fuse the Transpose back in.
    turned = graph.op("Transpose", graph.reshape(node.input[0], 1, shape[0], -1), perm=[0, 2, 1])
    return graph.op("Gemm", graph.reshape(turned, -1, shape[0]), *node.input[1:], **settings | {"transA": 0})


def _average_as_convolution(node: NodeProto, site: _Site) -> str | None:
    """CUDA has no AveragePoolGrad."""
    graph, settings, shape = site.new, _attributes(node), site.shapes.get(node.input[0])
    if shape is None or settings.get("ceil_mode") or any(settings.get("pads", ())):
        return None
    kernel, window = settings["kernel_shape"], {key: settings[key] for key in ("strides", "pads") if key in settings}
    planes = graph.reshape(node.input[0], shape[0] * shape[1], 1, *shape[2:])
    weights = graph.constant(np.full((1, 1, *kernel), 1 / math.prod(kernel)))
    return graph.reshape(
        graph.op("Conv", planes, weights, kernel_shape=kernel, **window), *shape[:2], *[0] * len(kernel)
    )


def _maximum_gradient_as_scatter(node: NodeProto, site: _Site) -> str | None:
    """CUDA has no MaxPoolGrad. The indices count through the whole input."""
    graph, (gradient, indices) = site.new, node.input
    if (shape := site.shapes.get(site.maker[indices].input[0])) is None:
        return None
    zero = numpy_helper.from_array(np.zeros(1, np.float32))
    zeros = graph.op("ConstantOfShape", graph.ints(math.prod(shape)), value=zero)
    flat = (graph.reshape(each, -1) for each in (indices, gradient))
    return graph.reshape(graph.op("ScatterElements", zeros, *flat, reduction="add"), *shape)


_FORWARD: dict[Device, dict[str, _Rule]] = {
    "cpu": {"MaxPool": _pool_before_relu},
    "cuda": {"MaxPool": _pool_before_relu, "AveragePool": _average_as_convolution},
}
_BACKWARD: dict[Device, dict[str, _Rule]] = {
    "cpu": {"ReluGrad": _relu_gradient_as_product, "Gemm": _transpose_once},
    "cuda": {"MaxPoolGrad": _maximum_gradient_as_scatter},
}
