"""Dense and embedding layers."""

from crossckpt.core.layers import Dense, Embedding
from crossckpt.graph.layers.site import Site


def dense(layer: Dense, site: Site) -> str:
    graph = site.graph
    if site.rank == 2:
        return graph.op("Gemm", site.x, *(site.tensors[role] for role in layer.tensor_specs()), transB=1)
    return site.with_bias(graph.op("MatMul", site.x, graph.op("Transpose", site.tensors["weight"], perm=[1, 0])))


def embedding(layer: Embedding, site: Site) -> str:
    graph = site.graph
    rows = graph.op("Gather", site.tensors["weight"], site.x, axis=0)
    if site.training and layer.padding_index is not None:
        is_padding = graph.op("Equal", site.x, graph.constant(layer.padding_index, "int64"))
        still = graph.detach(rows, (*site.full_shape, layer.width))
        rows = graph.op("Where", graph.op("Unsqueeze", is_padding, graph.ints(-1)), still, rows)
    return site.with_bias(rows)
