"""An output's labels as its loss counts them, for what is worked out beside the graph."""

import math
from collections.abc import Mapping

import numpy as np

from crossckpt.core.layers import Activation, Softmax
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss
from crossckpt.core.shapes import Shape, known
from crossckpt.core.tensor import Array
from crossckpt.engine import Batch
from crossckpt.graph import keys


def one_hot(indices: Array, axis: int, classes: int) -> Array:
    return np.moveaxis(np.asarray(indices[..., None] == np.arange(classes)), -1, axis)


class Labels:
    """`axis` is the class axis of a batch, or 0 for an output that has none. `shapes` are the network's."""

    def __init__(self, loss: Loss, network: Network, shapes: Mapping[str, Shape]) -> None:
        node = network.node_of(loss.output)
        self.loss, self.layer, self._row = loss, node.name, shapes[node.name]
        rank = len(self._row) + 1
        self.axis = loss.class_axis % rank if -rank < loss.class_axis < rank else 0
        self.classes = (self._row[self.axis - 1] or 0) if self.axis else 1
        last_layers = (Softmax(1), Softmax(), Activation("sigmoid"))
        self.classifies = loss.kind.endswith("cross_entropy") or node.layer in last_layers

    @property
    def sizes(self) -> tuple[int, ...]:
        sizes = known(self._row)
        assert sizes is not None
        return sizes

    @property
    def without_classes(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.sizes, 1) if axis != self.axis)

    def are_indices(self, batch: Batch) -> bool:
        return batch[self.loss.output].ndim == len(self._row)

    def scored(self, batch: Batch) -> tuple[Array, Array]:
        """The labels and a factor for each, with the output's rank. Indices and factors have one class."""
        labels, mask = batch[self.loss.output], batch.get(keys.mask(self.loss.output), 1.0)
        if not self.are_indices(batch):
            shape = [1 if self.axis and axis == self.axis else size for axis, size in enumerate(labels.shape)]
            return labels, np.ones(shape) * mask
        absent = -1 if self.loss.ignore_index is None else self.loss.ignore_index
        labels = labels.astype(np.int64)
        if self.loss.predicts_next:
            labels = np.concatenate([labels[..., 1:], np.full_like(labels[..., :1], absent)], axis=-1)
        labels = np.expand_dims(labels, self.axis)
        return np.where(labels == absent, 0, labels), (labels != absent) * np.asarray(mask, np.float64)

    def dense(self, batch: Batch) -> Array:
        """In the output's shape, with zeros where a label is absent."""
        labels, factors = self.scored(batch)
        dense: Array = (
            one_hot(labels.squeeze(self.axis), self.axis, self.classes) if self.are_indices(batch) else labels
        )
        return np.asarray(dense * factors)

    def divisor(self, batch: Batch) -> float:
        """What the loss of this batch alone is divided by."""
        loss, given = self.loss, batch[self.loss.output]
        if loss.divide_by in ("rows", "nothing"):
            return len(given) if loss.divide_by == "rows" else 1
        labels, factors = self.scored(batch)
        is_indexed = self.are_indices(batch)
        if loss.divide_by != "label_weights":
            classes = self.classes if is_indexed else math.prod(labels.shape) // factors.size
            return float(factors.sum()) * (classes if loss.divide_by == "elements" else 1)
        if is_indexed:
            return float((factors * (np.take(loss.weights, labels) if loss.weights else 1)).sum())
        return float((np.moveaxis(labels * factors, self.axis, -1) * (loss.weights or 1)).sum())

    def hits(self, batch: Batch, output: Array) -> tuple[Array, Array]:
        """For each row, how many of its labels the output gets right, and how many it has."""
        labels, factors = self.scored(batch)
        if self.are_indices(batch):
            right = output.argmax(self.axis, keepdims=True) == labels
        elif self.classes > 1 and self.loss.kind != "binary_cross_entropy":
            right = output.argmax(self.axis, keepdims=True) == labels.argmax(self.axis, keepdims=True)
        else:
            has_logits = self.loss.kind == "binary_cross_entropy" and self.loss.output_is == "logits"
            right = (output > (0 if has_logits else 0.5)) == (labels > 0.5)
        right, counted = np.broadcast_arrays(right, factors != 0)
        return (right & counted).reshape(len(right), -1).sum(1), counted.reshape(len(right), -1).sum(1)
