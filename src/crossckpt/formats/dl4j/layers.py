"""The table of DL4J's layers, and the codecs of those that work on vectors."""

import dataclasses
from collections.abc import Callable, Sequence

from crossckpt.core import layers as core
from crossckpt.core.layout import Layout
from crossckpt.formats.dl4j import recurrent_layers, spatial_layers
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.parts import LAYER_PACKAGE, Decoded, Flow, Part, Site, Stored, channels_first, swap_time
from crossckpt.formats.dl4j.releases import Release

# DL4J adds 1e-12 to the deviation, not to the variance.
_LAYER_NORM_EPSILON = 1e-24


def decode_layer(site: Site, wrappers: Sequence[Conf] = ()) -> Decoded:
    """`wrappers` are those around the layer that change what it computes, outermost first."""
    kind = site.conf.class_in(LAYER_PACKAGE)
    if kind not in LAYERS:
        raise NotHandledError(f"the layer {kind}")
    for key in ("constraints", "weightNoise"):
        if site.conf.raw.get(key):
            raise NotHandledError(f"{kind} with {key}")
    if wrappers and wrappers[0].java_class.endswith(".TimeDistributed"):
        site.flow.require(2, "TimeDistributed")
        swap = swap_time(not site.at(wrappers[0]).channels_last)
        inner = decode_layer(dataclasses.replace(site, flow=Flow(1, folded=True)), wrappers[1:])
        return Decoded([*swap, *inner.parts, *swap], inner.stored, Flow(2))
    return recurrent_layers.wrapped(site, wrappers, LAYERS[kind]) if wrappers else LAYERS[kind](site)


def _matrix(site: Site, rank: int) -> tuple[list[Part], tuple[Stored, ...]]:
    inputs, outputs = site.conf.count("nin"), site.conf.count("nout")
    # A column-major [in, out] matrix is PyTorch's [out, in], element for element.
    weight = Stored("W", "weight", Layout.stored(outputs, inputs), "weight")
    if not site.conf.get("hasLayerNorm", bool, False):
        bias = site.bias(outputs)
        return [Part(core.Dense(inputs, outputs, bool(bias)), rank=rank)], (weight, *bias)
    bias = site.bias(outputs, "_norm")
    norm = core.LayerNorm((outputs,), _LAYER_NORM_EPSILON, bias=bool(bias))
    gain = Stored("g", "weight", Layout.stored(outputs), "weight", "_norm")
    return [Part(core.Dense(inputs, outputs, bias=False), rank=rank), Part(norm, "_norm")], (weight, *bias, gain)


def _dense(site: Site) -> Decoded:
    flow = site.flow
    if flow.rank == 2:
        raise NotHandledError(f"{site.kind} on a sequence, without a preprocessor")
    # Until 0.6 a network could be saved without the preprocessor that its images need.
    flatten = [Part(core.Flatten(), "_flatten", rank=flow.rank)] if (flow.rank or 1) > 2 else []
    parts, stored = _matrix(site, flow.feature_axis)
    return Decoded(
        [*flatten, *site.dropout(), *parts, *site.activation(flow.feature_axis)], stored, Flow(1, flow.folded)
    )


def _each_step_output(site: Site) -> Decoded:
    site.flow.require(2, site.kind)
    swap, (parts, stored) = swap_time(not site.channels_last), _matrix(site, 2)
    return Decoded([*site.dropout(), *swap, *parts, *swap, *site.activation(1 if swap else 2)], stored, Flow(2))


def _activation(site: Site) -> Decoded:
    parts = site.activation(site.flow.feature_axis if site.flow.rank in (None, 1) else None)
    takes_vectors = any(isinstance(part.layer, core.Softmax) for part in parts)
    return Decoded(parts, flow=Flow(1, site.flow.folded) if takes_vectors else None)


def _loss_layer(rank: int) -> Callable[[Site], Decoded]:
    def decode(site: Site) -> Decoded:
        site.flow.require(rank, site.kind)
        return Decoded(site.activation(rank if site.channels_last else 1), flow=Flow(rank))

    return decode


def _table(site: Site, has_bias: bool) -> tuple[Part, tuple[Stored, ...]]:
    rows, width = site.conf.count("nin"), site.conf.count("nout")
    bias = site.bias(width, default=has_bias)
    weight = Stored("W", "weight", Layout.stored(width, rows).transpose(1, 0), "weight")
    return Part(core.Embedding(rows, width, bool(bias))), (weight, *bias)


def _embedding(site: Site) -> Decoded:
    """Takes a column of indices."""
    (table, stored), axis = _table(site, has_bias=True), site.flow.feature_axis
    column = Part(core.Select(axis, 0), "_column", rank=axis + 1)
    return Decoded([table, column, *site.activation(axis)], stored, Flow(1, site.flow.folded))


def _embedding_sequence(site: Site) -> Decoded:
    site.flow.require(1, site.kind)
    table, stored = _table(site, has_bias=False)
    table = dataclasses.replace(table, rank=1)
    return Decoded([table, *site.activation(), *swap_time(not site.channels_last)], stored, Flow(2))


def _batch_norm(site: Site) -> Decoded:
    conf, flow = site.conf, site.flow
    locked, uses_log = conf.get("lockGammaBeta", bool, False), conf.get("useLogStd", bool, False)
    if locked and conf.number("gamma", 1.0) != 1:
        raise NotHandledError("BatchNormalization with gamma locked to a value other than 1")
    if site.release == Release.V0_5:
        raise NotHandledError("BatchNormalization of 0.5, which did not save its statistics")
    if flow.rank == 2 and not site.channels_last:
        raise NotHandledError("BatchNormalization on a sequence, without a preprocessor")
    layer = core.BatchNorm(
        conf.count("nout"),
        epsilon=conf.number("eps", 1e-5, low=0),
        momentum=round(1 - conf.number("decay", 0.9, low=0, high=1), 15),
        affine=not locked,
        unbiased=False,
        variance_form="log10_std" if uses_log else "variance",
    )
    vector = Layout.stored(layer.channels)
    learned = () if locked else (Stored("gamma", "weight", vector, "norm"), Stored("beta", "bias", vector, "norm"))
    mean = Stored("mean", "running_mean", vector, "statistic")
    spread = vector.minus(layer.epsilon) if site.release < Release.BETA2 else vector
    variance = Stored("log10stdev" if uses_log else "var", layer.variance_role, spread, "statistic")
    parts = channels_first([Part(layer)], 2 if flow.folded else flow.rank or 3, flow.folded or site.channels_last)
    return Decoded(parts, (*learned, mean, variance))


def _prelu(site: Site) -> Decoded:
    sizes, shared = site.conf.get("inputShape", list[int]), site.conf.get("sharedAxes", list[int], [])
    if not 1 <= len(sizes) <= 4:
        raise site.conf.invalid(f"expected 'inputShape' to have 1 to 4 sizes, found {sizes}")
    sizes = list(site.conf.counts("inputShape", len(sizes)))
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(sizes, 1))
    if set(shape[1:]) <= {1}:
        layer, layout = core.PRelu(shape[0]), Layout.stored(shape[0])
    else:
        layer, layout = core.PRelu(shape=shape), Layout.stored(*shape[::-1]).transpose(*range(len(shape))[::-1])
    parts = channels_first([Part(layer, rank=len(shape) + site.flow.folded)], 2, site.flow.folded)
    return Decoded([*site.dropout(), *parts], (Stored("W", "weight", layout, "weight"),))


LAYERS: dict[str, Callable[[Site], Decoded]] = {
    "ActivationLayer": _activation,
    "BatchNormalization": _batch_norm,
    "Cnn3DLossLayer": _loss_layer(4),
    "CnnLossLayer": _loss_layer(3),
    "DenseLayer": _dense,
    "DropoutLayer": lambda site: Decoded(site.dropout()),
    "EmbeddingLayer": _embedding,
    "EmbeddingSequenceLayer": _embedding_sequence,
    "LossLayer": _loss_layer(1),
    "OutputLayer": _dense,
    "PReLULayer": _prelu,
    "RnnLossLayer": _loss_layer(2),
    "RnnOutputLayer": _each_step_output,
    **recurrent_layers.LAYERS,
    **spatial_layers.LAYERS,
}
