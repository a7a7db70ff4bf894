"""Rules for what comes down to a matrix product."""

import math
import string
from collections.abc import Callable

import numpy as np

from crossckpt.graph.exported.values import Call, NoGradientError


def _cumulative_sum(call: Call) -> str:
    axis, rank = int(np.ravel(call.constant(1))[0]) % len(call.shape), len(call.shape)
    size, order = call.shape[axis], list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    triangle = np.triu(np.ones((size, size)), call.settings.get("exclusive", 0))
    matrix = call.graph.constant(triangle.T if call.settings.get("reverse") else triangle)
    product = call.graph.op("MatMul", call.graph.reshape(call.transposed(call.x, order), -1, size), matrix)
    return call.transposed(call.reshaped(product, tuple(call.shape[each] for each in order)), order)


def _matmul(call: Call) -> str:
    first, second = call.names
    if min(call.value(0).rank, call.value(1).rank) > 1:
        return call.graph.op("MatMul", first, second)
    first = call.graph.reshape(first, 1, -1) if call.value(0).rank == 1 else first
    second = call.graph.reshape(second, -1, 1) if call.value(1).rank == 1 else second
    return call.reshaped(call.graph.op("MatMul", first, second), call.result_shape)


def _einsum(call: Call) -> str:
    graph = call.graph
    terms, target = _spelled_out(call.settings["equation"], [call.value(at).rank for at in range(len(call.inputs))])
    sizes: dict[str, int] = {}
    for at, term in enumerate(terms):
        for letter, size in zip(term, call.value(at).shape, strict=True):
            if term.count(letter) > 1 or sizes.setdefault(letter, size) != size:
                raise NoGradientError("for a diagonal, or an axis that is broadcast")

    def arranged(value: str, term: str, *groups: str) -> str:
        """Sums over the letters that are in no group, and makes each group one axis."""
        wanted = "".join(groups)
        if summed := [axis for axis, letter in enumerate(term) if letter not in wanted]:
            value = graph.op("ReduceSum", value, graph.ints(*summed), keepdims=0)
        left = [letter for letter in term if letter in wanted]
        value = call.transposed(value, [left.index(letter) for letter in wanted])
        return call.reshaped(value, tuple(math.prod(sizes[letter] for letter in group) for group in groups))

    value, term = call.x, terms[0]
    for at, other in enumerate(terms[1:], start=1):
        later = target + "".join(terms[at + 1 :])
        shared = "".join(letter for letter in term if letter in other and letter in later)
        inner = "".join(letter for letter in term if letter in other and letter not in later)
        rows = "".join(letter for letter in term if letter not in other and letter in later)
        columns = "".join(letter for letter in other if letter not in term and letter in later)
        factors = arranged(value, term, shared, rows, inner), arranged(call.name(at), other, shared, inner, columns)
        term = shared + rows + columns
        value = call.reshaped(graph.op("MatMul", *factors), tuple(sizes[letter] for letter in term))
    return arranged(value, term, *target)


def _spelled_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    left, arrow, target = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        target = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return terms, target.replace("...", spare)


RULES: dict[str, Callable[[Call], str | list[str]]] = {"CumSum": _cumulative_sum, "Einsum": _einsum, "MatMul": _matmul}
