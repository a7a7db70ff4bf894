"""Normalizations, spelled out: the built-in kernels have no gradient, or one fixed way to keep statistics."""

import math
from collections.abc import Sequence

from crossckpt.core.errors import MismatchError
from crossckpt.core.layers import BatchNorm, L2Normalize, LayerNorm, LocalResponseNorm
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers.site import Site, TrainingPass


def batch_norm(layer: BatchNorm, site: Site) -> str:
    graph, axis = site.graph, layer.axis % site.rank

    def per_channel(vector: str) -> str:
        return graph.along(vector, axis, site.rank)

    if site.training is None or layer.frozen_statistics:
        centered = graph.op("Sub", site.x, per_channel(site.tensors["running_mean"]))
        variance = per_channel(_decode_variance(graph, layer, site.tensors[layer.variance_role]))
    else:
        mean, centered, variance = _moments(graph, site.x, [each for each in range(site.rank) if each != axis])
        _track(layer, site, site.training, graph.reshape(mean, -1), graph.reshape(variance, -1))
    normalized = _divide_by_std(graph, centered, variance, layer.epsilon)
    if not layer.affine:
        return normalized
    scaled = graph.op("Mul", normalized, per_channel(site.tensors["weight"]))
    return graph.op("Add", scaled, per_channel(site.tensors["bias"]))


def layer_norm(layer: LayerNorm, site: Site) -> str:
    _, centered, variance = _moments(site.graph, site.x, range(site.rank - len(layer.shape), site.rank))
    normalized = _divide_by_std(site.graph, centered, variance, layer.epsilon)
    return site.with_bias(site.graph.op("Mul", normalized, site.tensors["weight"])) if layer.affine else normalized


def local_response_norm(layer: LocalResponseNorm, site: Site) -> str:
    graph, others, size = site.graph, [0] * (site.rank - 2), layer.size
    squares = graph.op("Pad", graph.square(site.x), graph.ints(0, size // 2, *others, 0, (size - 1) // 2, *others))
    total = graph.fold("Add", (graph.slice(squares, 1, start, start + 1 - size or None) for start in range(size)))
    base = graph.op("Add", graph.op("Mul", total, layer.alpha / (size if layer.averages else 1)), layer.k)
    return graph.op("Div", site.x, graph.op("Pow", base, layer.beta))


def l2_normalize(layer: L2Normalize, site: Site) -> str:
    graph, axes = site.graph, sorted({axis % site.rank for axis in layer.axes or range(1, site.rank)})
    norm = graph.root(graph.op("ReduceSum", graph.square(site.x), graph.ints(*axes), keepdims=1))
    return graph.op("Div", site.x, graph.op("Where", graph.op("Less", norm, layer.epsilon), layer.epsilon, norm))


def _moments(graph: GraphBuilder, x: str, axes: Sequence[int]) -> tuple[str, str, str]:
    mean = graph.op("ReduceMean", x, axes=axes, keepdims=1)
    centered = graph.op("Sub", x, mean)
    return mean, centered, graph.op("ReduceMean", graph.square(centered), axes=axes, keepdims=1)


def _divide_by_std(graph: GraphBuilder, centered: str, variance: str, epsilon: float) -> str:
    return graph.op("Div", centered, graph.op("Sqrt", graph.op("Add", variance, epsilon)))


def _track(layer: BatchNorm, site: Site, training: TrainingPass, mean: str, variance: str) -> None:
    graph, names = site.graph, site.node.tensors

    def latest(role: str) -> str:
        # A layer that is used twice in a pass moves its statistics twice.
        return training.new_buffers.get(names[role], site.tensors[role])

    def blend(running: str, batch: str) -> str:
        return graph.op("Add", graph.op("Mul", running, 1 - layer.momentum), graph.op("Mul", batch, layer.momentum))

    if layer.unbiased:
        count = math.prod(site.full_shape) // layer.channels
        if count == 1:
            raise MismatchError(
                f"layer {site.node.name!r} (BatchNorm) expects at least 2 values for each channel, as it does in its "
                "own framework, found a batch with 1. Choose a --batch-size that leaves no batch of one row."
            )
        variance = graph.op("Mul", variance, count / (count - 1))
    new_variance = blend(_decode_variance(graph, layer, latest(layer.variance_role)), variance)
    if layer.variance_form == "log10_std":
        new_variance = graph.op("Mul", graph.op("Log", new_variance), 0.5 / math.log(10))
    training.new_buffers[names["running_mean"]] = blend(latest("running_mean"), mean)
    training.new_buffers[names[layer.variance_role]] = new_variance
    if layer.counts_batches:
        training.counters.append(names["num_batches_tracked"])


def _decode_variance(graph: GraphBuilder, layer: BatchNorm, stored: str) -> str:
    return graph.square(graph.op("Pow", 10.0, stored)) if layer.variance_form == "log10_std" else stored
