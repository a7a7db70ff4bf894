"""Truncated backpropagation through time: a batch cut into pieces along its time axis."""

import itertools

from msgspec.structs import replace

from crossckpt.core.errors import MismatchError, UnsupportedError
from crossckpt.core.layers import Recurrent
from crossckpt.core.network import Input, Network
from crossckpt.core.objective import Objective
from crossckpt.engine import Batch
from crossckpt.graph import keys
from crossckpt.train.labels import Labels

# A length that no layer has a size of its own for, so that it shows where the time axis goes.
_MARK = 1_000_003


class Cutter:
    """An input or an output with no time axis is given whole to every segment."""

    def __init__(self, network: Network, objective: Objective) -> None:
        assert objective.segment_length
        self._length = objective.segment_length
        marked = _with_time_marked(network)
        shapes = marked.shapes()
        self._axes = {each.name: each.shape.index(_MARK) + 1 for each in marked.inputs if _MARK in each.shape}
        self._axes |= {keys.mask(name): 1 for name in self._axes}
        self._labels = {loss.output: Labels(loss, network, shapes) for loss in objective.losses}
        for output, labels in self._labels.items():
            if labels.loss.predicts_next:
                raise UnsupportedError("Truncated BPTT cannot shift the labels. Store them shifted in the data.")
            if _MARK in shapes[labels.layer]:
                self._axes |= dict.fromkeys([output, keys.mask(output)], shapes[labels.layer].index(_MARK) + 1)

    def count(self, batch: Batch) -> int:
        lengths = {key: batch[key].shape[axis] for key, axis in self._time_axes(batch).items()}
        if len(set(lengths.values())) > 1:
            raise MismatchError(f"Truncated BPTT expects sequences of one length, found {lengths}. Pad and mask them.")
        return int(-(-max(lengths.values()) // self._length))

    def segment(self, batch: Batch, number: int) -> Batch:
        steps = slice(number * self._length, (number + 1) * self._length)
        return {
            **batch,
            **{key: batch[key][(*[slice(None)] * axis, steps)] for key, axis in self._time_axes(batch).items()},
        }

    def _time_axes(self, batch: Batch) -> dict[str, int]:
        axes = {key: axis for key, axis in self._axes.items() if key in batch}
        for output, labels in self._labels.items():
            if output in axes and labels.are_indices(batch) and labels.axis < axes[output]:
                axes[output] -= 1
        return axes


def _with_time_marked(network: Network) -> Network:
    """The first choice of time axes that every recurrent layer runs along."""
    recurrent = [node.name for node in network.nodes if isinstance(node.layer, Recurrent)]
    for inputs in itertools.islice(itertools.product(*map(_choices, network.inputs)), 1000):
        marked = replace(network, inputs=inputs)
        try:
            shapes = marked.shapes()
        except MismatchError:
            continue
        reaches_an_output = any(_MARK in shapes[each.node] for each in network.outputs)
        if all(shapes[name][0] == _MARK for name in recurrent) and (recurrent or reaches_an_output):
            return marked
    raise UnsupportedError("Truncated BPTT needs a network that takes sequences of any length, and this one does not.")


def _choices(given: Input) -> list[Input]:
    shape = given.shape
    axes = [axis for axis, size in enumerate(shape) if size is None or None not in shape]
    return [*(replace(given, shape=(*shape[:axis], _MARK, *shape[axis + 1 :])) for axis in reversed(axes)), given]
