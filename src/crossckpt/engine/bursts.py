"""Many plain steps of a small model, with their Python done beforehand.

onnxruntime pushes the interpreter out of the processor's caches, so between two runs each line costs three times as
much as in a loop of its own.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from crossckpt.core.tensor import raw_bytes
from crossckpt.engine import Batch
from crossckpt.engine.passes import Pass
from crossckpt.engine.state import State
from crossckpt.engine.updating import Update


def burst(
    step: Pass, update: Update, state: State, block: Batch, rates: Sequence[Sequence[float]], rows: int
) -> Iterator[float]:
    """As `Engine.take_steps`."""
    if not step.is_plain or (plan := update.plan(rates, rows)) is None:
        return
    targets, sources = [plan.target], [plan.scalars]
    for key, bound in step.feeds:
        values, size = raw_bytes(np.ascontiguousarray(block[key], bound.dtype)), bound.nbytes
        targets.append(raw_bytes(bound))
        sources.append([values[start : start + size] for start in range(0, len(values), size)])
    copies = [list(zip(targets, own, strict=True)) for own in zip(*sources, strict=True)]
    compute, apply, limit = step.run_as_fed, plan.run, plan.safe_squares
    gradient, reported, dot, is_finite = state.gradient, step.loss.reshape(1).data, np.vdot, math.isfinite
    for own in copies:
        for target, source in own:
            target[:] = source
        try:
            compute()
        except RuntimeError:
            return
        loss = reported[0]
        if not (is_finite(loss) and float(dot(gradient, gradient)) < limit):
            return
        apply()
        state.steps_taken += 1
        yield loss
