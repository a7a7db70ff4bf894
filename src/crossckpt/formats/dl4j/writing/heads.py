"""The network's ends. DL4J keeps the loss in a last layer, sums it over a row, and divides by the rows of the batch."""

import math
from dataclasses import dataclass

from crossckpt.core import layers as core
from crossckpt.core.network import Output
from crossckpt.core.objective import Loss
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.activations import own_function
from crossckpt.formats.dl4j.writing.draft import Axes, Draft, Vertex
from crossckpt.formats.dl4j.writing.java import Json

# These take a weight for each column, and so any factor. A second name divides by the number of columns.
_WEIGHTED = {
    "squared_error": ("LossL2", "LossMSE"),
    "absolute_error": ("LossL1", "LossMAE"),
    "cross_entropy": ("LossMCXENT", None),
    "binary_cross_entropy": ("LossBinaryXENT", None),
}
_UNWEIGHTED = {
    "hinge": "LossHinge",
    "squared_hinge": "LossSquaredHinge",
    "kl_divergence": "LossKLD",
    "cosine": "LossCosineProximity",
}
_ON_CHANNELS = (core.Conv, core.ConvTranspose, core.Pool, core.Reshape)
_ALONG_CLASSES = ("cross_entropy", "kl_divergence", "cosine")
# Without a floor, a saturated float32 probability makes DL4J's score or gradient NaN.
_SOFTMAX_FLOOR, _SIGMOID_FLOOR = 1e-37, 1e-7


@dataclass(frozen=True)
class Head:
    """An output. `source` is the value that the last layer reads, to which it applies `final`."""

    output: Output
    loss: Loss | None
    source: str
    final: str
    class_axis: int | None


def heads_of(draft: Draft) -> list[Head]:
    objective = draft.checkpoint.objective
    losses = {loss.output: loss for loss in objective.losses} if objective else {}
    return [_head(draft, output, losses.get(output.name)) for output in draft.network.outputs]


def _head(draft: Draft, output: Output, loss: Loss | None) -> Head:
    node = draft.nodes[output.node]
    has_classes = loss is not None and (loss.kind in _ALONG_CLASSES or loss.weights is not None)
    classes = draft.axis(node.name, loss.class_axis) if loss and has_classes and draft.shapes[node.name] else None
    reads = loss.output_is if loss and loss.kind in ("cross_entropy", "binary_cross_entropy", "kl_divergence") else None
    source, final, changed = node.name, "", ""
    softmax_axis = draft.axis(node.name, node.layer.axis) if isinstance(node.layer, core.Softmax) else None
    if isinstance(node.layer, core.Softmax) and classes in (None, softmax_axis):
        is_log = node.layer.log
        if (reads or loss is None) if is_log else reads != "logits":
            source, final, classes = node.inputs[0], "softmax", softmax_axis
            changed = "probabilities, where the source gives their logarithms" if is_log else ""
    if not final and reads == "logits" and loss:
        final = "sigmoid" if loss.kind == "binary_cross_entropy" else "softmax"
        changed = f"the {final} of the source's output, since its loss reads probabilities"
    if changed:
        draft.notes.add("interface", output.name, f"DL4J gives {changed}")
    return Head(output, loss, source, final, classes)


def sums_over_batch(heads: list[Head]) -> bool:
    losses = [head.loss for head in heads if head.loss]
    return bool(losses) and all(loss.divide_by == "nothing" for loss in losses)


def add_head(draft: Draft, head: Head, heads: list[Head]) -> tuple[str, float]:
    """The output's vertex, and the factor that DL4J's loss lacks."""
    name, loss = head.output.name, head.loss
    axes = _output_axes(draft, head)
    if axes != draft.all_axes(head.source):
        sizes = ", ".join(str(size or "?") for size in draft.sizes(head.source, axes))
        draft.notes.add(
            "interface", name, f"DL4J's output and labels have rows of [{sizes}]; only axes of size 1 differ"
        )
    if len(axes) > 4:
        raise NotHandledError("an output with more than four axes")
    classes = head.class_axis or _feature_axis(draft, head.source)
    classes = classes if classes in axes else axes[0]
    # The scores of DL4J's loss layers are wrong unless the features come first. RnnOutputLayer takes either order.
    first = classes == axes[0] or not _becomes_output_layer(draft, head, axes)
    if first and classes != axes[0]:
        axes = (classes, *(axis for axis in axes if axis != classes))
        order = ", ".join(map(str, (0, *axes)))
        draft.notes.add("interface", name, f"DL4J's output and labels have the source's axes in the order ({order})")
    source = draft.held(head.source, axes)
    if head.final == "sigmoid":
        source = draft.layer(
            f"{name}_sigmoid", source, java.layer("ActivationLayer", activationFn=java.activation("Sigmoid"))
        )
    missing = 1.0
    if loss:
        factor = _factor(draft, loss, head.source, sums_over_batch(heads))
        function, missing = _loss_function(draft, head, loss, factor, draft.sizes(head.source, [classes])[0])
    elif any(each.loss for each in heads):
        function = _function("LossL2", [0.0] * (draft.sizes(head.source, [classes])[0] or 1))
        draft.notes.add("interface", name, "DL4J needs labels for every output, so this one has a loss of weight 0")
    else:
        function = _function("LossMCXENT" if head.final else "LossMSE")
        draft.notes.add(
            "assumed", "loss", f"a DL4J network ends in a loss, here {java.kind_of(function)}; --loss sets it"
        )
    kind, settings = [
        ("LossLayer", {}),
        ("RnnLossLayer", {"rnnDataFormat": "NCW" if first else "NWC"}),
        ("CnnLossLayer", {"format": "NCHW"}),
        ("Cnn3DLossLayer", {"dataFormat": "NCDHW"}),
    ][len(axes) - 1]
    final = java.SOFTMAX if head.final == "softmax" else java.IDENTITY
    vertex = Vertex(
        name, [source], java.base_layer(kind, lossFn=function, activationFn=final, **settings), freezing="never"
    )
    if draft.output_names:
        draft.vertices.append(vertex)
    else:
        draft.add(vertex)
    return vertex.name, missing


def _output_axes(draft: Draft, head: Head) -> Axes:
    """The source's own order, without the axes of size 1 that DL4J's layers have left out."""
    held = draft.values[head.source].axes
    axes = tuple(axis for axis in draft.all_axes(head.source) if axis in held or axis == head.class_axis)
    return axes or held[:1]


def _feature_axis(draft: Draft, name: str) -> int:
    """The axis whose size the layers fix."""
    node = draft.nodes.get(name)
    if node and isinstance(node.layer, core.Dense | core.Embedding | core.Recurrent | core.SelfAttention):
        return len(draft.shapes[name])
    if (
        node is None
        or isinstance(node.layer, _ON_CHANNELS)
        or len(draft.shapes[name]) != len(draft.shapes[node.inputs[0]])
    ):
        return 1
    before = _feature_axis(draft, node.inputs[0])
    return node.layer.axes.index(before) + 1 if isinstance(node.layer, core.Permute) else before


def _becomes_output_layer(draft: Draft, head: Head, axes: Axes) -> bool:
    """Whether a dense layer over time steps ends the network, and nothing else reads it."""
    value, node = draft.values[head.source], draft.nodes.get(head.source)
    if node and isinstance(node.layer, core.Activation) and head.final == "" and own_function(node.layer):
        node = draft.nodes.get(node.inputs[0])
    is_alone = len(draft.network.outputs) == 1
    return (
        is_alone and node is not None and isinstance(node.layer, core.Dense) and len(axes) == 2 and value.axes == axes
    )


def _factor(draft: Draft, loss: Loss, name: str, is_summed: bool) -> float:
    """The source's loss over DL4J's."""
    if loss.divide_by == "nothing" and not is_summed:
        if draft.checkpoint.run.batch_size is None:
            raise NotHandledError("a summed loss beside an averaged one, with no batch size")
        draft.notes.approximate(loss.output, "DL4J averages all losses, so this sum is exact only for full batches")
        return loss.scale * draft.checkpoint.run.batch_size
    if loss.divide_by in ("rows", "nothing"):
        return loss.scale
    classes = draft.axis(name, loss.class_axis) if loss.divide_by != "elements" else None
    counted = [axis for axis in draft.all_axes(name) if axis != classes]
    if None in draft.sizes(name, counted):
        detail = "DL4J sums the loss over the steps or cells that the source averages over, and their number is free"
        draft.notes.add("assumed", loss.output, f"{detail}. It is taken as 1; --input-shape sets it")
    elif any(draft.free_shapes[name][axis - 1] is None for axis in counted):
        draft.notes.add("interface", loss.output, "the loss has the source's scale only at the size of --input-shape")
    factor = loss.scale / math.prod(size or 1 for size in draft.sizes(name, counted))
    if loss.divide_by == "label_weights" and loss.weights:
        if len(set(loss.weights)) > 1:
            detail = "the source divides by the weights of each batch's labels; DL4J by the mean class weight"
            draft.notes.approximate(loss.output, detail)
        factor *= len(loss.weights) / (sum(loss.weights) or 1)
    return factor


def _loss_function(draft: Draft, head: Head, loss: Loss, factor: float, width: int | None) -> tuple[Json, float]:
    if loss.predicts_next or (loss.output_is == "log_probabilities" and not head.final):
        raise NotHandledError("a loss on the next step's labels, or on logarithms that no log-softmax gives")
    if loss.label_smoothing:
        detail = f"DL4J does not smooth labels: feed it (1 - s) * y + s / classes, with s = {loss.label_smoothing:g}"
        draft.notes.approximate(loss.output, detail)
    if loss.ignore_index is not None and loss.ignore_index >= 0:
        detail = (
            f"DL4J ignores no class: give the labels of class {loss.ignore_index} a mask of 0; they count in its mean"
        )
        draft.notes.approximate(loss.output, detail)
    if loss.kind in _UNWEIGHTED:
        if loss.weights or (loss.kind.endswith("hinge") and loss.margin != 1):
            raise NotHandledError(f"the {loss.kind} loss with weights or another margin")
        if loss.kind == "cosine" and loss.margin:
            draft.notes.add("interface", loss.output, "DL4J's score is minus the cosine, with no constant added")
        if loss.kind == "kl_divergence" and loss.probability_floor != 1e-5:
            draft.notes.approximate(loss.output, "DL4J's KL divergence holds labels and outputs within [1e-5, 1]")
        return _function(_UNWEIGHTED[loss.kind]), factor
    kind, averaging = _WEIGHTED[loss.kind]
    if averaging and width and math.isclose(factor * width, 1):
        kind, factor = averaging, 1.0
    weights = None
    if loss.weights or not math.isclose(factor, 1):
        if width is None:
            raise NotHandledError("a scaled loss on an output of free width")
        weights = [factor * each for each in loss.weights or [1.0] * width]
    # The core does not say how labels are fed, so a run from DL4J goes on taking class indices if it did.
    if kind == "LossMCXENT" and "LossSparseMCXENT" in str(draft.checkpoint.origin.settings.get("configuration")):
        kind = "LossSparseMCXENT"
    function = _function(kind, weights)
    if loss.kind == "cross_entropy":
        function["softmaxClipEps"] = loss.probability_floor or _SOFTMAX_FLOOR
        if loss.probability_floor and not head.final:
            draft.notes.approximate(loss.output, "without a softmax, DL4J puts no floor under the probabilities")
    elif loss.kind == "binary_cross_entropy":
        function["clipEps"] = loss.probability_floor or _SIGMOID_FLOOR
        if not loss.probability_floor:
            detail = "DL4J works from probabilities, so a logit beyond 16 in size gets less gradient"
            draft.notes.approximate(loss.output, detail)
    return function, 1.0


def _function(kind: str, weights: list[float] | None = None) -> Json:
    function = java.nd4j(f"lossfunctions.impl.{kind}")
    if weights is not None:
        function["weights"] = {"dataType": "FLOAT", "shape": [1, len(weights)], "data": weights}
    return function
