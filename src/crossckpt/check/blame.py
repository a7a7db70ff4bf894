"""From a layer whose value differs, back to the layer that is the cause."""

import math
from collections.abc import Mapping

import msgspec
import numpy as np

from crossckpt.check.feeding import arrangements
from crossckpt.check.ledger import Difference, Ledger, Measurement, gap_between
from crossckpt.check.pairing import Pairing
from crossckpt.check.running import Activations
from crossckpt.check.sides import Side
from crossckpt.core.layers import Layer
from crossckpt.core.layers.exported import Exported
from crossckpt.core.network import Node
from crossckpt.core.tensor import Array

_FIX = "Give both networks the same layer."
# How a layer's tensors are stored, or how it trains: no cause of another output.
_NO_CAUSE = ("variance_form", "counts_batches", "momentum", "unbiased", "biases", "affine", "bias", "packed")


class _Trace:
    """One side's run, seen from a layer that differs."""

    def __init__(self, side: Side, run: Activations, end: str) -> None:
        self.nodes = {node.name: node for node in side.network.nodes}
        self.values, self.end = run.values, end
        self.upstream = {end}
        for node in reversed(side.network.nodes):
            if node.name in self.upstream:
                self.upstream.update(node.inputs)
        self._sorted: dict[str, Array] = {}

    def in_order(self, name: str) -> Array:
        """A layer's values in each row, sorted, so that their arrangement does not count."""
        if name not in self._sorted:
            self._sorted[name] = np.sort(self.values[name].reshape(len(self.values[name]), -1))
        return self._sorted[name]

    def strays(self, other: "_Trace", limit: float) -> list[Node]:
        """The layers that lead to the end and give what no layer of the other side gives, in running order."""
        found, pending = {self.end}, [self.end]
        while pending:
            for name in self.nodes[pending.pop()].inputs:
                if (
                    name in self.nodes
                    and name in self.values
                    and name not in found
                    and not self._is_in(name, other, limit)
                ):
                    found.add(name)
                    pending.append(name)
        return [node for name, node in self.nodes.items() if name in found]

    def _is_in(self, name: str, other: "_Trace", limit: float) -> bool:
        alike = (
            each for each in other.upstream & other.values.keys() if other.values[each].size == self.values[name].size
        )
        return any(gap_between(self.in_order(name), other.in_order(each)).relative <= limit for each in alike)


def blame(
    a: Side,
    b: Side,
    twins: Mapping[str, str],
    run_a: Activations,
    run_b: Activations,
    ends: tuple[str, str],
    ledger: Ledger,
) -> None:
    """`ends` is the first pair of layers known to differ. Layers without tensors before them may be the cause."""
    left, right, limit = _Trace(a, run_a, ends[0]), _Trace(b, run_b, ends[1]), ledger.limit("layers")
    wanted, found = left.strays(right, limit)[0], right.strays(left, limit)[0]
    # An exported graph has no layers to show, and a tensor that differs says more.
    is_opaque = isinstance(wanted.layer, Exported) or isinstance(found.layer, Exported)
    if is_opaque and any(each.layer not in (None, *left.nodes) for each in ledger.differences):
        return
    ledger.first_layer = wanted.name
    expected, got = run_a.values[wanted.name], run_b.values[found.name]
    gaps = [gap_between(expected, moved) for moved, _ in arrangements(got, expected.shape, even_if_equal=False)]
    if gaps:
        gap = min(gaps, key=lambda each: each.relative)
        ledger.differ(wanted.name, gap, wanted.name, "first layer to diverge")
        _chart(Measurement("layers", wanted.name, gap.absolute, gap.relative, limit), list(left.nodes), ledger)
    else:
        shapes = list(expected.shape[1:]), list(got.shape[1:])
        ledger.add(Difference("shape", wanted.name, *shapes, wanted.name, "first layer to diverge"))
    own = set(wanted.tensors.values())
    if not any(each.name in own for each in ledger.differences):
        ledger.diagnose(wanted.name, *_cause(wanted, found, twins, left, right, limit))


def _chart(measurement: Measurement, order: list[str], ledger: Ledger) -> None:
    """Puts a layer without tensors in its place among those that were measured."""
    layers = {each.name: each for each in [*ledger.measurements, measurement] if each.stage == "layers"}
    others = [each for each in ledger.measurements if each.stage != "layers"]
    ledger.measurements[:] = [*(layers[name] for name in order if name in layers), *others]


def compare_epsilons(pairing: Pairing, ledger: Ledger) -> None:
    """A wrong epsilon may not show on one batch, and will on inputs of a smaller spread."""
    for left, right in pairing.pairs:
        wanted, found = (getattr(unit.node and unit.node.layer, "epsilon", None) for unit in (left, right))
        if wanted is not None and found is not None and not math.isclose(wanted, found, rel_tol=1e-6):
            ledger.add(Difference("value", f"{left.layer}: epsilon", wanted, found, left.layer))
            ledger.diagnose(left.layer, f"A has epsilon={wanted!r}, and B has epsilon={found!r}", _FIX)


def _cause(wanted: Node, found: Node, twins: Mapping[str, str], a: _Trace, b: _Trace, limit: float) -> tuple[str, str]:
    if isinstance(wanted.layer, Exported) or isinstance(found.layer, Exported):
        return "the outputs differ, and an exported graph is compared only as a whole", "Compare the models' code."
    if type(wanted.layer) is not type(found.layer):
        if wanted.name in twins and not found.tensors:
            return f"B has {_described(found.layer)} before this layer, as {found.name}, and A has not", _FIX
        if found.tensors and not wanted.tensors:
            return f"A has {_described(wanted.layer)} here, and B goes on to {found.name} without it", _FIX
        return f"A has {_described(wanted.layer)}, and B has {_described(found.layer)} as {found.name}", _FIX
    left, right = _settings(wanted.layer), _settings(found.layer)
    if keys := [key for key in left if left[key] != right.get(key) and key not in _NO_CAUSE]:
        listed = [", ".join(f"{key}={own.get(key)!r}" for key in keys) for own in (left, right)]
        return f"A has {listed[0]}, and B has {listed[1]}", _FIX
    x, y = a.values.get(wanted.inputs[0]), b.values.get(found.inputs[0])
    if x is not None and y is not None and x.shape == y.shape and gap_between(x, y).relative > limit:
        cause = "both feed this layer the same values in another order: the flatten order or an axis order differs"
        return cause, "Permute the axes before this layer as A does, or reorder its weight's columns."
    return f"{found.name} in B has the same settings and gives other values", "Compare what each of them reads."


def _settings(layer: Layer | msgspec.Struct) -> dict[str, object]:
    settings: dict[str, object] = {}
    for key, value in msgspec.structs.asdict(layer).items():
        settings |= _settings(value) if key == "window" else {key: value}
    return settings


def _described(layer: Layer) -> str:
    kind = getattr(layer, "kind", None)
    return type(layer).__name__ + (f" ({kind})" if kind else "")
