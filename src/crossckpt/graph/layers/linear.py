"""Dense and embedding layers."""

from crossckpt.core.layers import Dense, Embedding
from crossckpt.graph.layers.site import Site


def dense(layer: Dense, site: Site) -> str:
    graph = site.graph
    if site.rank == 2:
        return graph.op("Gemm", site.x, *(site.tensors[role] for role in layer.tensor_specs()), transB=1)
    return site.with_bias(graph.op("MatMul", site.x, graph.op("Transpose", site.tensors["weight"], perm=[1, 0])))


def embedding(layer: Embedding, site: Site) -> str:
    return site.graph.op("Gather", site.tensors["weight"], site.x, axis=0)
