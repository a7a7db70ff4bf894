"""Restates a configuration of 1.0.0-alpha or before in the later dialect, so that one set of codecs reads both.

l1 and l2 stay in their old fields, because they were applied at another point of a step.
"""

import copy
import math
from typing import Any

from crossckpt.formats.dl4j.conf import Conf
from crossckpt.formats.dl4j.parts import LAYER_PACKAGE
from crossckpt.formats.dl4j.releases import Release
from crossckpt.formats.dl4j.topology import GRAPH_PACKAGE

Json = dict[str, Any]

_LAYERS = {
    "activation": "ActivationLayer", "autoEncoder": "AutoEncoder", "batchNormalization": "BatchNormalization",
    "convolution": "ConvolutionLayer", "convolution1d": "Convolution1DLayer", "dense": "DenseLayer",
    "dropout": "DropoutLayer", "embedding": "EmbeddingLayer", "GlobalPooling": "GlobalPoolingLayer",
    "gravesBidirectionalLSTM": "GravesBidirectionalLSTM", "gravesLSTM": "GravesLSTM",
    "localResponseNormalization": "LocalResponseNormalization", "loss": "LossLayer", "output": "OutputLayer",
    "rnnoutput": "RnnOutputLayer", "subsampling": "SubsamplingLayer", "subsampling1d": "Subsampling1DLayer",
    "zeroPadding": "ZeroPaddingLayer", "zeroPadding1d": "ZeroPadding1DLayer",
}  # fmt: skip
_ACTIVATIONS = {
    "leakyrelu": "LReLU",
    **{name.lower(): name for name in (
        "Cube", "ELU", "HardSigmoid", "HardTanH", "Identity", "LReLU", "RationalTanh", "RectifiedTanh", "ReLU",
        "SELU", "Sigmoid", "Softmax", "SoftPlus", "SoftSign", "Swish", "TanH",
    )},
}  # fmt: skip
# Before there were loss classes. That MSE was half the sum of squares.
_LOSSES = {"MCXENT": "LossMCXENT", "NEGATIVELOGLIKELIHOOD": "LossMCXENT", "MSE": "LossL2", "XENT": "LossBinaryXENT"}
# Each updater's class, and for each of its settings the loose field and what stood in when that was not set.
_UPDATERS: dict[str, tuple[str, dict[str, tuple[str, float]]]] = {
    "SGD": ("Sgd", {}),
    "NONE": ("NoOp", {}),
    "NESTEROVS": ("Nesterovs", {"momentum": ("momentum", 0.9)}),
    "ADAM": ("Adam", {"beta1": ("adamMeanDecay", 0.9), "beta2": ("adamVarDecay", 0.999), "epsilon": ("epsilon", 1e-8)}),
    "ADAGRAD": ("AdaGrad", {"epsilon": ("epsilon", 1e-6)}),
    "ADADELTA": ("AdaDelta", {"rho": ("rho", 0.95), "epsilon": ("epsilon", 1e-5)}),
    "RMSPROP": ("RmsProp", {"rmsDecay": ("rmsDecay", 0.95), "epsilon": ("epsilon", 1e-8)}),
}


def restated(root: Conf, release: Release) -> Conf:
    if release >= Release.BETA:
        return root
    root = Conf(copy.deepcopy(root.raw), root.place)
    holders, iteration = root.children("confs"), root.count("iterationCount", 0, least=0)
    if preprocessors := root.optional_child("inputPreProcessors"):
        for index in preprocessors.raw:
            _preprocessor(preprocessors, index)
    if vertices := root.optional_child("vertices"):
        for name in vertices.raw:
            _tag(vertices, name, f"{GRAPH_PACKAGE}.{{}}")
            _preprocessor(vertices.child(name), "preProcessor")
            holders += filter(None, [vertices.child(name).optional_child("layerConf")])
    for holder in holders:
        for layer in _tagged_layers(holder):
            _functions(layer, holder)
            if release < Release.ALPHA:
                _training(layer, holder, release, iteration)
    return root


def _tag(owner: Conf, key: str, pattern: str, names: dict[str, str] | None = None) -> None:
    """From {"name": {settings}} to {"@class": class, settings}."""
    inner = owner.optional_child(key)
    if inner and len(inner.raw) == 1 and not inner.has("@class"):
        (name,) = inner.raw
        known = (names or {}).get(name) or (names or {}).get(name.lower()) or name[:1].upper() + name[1:]
        owner.raw[key] = {**inner.child(name).raw, "@class": pattern.format(known)}


def _preprocessor(owner: Conf, key: str) -> None:
    _tag(owner, key, "org.deeplearning4j.nn.conf.preprocessor.{}PreProcessor")


def _tagged_layers(holder: Conf) -> list[Conf]:
    """The holder's layer and those that it wraps."""
    layers, waiting = [], [(holder, "layer")]
    while waiting:
        owner, key = waiting.pop()
        _tag(owner, key, f"{LAYER_PACKAGE}.{{}}", _LAYERS)
        layers.append(owner.child(key))
        waiting += [(layers[-1], inner) for inner in ("layer", "underlying", "fwd", "bwd") if layers[-1].has(inner)]
    return layers


def _functions(layer: Conf, holder: Conf) -> None:
    if layer.has("activationFunction") and not layer.has("activationFn"):
        name, extra = layer.get("activationFunction", str), holder.get("extraArgs", list[float], [])
        layer.raw["activationFn"] = {name: {"alpha": extra[0]} if name == "leakyrelu" and extra else {}}
    for key in ("activationFn", "gateActivationFn"):
        _tag(layer, key, "org.nd4j.linalg.activations.impl.Activation{}", _ACTIVATIONS)
    if layer.has("lossFunction") and not layer.has("lossFn"):
        name = layer.get("lossFunction", str)
        loss_class = f"org.nd4j.linalg.lossfunctions.impl.{_LOSSES.get(name, name)}"
        layer.raw["lossFn"] = {"@class": loss_class, "softmaxClipEps": 0.0, "halved": name == "MSE"}
    _tag(layer, "lossFn", "org.nd4j.linalg.lossfunctions.impl.Loss{}")


def _training(layer: Conf, holder: Conf, release: Release, iteration: int) -> None:
    raw = layer.raw
    if kept := _set_or(layer, "dropOut", 0.0):
        dropout = {"@class": "org.deeplearning4j.nn.conf.dropout.Dropout", "p": kept}
        raw["weightNoise" if holder.get("useDropConnect", bool, False) else "idropout"] = dropout
    if not layer.has("updater"):
        return
    is_regularized = holder.get("useRegularization", bool, False)
    for key in ("l1", "l2"):
        for ending, is_bias in [("", False), ("Bias", True)]:
            raw[key + ending] = _in_force(holder, key, is_bias, _set_or(layer, key + ending, 0.0)) * is_regularized
    updater = layer.child("iupdater").raw if release == Release.V0_9 else _loose_updater(layer)
    for key, field, is_bias in [("iupdater", "learningRate", False), ("biasUpdater", "biasLearningRate", True)]:
        rate = _in_force(holder, "learningRate", is_bias, _set_or(layer, field, 0.0))
        # 0.9 splits its state by the rates with which the run began, even where they have no effect. A frozen one is 0.
        policy = holder.get("learningRatePolicy", str, "None")
        block = [_set_or(layer, field, 0.0) if rate and policy != "None" else rate, policy]
        raw[key] = _at_rate({**updater, "block": block}, rate, layer, holder, release, iteration)


def _in_force(holder: Conf, key: str, is_bias: bool, default: float) -> float:
    """A setting as DL4J keeps it by parameter. A rate there has had its policy applied."""
    values = holder.get(f"{key}ByParam", dict[str, float], {})
    names = ("b", "bF") if is_bias else ("W", "WF", "gamma")
    own = (value for name, value in values.items() if name in names and math.isfinite(value))
    return next(own, default)


def _loose_updater(layer: Conf) -> Json:
    name = layer.get("updater", str)
    kind, fields = _UPDATERS.get(name, (name, {}))
    settings = {key: _set_or(layer, *field) for key, field in fields.items()}
    return {"@class": f"org.nd4j.linalg.learning.config.{kind}", **settings}


def _at_rate(updater: Json, rate: float, layer: Conf, holder: Conf, release: Release, iteration: int) -> Json:
    policy, is_nesterovs = holder.get("learningRatePolicy", str, "None"), "momentum" in updater
    if release < Release.V0_9 or is_nesterovs or policy != "None":
        updater["learningRate"] = rate
    if policy == "Schedule":
        later = {str(at): value for at, value in _planned(layer, "learningRateSchedule").items() if at >= iteration}
        updater["learningRateSchedule"] = _map({"0": rate} | later)
    if is_nesterovs and any(at >= iteration for at in _planned(layer, "momentumSchedule")):
        updater["momentumISchedule"] = _map({"0": updater["momentum"]})
    return updater


def _planned(layer: Conf, key: str) -> dict[int, float]:
    return layer.get(key, dict[int, float], {})


def _map(values: dict[str, float]) -> Json:
    return {"@class": "org.nd4j.linalg.schedule.MapSchedule", "scheduleType": "ITERATION", "values": values}


def _set_or(conf: Conf, key: str, default: float) -> float:
    """Old releases write NaN for what was never set."""
    return default if math.isnan(conf.get(key, float, default)) else conf.number(key, default)
