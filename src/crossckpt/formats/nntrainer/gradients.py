"""Where nntrainer's backward pass is not the true gradient. Outputs agree there, and further training does not.

The findings are the same in both directions, since the other side of a conversion has the true gradient. A release of
None means that it is not known, and so may be any.
"""

from collections.abc import Iterator, Mapping

from crossckpt.core import layers as core
from crossckpt.core.findings import Finding, dropout_findings
from crossckpt.core.network import Node
from crossckpt.core.shapes import Shape
from crossckpt.formats.nntrainer.blueprint import Blueprint
from crossckpt.formats.nntrainer.ini import Ini
from crossckpt.formats.nntrainer.releases import V0_6, Release

_WRONG_SLOPE = ("elu", "selu", "softplus", "mish", "gelu_tanh", "gelu_sigmoid")
_CONSEQUENCE = "so the layers before it train differently than with the true gradient"


def gradient_findings(ini: Ini, blueprint: Blueprint, release: Release | None) -> Iterator[Finding]:
    network, trained = blueprint.network, _trained_nodes(blueprint)
    shapes, passing_back = network.shapes(), _passing_back(blueprint)
    for node in network.nodes:
        if node.name in passing_back and (flaw := _flaw(node, shapes[node.inputs[0]], node.name in trained)):
            yield Finding("approximated", node.name, f"nntrainer's gradient {flaw}, {_CONSEQUENCE}")
        if node.name in trained - passing_back and isinstance(node.layer, core.BatchNorm | core.LayerNorm):
            detail = "with nothing trained before it, nntrainer gets its gamma's gradient wrong or fails in train()"
            yield Finding("approximated", node.name, detail)
    if ini.model.flag("memory_optimization", True):
        for name, who in overwritten(blueprint, release).items():
            detail = f"unless memory_optimization = false, {who} overwrites a value that its gradient needs"
            yield Finding("approximated", name, f"{detail}, {_CONSEQUENCE}")
    yield from _section_findings(ini, blueprint, passing_back)
    yield from dropout_findings(network.nodes)


def _section_findings(ini: Ini, blueprint: Blueprint, passing_back: set[str]) -> Iterator[Finding]:
    nodes = {node.name: node for node in blueprint.network.nodes}
    for section in ini.layers:
        name = section.note.name or section.name
        if "shared_from" in section.values and section.type != "fully_connected" and section.flag("trainable", True):
            detail = f"nntrainer may not sum the gradients of a shared {section.type} over the layers that use it"
            yield Finding("approximated", name, detail)
        if name not in passing_back:
            continue
        if section.type == "slice":
            yield Finding("approximated", name, f"nntrainer's gradient is not zero outside the slice, {_CONSEQUENCE}")
        in_place = section.flag("inplace", section.type in ("add", "subtract"))
        before = (nodes[each].layer for each in nodes[name].inputs if each in nodes)
        if in_place and any(isinstance(layer, core.Activation | core.Softmax) for layer in before):
            detail = "unless inplace = false, nntrainer overwrites a value that an activation's gradient needs"
            yield Finding("approximated", name, f"{detail}, {_CONSEQUENCE}")


def overwritten(blueprint: Blueprint, release: Release | None) -> dict[str, str]:
    """The layers whose gradient is wrong only because nntrainer computes in place, each with the releases that do."""
    nodes = {node.name: node for node in blueprint.network.nodes}
    trained, passing_back = _trained_nodes(blueprint), _passing_back(blueprint)
    names = [name for name, node in nodes.items() if _is_activation(node, "gelu")]
    names += [name for name, node in nodes.items() if isinstance(node.layer, core.BatchNorm) and name not in trained]
    for node in nodes.values():
        before = _before_rearranging(node, nodes)
        works_in_place = isinstance(node.layer, core.Activation | core.Softmax | core.BatchNorm)
        if works_in_place and before and isinstance(before.layer, core.Activation | core.Softmax):
            names.append(before.name)
    found = dict.fromkeys(names if release in (None, V0_6) else [], "nntrainer 0.6 (not 0.5)")
    found |= {name: "nntrainer" for name, node in nodes.items() if _is_activation(node, "swish")}
    return {name: who for name, who in found.items() if name in passing_back}


def _trained_nodes(blueprint: Blueprint) -> set[str]:
    tensors = {each.name for each in blueprint.stored if each.is_trained}
    return {node.name for node in blueprint.network.nodes if not tensors.isdisjoint(node.tensors.values())}


def _passing_back(blueprint: Blueprint) -> set[str]:
    """A wrong gradient matters only where it is passed back to something that is trained."""
    trained, passing_back = _trained_nodes(blueprint), set[str]()
    for node in blueprint.network.nodes:
        if any(name in trained or name in passing_back for name in node.inputs):
            passing_back.add(node.name)
    return passing_back


def _is_activation(node: Node, kind: str) -> bool:
    return isinstance(node.layer, core.Activation) and node.layer.kind == kind


def _before_rearranging(node: Node, nodes: Mapping[str, Node]) -> Node | None:
    before = nodes.get(node.inputs[0])
    while before and isinstance(before.layer, core.Flatten | core.Reshape):
        before = nodes.get(before.inputs[0])
    return before


def _flaw(node: Node, shape: Shape, is_trained: bool) -> str | None:
    layer = node.layer
    if isinstance(layer, core.LayerNorm):
        return "leaves out a layer normalization's gamma"
    if isinstance(layer, core.Activation) and layer.kind in _WRONG_SLOPE:
        return f"of {layer.kind} is wrong"
    if isinstance(layer, core.Pool) and layer.kind == "average" and _miscounts_windows(layer.window, shape[1:]):
        return "of average pooling takes the padding to be the same on both sides"
    if isinstance(layer, core.Recurrent) and not is_trained:
        return f"through a frozen {layer.cell} is wrong"
    return None


def _miscounts_windows(window: core.Window, spatial: Shape) -> bool:
    even = tuple((before, before) for before, _ in window.pads(spatial) or ())
    sizes = zip(spatial, even, window.kernel, window.stride, window.output_sizes(spatial), strict=True)
    return any(((size or 0) + sum(pads) - kernel) // stride + 1 != count for size, pads, kernel, stride, count in sizes)
