"""What a codec is given and what it returns: the core layers that a DL4J layer stands for, and how it stores them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from crossckpt.core import layers as core
from crossckpt.core.layers import Layer
from crossckpt.core.layout import Layout
from crossckpt.formats.dl4j.activations import activation_layers
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.releases import Release

LAYER_PACKAGE = "org.deeplearning4j.nn.conf.layers"

# Which of a layer's updaters and regularization lists apply. A batch norm's scale and shift get no regularization.
Treatment = Literal["weight", "bias", "norm", "statistic"]


@dataclass(frozen=True, eq=False)
class Part:
    """One core layer. Its node is named after the vertex, plus the suffix.

    reads: the earlier parts that are its inputs, where None is the running value.
    aside: its result does not become the running value.
    rank: the number of axes in a row of its input, where the layer itself would take any.
    """

    layer: Layer
    suffix: str = ""
    reads: tuple["Part | None", ...] = (None,)
    aside: bool = False
    rank: int | None = None


@dataclass(frozen=True)
class Stored:
    """A slice of the flat vectors: DL4J's key for it, and the part (by suffix) and role that it fills.

    Neighbours with the same key are one parameter to DL4J.
    """

    key: str
    role: str
    layout: Layout
    treatment: Treatment
    suffix: str = ""


@dataclass(frozen=True)
class Flow:
    """What is known of a value: the number of axes in a row, as DL4J sees it.

    folded: DL4J has made each time step a row of its own. Here the value stays [batch, time, features].
    """

    rank: int | None = None
    folded: bool = False

    @property
    def feature_axis(self) -> int:
        return 2 if self.folded else 1

    def require(self, rank: int, what: str) -> None:
        if self.folded:
            raise NotHandledError(f"{what} on time steps that a preprocessor has made into rows")
        if self.rank not in (None, rank):
            raise NotHandledError(f"{what} on rows of {self.rank} axes")


@dataclass(frozen=True)
class Decoded:
    """`stored` is in storage order. `flow` describes the result, unless it is like the input."""

    parts: Sequence[Part]
    stored: tuple[Stored, ...] = ()
    flow: Flow | None = None


@dataclass(frozen=True)
class Site:
    """A layer's settings and its input. A frozen layer runs as in inference, so it never `drops`."""

    conf: Conf
    flow: Flow
    release: Release
    drops: bool = True

    @property
    def kind(self) -> str:
        return self.conf.java_class.rpartition(".")[2]

    @property
    def channels_last(self) -> bool:
        keys = ("rnnDataFormat", "outputFormat", "cnn2dDataFormat", "cnn2DFormat", "dataFormat", "format")
        return any(self.conf.get(key, str, "") in ("NWC", "NHWC", "NDHWC") for key in keys)

    def at(self, conf: Conf) -> "Site":
        return replace(self, conf=conf)

    def bias(self, size: int, suffix: str = "", default: bool = True) -> tuple[Stored, ...]:
        stored = Stored("b", "bias", Layout.stored(size), "bias", suffix)
        return (stored,) if self.conf.get("hasBias", bool, default) else ()

    def activation(self, softmax_axis: int | None = None) -> list[Part]:
        """DL4J's softmax is sound only on vectors, which some layers make of each position along `softmax_axis`."""
        layers = activation_layers(self.conf.child("activationFn"))
        if layers == (core.Softmax(axis=1),):
            if softmax_axis is None:
                raise NotHandledError("a softmax over images or sequences")
            layers = (core.Softmax(softmax_axis),)
        return [Part(layer, "_activation") for layer in layers]

    def dropout(self) -> list[Part]:
        """DL4J drops from a layer's input, and its p is the share that is kept."""
        dropout = self.conf.optional_child("idropout")
        if dropout is None or not self.drops:
            return []
        kind = dropout.class_in("org.deeplearning4j.nn.conf.dropout")
        if kind not in ("Dropout", "SpatialDropout") or dropout.has("pschedule"):
            raise NotHandledError(f"{kind}{' with a schedule' * dropout.has('pschedule')}")
        kept = dropout.number("p", low=1e-9, high=1)
        layer = core.Dropout(round(1 - kept, 15), whole_channels=kind == "SpatialDropout")
        return [Part(layer, "_dropout")] * (kept < 1)


def permute(*axes: int) -> Part:
    return Part(core.Permute(axes), "_permute")


def swap_time(needed: bool = True) -> list[Part]:
    """Between [batch, features, time] and [batch, time, features]."""
    return [permute(2, 1)] * needed


def channels_first(parts: Sequence[Part], rank: int, is_last: bool) -> list[Part]:
    """The core's image layers take their channels first."""
    if not is_last or rank < 2:
        return list(parts)
    return [permute(rank, *range(1, rank)), *parts, permute(*range(2, rank + 1), 1)]
