"""Layers that multiply by, or look up in, one matrix."""

from crossckpt.core.layers.base import BaseLayer, TensorSpec
from crossckpt.core.record import Count, Size
from crossckpt.core.shapes import Shape, require_size, with_size


class Dense(BaseLayer, frozen=True):
    """x @ weight.T + bias, over the last axis."""

    in_features: Size
    out_features: Size
    bias: bool = True

    def tensor_specs(self) -> dict[str, TensorSpec]:
        weight = {"weight": TensorSpec((self.out_features, self.in_features))}
        return weight | ({"bias": TensorSpec((self.out_features,))} if self.bias else {})

    def _shape_after(self, shape: Shape) -> Shape:
        return with_size(require_size(shape, -1, self.in_features), -1, self.out_features)


class Embedding(BaseLayer, frozen=True):
    """Replaces each int64 index by its row of the table, on a new last axis, and adds the bias if any.

    padding_index: looking this row up sends it no gradient.
    """

    rows: Size
    width: Size
    bias: bool = False
    padding_index: Count | None = None

    def tensor_specs(self) -> dict[str, TensorSpec]:
        weight = {"weight": TensorSpec((self.rows, self.width))}
        return weight | ({"bias": TensorSpec((self.width,))} if self.bias else {})

    def _shape_after(self, shape: Shape) -> Shape:
        return (*shape, self.width)
