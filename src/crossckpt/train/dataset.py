"""Arrays matched to a network's inputs and outputs. What does not fit is refused here, before the first step.

An array may be mapped from a file larger than memory, so it is only ever read a few rows at a time.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import xxhash
from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint, Run
from crossckpt.core.errors import MismatchError, UnsupportedError
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network
from crossckpt.core.normalizer import Normalizer
from crossckpt.core.objective import Objective
from crossckpt.core.shapes import show
from crossckpt.core.tensor import Array, raw_bytes
from crossckpt.graph import keys
from crossckpt.train.columns import DOMAIN_KEY, Column, columns_of
from crossckpt.train.data_files.fitting import fitted_table
from crossckpt.train.masks import layers_heeding
from crossckpt.train.sources import NamedArrays

_VALUES_AT_ONCE = 2**22
_CACHED_FORMS = 64
_SOFT_LABELS = (
    "it is divided by the labels' class weights, as PyTorch does for class indices. These labels are probabilities, "
    "which PyTorch counts instead: add divide_by=labels to --loss"
)


class Dataset:
    """`forms` keeps the columns by the arrays' shapes, for an iterable whose batches are a dataset each."""

    def __init__(
        self,
        data: NamedArrays,
        network: Network,
        objective: Objective,
        normalizer: Normalizer,
        forms: dict[object, list[Column]] | None = None,
    ) -> None:
        arrays, forms = data.arrays, {} if forms is None else forms
        form = tuple([(key, array.shape, array.dtype) for key, array in arrays.items()])
        try:
            if form not in forms:
                if len(forms) == _CACHED_FORMS:
                    forms.clear()
                forms[form] = columns_of(arrays, network, objective, normalizer)
            self._adopt(arrays, forms[form])
        except MismatchError as error:
            raise MismatchError(f"{data.title} does not fit the model: {error}.", error.mismatches) from None
        if len(network.inputs) > 1:
            _require_agreeing_masks(arrays, forms[form], network)

    def _adopt(self, arrays: Mapping[str, Array], columns: list[Column]) -> None:
        self._columns = [(column, arrays[column.key]) for column in columns]
        self._as_they_are = [(column.name, array) for column, array in self._columns]
        self._to_fit = [
            column
            for column, array in self._columns
            if column.scaling or column.fill is not None or array.shape[1:] != column.shape
        ]
        lengths = {column.key: len(array) for column, array in self._columns}
        if DOMAIN_KEY in arrays and DOMAIN_KEY not in lengths:
            domains = _domains(arrays[DOMAIN_KEY])
            self._as_they_are.append((keys.DOMAIN, domains))
            lengths[DOMAIN_KEY] = len(domains)
        if len(set(lengths.values())) > 1:
            raise MismatchError(f"expected the same number of rows in every array, found {lengths}")
        self.rows = len(self._columns[0][1])
        # `take` is faster than indexing, but first copies the whole of any other array.
        self._can_take = all(array.flags.c_contiguous and array.flags.aligned for _, array in self._as_they_are)
        for column, array in self._columns:
            if column.span is not None:
                _require_indices(array, column.span, column.absent, column.key)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the values as they are trained on, so that a copy saved in another dtype is the same data."""
        digest = xxhash.xxh3_128()
        for column, array in self._columns:
            digest.update(repr((self.rows, *column.shape)).encode())
            for _, piece in _pieces(array):
                digest.update(raw_bytes(np.ascontiguousarray(piece, np.float32)))
        return digest.hexdigest()

    def has_soft_labels(self, output: str) -> bool:
        """Whether some label is neither a class index nor a one-hot row."""
        dense = (array for column, array in self._columns if column.name == output and column.span is None)
        return any(((piece != 0) & (piece != 1)).any() for array in dense for _, piece in _pieces(array))

    def batch(self, rows: Array | slice) -> dict[str, Array]:
        """Normalized inputs, labels, masks and domains."""
        if isinstance(rows, slice) or not self._can_take:
            batch = {name: array[rows] for name, array in self._as_they_are}
        else:
            batch = {name: array.take(rows, 0) for name, array in self._as_they_are}
        for column in self._to_fit:
            batch[column.name] = column.fit(batch[column.name])
        return batch


class Fitter:
    """Makes the datasets of one run, and reports what their files leave open."""

    def __init__(self, checkpoint: Checkpoint, report: Callable[[Iterable[Finding]], None]) -> None:
        assert checkpoint.network and checkpoint.objective
        self.network, self.objective, self._normalizer = checkpoint.network, checkpoint.objective, checkpoint.normalizer
        self._report, self._forms = report, dict[object, list[Column]]()
        self._names = Run(classes=checkpoint.run.classes, columns=checkpoint.run.columns)

    def dataset(self, data: NamedArrays) -> Dataset:
        data = fitted_table(data, self.network, self.objective, self._names)
        self._report(data.findings)
        dataset = Dataset(data, self.network, self.objective, self._normalizer, self._forms)
        if data.classes or data.columns:
            self._names = Run(classes=data.classes or self._names.classes, columns=data.columns or self._names.columns)
        for loss in self.objective.losses:
            if loss.weights and loss.divide_by == "label_weights" and dataset.has_soft_labels(loss.output):
                self._report([Finding("assumed", "loss", _SOFT_LABELS)])
        return dataset

    def remembered_in(self, run: Run) -> Run:
        return replace(run, classes=self._names.classes, columns=self._names.columns)


def _require_agreeing_masks(arrays: Mapping[str, Array], columns: list[Column], network: Network) -> None:
    masks = {each.name: own.key for each in network.inputs for own in columns if own.name == keys.mask(each.name)}
    for first, second in itertools.combinations(masks, 2):
        shapes = network.shapes()
        both = layers_heeding(network, first, shapes).keys() & layers_heeding(network, second, shapes)
        pieces = zip(_pieces(arrays[masks[first]]), _pieces(arrays[masks[second]]), strict=False)
        if both and not all(np.array_equal(one.ravel(), other.ravel()) for (_, one), (_, other) in pieces):
            raise UnsupportedError(
                f"Layer {min(both)!r} is reached by {masks[first]!r} and {masks[second]!r}, which differ. "
                "Give both inputs the same mask."
            )


def _pieces(array: Array) -> Iterator[tuple[int, Array]]:
    rows = max(1, _VALUES_AT_ONCE // math.prod(array.shape[1:]))
    return ((start, array[start : start + rows]) for start in range(0, len(array), rows))


def _require_indices(array: Array, span: range, absent: int | None, key: str) -> None:
    for start, piece in _pieces(array):
        if piece.dtype.kind in "iu" and span.start <= int(piece.min()) and int(piece.max()) < span.stop:
            continue
        with np.errstate(invalid="ignore"):
            indices = piece.astype(np.int64)
        if (
            wrong := (indices != piece) | (((indices < span.start) | (indices >= span.stop)) & (indices != absent))
        ).any():
            place, also = tuple(np.argwhere(wrong)[0]), "" if absent is None else f" or {absent}"
            raise MismatchError(
                f"for {key!r} expected whole numbers {span.start} to {span[-1]}{also}, found {piece[place]} in row "
                f"{start + place[0]}"
            )


def _domains(array: Array) -> Array:
    if array.dtype.kind == "O":
        array = array.astype(str)
    if array.dtype.kind == "f" and array.size and np.isnan(array.max()):
        raise MismatchError(f"for {DOMAIN_KEY!r} expected every row's domain, found NaN")
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim == 2 and array.size and array.dtype.kind in "biuf":
        return np.concatenate([piece.argmax(1) for _, piece in _pieces(array)])
    if array.ndim != 1:
        raise MismatchError(
            f"for {DOMAIN_KEY!r} expected a number, name or one-hot row each, found {show(array.shape)}"
        )
    return array
