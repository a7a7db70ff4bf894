"""Four kinds of network, with SGD and with Adam, from each framework to each of the others."""

import functools
import itertools
import re

import numpy as np
import pytest

import crossckpt
from tests.matrix.starts import RUNS, SOURCES
from tests.matrix.targets import FILE_NAMES, TARGETS, Converted
from tests.support import relative_error

pytestmark = pytest.mark.java

CELLS = [(source, target, *run) for source, target in itertools.permutations(SOURCES, 2) for run in RUNS]


class Matrix:
    """Works on demand, with one JVM for DJL's starts and one for each target."""

    def __init__(self, folders):
        self._folders = folders
        self.starts, self.outcomes = functools.cache(self._starts), functools.cache(self._outcomes)

    def _starts(self, source):
        return dict(zip(RUNS, SOURCES[source](self._folders.mktemp(source)), strict=True))

    def convert(self, source, target, *run):
        start, folder = self.starts(source)[run], self._folders.mktemp("_".join([source, target, *run]))
        return Converted(start, crossckpt.convert(start.path, folder / FILE_NAMES[target], **start.options))

    def _outcomes(self, target):
        cells = {}
        for cell in (each for each in CELLS if each[1] == target):
            try:
                cells[cell] = self.convert(*cell)
            except crossckpt.CrossckptError:
                continue  # Its own test converts it again, and fails.
        return {cell: (cells[cell], *ran) for cell, ran in zip(cells, TARGETS[target](cells.values()), strict=True)}


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    return Matrix(tmp_path_factory)


def softmax(values):
    return np.exp(values) / np.exp(values).sum(-1, keepdims=True)


@pytest.mark.parametrize("cell", CELLS, ids="-".join)
def test_the_target_gives_the_sources_outputs_and_next_ten_losses(cell, matrix):
    source, target, _, optimizer = cell
    converted, output, losses = matrix.outcomes(target).get(cell) or matrix.convert(*cell)
    expected, said = converted.start.output, converted.interface
    if output.shape != expected.shape:
        assert any(word in said for word in ("size 1", "shape", "rows"))
        output, expected = output.squeeze(), expected.squeeze()
    if "the values before it" in said:
        output = softmax(output)
    elif "softmax" in said:
        expected = softmax(expected)
    if scale := re.search(r"the source's divided by ([\d.]+)", said):
        losses = np.multiply(losses, float(scale[1]))
    errors = relative_error(output, expected), relative_error(losses, converted.start.losses)

    # Only PyTorch adds Adam's epsilon after the bias correction, which no fixed epsilon elsewhere can follow.
    reasons = [each for each in converted.result.findings if each.kind == "approximated" and "epsilon" in each.detail]
    assert not reasons or (source, optimizer) == ("pytorch", "adam")
    print(f"outputs {errors[0]:.0e}, losses {errors[1]:.0e}", *(each.detail for each in reasons))
    assert errors[0] < 1e-5
    assert errors[1] < (1e-2 if reasons else 1e-4)
