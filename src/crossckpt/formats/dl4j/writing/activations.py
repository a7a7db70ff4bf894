"""Activations: DL4J's own where it has one, and otherwise composed of those."""

import math

from crossckpt.core.layers import Activation
from crossckpt.core.network import Node
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.draft import Draft, Value
from crossckpt.formats.dl4j.writing.java import Json

_PLAIN = {
    "identity": "Identity", "relu": "ReLU", "selu": "SELU", "sigmoid": "Sigmoid", "tanh": "TanH", "cube": "Cube",
    "softplus": "SoftPlus", "softsign": "SoftSign", "swish": "Swish", "mish": "Mish", "rational_tanh": "RationalTanh",
    "rectified_tanh": "RectifiedTanh",
}  # fmt: skip
# A composed clip rounds to the precision of its bounds, which must not swamp the values between them.
_WIDEST_CLIP = 100


def own_function(layer: Activation) -> Json | None:
    kind, settings = layer.kind, (layer.alpha, layer.beta)
    if kind in _PLAIN:
        return java.activation(_PLAIN[kind])
    if kind in ("leaky_relu", "elu"):
        return java.activation("ELU" if kind == "elu" else "LReLU", alpha=layer.alpha)
    if kind in ("gelu_sigmoid", "gelu_tanh_cubed"):
        return java.activation("GELU", precise=kind != "gelu_sigmoid")
    if kind == "clip" and settings == (-1, 1):
        return java.activation("HardTanH")
    if kind == "clip" and layer.alpha == 0 and 0 < layer.beta < math.inf:
        return java.activation("ReLU6") if layer.beta == 6 else java.activation("ReLU", max=layer.beta)
    if kind == "hard_sigmoid" and settings == (0.2, 0.5):
        return java.activation("HardSigmoid")
    if kind == "threshold" and layer.beta == 0:
        return java.activation("ThresholdedReLU", theta=layer.alpha)
    return None


def note_kinks(draft: Draft, name: str, layer: Activation) -> None:
    is_kinked = layer.kind in ("leaky_relu", "hard_sigmoid", "clip")
    takes_unit_slope = not (layer.kind == "clip" and layer.alpha == 0)
    if is_kinked and layer.unit_slope_at_kinks != takes_unit_slope:
        draft.notes.approximate(name, "for an input exactly on a kink, DL4J takes the other side's slope")


def scale_shift(draft: Draft, name: str, source: str, scale: float, shift: float = 0.0) -> str:
    if scale != 1:
        source = draft.other(f"{name}_scale" if shift else name, [source], "ScaleVertex", scaleFactor=scale)
    return draft.other(name, [source], "ShiftVertex", shiftFactor=shift) if shift else source


def activation(draft: Draft, node: Node, layer: Activation) -> Value:
    value = draft.values[node.inputs[0]]
    note_kinks(draft, node.name, layer)
    return Value(_applied(draft, node.name, value.vertex, layer), value.axes)


def _applied(draft: Draft, name: str, x: str, layer: Activation) -> str:
    def apply(source: str, inner: Activation) -> str:
        return _applied(draft, f"{name}_{inner.kind}", source, inner)

    def affine(source: str, scale: float, shift: float = 0.0) -> str:
        return scale_shift(draft, f"{name}_affine", source, scale, shift)

    def times_x(gate: str) -> str:
        return draft.other(name, [x, gate], "ElementWiseVertex", op="Product")

    alpha, beta = layer.alpha, layer.beta
    if layer.kind == "identity":
        return x
    if function := own_function(layer):
        return draft.layer(name, x, java.layer("ActivationLayer", activationFn=function))
    match layer.kind:
        case "clip" if 0 < beta - alpha <= _WIDEST_CLIP:
            middle, half = (alpha + beta) / 2, (beta - alpha) / 2
            return affine(apply(affine(x, 1 / half, -middle / half), Activation("clip", -1.0, 1.0)), half, middle)
        case "hard_sigmoid":
            return apply(affine(x, 5 * alpha, 5 * beta - 2.5), Activation("hard_sigmoid", 0.2, 0.5))
        case "hard_swish":
            return times_x(apply(x, Activation("hard_sigmoid", 1 / 6, 0.5)))
        case "scaled_swish":
            return times_x(apply(affine(x, alpha), Activation("sigmoid")))
        case "mish_log2":
            return times_x(apply(affine(apply(x, Activation("softplus")), 1 / math.log(2)), Activation("tanh")))
        case "gelu_tanh":
            cubic = affine(apply(x, Activation("cube")), 0.044715)
            inner = draft.other(f"{name}_sum", [x, cubic], "ElementWiseVertex", op="Add")
            return times_x(apply(affine(inner, 2 * math.sqrt(2 / math.pi)), Activation("sigmoid")))
        case "threshold":
            return affine(apply(affine(x, 1, -beta), Activation("threshold", alpha - beta)), 1, beta)
    raise NotHandledError("the exact GELU" if layer.kind == "gelu" else f"the activation {layer.kind} as set here")
