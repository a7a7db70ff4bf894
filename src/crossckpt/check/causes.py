"""Why two tensors differ: each usual mistake is undone in turn, to see whether they then agree."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from crossckpt.check.ledger import gap_between
from crossckpt.core.tensor import Array

_CLOSE = 1e-5
_GATES = {4: "ifgo", 3: "rzn"}
_AND_STATE = "in the weight and in its optimizer state"


def explain(expected: Array, found: Array, gates: int) -> tuple[str, str] | None:
    """The cause and its fix. `gates` is the number of gates along the first axis."""
    if expected.size != found.size or not expected.size:
        return None
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    with np.errstate(all="ignore"):
        is_shuffled = _agree(np.sort(expected, axis=None), np.sort(found, axis=None))
        guesses = _rearrangements(expected.shape, found, gates) if is_shuffled else _rescalings(expected, found)
        cause = next(((cause, fix) for undone, cause, fix in guesses if _agree(expected, undone)), None)
    if cause is None and is_shuffled:
        return "B has the same values in another order", "Compare how the two sides lay this tensor out."
    if cause is None and not found.any():
        return "B has only zeros here, as in a new model or optimizer", "Check that it is loaded, and not left out."
    return cause


def _agree(expected: Array, found: Array) -> bool:
    return expected.shape == found.shape and gap_between(expected, found).relative <= _CLOSE


def _rearrangements(shape: tuple[int, ...], found: Array, gates: int) -> Iterator[tuple[Array, str, str]]:
    if found.ndim == 2:
        yield found.T, "B has it transposed", f"Transpose it back, {_AND_STATE}."
    for axes in itertools.permutations(range(found.ndim)) if 2 < found.ndim <= 5 else ():
        fix = f"Permute its axes by {axes}, {_AND_STATE}."
        yield found.transpose(axes), "B has it transposed: its axes are in another order", fix
    if found.shape != shape:
        yield found.reshape(shape), "B has the same values in another shape", f"Reshape it to {list(shape)}."
        return
    if gates in _GATES and shape[0] % gates == 0:
        letters = _GATES[gates]
        for order in itertools.permutations(range(gates)):
            held = ", ".join(letters[order.index(place)] for place in range(gates))
            cause = f"B has swapped gates: {held}, where A has {', '.join(letters)}"
            fix = f"Take its blocks of rows in the order {list(order)}, in weights, biases and optimizer state."
            yield found.reshape(gates, -1)[list(order)].reshape(shape), cause, fix
    if found.ndim > 2:
        cause = "B has the kernel flipped, as for a true convolution"
        yield np.flip(found, tuple(range(2, found.ndim))), cause, f"Flip its spatial axes, {_AND_STATE}."
    if found.ndim > 1:
        for undone in (found.reshape(shape[::-1]).T, found.T.reshape(shape)):
            cause = "B has it transposed in memory: column-major values were read as row-major, or the reverse"
            yield undone, cause, f"Read it in the other order, {_AND_STATE}."
    if found.ndim == 2:
        for inner in _divisors(shape[1]):
            outer = shape[1] // inner
            cause = (
                f"B has another flatten order: its columns run over {outer} x {inner}, and A's over {inner} x {outer}, "
                "as channels last differs from channels first"
            )
            fix = f"Reorder the columns, {_AND_STATE}, or permute the axes before the flattening."
            yield found.reshape(-1, outer, inner).transpose(0, 2, 1).reshape(shape), cause, fix


def _rescalings(expected: Array, found: Array) -> Iterator[tuple[Array, str, str]]:
    if found.shape != expected.shape or found.size < 2:
        return
    if factor := float(np.vdot(found, expected) / np.vdot(expected, expected)):
        fix = "Undo the factor. In optimizer state, it comes from a loss or a rate on another scale: see --loss."
        yield found / factor, f"B has A's values times {factor:.4g}", fix
    yield found**2, "B has the square root of A's values, as a deviation in place of a variance", "Square it."
    yield 10 ** (2 * found), "B has log10 of the deviation, where a variance belongs", "Store 10 ** (2 * value)."


def _divisors(number: int) -> list[int]:
    small = [each for each in range(2, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
