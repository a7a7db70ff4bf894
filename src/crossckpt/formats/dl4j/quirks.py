"""Where DL4J does something other than what its configuration says. Training here follows the configuration."""

from collections.abc import Iterator, Mapping

from crossckpt.core.findings import Finding
from crossckpt.core.layers import Activation, Dropout, MaskOf, Recurrent, Softmax
from crossckpt.core.optimizer import Regularization
from crossckpt.core.tensor import Tensor
from crossckpt.formats.dl4j.losses import loss_of
from crossckpt.formats.dl4j.structure import Unit
from crossckpt.formats.dl4j.training import Parameter, lists_bias_last

_STILL_MOVES = "is frozen here, while DL4J goes on moving it with its regularization and leftover updater state"
_SHIFTED = "DL4J regularizes this layer's bias in place of its last weights; here the weights are regularized"
_CLIPPED = "DL4J clips the change of the running statistics along with the gradients; here only the gradients are"
_ELU = "DL4J's gradient of ELU ignores alpha; here the true gradient is used"
_OVERWRITES = "in DL4J a frozen activation overwrites its input, which another layer reads too; here it does not"
_DROPS_IN_PLACE = "DL4J drops from this shared input in place, which changes its other readers' gradients; here not"
_INCONSISTENT = "DL4J's backward pass through this frozen layer does not match its forward pass; here it does"
_STALE_SCORE = "DL4J computes this LossLayer's score from an input that it has overwritten; the true loss is reported"
_MISREAD_SCORE = "DL4J computes this layer's score as if the channels were first; the true loss is reported"
_NO_GRADIENT = (
    "DL4J's backward pass of a channels-last 1-D convolution fails or mixes its axes; here it is the true one"
)
_PERMUTED_AGAIN = "DL4J permutes the gradient again where it should permute it back; here it is the true one"
_DOUBLED = "DL4J 1.0.0-M2.1 doubles the gradient of attention and of all that precedes it; here it is the true one"
_ROUGH_LRN = "DL4J's gradient of LRN takes a channel's own scale for its neighbours'; here it is the true one"
_UNMASKED = "DL4J's backward pass of an LSTM goes on through the steps that the mask hides; here it stops at them"
_DIVIDED_SCORE = "with miniBatch off DL4J still divides a LossLayer's score by the batch size; here the sum is reported"


def quirk_findings(
    units: list[Unit], parameters: list[Parameter], slots: Mapping[str, Mapping[str, Tensor]], mini_batch: bool
) -> list[Finding]:
    readers = _readers(units)
    found = [(unit, detail) for unit in units for detail in _of_layer(unit, readers, mini_batch)]
    found += _of_gradients(units)
    layers: dict[str, dict[str, None]] = {}
    for unit, detail in [*found, *_of_parameters(parameters, slots)]:
        layers.setdefault(detail, {})[unit.vertex.name] = None
    return [Finding("approximated", ", ".join(names), detail) for detail, names in layers.items()]


def overwriting_in_inference(units: list[Unit], inputs: list[str], has_workspace: bool) -> Iterator[Unit]:
    """The activation layers that change a value before another vertex has read it, and so change the outputs.

    In inference they work in place. A workspace gives each reader a copy, except of the network's own inputs.
    """
    readers = _readers(units)
    for unit in units:
        source = unit.vertex.inputs[0]
        if _activates_in_place(unit) and readers[source][-1] is not unit and (source in inputs or not has_workspace):
            yield unit


def _readers(units: list[Unit]) -> dict[str, list[Unit]]:
    readers: dict[str, list[Unit]] = {}
    for unit in units:
        for name in unit.vertex.inputs:
            readers.setdefault(name, []).append(unit)
    return readers


def _is(unit: Unit, java_class: str) -> bool:
    return unit.kind == java_class


def _activations(unit: Unit) -> list[str]:
    layers = (part.layer for part in unit.parts)
    kinds = (getattr(layer, "kind", "softmax") for layer in layers if isinstance(layer, Activation | Softmax))
    return [kind for kind in kinds if kind != "identity"]


def _activates_in_place(unit: Unit) -> bool:
    return _is(unit, "ActivationLayer") and bool(_activations(unit))


def _of_layer(unit: Unit, readers: Mapping[str, list[Unit]], mini_batch: bool) -> Iterator[str]:
    if unit.vertex.preprocessor and unit.vertex.preprocessor.java_class.endswith(".PermutePreprocessor"):
        axes = getattr(unit.parts[0].layer, "axes", ())
        if any(axes[axis - 1] != place for place, axis in enumerate(axes, 1)):
            yield _PERMUTED_AGAIN
    if unit.layer is None:
        return
    sharing, layers = readers[unit.vertex.inputs[0]], [part.layer for part in unit.parts]
    if unit.status in ("frozen", "frozen_with_backprop") and _activates_in_place(unit) and len(sharing) > 1:
        yield _OVERWRITES
    if unit.status == "frozen":
        return
    if unit.status == "frozen_with_backprop" and (
        _is(unit, "BatchNormalization")
        or (unit.layer.has("idropout") and unit.stored)
        or (_activates_in_place(unit) and _activations(unit) != ["relu"])
    ):
        yield _INCONSISTENT
    if len(sharing) > 1 and sharing[-1] is unit and any(isinstance(layer, Dropout) for layer in layers):
        yield _DROPS_IN_PLACE
    clipped = unit.status == "trained" and unit.layer.get("gradientNormalization", str, "None") != "None"
    if clipped and _is(unit, "BatchNormalization"):
        yield _CLIPPED
    functions = [layer.activation if isinstance(layer, Recurrent) else layer for layer in layers]
    if any(isinstance(each, Activation) and each.kind == "elu" and each.alpha != 1 for each in functions):
        yield _ELU
    if _is(unit, "LossLayer") and unit.layer.has("lossFn"):
        is_fused = _activations(unit) == ["softmax"] and loss_of(unit.layer, "").kind == "cross_entropy"
        if not is_fused and _activations(unit) not in ([], ["relu"]):
            yield _STALE_SCORE
    if unit.kind.endswith("LossLayer") and not mini_batch:
        yield _DIVIDED_SCORE
    if unit.kind.endswith("nnLossLayer") and {"NHWC", "NWC"} & {
        str(unit.layer.raw.get(key)) for key in ("format", "rnnDataFormat")
    }:
        yield _MISREAD_SCORE
    if unit.kind.startswith("Convolution1D") and unit.layer.get("rnnDataFormat", str, "") == "NWC":
        yield _NO_GRADIENT


def _of_gradients(units: list[Unit]) -> Iterator[tuple[Unit, str]]:
    """The layers whose gradient is wrong in DL4J, where it reaches a trained parameter."""
    after_training: set[str] = set()
    for unit in units:
        if not (unit.status == "trained" and unit.stored) and not after_training.intersection(unit.vertex.inputs):
            continue
        after_training.add(unit.vertex.name)
        if unit.status in ("frozen", "unreached"):
            continue
        if unit.kind == "SelfAttentionLayer":
            yield unit, _DOUBLED
        if unit.kind == "LocalResponseNormalization":
            yield unit, _ROUGH_LRN
        if "LSTM" in unit.kind and any(isinstance(part.layer, MaskOf) for part in unit.parts):
            yield unit, _UNMASKED


def _of_parameters(
    parameters: list[Parameter], slots: Mapping[str, Mapping[str, Tensor]]
) -> Iterator[tuple[Unit, str]]:
    shifted: dict[str, set[Regularization]] = {}
    for each in parameters:
        unit, regularization = each.unit, each.penalties.regularization
        if unit.status == "trained" and lists_bias_last(unit):
            shifted.setdefault(unit.vertex.name, set()).add(regularization)
            if len(shifted[unit.vertex.name]) > 1:
                yield unit, _SHIFTED
        elif unit.status != "trained" and (
            regularization != Regularization() or any(slot.numpy().any() for slot in slots.get(each.name, {}).values())
        ):
            yield unit, _STILL_MOVES
