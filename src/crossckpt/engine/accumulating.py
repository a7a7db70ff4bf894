"""The gradients of a step's earlier batches."""

import functools
from collections.abc import Callable

from crossckpt.core.tensor import Array
from crossckpt.engine.hardware import Hardware
from crossckpt.engine.runtime import Program
from crossckpt.graph.update import sum_model


class Accumulator:
    """Adds by graphs, so that the gradients stay on a GPU. It takes no memory until it is used."""

    def __init__(self, gradient: Array, hardware: Hardware) -> None:
        self.holds = False
        self._gradient, self._hardware = gradient, hardware

    def hold(self) -> None:
        self._sums["add" if self.holds else "start"]()
        self.holds = True

    def release(self) -> None:
        """Add what is held to the gradient."""
        if self.holds:
            self._sums["release"]()
            self.holds = False

    @functools.cached_property
    def _sums(self) -> dict[str, Callable[[], None]]:
        gradient, held = self._gradient, self._hardware.zeros(self._gradient.shape)

        def adding(target: Array, **terms: Array) -> Callable[[], None]:
            program = Program(sum_model(target.size, list(terms)), self._hardware, threads=1)
            return program.bind(terms, {"sum": target})

        return {
            "start": adding(held, gradient=gradient),
            "add": adding(held, held=held, gradient=gradient),
            "release": adding(gradient, held=held, gradient=gradient),
        }
