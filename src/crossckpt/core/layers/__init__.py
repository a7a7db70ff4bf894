"""The layer vocabulary."""

from crossckpt.core.layers.base import TensorSpec
from crossckpt.core.layers.linear import Dense, Embedding
from crossckpt.core.layers.normalization import BatchNorm, LayerNorm
from crossckpt.core.layers.pointwise import Activation, ActivationKind, Dropout, PRelu, Softmax, StopGradient
from crossckpt.core.layers.recurrent import Recurrent
from crossckpt.core.layers.spatial import Conv, GlobalPool, Pads, Pool, Window, ZeroPad
from crossckpt.core.layers.structural import Concat, Elementwise, Flatten, Permute, Reshape, Select

Layer = (
    Activation | BatchNorm | Concat | Conv | Dense | Dropout | Elementwise | Embedding | Flatten | GlobalPool
    | LayerNorm | Permute | Pool | PRelu | Recurrent | Reshape | Select | Softmax | StopGradient | ZeroPad
)  # fmt: skip

__all__ = [
    "Activation", "ActivationKind", "BatchNorm", "Concat", "Conv", "Dense", "Dropout", "Elementwise", "Embedding",
    "Flatten", "GlobalPool", "Layer", "LayerNorm", "PRelu", "Pads", "Permute", "Pool", "Recurrent", "Reshape", "Select",
    "Softmax", "StopGradient", "TensorSpec", "Window", "ZeroPad",
]  # fmt: skip
