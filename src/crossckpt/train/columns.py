"""Which array of the data is which input, label or mask, and how its rows are to be shaped. Reads no values."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.layers import Flatten, Reshape
from crossckpt.core.network import Input, Network
from crossckpt.core.normalizer import Normalizer, Scaling
from crossckpt.core.objective import Objective
from crossckpt.core.shapes import Shape, known, show
from crossckpt.core.tensor import Array
from crossckpt.graph import keys
from crossckpt.train.labels import Labels, one_hot
from crossckpt.train.masks import layers_heeding

DOMAIN_KEY = "domain"
_Row = tuple[int, ...]


@dataclass(frozen=True)
class Column:
    """The data's array `key`, whose rows take `shape` and are fed as `name`.

    span, absent: it holds whole numbers in this range, or the one that marks a label as absent.
    fill: the data lacks this input, which holds one value. Only the count of the array's rows is used.
    spread: the axis and the count of the classes, where indices must become one-hot rows.
    scaling: the normalizer's, with the shape of the rows that it applies to.
    """

    key: str
    name: str
    shape: _Row
    span: range | None = None
    absent: int | None = None
    spread: tuple[int, int] | None = None
    scaling: tuple[Scaling, _Row] | None = None
    fill: int | None = None

    def fit(self, rows: Array) -> Array:
        if self.fill is not None:
            return np.full((len(rows), *self.shape), self.fill)
        rows = rows.reshape(len(rows), *self.shape)
        if self.spread:
            rows = one_hot(rows, *self.spread)
        if self.scaling:
            rows = self.scaling[0].apply(rows.reshape(-1, *self.scaling[1])).reshape(rows.shape)
        return rows


def columns_of(
    arrays: Mapping[str, Array], network: Network, objective: Objective, normalizer: Normalizer
) -> list[Column]:
    """Inputs, then labels, then masks."""
    defaults, needed = input_defaults(network), network.inputs[:1]
    needed += tuple(each for each in network.inputs[1:] if each.name in arrays or each.name not in defaults)
    names = _pick(arrays, [each.name for each in needed], [loss.output for loss in objective.losses], defaults)
    columns = [_input(names[each.name], arrays[names[each.name]].shape[1:], each, network) for each in needed]
    columns += [
        Column(columns[0].key, name, columns[0].shape, fill=fill)
        for name, fill in defaults.items()
        if name not in names
    ]
    shapes = network.shapes({column.name: column.shape for column in columns})
    masks = []
    for each in network.inputs:
        if key := names.get(keys.mask(each.name)):
            masks.append(_input_mask(key, arrays[key].shape[1:], each.name, network, shapes))
    for loss in objective.losses:
        labels, key = Labels(loss, network, shapes), names[loss.output]
        columns.append(_labels(key, arrays[key], labels, is_scaled=loss.output in normalizer))
        if mask_key := names.get(keys.mask(loss.output)):
            masks.append(_label_mask(mask_key, arrays[mask_key].shape[1:], labels))
    for index, column in enumerate(columns):
        if scaling := normalizer.get(column.name):
            shape = _shape_to_scale(column, scaling, arrays[column.key].shape[1:])
            columns[index] = dataclasses.replace(column, scaling=(scaling, shape))
    return columns + masks


def input_defaults(network: Network) -> dict[str, int]:
    """The inputs that the data may leave out, with the value that fills each."""
    ports = {each.name: network.port_of(each.name) for each in network.inputs[1:]}
    return {name: port.default for name, port in ports.items() if port and port.default is not None}


def _pick(
    arrays: Mapping[str, Array], inputs: list[str], outputs: list[str], optional: Collection[str]
) -> dict[str, str]:
    """Each input's and output's key: its own name, or `x` and `y` where there is only one. A mask's ends in `_mask`."""
    ends = [*inputs, *outputs]
    found: dict[str, str] = {}
    masks: dict[str, str] = {}
    for names, shorts in [(inputs, ["x"]), (outputs, ["y", "labels"])]:
        required = [name for name in names if name not in optional]
        for name in names:
            choices = [*(short for short in shorts if required == [name] and short not in ends), name]
            found[name] = next((key for key in choices if key in arrays), choices[0])
            # The last lets a batch serve as data again.
            mask_keys = [*(f"{each}_mask" for each in choices), keys.mask(name)]
            present = [key for key in mask_keys if key in arrays and key not in ends]
            masks |= {keys.mask(name): key for key in present[:1]}
    if missing := [key for key in found.values() if key not in arrays]:
        raise MismatchError(
            f"expected the arrays {list(found.values())}, found {list(arrays)}",
            [Mismatch("missing_key", key, "an array", None) for key in missing],
        )
    for key in [*found.values(), *masks.values()]:
        array = arrays[key]
        if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
            raise MismatchError(f"for {key!r} expected rows of real numbers, found {array.dtype} {show(array.shape)}")
    return found | masks


def _input(key: str, found: _Row, target: Input, network: Network) -> Column:
    sizes = known(target.shape)
    if sizes is not None and (_squeezed(found) == _squeezed(sizes) or _is_rearranged_to(found, sizes, target, network)):
        found = sizes
    elif target.dtype == "int64" and len(found) == len(target.shape) + 1 == 2 and 1 in found:
        found = (math.prod(found),)
    return Column(key, target.name, found, _index_span(target, network) if target.dtype == "int64" else None)


def _labels(key: str, array: Array, labels: Labels, is_scaled: bool) -> Column:
    loss, sizes, found = labels.loss, labels.sizes, array.shape[1:]
    if loss.kind == "cross_entropy" and labels.classes == 1:
        raise MismatchError(
            f"a cross entropy needs at least 2 classes on axis {loss.class_axis}, and output {loss.output!r} has "
            f"rows of {show(sizes)}. For a single probability pass --loss binary-cross-entropy"
        )
    if _squeezed(found) == _squeezed(sizes) and not loss.predicts_next:
        return Column(key, loss.output, sizes)
    # For a regression, one column of whole numbers is more likely the wrong array than classes.
    may_be_indices = labels.classifies and (loss.kind == "cross_entropy" or array.dtype.kind in "iu")
    if labels.classes == 1 or not may_be_indices or _squeezed(found) != _squeezed(labels.without_classes):
        expected = f"rows of {show(sizes)}{' or class indices' * (loss.kind == 'cross_entropy')}"
        expected = f"class indices in rows of {show(labels.without_classes)}" if loss.predicts_next else expected
        raise MismatchError(
            f"for the labels of {loss.output!r} expected {expected}, found rows of {show(found)}",
            [Mismatch("shape", loss.output, list(sizes), list(found))],
        )
    spread = (labels.axis, labels.classes) if is_scaled else None
    return Column(key, loss.output, labels.without_classes, range(labels.classes), loss.ignore_index, spread)


def _input_mask(key: str, found: _Row, name: str, network: Network, shapes: Mapping[str, Shape]) -> Column:
    lengths = set(layers_heeding(network, name, shapes).values())
    if not lengths:
        raise MismatchError(f"no layer after input {name!r} heeds a mask over time, so {key!r} would do nothing")
    if len(_squeezed(found)) > 1 or lengths != {math.prod(found)}:
        raise MismatchError(f"for {key!r} expected rows of {show([lengths.pop()])}, found rows of {show(found)}")
    return Column(key, keys.mask(name), (math.prod(found),))


def _label_mask(key: str, found: _Row, labels: Labels) -> Column:
    loss, name = labels.loss, keys.mask(labels.loss.output)
    if _squeezed(found) == _squeezed(labels.without_classes):
        return Column(key, name, tuple(1 if axis == labels.axis else n for axis, n in enumerate(labels.sizes, 1)))
    is_elementwise = loss.kind not in ("cross_entropy", "kl_divergence", "cosine")
    if is_elementwise and loss.divide_by in ("rows", "nothing") and _squeezed(found) == _squeezed(labels.sizes):
        return Column(key, name, labels.sizes)
    raise MismatchError(f"for {key!r} expected rows of {show(labels.without_classes)}, found rows of {show(found)}")


def _shape_to_scale(column: Column, scaling: Scaling, given: _Row) -> _Row:
    """Statistics for each channel need the images as they were given, even if the network takes them flat."""
    count, shape = scaling.terms()[0].size, column.fit(np.zeros((1, *column.shape))).shape[1:]
    if count == 1 or shape[:1] == (count,):
        return shape
    if given[:1] == (count,) and math.prod(given) == math.prod(shape):
        return given
    raise MismatchError(f"the normalizer of {column.name!r} has {count} columns, found rows of {show(given)}")


def _is_rearranged_to(found: _Row, sizes: _Row, target: Input, network: Network) -> bool:
    """Whether the network's first act makes the difference meaningless, as between flat and unflattened images."""
    readers = [node.layer for node in network.nodes if target.name in node.inputs]
    return math.prod(found) == math.prod(sizes) and all(
        (isinstance(layer, Reshape) and layer.shape == found)
        or (isinstance(layer, Flatten) and 1 in (len(found), len(sizes)))
        for layer in readers
    )


def _index_span(target: Input, network: Network) -> range:
    limit = network.index_limit(target.name)
    return range(limit) if limit else range(-(2**62), 2**62)


def _squeezed(shape: _Row) -> _Row:
    return tuple(size for size in shape if size != 1)
