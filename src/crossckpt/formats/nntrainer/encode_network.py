"""A network as the layer sections of an .ini."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from crossckpt.core import layers as core
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.network import Network, Node
from crossckpt.core.shapes import known, position, show
from crossckpt.formats.nntrainer.encode_layers import encode_layer
from crossckpt.formats.nntrainer.encode_site import Refusal, Site
from crossckpt.formats.nntrainer.outline import Outline, Placed
from crossckpt.formats.nntrainer.section import Note, as_dims, joined


def encode_network(network: Network, batches_ahead: Mapping[str, int] | None = None) -> Outline:
    """`batches_ahead` says, for each batch counter, how far it is ahead of the iteration."""
    network = _with_padding_in_convolutions(network)
    shapes, outline = fixed_shapes(network), Outline()
    nodes = network.leading_to(output.name for output in network.outputs)
    ends = [output.node for output in network.outputs]
    uses = Counter([*ends, *(name for node in nodes for name in node.inputs)])
    last_steps = {node.inputs[0] for node in nodes if _is_last_step(node, shapes) and uses[node.inputs[0]] == 1}
    placed = {}
    for each in network.inputs:
        dims = as_dims(shapes[each.name])
        values = {"type": "input", "input_shape": joined(dims, ":")}
        placed[each.name] = Placed(outline.add(each.name, values, [], Note(each.name)), dims)
        outline.inputs.append(placed[each.name].section)
    for node in nodes:
        before = [shapes[name] for name in node.inputs]
        sources = [placed[name] for name in node.inputs]
        is_end, is_last = node.name in ends, node.name in last_steps
        site = Site(outline, node, sources, before, shapes[node.name], is_end, is_last, batches_ahead or {})
        try:
            placed[node.name] = encode_layer(site)
        except Refusal as refusal:
            outline.refusals.append(f"{node.name} ({type(node.layer).__name__}): {refusal}")
            placed[node.name] = Placed(sources[0].section, as_dims(site.shape_after))
    results = [outline.reshaped(placed[name], as_dims(shapes[name])) for name in ends]
    for value in results:
        # To nntrainer, an output is a layer that nothing reads.
        is_taken = value.section in outline.read or results.count(value) > 1
        name = outline.add(f"{value.section}_output", {"type": "identity"}, [value]) if is_taken else value.section
        outline.outputs.append(name)
    return outline


def fixed_shapes(network: Network) -> dict[str, tuple[int, ...]]:
    examples = {each.name: each.example for each in network.inputs if each.example and None in each.shape}
    for each in network.inputs:
        if known(examples.get(each.name, each.shape)) is None:
            raise UnsupportedError(
                f"nntrainer needs every size fixed, and input {each.name!r} has rows of {show(each.shape)}. "
                "Pass --input-shape."
            )
    return {name: known(shape) or () for name, shape in network.shapes(examples).items()}


def _with_padding_in_convolutions(network: Network) -> Network:
    """nntrainer has no padding layer, but a convolution that reads one can do its work."""
    shapes, nodes = fixed_shapes(network), {node.name: node for node in network.nodes}
    for node in network.nodes:
        before = nodes.get(node.inputs[0])
        if isinstance(node.layer, core.Conv) and before and isinstance(before.layer, core.ZeroPad):
            pairs = zip(node.layer.window.pads(shapes[before.name][1:]) or (), before.layer.padding, strict=True)
            window = replace(
                node.layer.window, padding=tuple((own[0] + more[0], own[1] + more[1]) for own, more in pairs)
            )
            nodes[node.name] = replace(node, layer=replace(node.layer, window=window), inputs=before.inputs)
    return replace(network, nodes=tuple(nodes.values()))


def _is_last_step(node: Node, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    layer, shape = node.layer, shapes[node.inputs[0]]
    if not isinstance(layer, core.Select) or len(shape) != 2:
        return False
    return position(shape, layer.axis) == 0 and layer.index in (-1, shape[0] - 1)
