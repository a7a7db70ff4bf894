"""Where DL4J does something other than what its configuration says. Training here follows the configuration."""

from collections.abc import Iterator, Mapping

from crossckpt.core.findings import Finding
from crossckpt.core.layers import Activation, BatchNorm
from crossckpt.core.optimizer import Regularization
from crossckpt.core.tensor import Tensor
from crossckpt.formats.dl4j.structure import Unit
from crossckpt.formats.dl4j.training import Parameter, lists_bias_last

_STILL_MOVES = "is frozen here, while DL4J goes on moving it with its regularization and leftover updater state"
_SHIFTED = "DL4J regularizes this layer's bias in place of its last weights; here the weights are regularized"
_CLIPPED = "DL4J clips the change of the running statistics along with the gradients; here only the gradients are"
_ELU = "DL4J's gradient of ELU ignores alpha; here the true gradient is used"
_SCORE = "with miniBatch off DL4J still divides a LossLayer's score by the batch size; here the sum is reported"


def quirk_findings(
    units: list[Unit], parameters: list[Parameter], slots: Mapping[str, Mapping[str, Tensor]], mini_batch: bool
) -> list[Finding]:
    layers: dict[str, dict[str, None]] = {}
    for unit, detail in [*_of_layers(units, mini_batch), *_of_parameters(parameters, slots)]:
        layers.setdefault(detail, {})[unit.vertex.name] = None
    return [Finding("approximated", ", ".join(names), detail) for detail, names in layers.items()]


def _of_layers(units: list[Unit], mini_batch: bool) -> Iterator[tuple[Unit, str]]:
    for unit in units:
        if unit.layer is None or unit.status == "frozen":
            continue
        clipped = unit.status == "trained" and unit.layer.get("gradientNormalization", str, "None") != "None"
        for layer in (part.layer for part in unit.parts):
            if isinstance(layer, BatchNorm) and clipped:
                yield unit, _CLIPPED
            if isinstance(layer, Activation) and layer.kind == "elu" and layer.alpha != 1:
                yield unit, _ELU
        if not mini_batch and unit.layer.java_class.endswith(".LossLayer"):
            yield unit, _SCORE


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
