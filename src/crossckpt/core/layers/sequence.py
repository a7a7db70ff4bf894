"""Attention and masks, over [batch, time, features]. A mask is [batch, time], with 1 at real steps and 0 at padding."""

from typing import Annotated

import msgspec

from crossckpt.core.layers.base import BaseLayer, TensorSpec, without_mask
from crossckpt.core.record import Size
from crossckpt.core.shapes import Shape, agree


class SelfAttention(BaseLayer, frozen=True):
    """softmax(q k / sqrt(head_size)) v in each head, joined and projected. Projections hold one head after another.

    packed: query, key and value are the thirds of one `in_proj_weight`, as in PyTorch.
    projects: if not, there are no tensors, and the input is the query, the key and the value.
    causal: a step sees no later step.
    masked: a second input hides the keys of padding. The outputs there are not zeroed.
    dropout: the share of attention weights dropped in training.
    """

    in_features: Size
    heads: Size
    head_size: Size
    out_features: Size
    bias: bool = True
    packed: bool = False
    projects: bool = True
    causal: bool = False
    masked: bool = False
    dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0

    def __post_init__(self) -> None:
        if not self.projects and not self.in_features == self.width == self.out_features:
            raise ValueError("without projections, the input and the output have heads * head_size features")

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    def tensor_specs(self) -> dict[str, TensorSpec]:
        rows = {"in_proj_": 3 * self.width} if self.packed else dict.fromkeys(["query.", "key.", "value."], self.width)
        shapes = {prefix: (count, self.in_features) for prefix, count in rows.items()}
        specs = {}
        for prefix, shape in (shapes | {"out_proj.": (self.out_features, self.width)}).items():
            specs[prefix + "weight"] = TensorSpec(shape)
            if self.bias:
                specs[prefix + "bias"] = TensorSpec(shape[:1])
        return specs if self.projects else {}

    def output_shape(self, inputs: tuple[Shape, ...]) -> Shape:
        return super().output_shape(without_mask(inputs, self.masked))

    def _shape_after(self, shape: Shape) -> Shape:
        return (agree((None, self.in_features), shape)[0], self.out_features)


class MaskOf(BaseLayer, frozen=True):
    """The mask of a sequence in which a step is padding if all its features equal `value`."""

    value: float = 0.0

    def _shape_after(self, shape: Shape) -> Shape:
        return agree((None, None), shape)[:1]


class ApplyMask(BaseLayer, frozen=True):
    """From a sequence and its mask, the sequence with zeros at the padding."""

    def output_shape(self, inputs: tuple[Shape, ...]) -> Shape:
        return without_mask(inputs)[0]


class LastStep(BaseLayer, frozen=True):
    """From a sequence and its mask, the last real step, or zeros if there is none. Without a mask, use Select."""

    def output_shape(self, inputs: tuple[Shape, ...]) -> Shape:
        return without_mask(inputs)[0][1:]
