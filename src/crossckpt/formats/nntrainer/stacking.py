"""nntrainer has one section for each level of a deep recurrent layer. This joins those that crossckpt split."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from crossckpt.core.layers import Recurrent
from crossckpt.core.network import Network, Node


def with_levels_joined(network: Network, frozen: Collection[str]) -> Network:
    uses = Counter(
        [*(each.node for each in network.outputs), *(name for each in network.nodes for name in each.inputs)]
    )
    nodes: dict[str, Node] = {}
    joined_to: dict[str, str] = {}
    for node in network.nodes:
        inputs = tuple(joined_to.get(name, name) for name in node.inputs)
        below = nodes.get(inputs[0]) if uses[node.inputs[0]] == 1 else None
        if below and (both := _joined(below, node, frozen)):
            nodes[below.name], joined_to[node.name] = both, below.name
        else:
            nodes[node.name] = replace(node, inputs=inputs)
    outputs = tuple(replace(each, node=joined_to.get(each.node, each.node)) for each in network.outputs)
    return replace(network, nodes=tuple(nodes.values()), outputs=outputs)


def _joined(below: Node, above: Node, frozen: Collection[str]) -> Node | None:
    """One layer for both, if the upper one's tensors are named as the lower one's next level."""
    lower = below.layer
    if not isinstance(lower, Recurrent) or above.layer != replace(lower, input_size=lower.output_size, depth=1):
        return None
    own, upper = below.tensors["weight_ih_l0"], above.tensors["weight_ih_l0"]
    if upper != f"{own.removesuffix('0')}{lower.depth}" or (own in frozen) != (upper in frozen):
        return None
    tensors = {role.replace("_l0", f"_l{lower.depth}"): name for role, name in above.tensors.items()}
    return Node(below.name, replace(lower, depth=lower.depth + 1), below.inputs, below.tensors | tensors)
