"""An exported layer's graphs are files of the bundle, and the manifest's record has empty ones in their place."""

from collections.abc import Callable

from msgspec.structs import replace

from crossckpt.core.layers import Exported
from crossckpt.core.network import Network, Node

PATTERN = r"graph-[0-9]+-(training|inference)\.onnx"


def exchanged(network: Network | None, exchange: Callable[[str, bytes], bytes]) -> Network | None:
    """The network, with what `exchange` gives for each graph's file name and content."""

    def changed(number: int, node: Node) -> Node:
        if not isinstance(layer := node.layer, Exported):
            return node
        layer = replace(layer, graph=exchange(f"graph-{number}-training.onnx", layer.graph))
        if layer.inference_graph is not None:
            layer = replace(layer, inference_graph=exchange(f"graph-{number}-inference.onnx", layer.inference_graph))
        return replace(node, layer=layer)

    return network and replace(network, nodes=tuple(changed(*each) for each in enumerate(network.nodes)))
