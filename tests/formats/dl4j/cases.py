"""The runs that real DL4J recorded, and what is expected of each."""

import json
import zipfile

import numpy as np

from tests.formats.dl4j.parameters import in_core_layout
from tests.support import FIXTURES

FOLDER = FIXTURES / "dl4j"
ALL = sorted(path.parent.name for path in FOLDER.glob("*/model.zip"))
MAIN = [f"{net}_{updater}" for net in ("mlp", "lenet_bn", "residual") for updater in ("sgd", "nesterovs", "adam")]

# Case -> what the error must name.
REFUSED = {
    "batchnorm_conv_locked": "gamma",
    "loss_msle": "LossMSLE",
    "pool_max_dilation": "dilation",
    "schedule_cycle": "CycleSchedule",
    "schedule_momentum": "momentum",
    "shared_activation_input": "overwrites",
}
# Case -> a word of the `approximated` finding. DL4J's own steps differ from what its configuration says.
APPROXIMATED = {
    "activation_elu_alpha": "ELU",
    "attention": "doubles",
    "attention_behind_rnn": "doubles",
    "attention_unprojected": "doubles",
    "batchnorm_clipped": "running statistics",
    "conv1d_nwc": "backward pass",
    "depthwise_l2": "bias",
    "dropout": "dropout",
    "frozen_backprop_dropout": "backward pass",
    "frozen_backprop_l2": "frozen",
    "frozen_backprop_tanh": "backward pass",
    "frozen_middle_l2": "frozen",
    "loss_layer_minibatch_false": "score",
    "loss_layer_tanh": "score",
    "lrn": "LRN",
    "mask_zero": "mask",
    "mask_zero_bidirectional": "mask",
    "mask_zero_last_step": "mask",
    "masked_attention_pool": "doubles",
    "separable_l2": "bias",
    "shared_activation_frozen": "overwrites",
    "shared_dropout": "in place",
    "truncated": "segment",
    "truncated_graph": "segment",
    "truncated_wrapped": "segment",
}
READABLE = [case for case in ALL if case not in REFUSED]
# DL4J can run these, but not train them.
UNTRAINED = ["bidirectional_last_step", "conv1d_nwc"]
EXACT = [case for case in READABLE if case not in (*APPROXIMATED, *UNTRAINED, "half", "schedule_ramp")]


class Recorded:
    def __init__(self, folder):
        self.folder = FOLDER / folder
        self.zip = self.folder / "model.zip"
        self.data = dict(np.load(self.folder / "data.npz"))
        self.expected = dict(np.load(self.folder / "expected.npz"))
        self.batch_size = int(self.expected["batch_size"])

    def tensors(self, moment):
        """DL4J's parameters at the "start" or "final" moment, under our names and in PyTorch's layout."""
        return dict(pair for key, value in under(self.expected, moment).items() for pair in self.renamed(key, value))

    def renamed(self, key, value):
        """The names and values of the tensors that one of DL4J's parameters stands for."""
        vertex, _, parameter = key.rpartition("_")
        root = configuration(self.zip)
        layer = (root["confs"][int(vertex)] if "confs" in root else root["vertices"][vertex]["layerConf"])["layer"]
        name = layer["layerName"] if "confs" in root else vertex
        while inner := layer.get("layer") or layer.get("underlying") or layer.get("fwd"):
            layer = inner
        return [(name + ending, array) for ending, array in in_core_layout(layer, parameter, value).items()]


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
