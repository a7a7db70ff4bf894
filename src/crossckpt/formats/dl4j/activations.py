"""DL4J's activation functions."""

from crossckpt.core.layers import Activation, Layer, Softmax
from crossckpt.formats.dl4j.conf import Conf, NotHandledError

_PACKAGE = "org.nd4j.linalg.activations.impl"

_WITHOUT_SETTINGS: dict[str, tuple[Layer, ...]] = {
    "ActivationHardSigmoid": (Activation("hard_sigmoid", 0.2, 0.5, unit_slope_at_kinks=True),),
    "ActivationHardTanH": (Activation("clip", -1.0, 1.0, unit_slope_at_kinks=True),),
    "ActivationIdentity": (),
    "ActivationMish": (Activation("mish"),),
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
    if kind == "ActivationReLU" and not conf.number("threshold", 0.0):
        return _relu(conf)
    if kind == "ActivationLReLU":
        return (Activation("leaky_relu", conf.number("alpha", 0.01), unit_slope_at_kinks=True),)
    if kind == "ActivationELU":
        return (Activation("elu", conf.number("alpha", 1.0)),)
    if kind == "ActivationGELU" and not conf.get("precise", bool, False):
        return (Activation("gelu_sigmoid"),)
    detail = {"ActivationReLU": " with a threshold", "ActivationGELU": " with precise=true"}.get(kind, "")
    raise NotHandledError(f"the activation {kind}{detail}")


def _relu(conf: Conf) -> tuple[Layer, ...]:
    leaky = conf.has("negativeSlope") or conf.has("threshold")
    if conf.has("max"):
        if leaky or conf.number("max") <= 0:
            raise NotHandledError("the activation ActivationReLU with this maximum and slope")
        return (Activation("clip", 0.0, conf.number("max")),)
    if leaky:
        return (Activation("leaky_relu", conf.number("negativeSlope", 0.0), unit_slope_at_kinks=True),)
    return (Activation("relu"),)
