"""DL4J's loss functions. Each is summed over a whole row, and averaged over the batch unless `miniBatch` is off."""

from msgspec.structs import replace

from crossckpt.core.layers import Softmax
from crossckpt.core.objective import Loss, LossKind
from crossckpt.formats.dl4j.activations import activation_layers
from crossckpt.formats.dl4j.conf import Conf, NotHandledError

_PACKAGE = "org.nd4j.linalg.lossfunctions.impl"

# The kind, and whether a row's sum is divided by its width.
_DISTANCES: dict[str, tuple[LossKind, bool]] = {
    "LossL2": ("squared_error", False),
    "LossMSE": ("squared_error", True),
    "LossL1": ("absolute_error", False),
    "LossMAE": ("absolute_error", True),
}
_MARGINS: dict[str, LossKind] = {
    "LossHinge": "hinge",
    "LossSquaredHinge": "squared_hinge",
    "LossCosineProximity": "cosine",
}
_CROSS_ENTROPIES = ("LossMCXENT", "LossNegativeLogLikelihood", "LossSparseMCXENT")


def loss_of(layer: Conf, output: str) -> Loss:
    conf = layer.child("lossFn")
    kind = conf.class_in(_PACKAGE)
    after_softmax = activation_layers(layer.child("activationFn")) == (Softmax(axis=1),)
    if kind in _DISTANCES:
        distance, is_mean = _DISTANCES[kind]
        scale = 0.5 if conf.get("halved", bool, False) else 1.0
        return Loss(output, distance, "elements" if is_mean else "rows", scale, weights=_weights(conf))
    if kind in _MARGINS:
        return Loss(output, _MARGINS[kind], "rows", margin=0.0 if kind == "LossCosineProximity" else 1.0)
    if kind == "LossKLD":
        return Loss(output, "kl_divergence", "rows", output_is="probabilities", probability_floor=1e-5)
    if kind in _CROSS_ENTROPIES:
        loss = Loss(output, "cross_entropy", "rows", output_is="probabilities", weights=_weights(conf))
        if not after_softmax:
            return loss
        floor = conf.number("softmaxClipEps", 1e-10, low=0, high=0.5)
        return replace(loss, probability_floor=floor, labels_sum_to_one=loss.weights is None)
    if kind == "LossBinaryXENT" and not after_softmax:
        loss = Loss(output, "binary_cross_entropy", "rows", output_is="probabilities", weights=_weights(conf))
        return replace(loss, probability_floor=conf.number("clipEps", 1e-5, low=0, high=0.5))
    raise NotHandledError(f"the loss {kind}{' after a softmax' * (kind == 'LossBinaryXENT')}")


def scaled(loss: Loss, width: int, is_vector: bool, mini_batch: bool) -> Loss:
    """DL4J's means are over the classes and the batch, and never over time steps or pixels."""
    if is_vector and mini_batch:
        return loss
    scale = loss.scale / width if loss.divide_by == "elements" else loss.scale
    return replace(loss, divide_by="rows" if mini_batch else "nothing", scale=scale)


def _weights(conf: Conf) -> tuple[float, ...] | None:
    if not conf.has("weights"):
        return None
    if isinstance(conf.raw["weights"], list):
        return tuple(conf.get("weights", list[float]))
    return tuple(conf.child("weights").get("data", list[float]))
