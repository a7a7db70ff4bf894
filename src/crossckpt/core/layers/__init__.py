"""The layer vocabulary."""

from crossckpt.core.layers.base import TensorSpec
from crossckpt.core.layers.exported import Exported, FurtherOutput
from crossckpt.core.layers.linear import Dense, Embedding
from crossckpt.core.layers.normalization import BatchNorm, L2Normalize, LayerNorm, LocalResponseNorm
from crossckpt.core.layers.pointwise import (
    Activation,
    ActivationKind,
    Dropout,
    PRelu,
    ScaleShift,
    Softmax,
    StopGradient,
)
from crossckpt.core.layers.recurrent import Recurrent
from crossckpt.core.layers.sequence import ApplyMask, LastStep, MaskOf, SelfAttention
from crossckpt.core.layers.spatial import (
    Conv,
    ConvTranspose,
    Crop,
    GlobalPool,
    Pads,
    Pool,
    SpaceToDepth,
    Upsample,
    Window,
    ZeroPad,
)
from crossckpt.core.layers.structural import Concat, Elementwise, Flatten, Permute, Reshape, Select, Slice

Layer = (
    Activation | ApplyMask | BatchNorm | Concat | Conv | ConvTranspose | Crop | Dense | Dropout | Elementwise
    | Embedding | Flatten | GlobalPool | L2Normalize | LastStep | LayerNorm | LocalResponseNorm | MaskOf | Permute
    | Pool | PRelu | Recurrent | Reshape | ScaleShift | Select | SelfAttention | Slice | Softmax | SpaceToDepth
    | StopGradient | Upsample | ZeroPad | Exported | FurtherOutput
)  # fmt: skip

__all__ = [
    "Activation",
    "ActivationKind",
    "ApplyMask",
    "BatchNorm",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Crop",
    "Dense",
    "Dropout",
    "Elementwise",
    "Embedding",
    "Exported",
    "Flatten",
    "FurtherOutput",
    "GlobalPool",
    "L2Normalize",
    "LastStep",
    "Layer",
    "LayerNorm",
    "LocalResponseNorm",
    "MaskOf",
    "PRelu",
    "Pads",
    "Permute",
    "Pool",
    "Recurrent",
    "Reshape",
    "ScaleShift",
    "Select",
    "SelfAttention",
    "Slice",
    "Softmax",
    "SpaceToDepth",
    "StopGradient",
    "TensorSpec",
    "Upsample",
    "Window",
    "ZeroPad",
]  # fmt: skip
