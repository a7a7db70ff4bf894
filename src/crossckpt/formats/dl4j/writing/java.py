"""The JSON objects that stand for DL4J's classes."""

from typing import Any

Json = dict[str, Any]

_ATTENTION_WEIGHTS = ("Wq", "Wk", "Wv", "Wo")
_CONF = "org.deeplearning4j.nn.conf"


def layer(kind: str, **settings: object) -> Json:
    return {"@class": f"{_CONF}.layers.{kind}", **settings}


def base_layer(kind: str, **settings: object) -> Json:
    """A subclass of BaseLayer, whose loader insists on an activation, an initializer and an updater."""
    initializer = {"@class": "org.deeplearning4j.nn.weights.WeightInitXavier"}
    updater = nd4j("learning.config.Sgd", learningRate=0.0)
    return layer(
        kind,
        **{
            "activationFn": IDENTITY,
            "weightInitFn": initializer,
            "iupdater": updater,
            "regularization": [],
            "regularizationBias": [],
            **settings,
        },
    )


def vertex(kind: str, **settings: object) -> Json:
    return {"@class": f"{_CONF}.graph.{kind}", **settings}


def preprocessor(kind: str, **settings: object) -> Json:
    return {"@class": f"{_CONF}.preprocessor.{kind}PreProcessor", **settings}


def nd4j(kind: str, **settings: object) -> Json:
    return {"@class": f"org.nd4j.linalg.{kind}", **settings}


def activation(kind: str, **settings: object) -> Json:
    return nd4j(f"activations.impl.Activation{kind}", **settings)


def kind_of(conf: Json | None) -> str:
    return str(conf["@class"]).rpartition(".")[2] if conf else ""


def in_loading_order(value: Any, key: str = "") -> Any:
    """DL4J's setters run in the order of the keys, and some pass their value on to what must be there already.

    Sorted keys are its own order, except where the order of the keys is that of the parameters.
    """
    if isinstance(value, list):
        return [in_loading_order(each) for each in value]
    if not isinstance(value, dict) or key == "values":
        return value
    keys = list(value) if key == "vertices" else sorted(value)
    if key == "weightParams" and set(keys) == set(_ATTENTION_WEIGHTS):
        keys = list(_ATTENTION_WEIGHTS)
    return {each: in_loading_order(value[each], each) for each in keys}


IDENTITY = activation("Identity")
SOFTMAX = activation("Softmax")
