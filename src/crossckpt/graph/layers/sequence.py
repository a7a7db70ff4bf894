"""Attention and masks."""

import math

import numpy as np

from crossckpt.core.layers import ApplyMask, LastStep, MaskOf, SelfAttention
from crossckpt.graph.layers.site import Site
from crossckpt.graph.protos import from_array

# Finite, so that a row with no key left gives no NaN.
_HIDDEN = -1e9


def self_attention(layer: SelfAttention, site: Site) -> str:
    graph = site.graph

    def project(value: str, prefix: str) -> str:
        if not layer.projects:
            return value
        product = graph.op("MatMul", value, graph.op("Transpose", site.tensors[prefix + "weight"], perm=[1, 0]))
        return graph.op("Add", product, site.tensors[prefix + "bias"]) if layer.bias else product

    def by_head(value: str, *order: int) -> str:
        return graph.op("Transpose", graph.reshape(value, 0, 0, layer.heads, layer.head_size), perm=order)

    if layer.packed and layer.projects:
        query, key, value = graph.split(project(site.x, "in_proj_"), 3, axis=2)
    else:
        query, key, value = (project(site.x, prefix) for prefix in ["query.", "key.", "value."])
    scores = graph.op("MatMul", by_head(query, 0, 2, 1, 3), by_head(key, 0, 2, 3, 1))
    scores = graph.op("Mul", scores, 1 / math.sqrt(layer.head_size))
    if layer.causal:
        scores = graph.op("Add", scores, _later_steps(site))
    if layer.masked:
        scores = graph.op("Where", graph.op("Greater", site.mask_with_axes(1, 2), 0.0), scores, _HIDDEN)
    weights = graph.op("Softmax", scores, axis=3)
    if site.training and layer.dropout:
        rows, length, _ = site.full_shape
        weights = site.dropped(weights, (rows, layer.heads, length, length), layer.dropout)
    heads = graph.op("Transpose", graph.op("MatMul", weights, by_head(value, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
    return project(graph.reshape(heads, 0, 0, layer.width), "out_proj.")


def _later_steps(site: Site) -> str:
    graph = site.graph
    length = graph.ints(site.full_shape[1]) if site.training else graph.op("Shape", site.x, start=1, end=2)
    square = graph.op("Concat", length, length, axis=0)
    hidden = graph.op("ConstantOfShape", square, value=from_array(np.full(1, _HIDDEN, np.float32)))
    return graph.op("Trilu", hidden, graph.constant(1, "int64"), upper=1)


def mask_of(layer: MaskOf, site: Site) -> str:
    graph = site.graph
    differs = graph.as_float(graph.op("Not", graph.op("Equal", site.x, layer.value)))
    return graph.op("ReduceMax", differs, axes=[2], keepdims=0)


def apply_mask(layer: ApplyMask, site: Site) -> str:
    return site.graph.op("Mul", site.x, site.mask_with_axes(2))


def last_step(layer: LastStep, site: Site) -> str:
    graph, mask = site.graph, site.mask_with_axes(2)
    real_steps_left = graph.op("CumSum", mask, graph.constant(1, "int64"), reverse=1)
    is_last = graph.op("Mul", mask, graph.as_float(graph.op("Equal", real_steps_left, 1.0)))
    return graph.op("ReduceSum", graph.op("Mul", site.x, is_last), graph.ints(1), keepdims=0)
