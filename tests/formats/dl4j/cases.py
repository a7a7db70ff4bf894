"""The runs that real DL4J recorded, and what is expected of each."""

import json
import zipfile

import numpy as np

from tests.support import FIXTURES

FOLDER = FIXTURES / "dl4j"
ALL = sorted(path.parent.name for path in FOLDER.glob("*/model.zip"))
MAIN = [f"{net}_{updater}" for net in ("mlp", "lenet_bn", "residual") for updater in ("sgd", "nesterovs", "adam")]

# Case -> what the error must name.
REFUSED = {
    "activation_cube": "ActivationCube",
    "activation_gelu_precise": "ActivationGELU",
    "activation_rationaltanh": "ActivationRationalTanh",
    "batchnorm_conv_locked": "gamma",
    "gradient_renormalize_layer": "RenormalizeL2PerLayer",
    "gradient_renormalize_param": "RenormalizeL2PerParamType",
    "lstm": "LSTM",
    "nhwc": "NHWC",
    "schedule_momentum": "momentum",
    "shared_activation_input": "overwrites",
}
# Case -> a word of the `approximated` finding. DL4J's own steps differ from what its configuration says.
APPROXIMATED = {
    "activation_elu_alpha": "ELU",
    "batchnorm_clipped": "running statistics",
    "depthwise_l2": "bias",
    "dropout": "dropout",
    "frozen_backprop_dropout": "backward pass",
    "frozen_backprop_l2": "frozen",
    "frozen_backprop_tanh": "backward pass",
    "frozen_middle_l2": "frozen",
    "loss_layer_minibatch_false": "score",
    "loss_layer_tanh": "score",
    "separable_l2": "bias",
    "shared_activation_frozen": "overwrites",
    "shared_dropout": "in place",
}
READABLE = [case for case in ALL if case not in REFUSED]
EXACT = [case for case in READABLE if case not in APPROXIMATED]

_ROLES = {"W": "weight", "b": "bias", "gamma": "weight", "beta": "bias", "mean": "running_mean", "var": "running_var"}


class Recorded:
    def __init__(self, folder):
        self.folder = FOLDER / folder
        self.zip = self.folder / "model.zip"
        self.data = dict(np.load(self.folder / "data.npz"))
        self.expected = dict(np.load(self.folder / "expected.npz"))
        self.batch_size = int(self.expected["batch_size"])

    def tensors(self, moment):
        """DL4J's parameters at the "start" or "final" moment, under our names and in PyTorch's layout."""
        return dict(self.renamed(key, value) for key, value in under(self.expected, moment).items())

    def renamed(self, key, value):
        """Worked out from DL4J's logical shapes, independently of the reader's layouts."""
        vertex, _, parameter = key.rpartition("_")
        layer = self._layer(vertex)
        name, role = layer["layerName"], _ROLES.get(parameter, "running_log10_std")
        if "Separable" in layer["@class"]:
            if parameter != "W":
                return f"{name}_pointwise.{_ROLES.get(parameter, 'weight')}", value
            return f"{name}_depthwise.weight", np.einsum("mihw->imhw", value).reshape(-1, 1, *value.shape[2:])
        if "Depthwise" in layer["@class"] and parameter == "W":
            value = np.einsum("hwim->imhw", value).reshape(-1, 1, *value.shape[:2])
        return f"{name}.{role}", value.T if value.ndim == 2 else value

    def _layer(self, vertex):
        root = configuration(self.zip)
        layer = (root["confs"][int(vertex)] if "confs" in root else root["vertices"][vertex]["layerConf"])["layer"]
        return layer.get("layer") or layer.get("underlying") or layer


def under(arrays, prefix):
    return {key.partition("/")[2]: value for key, value in arrays.items() if key.startswith(f"{prefix}/")}


def configuration(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("configuration.json"))


def rewritten(source, destination, edit=None, entries=None):
    """A copy of a zip, with its configuration edited in place by `edit` and `entries` replaced (None removes)."""
    with zipfile.ZipFile(source) as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    if edit:
        root = configuration(source)
        edit(root)
        content["configuration.json"] = json.dumps(root)
    with zipfile.ZipFile(destination, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in (content | (entries or {})).items():
            if value is not None:
                archive.writestr(name, value)
    return destination
