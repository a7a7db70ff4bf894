"""What a network's values are by construction, which decides how a cross entropy must read them."""

from crossckpt.core import layers
from crossckpt.core.layers.exported import OutputKind
from crossckpt.core.network import Network

_REARRANGING = (layers.Flatten, layers.Permute, layers.Reshape, layers.Select, layers.StopGradient)


def output_kind(network: Network, output: str) -> OutputKind:
    kinds: dict[str, OutputKind] = {}
    graphs = {node.name: node.layer for node in network.nodes if isinstance(node.layer, layers.Exported)}
    for node in network.leading_to([output]):
        if isinstance(node.layer, layers.Exported):
            kinds[node.name] = node.layer.outputs[0].kind
        elif isinstance(node.layer, layers.FurtherOutput):
            kinds[node.name] = graphs[node.inputs[0]].outputs[node.layer.index].kind
        else:
            kinds[node.name] = _kind_after(node.layer, {kinds.get(name, "unbounded") for name in node.inputs})
    return kinds[network.node_of(output).name]


def _kind_after(layer: layers.Layer, inputs: set[OutputKind]) -> OutputKind:
    if isinstance(layer, layers.Softmax):
        return "log_distribution" if layer.log else "distribution"
    kind = getattr(layer, "kind", None)
    guards_against_log_of_0 = isinstance(layer, layers.Activation) and kind == "clip" and inputs == {"distribution"}
    if isinstance(layer, _REARRANGING) or kind == "identity" or guards_against_log_of_0:
        return inputs.pop()
    if kind == "average" and inputs == {"distribution"}:
        return "distribution"
    if isinstance(layer, layers.Activation) and (
        kind in ("sigmoid", "hard_sigmoid") or (kind == "clip" and layer.alpha >= 0 and layer.beta <= 1)
    ):
        return "probability"
    keeps_bounds = isinstance(layer, layers.Concat) or kind in ("average", "max", "multiply")
    return "probability" if keeps_bounds and inputs <= {"distribution", "probability"} else "unbounded"
