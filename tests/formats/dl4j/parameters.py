"""DL4J's parameters in PyTorch's layout, worked out from their logical shapes and not from the reader's layouts."""

import re

import numpy as np

_ROLES = {
    "W": ".weight",
    "b": ".bias",
    "gamma": ".weight",
    "beta": ".bias",
    "mean": ".running_mean",
    "var": ".running_var",
    "log10stdev": ".running_log10_std",
}
_PROJECTIONS = {"Wq": "query", "Wk": "key", "Wv": "value"}


def in_core_layout(layer, key, value):
    """By what follows the layer's name in the tensor's."""
    kind = layer["@class"].rpartition(".")[2]
    if "LSTM" in kind or kind == "SimpleRnn":
        return _recurrent(key, value, layer["nout"])
    if kind == "SelfAttentionLayer":
        if key == "Wo":
            return {".out_proj.weight": value.T}
        return {f".{_PROJECTIONS[key]}.weight": value.reshape(-1, layer["nin"])}
    if kind == "SeparableConvolution2D":
        if key != "W":
            return {"_pointwise" + _ROLES.get(key, ".weight"): value}
        return {"_depthwise.weight": np.einsum("mihw->imhw", value).reshape(-1, 1, *value.shape[2:])}
    if layer.get("hasLayerNorm") and key != "W":
        return {"_norm" + _ROLES.get(key, ".weight"): value.ravel()}
    return {_ROLES[key]: _weight(kind, value) if key == "W" else value.ravel()}


def _weight(kind, value):
    if kind == "DepthwiseConvolution2D":
        return np.einsum("hwim->imhw", value).reshape(-1, 1, *value.shape[:2])
    if kind == "Convolution1DLayer":
        return np.einsum("kio->oik", value.reshape(value.shape[2::-1]))
    if kind == "Deconvolution3D":
        return np.einsum("dhwoi->iodhw", value)
    if kind == "PReLULayer":
        return value.ravel() if value.size == len(value) else value
    return value.T if value.ndim == 2 and "Embedding" not in kind else value


def _recurrent(key, value, width):
    before, own, after = re.fullmatch("([fb]?)(RW|W|b)([FB]?)", key).groups()
    suffix = "_l0_reverse" if before == "b" or after == "B" else "_l0"
    role, rows, tensors = {"W": "weight_ih", "RW": "weight_hh", "b": "bias_ih"}[own], value.T, {}
    if len(rows) == 4 * width + 3:
        rows, (forget, out, into) = rows[:-3], rows[-3:]
        tensors[f".weight_peephole{suffix}"] = np.stack([into, forget, out])
    if len(rows) == 4 * width:
        candidate, forget, out, into = np.split(rows, 4)
        rows = np.concatenate([into, forget, candidate, out])
    return {f".{role}{suffix}": rows, **tensors}
