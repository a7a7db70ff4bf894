"""Where nntrainer's backward pass is not the true gradient. Outputs agree there, and further training does not."""

from collections.abc import Iterator

from crossckpt.core import layers as core
from crossckpt.core.findings import Finding, dropout_finding
from crossckpt.core.network import Node
from crossckpt.core.shapes import Shape
from crossckpt.formats.nntrainer.blueprint import Blueprint


def gradient_findings(blueprint: Blueprint) -> Iterator[Finding]:
    """The same in both directions: the other side of a conversion has the true gradient."""
    network, shapes = blueprint.network, blueprint.network.shapes()
    trained = {each.name for each in blueprint.stored if each.is_trained}
    # A wrong gradient matters only if it is passed back to something that is trained.
    after_trained: set[str] = set()
    for node in network.nodes:
        is_trained, passes_back = (
            not trained.isdisjoint(node.tensors.values()),
            not after_trained.isdisjoint(node.inputs),
        )
        if is_trained or passes_back:
            after_trained.add(node.name)
        if passes_back and (flaw := _flaw(node, shapes[node.inputs[0]], is_trained)):
            detail = f"nntrainer's gradient {flaw}, so the layers before it train differently than with the true one"
            yield Finding("approximated", node.name, detail)
        if is_trained and not passes_back and isinstance(node.layer, core.BatchNorm | core.LayerNorm):
            detail = (
                "with nothing trained before a normalization, nntrainer gets gamma's gradient wrong or fails in train()"
            )
            yield Finding("approximated", node.name, detail)
    dropouts = [node.name for node in network.nodes if isinstance(node.layer, core.Dropout) and node.layer.rate]
    if dropouts:
        yield dropout_finding(dropouts)


def _flaw(node: Node, shape: Shape, is_trained: bool) -> str | None:
    layer = node.layer
    if isinstance(layer, core.LayerNorm):
        return "leaves out a layer normalization's gamma"
    if isinstance(layer, core.Activation) and layer.kind == "swish":
        return "of swish is wrong"
    if isinstance(layer, core.Pool) and layer.kind == "average" and _miscounts_windows(layer.window, shape[1:]):
        return "of average pooling takes the padding to be the same on both sides"
    if isinstance(layer, core.Recurrent) and not is_trained:
        return f"through a frozen {layer.cell} is wrong"
    if isinstance(layer, core.BatchNorm) and not is_trained:
        return "through a frozen batch normalization is wrong after release 0.5"
    return None


def _miscounts_windows(window: core.Window, spatial: Shape) -> bool:
    even = tuple((before, before) for before, _ in window.pads(spatial) or ())
    sizes = zip(spatial, even, window.kernel, window.stride, window.output_sizes(spatial), strict=True)
    return any(((size or 0) + sum(pads) - kernel) // stride + 1 != count for size, pads, kernel, stride, count in sizes)
