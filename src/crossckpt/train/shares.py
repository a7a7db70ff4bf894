"""How much each batch counts in a step that has several: on one rank after another, or on several ranks at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crossckpt.core.checkpoint import Run
from crossckpt.engine import Batch
from crossckpt.graph import keys
from crossckpt.train.labels import Labels
from crossckpt.train.ranks import Ranks


@dataclass(frozen=True)
class Shares:
    """For each of this rank's batches, what is fed with it and its weight by rows.

    rows: those of the whole step. whole: what the reported loss is divided by, below 1 only in a short "fixed" step.
    """

    feeds: list[Batch]
    weights: list[float]
    rows: int
    whole: float


def shares_of(batches: Sequence[Batch], real: int, outputs: Sequence[Labels], run: Run, ranks: Ranks) -> Shares:
    """The ranks' n-th batches always count as one batch. Those after the first `real` are stand-ins with no weight."""
    own = np.zeros((max(run.accumulate, len(batches)), len(outputs) + 1))
    for counts, batch in zip(own, batches[:real], strict=False):
        counts[:] = [*(_divisor(each, batch, run) for each in outputs), len(batch[outputs[0].loss.output])]
    totals = ranks.add_up(own.copy())
    rows, present = int(totals[:, -1].sum()), np.count_nonzero(totals[:, -1])
    if run.weighting in ("pooled", "pooled_unshifted"):
        totals[:], weight, whole = totals.sum(0), 1.0, 1.0
    elif run.weighting == "sum":
        weight, whole = 1.0, 1.0
    else:
        weight = 1 / (present if run.weighting == "mean" else len(own))
        whole = present * weight
    totals[:, :-1][:, [each.loss.divide_by == "nothing" for each in outputs]] = 1
    feeds: list[Batch] = []
    weights = []
    for index in range(len(batches)):
        # With no label to count, the loss is NaN, as in PyTorch.
        with np.errstate(divide="ignore"):
            *factors, per_row = weight / totals[index] if index < real else np.zeros(len(outputs) + 1)
        weights.append(float(own[index, -1] * per_row))
        feed = {keys.share(each.loss.output): factor for each, factor in zip(outputs, factors, strict=True)}
        feed |= {keys.penalty_share(False): weights[-1], keys.penalty_share(True): weights[-1] * per_row / weight}
        feeds.append({key: np.array(value) for key, value in feed.items()})
    return Shares(feeds, weights, rows, whole)


def _divisor(labels: Labels, batch: Batch, run: Run) -> float:
    loss = labels.loss
    if run.weighting == "pooled_unshifted" and loss.predicts_next:
        return float(np.count_nonzero(batch[loss.output] != loss.ignore_index))
    return labels.divisor(batch)
