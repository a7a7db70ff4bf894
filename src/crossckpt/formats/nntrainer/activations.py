"""nntrainer's activations, by the names that an .ini gives them."""

from typing import cast

from crossckpt.core.layers import Activation, Softmax

ACTIVATIONS: dict[str, Activation | Softmax] = {
    "tanh": Activation("tanh"),
    "sigmoid": Activation("sigmoid"),
    "relu": Activation("relu"),
    "softmax": Softmax(),
    "leaky_relu": Activation("leaky_relu", 0.01, unit_slope_at_kinks=True),
    "swish": Activation("swish"),
    "gelu": Activation("gelu"),
    "tanh_gelu": Activation("gelu_tanh"),
    "sigmoid_gelu": Activation("gelu_sigmoid"),
    "softplus": Activation("softplus"),
    "elu": Activation("elu", 1.0, unit_slope_at_kinks=True),
    "selu": Activation("selu"),
    "mish": Activation("mish"),
}
# A recurrent layer works out each slope from the activation's result, which only these allow.
IN_A_CELL = {
    "none": Activation("identity"),
    **{name: cast(Activation, ACTIVATIONS[name]) for name in ("tanh", "sigmoid", "relu", "leaky_relu")},
}


def name_of(layer: Activation) -> str | None:
    """The activation that gives the same values. Its slope exactly on a kink may differ."""
    for name, known in ACTIVATIONS.items():
        # A source may hold the slope as a float32.
        if isinstance(known, Activation) and known.kind == layer.kind and abs(known.alpha - layer.alpha) < 1e-9:
            return name
    return None
