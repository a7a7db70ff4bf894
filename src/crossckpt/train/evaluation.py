"""How a model does on data that it does not train on."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from crossckpt.core.errors import MismatchError
from crossckpt.engine import Batch, Engine
from crossckpt.graph import keys
from crossckpt.train.dataset import Fitter
from crossckpt.train.feeds import datasets_in, is_arrays
from crossckpt.train.labels import Labels
from crossckpt.train.sources import Data, TableOptions, read_data


@dataclass(frozen=True)
class Evaluation:
    """`loss` is that of one batch with all the rows, without penalties. Accuracy is the first classifier's, if any."""

    loss: float
    accuracy: float | None
    accuracy_by_domain: dict[str, float]
    rows: int


class HeldOut:
    """Data that can be gone through again and again. A loader may shuffle, so only arrays have a fingerprint."""

    def __init__(self, data: Data | Iterable[Any], fitter: Fitter, batch_size: int, table: TableOptions) -> None:
        self._fitter, self._size, self._source = fitter, batch_size, data
        self._dataset = fitter.dataset(read_data(cast(Data, data), **table)) if is_arrays(data) else None

    @property
    def fingerprint(self) -> str:
        return self._dataset.fingerprint if self._dataset else ""

    def __iter__(self) -> Iterator[Batch]:
        if (dataset := self._dataset) is None:
            assert isinstance(self._source, Iterable)
            return (each.batch(slice(None)) for each in datasets_in(self._source, self._fitter))
        return (dataset.batch(slice(start, start + self._size)) for start in range(0, dataset.rows, self._size))


def evaluate(engine: Engine, outputs: Sequence[Labels], batches: Iterable[Batch]) -> Evaluation:
    classifier = next((each for each in outputs if each.classifies), None)
    summed = {keys.share(each.loss.output): np.array(1.0) for each in outputs}
    sums, divisors, rows = np.zeros(len(outputs)), np.zeros(len(outputs)), 0
    total, by_domain = np.zeros(2), collections.defaultdict[str, Any](int)
    for batch in batches:
        readings = engine.read({**batch, **summed}, (classifier.layer,) if classifier else ())
        sums += [readings[keys.loss(each.loss.output)] for each in outputs]
        divisors += [each.divisor(batch) for each in outputs]
        rows += len(batch[outputs[0].loss.output])
        if classifier:
            hits = np.stack(classifier.hits(batch, readings[keys.layer(classifier.layer)]), axis=1)
            total += hits.sum(0)
            for domain in np.unique(batch.get(keys.DOMAIN, [])):
                by_domain[_name(domain.item())] += hits[batch[keys.DOMAIN] == domain].sum(0)
    if not rows:
        raise MismatchError("Expected validation data, found an iterable that gives no batch. Pass a list or a loader.")
    divisors[[each.loss.divide_by == "nothing" for each in outputs]] = 1
    return Evaluation(
        loss=float((sums / divisors).sum()) if divisors.all() else math.nan,
        accuracy=float(total[0] / total[1]) if total[1] else None,
        accuracy_by_domain={name: float(right / count) for name, (right, count) in sorted(by_domain.items()) if count},
        rows=rows,
    )


def _name(domain: object) -> str:
    if isinstance(domain, bytes):
        return domain.decode(errors="replace")
    return f"{domain:g}" if isinstance(domain, float) else str(domain)
