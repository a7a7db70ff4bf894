"""Runs both networks on the same rows, and finds the first layer at which they part."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from crossckpt.check.blame import blame
from crossckpt.check.feeding import arrangements, leading_axes, paired, trailing_axes, ways_to_feed
from crossckpt.check.heads import as_probabilities, ends_in_head
from crossckpt.check.ledger import Difference, Gap, Ledger, Measurement, gap_between
from crossckpt.check.pairing import Pairing
from crossckpt.check.running import Activations, run_side
from crossckpt.check.sides import Side
from crossckpt.core.layers import Conv, Dense
from crossckpt.core.network import Node, Output
from crossckpt.core.tensor import Array

_MOST_TRIES = 6


@dataclass(frozen=True)
class _Reading:
    """How far apart a pair of outputs is once both are read alike: with the same `head`, and B's in this `way`."""

    gap: Gap
    head: str
    way: str


@dataclass(frozen=True)
class _Attempt:
    """B's run on one arrangement of the inputs. A pair of outputs has no reading if its shapes do not match."""

    run: Activations
    ways: dict[str, str]
    readings: list[_Reading | None]


def compare_outputs(
    a: Side, b: Side, pairing: Pairing, inputs: Mapping[str, Array], ledger: Ledger
) -> dict[str, str] | None:
    """Returns how B takes each of A's inputs and gives each output, or None if it cannot take them."""
    for what in ("inputs", "outputs"):
        names = [[each.name for each in getattr(side.network, what)] for side in (a, b)]
        if len(names[0]) != len(names[1]):
            ledger.add(Difference("size", what, names[0], names[1]))
            return None
    outputs, run_a, chosen = paired(a.network.outputs, b.network.outputs), run_side(a, inputs), None
    for feed, ways in itertools.islice(_feeds(a, b, inputs, ledger), _MOST_TRIES):
        run_b = run_side(b, feed)
        attempt = _Attempt(run_b, ways, [_closest(a, b, pair, run_a, run_b, any(ways.values())) for pair in outputs])
        if all(each and each.gap.relative <= ledger.limit("outputs") for each in attempt.readings):
            chosen = attempt
            break
        chosen = chosen or attempt
    if chosen is None:
        return None
    for name, way in chosen.ways.items():
        if way:
            ledger.allow(name, f"B takes this input {way}")
    nodes = [(left.node, right.node) for left, right in pairing.pairs if left.node and right.node]
    twins = {left.name: right.name for left, right in nodes if _are_alike(left, right)}
    diverged = _compare_layers(a, b, twins, run_a, chosen.run, ledger)
    ways = dict(chosen.ways)
    for (left, right), reading in zip(outputs, chosen.readings, strict=True):
        if reading is None:
            shapes = [list(values.shape[1:]) for values in (run_a.values[left.node], chosen.run.values[right.node])]
            ledger.add(Difference("shape", left.name, shapes[0], shapes[1], left.node, "outputs"))
        else:
            ways[left.name] = reading.way
            for remark in filter(None, [reading.head, reading.way and f"B gives this output {reading.way}"]):
                ledger.allow(left.name, remark)
        if reading is None or not ledger.judge("outputs", left.name, reading.gap, left.node):
            diverged.append((left.node, right.node))
    if diverged:
        blame(a, b, twins, run_a, chosen.run, diverged[0], ledger)
    rows = len(next(iter(inputs.values())))
    ledger.checked.append(f"both networks ran on {rows} rows: A in {run_a.runtime}, B in {chosen.run.runtime}")
    return ways


def fed_to(a: Side, b: Side, inputs: Mapping[str, Array], ways: Mapping[str, str]) -> dict[str, Array]:
    """A's inputs, in the arrangement that `compare_outputs` chose for B."""
    return next(feed for feed, own in _feeds(a, b, inputs, Ledger()) if own.items() <= ways.items())


def _feeds(
    a: Side, b: Side, inputs: Mapping[str, Array], ledger: Ledger
) -> Iterator[tuple[dict[str, Array], dict[str, str]]]:
    ends, choices = paired(a.network.inputs, b.network.inputs), []
    for left, right in ends:
        array = inputs[left.name]
        ways = list(ways_to_feed(array, right, b.network, leading_axes(left, a.network)))
        choices.append(ways if a.is_foreign_to(b) else [way for way in ways if not way[1]])
        if not choices[-1] or left.dtype != right.dtype:
            kind = "shape" if left.dtype == right.dtype else "dtype"
            wanted, found = ((each.dtype if kind == "dtype" else list(each.shape)) for each in (left, right))
            ledger.add(Difference("shape" if kind == "shape" else "dtype", left.name, wanted, found, None, "inputs"))
            return
    for choice in itertools.product(*choices):
        yield (
            {right.name: array for (_, right), (array, _) in zip(ends, choice, strict=True)},
            {left.name: way for (left, _), (_, way) in zip(ends, choice, strict=True)},
        )


def _closest(
    a: Side, b: Side, pair: tuple[Output, Output], run_a: Activations, run_b: Activations, is_permuted: bool
) -> _Reading | None:
    left, right = pair
    expected, found = run_a.values[left.node], run_b.values[right.node]
    readings = [(expected, found, "")]
    if a.is_foreign_to(b):
        words = "{} gives probabilities, which are the {} of what {} gives"
        if ends_in_head(b, right.name):
            own = [(each, found, words.format("B", how, "A")) for each, how in as_probabilities(a, left.name, expected)]
            readings = own or readings
        elif ends_in_head(a, left.name):
            own = [
                (expected, each, words.format("A", how, "B")) for each, how in as_probabilities(b, right.name, found)
            ]
            readings = own or readings
    is_permuted |= trailing_axes(left, a.network) != trailing_axes(right, b.network)
    results = (
        _Reading(gap_between(moved, got), head, way)
        for wanted, got, head in readings
        for moved, way in arrangements(wanted, got.shape, even_if_equal=is_permuted)
        if a.is_foreign_to(b) or not way
    )
    return min(results, key=lambda result: result.gap.relative, default=None)


def _compare_layers(
    a: Side, b: Side, twins: Mapping[str, str], run_a: Activations, run_b: Activations, ledger: Ledger
) -> list[tuple[str, str]]:
    """Layers with tensors give the same values in every framework, though a softmax at the end might hide it."""
    diverged, limit = [], ledger.limit("layers")
    for name in (node.name for node in a.network.nodes if node.name in twins):
        expected, found = run_a.values.get(name), run_b.values.get(twins[name])
        if expected is None or found is None:
            continue
        gap = Gap(math.inf, math.inf)
        for moved, _ in arrangements(found, expected.shape, even_if_equal=a.is_foreign_to(b)):
            gap = min(gap_between(expected, moved), gap, key=lambda each: each.relative)
            if gap.relative <= limit:
                break
        # One side may have in two layers what the other has in one, as with the directions of an LSTM.
        if expected.size == found.size and not _is_split(name, twins):
            ledger.measurements.append(Measurement("layers", name, gap.absolute, gap.relative, limit))
            if gap.relative > limit:
                diverged.append((name, twins[name]))
    return diverged


def _are_alike(left: Node, right: Node) -> bool:
    """A writer may spell a layer with others, as DL4J's does a shared PReLU. Dense may be a 1 x 1 convolution."""
    kinds = {type(left.layer), type(right.layer)}
    return len(kinds) == 1 or kinds == {Conv, Dense}


def _is_split(name: str, twins: Mapping[str, str]) -> bool:
    later = list(twins)[list(twins).index(name) + 1 :]
    return any(twins[each] == twins[name] for each in later)
