"""The words for layers. A layer's settings are the fields of its record in the core."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

from crossckpt.core import layers
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.layers import Layer

WINDOW_KEYS = ("kernel", "stride", "dilation", "padding")


@dataclass(frozen=True)
class Kind:
    """fixed: the fields that the word itself sets. main: the one that `word: value` sets."""

    record: type[Layer]
    main: str | None = None
    fixed: Mapping[str, object] = field(default_factory=dict)
    defaults: Mapping[str, object] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()

    @property
    def keys(self) -> list[str]:
        names = [name for name in self.record.__struct_fields__ if name not in (*self.fixed, *self.unused)]
        return [key for name in names for key in (WINDOW_KEYS if name == "window" else (name,))]


def _activation(kind: str) -> Kind:
    settings = {"leaky_relu": 1, "elu": 1, "scaled_swish": 1, "clip": 2, "hard_sigmoid": 2, "threshold": 2}.get(kind, 0)
    defaults = {"elu": {"alpha": 1.0}, "threshold": {"beta": 0.0}}.get(kind, {})
    required = tuple(name for name in ("alpha", "beta")[:settings] if name not in defaults)
    main = "alpha" if settings == 1 or kind == "threshold" else None
    return Kind(layers.Activation, main, {"kind": kind}, defaults, required, ("alpha", "beta")[settings:])


KINDS: dict[str, Kind] = {
    "dense": Kind(layers.Dense, "out_features"),
    "conv": Kind(layers.Conv, "out_channels"),
    "conv_transpose": Kind(layers.ConvTranspose, "out_channels"),
    "embedding": Kind(layers.Embedding),
    "batch_norm": Kind(layers.BatchNorm, "channels"),
    "layer_norm": Kind(layers.LayerNorm, "shape"),
    "local_response_norm": Kind(layers.LocalResponseNorm, "size"),
    "l2_normalize": Kind(layers.L2Normalize, "axes"),
    **{cell: Kind(layers.Recurrent, "hidden_size", {"cell": cell}) for cell in ("lstm", "gru", "rnn")},
    "self_attention": Kind(layers.SelfAttention, "heads"),
    "mask_of": Kind(layers.MaskOf, "value"),
    "apply_mask": Kind(layers.ApplyMask, "from"),
    "last_step": Kind(layers.LastStep, "from"),
    "max_pool": Kind(layers.Pool, "kernel", {"kind": "max"}, unused=("power",)),
    # Padding counts in an average unless told otherwise, as in both PyTorch and DJL.
    "avg_pool": Kind(layers.Pool, "kernel", {"kind": "average"}, {"count_padding": True}, unused=("power",)),
    "pnorm_pool": Kind(layers.Pool, "kernel", {"kind": "pnorm"}),
    "global_max_pool": Kind(layers.GlobalPool, None, {"kind": "max"}, unused=("power",)),
    "global_avg_pool": Kind(layers.GlobalPool, None, {"kind": "average"}, unused=("power",)),
    "global_sum_pool": Kind(layers.GlobalPool, None, {"kind": "sum"}, unused=("power",)),
    "global_pnorm_pool": Kind(layers.GlobalPool, "power", {"kind": "pnorm"}),
    "crop": Kind(layers.Crop, "cropping"),
    "upsample": Kind(layers.Upsample, "scale"),
    "space_to_depth": Kind(layers.SpaceToDepth, "block"),
    "zero_pad": Kind(layers.ZeroPad, "padding"),
    **{kind: _activation(kind) for kind in get_args(layers.ActivationKind)},
    "prelu": Kind(layers.PRelu, "slopes"),
    "scale_shift": Kind(layers.ScaleShift, "scale"),
    "softmax": Kind(layers.Softmax, "axis", {"log": False}),
    "log_softmax": Kind(layers.Softmax, "axis", {"log": True}),
    "dropout": Kind(layers.Dropout, "rate"),
    "stop_gradient": Kind(layers.StopGradient),
    "flatten": Kind(layers.Flatten),
    "reshape": Kind(layers.Reshape, "shape"),
    "permute": Kind(layers.Permute, "axes"),
    "select": Kind(layers.Select),
    "slice": Kind(layers.Slice),
    "concat": Kind(layers.Concat, "from"),
    **{
        kind: Kind(layers.Elementwise, "from", {"kind": kind})
        for kind in ("add", "subtract", "multiply", "average", "max")
    },
}


def word_for(layer: Layer) -> str:
    for word, kind in KINDS.items():
        if isinstance(layer, kind.record) and all(getattr(layer, name) == value for name, value in kind.fixed.items()):
            return word
    raise UnsupportedError(f"A list of layers cannot hold a layer of the kind {type(layer).__name__}. Use a bundle.")
