"""DL4J's activation functions."""

import numpy as np

from crossckpt.core.layers import Activation, Layer, Softmax
from crossckpt.formats.dl4j.conf import Conf, NotHandledError

_PACKAGE = "org.nd4j.linalg.activations.impl"

_WITHOUT_SETTINGS: dict[str, tuple[Layer, ...]] = {
    "ActivationCube": (Activation("cube"),),
    "ActivationHardSigmoid": (Activation("hard_sigmoid", 0.2, 0.5, unit_slope_at_kinks=True),),
    "ActivationHardTanH": (Activation("clip", -1.0, 1.0, unit_slope_at_kinks=True),),
    "ActivationIdentity": (),
    "ActivationMish": (Activation("mish"),),
    "ActivationRationalTanh": (Activation("rational_tanh"),),
    "ActivationReLU6": (Activation("clip", 0.0, 6.0),),
    "ActivationRectifiedTanh": (Activation("tanh"), Activation("relu")),
    "ActivationSELU": (Activation("selu"),),
    "ActivationSigmoid": (Activation("sigmoid"),),
    "ActivationSoftmax": (Softmax(axis=1),),
    "ActivationSoftPlus": (Activation("softplus"),),
    "ActivationSoftSign": (Activation("softsign"),),
    "ActivationSwish": (Activation("swish"),),
    "ActivationTanH": (Activation("tanh"),),
}


def activation_layers(conf: Conf) -> tuple[Layer, ...]:
    kind = conf.class_in(_PACKAGE)
    if kind in _WITHOUT_SETTINGS:
        return _WITHOUT_SETTINGS[kind]
    if kind == "ActivationReLU":
        return _relu(conf)
    if kind == "ActivationThresholdedReLU":
        return (Activation("threshold", conf.number("theta", 1.0)),)
    if kind == "ActivationLReLU":
        return (Activation("leaky_relu", conf.number("alpha", 0.01), unit_slope_at_kinks=True),)
    if kind == "ActivationELU":
        return (Activation("elu", conf.number("alpha", 1.0)),)
    if kind == "ActivationGELU":
        return (Activation("gelu_tanh_cubed" if conf.get("precise", bool, False) else "gelu_sigmoid"),)
    raise NotHandledError(f"the activation {kind}")


def _relu(conf: Conf) -> tuple[Layer, ...]:
    if threshold := conf.number("threshold", 0.0):
        if conf.has("max") or conf.number("negativeSlope", 0.0):
            raise NotHandledError("the activation ActivationReLU with a threshold and a maximum or slope")
        # DL4J keeps a value that equals the threshold, so the step lies just below it.
        return (Activation("threshold", float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))),)
    leaky = conf.has("negativeSlope") or conf.has("threshold")
    if conf.has("max"):
        if leaky or conf.ceiling("max") <= 0:
            raise NotHandledError("the activation ActivationReLU with this maximum and slope")
        return (Activation("clip", 0.0, conf.ceiling("max")),)
    if leaky:
        return (Activation("leaky_relu", conf.number("negativeSlope", 0.0), unit_slope_at_kinks=True),)
    return (Activation("relu"),)
