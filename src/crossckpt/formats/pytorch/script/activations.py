"""Each activation as a function and the settings that follow its input."""

from crossckpt.core.layers import Activation
from crossckpt.formats.pytorch.script.site import Helper
from crossckpt.formats.pytorch.script.text import literal

_STOCK = {
    "relu": "F.relu", "selu": "F.selu", "sigmoid": "torch.sigmoid", "tanh": "torch.tanh", "softplus": "F.softplus",
    "softsign": "F.softsign", "swish": "F.silu", "mish": "F.mish", "gelu": "F.gelu", "hard_swish": "F.hardswish",
    "leaky_relu": "F.leaky_relu", "elu": "F.elu", "clip": "F.hardtanh", "threshold": "F.threshold",
    "identity": "torch.clone",
}  # fmt: skip
_SETTING_COUNTS = {"leaky_relu": 1, "elu": 1, "scaled_swish": 1, "clip": 2, "hard_sigmoid": 2, "threshold": 2}
_WITH_KINKS = ("leaky_relu", "elu", "clip", "hard_sigmoid")


def function_and_settings(layer: Activation, helper: Helper) -> list[str]:
    kind = layer.kind
    settings = map(literal, (layer.alpha, layer.beta)[: _SETTING_COUNTS.get(kind, 0)])
    if layer.unit_slope_at_kinks and kind in _WITH_KINKS:
        return [helper(f"closed_{kind}"), *settings]
    return [_STOCK.get(kind) or helper(kind), *settings]


def activation(layer: Activation, x: str, helper: Helper) -> str:
    if layer.kind in ("identity", "gelu_tanh"):
        return x if layer.kind == "identity" else f'F.gelu({x}, approximate="tanh")'
    function, *settings = function_and_settings(layer, helper)
    return f"{function}({', '.join([x, *settings])})"
