"""Arrays matched to a network's inputs and outputs. What does not fit is refused here, before the first step."""

import functools

import numpy as np
import xxhash

from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.layers import Activation, Embedding, Flatten, Layer, Reshape, Softmax
from crossckpt.core.network import Input, Network
from crossckpt.core.normalizer import Normalizer, Scaling
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.shapes import Shape, ShapeError, known, position, show
from crossckpt.core.tensor import Array, raw_bytes
from crossckpt.train.sources import NamedArrays


class Dataset:
    def __init__(self, data: NamedArrays, network: Network, objective: Objective, normalizer: Normalizer) -> None:
        self._arrays: dict[str, Array] = {}
        # Labels given as class indices become one-hot a batch at a time: output name -> (class axis, classes).
        self._indexed: dict[str, tuple[int, int]] = {}
        self._row_shapes: dict[str, tuple[int, ...]] = {}
        try:
            found = _pick(data, [each.name for each in network.inputs], [loss.output for loss in objective.losses])
            for each in network.inputs:
                self._arrays[each.name] = _fit_input(found[each.name], each, network)
                self._row_shapes[each.name] = self._arrays[each.name].shape[1:]
            shapes = network.shapes(self._row_shapes)
            for loss in objective.losses:
                node = network.node_of(loss.output)
                self._add_labels(found[loss.output], loss, shapes[node.name], node.layer)
            self._scalings = {
                name: (scaling, self._shape_to_scale(name, scaling, found[name].shape[1:]))
                for name, scaling in normalizer.items()
                if name in found
            }
        except MismatchError as error:
            raise MismatchError(f"{data.title} does not fit the model: {error}.", error.mismatches) from None
        self.rows = len(next(iter(self._arrays.values())))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the values as they are trained on, so that a copy saved in another dtype is the same data."""
        digest = xxhash.xxh3_128()
        for array in self._arrays.values():
            digest.update(repr(array.shape).encode())
            rows_at_once = max(1, 2**22 // max(1, array[0].size))
            for start in range(0, self.rows, rows_at_once):
                digest.update(raw_bytes(np.ascontiguousarray(array[start : start + rows_at_once], np.float32)))
        return digest.hexdigest()

    def batch_shapes(self, rows: int) -> dict[str, tuple[int, ...]]:
        return {name: (rows, *shape) for name, shape in self._row_shapes.items()}

    def batch(self, rows: Array | slice) -> dict[str, Array]:
        """Normalized inputs and dense labels."""
        batch = {name: array[rows] for name, array in self._arrays.items()}
        for name, (axis, classes) in self._indexed.items():
            batch[name] = np.moveaxis(batch[name][..., None] == np.arange(classes), -1, axis)
        for name, (scaling, shape) in self._scalings.items():
            batch[name] = scaling.apply(batch[name].reshape(-1, *shape)).reshape(batch[name].shape)
        return batch

    def _add_labels(self, labels: Array, loss: Loss, shape: Shape, last_layer: Layer) -> None:
        sizes = known(shape)
        assert sizes is not None
        what = f"the labels of {loss.output!r}"
        self._row_shapes[loss.output] = sizes
        try:
            axis = position(sizes, loss.class_axis)
        except ShapeError:
            axis = None
        classes = 1 if axis is None else sizes[axis]
        if loss.kind == "cross_entropy" and classes == 1:
            raise MismatchError(
                f"a cross entropy needs at least 2 classes on axis {loss.class_axis}, and output {loss.output!r} has "
                f"rows of {show(sizes)}. For a single probability pass --loss binary-cross-entropy"
            )
        if _squeezed(labels.shape[1:]) == _squeezed(sizes):
            self._arrays[loss.output] = labels.reshape(len(labels), *sizes)
            return
        # For a regression, one column of whole numbers is more likely the wrong array than classes.
        classifies = loss.kind.endswith("cross_entropy") or last_layer in (Softmax(1), Softmax(), Activation("sigmoid"))
        may_be_indices = classes > 1 and classifies and (loss.kind == "cross_entropy" or labels.dtype.kind in "iu")
        without_classes = tuple(size for index, size in enumerate(sizes) if index != axis)
        if axis is None or not may_be_indices or _squeezed(labels.shape[1:]) != _squeezed(without_classes):
            alternative = " or class indices" if loss.kind == "cross_entropy" else ""
            raise MismatchError(
                f"for {what} expected rows of {show(sizes)}{alternative}, found rows of {show(labels.shape[1:])}",
                [Mismatch("shape", loss.output, list(sizes), list(labels.shape[1:]))],
            )
        self._arrays[loss.output] = _indices(labels, classes, what).reshape(len(labels), *without_classes)
        self._indexed[loss.output] = (axis + 1, classes)

    def _shape_to_scale(self, name: str, scaling: Scaling, given: tuple[int, ...]) -> tuple[int, ...]:
        """Statistics for each channel need the images as they were given, even if the network takes them flat."""
        columns, shape = scaling.terms()[0].size, self._row_shapes[name]
        if columns == 1 or shape[:1] == (columns,):
            return shape
        if given[:1] == (columns,) and np.prod(given) == np.prod(shape):
            return given
        raise MismatchError(f"the normalizer of {name!r} has {columns} columns, found rows of {show(given)}")


def _pick(data: NamedArrays, inputs: list[str], outputs: list[str]) -> dict[str, Array]:
    """Each input's and output's array: under its own name, or `x` and `y` where there is only one."""
    keys: dict[str, str] = {}
    for names, short in [(inputs, "x"), (outputs, "y")]:
        use_short = len(names) == 1 and short not in [*inputs, *outputs] and (
            short in data.arrays or names[0] not in data.arrays
        )  # fmt: skip
        keys |= {name: short if use_short else name for name in names}
    if missing := [key for key in keys.values() if key not in data.arrays]:
        raise MismatchError(
            f"expected the arrays {list(keys.values())}, found {list(data.arrays)}",
            [Mismatch("missing_key", key, "an array", None) for key in missing],
        )
    for key in keys.values():
        array = data.arrays[key]
        if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
            raise MismatchError(f"for {key!r} expected rows of real numbers, found {array.dtype} {show(array.shape)}")
    lengths = {key: len(data.arrays[key]) for key in keys.values()}
    if len(set(lengths.values())) > 1:
        raise MismatchError(f"expected the same number of rows in every array, found {lengths}")
    return {name: data.arrays[key] for name, key in keys.items()}


def _fit_input(array: Array, target: Input, network: Network) -> Array:
    sizes, found = known(target.shape), array.shape[1:]
    if sizes is not None and (_squeezed(found) == _squeezed(sizes) or _is_rearranged_to(found, sizes, target, network)):
        array = array.reshape(len(array), *sizes)
    if target.dtype == "int64":
        return _indices(array, _table_rows(target, network), f"input {target.name!r}")
    return array


def _is_rearranged_to(found: tuple[int, ...], sizes: tuple[int, ...], target: Input, network: Network) -> bool:
    """Whether the network's first act makes the difference meaningless, as between flat and unflattened images."""
    readers = [node.layer for node in network.nodes if target.name in node.inputs]
    return np.prod(found) == np.prod(sizes) and all(
        (isinstance(layer, Reshape) and layer.shape == found)
        or (isinstance(layer, Flatten) and 1 in (len(found), len(sizes)))
        for layer in readers
    )


def _table_rows(target: Input, network: Network) -> int:
    """The size of the smallest embedding that this input's indices reach."""
    carriers, limits = {target.name}, [np.iinfo(np.int64).max]
    for node in network.nodes:
        if carriers.intersection(node.inputs):
            if isinstance(node.layer, Embedding):
                limits.append(node.layer.rows)
            else:
                carriers.add(node.name)
    return min(limits)


def _indices(array: Array, limit: int, what: str) -> Array:
    with np.errstate(invalid="ignore"):
        indices = array.astype(np.int64)
    if (wrong := (indices != array) | (indices < 0) | (indices >= limit)).any():
        place = tuple(np.argwhere(wrong)[0])
        raise MismatchError(
            f"for {what} expected whole numbers 0 to {limit - 1}, found {array[place]} in row {place[0]}"
        )
    return indices


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
