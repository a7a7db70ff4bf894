"""Runs both networks on the same rows, and finds the first layer at which they part."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from crossckpt.check.blame import blame
from crossckpt.check.feeding import arrangements, leading_axes, paired, ways_to_feed
from crossckpt.check.heads import as_probabilities, ends_in_head
from crossckpt.check.ledger import Difference, Gap, Ledger, Measurement, gap_between
from crossckpt.check.pairing import Pairing
from crossckpt.check.running import Activations, run_side
from crossckpt.check.sides import Side
from crossckpt.core.network import Output
from crossckpt.core.tensor import Array

_MOST_TRIES = 6


@dataclass(frozen=True)
class _Attempt:
    """B's run on one arrangement of the inputs. `gaps` and `remarks` are for each pair of outputs."""

    run: Activations
    ways: dict[str, str]
    gaps: list[Gap | None]
    remarks: list[str]


def compare_outputs(
    a: Side, b: Side, pairing: Pairing, inputs: Mapping[str, Array], ledger: Ledger
) -> dict[str, str] | None:
    """Returns how B takes each of A's inputs, or None if it cannot take them."""
    for what in ("inputs", "outputs"):
        names = [[each.name for each in getattr(side.network, what)] for side in (a, b)]
        if len(names[0]) != len(names[1]):
            ledger.add(Difference("size", what, names[0], names[1]))
            return None
    outputs, run_a, chosen = paired(a.network.outputs, b.network.outputs), run_side(a, inputs), None
    for feed, ways in itertools.islice(_feeds(a, b, inputs, ledger), _MOST_TRIES):
        run_b = run_side(b, feed)
        judged = [_closest(a, b, pair, run_a, run_b, any(ways.values())) for pair in outputs]
        attempt = _Attempt(run_b, ways, [gap for gap, _ in judged], [remark for _, remark in judged])
        if all(gap and gap.relative <= ledger.limit("outputs") for gap in attempt.gaps):
            chosen = attempt
            break
        chosen = chosen or attempt
    if chosen is None:
        return None
    for name, way in chosen.ways.items():
        if way:
            ledger.allow(name, f"B takes this input {way}")
    twins = {left.node.name: right.node.name for left, right in pairing.pairs if left.node and right.node}
    diverged = _compare_layers(a, b, twins, run_a, chosen.run, ledger)
    for (left, right), gap, remark in zip(outputs, chosen.gaps, chosen.remarks, strict=True):
        if gap is None:
            shapes = [list(values.shape[1:]) for values in (run_a.values[left.node], chosen.run.values[right.node])]
            ledger.add(Difference("shape", left.name, shapes[0], shapes[1], left.node, "outputs"))
        if gap is None or not ledger.judge("outputs", left.name, gap, left.node):
            diverged.append((left.node, right.node))
        if remark:
            ledger.allow(left.name, remark)
    if diverged:
        blame(a, b, twins, run_a, chosen.run, diverged[0], ledger)
    rows = len(next(iter(inputs.values())))
    ledger.checked.append(f"both networks ran on {rows} rows: A in {run_a.runtime}, B in {chosen.run.runtime}")
    return chosen.ways


def fed_to(a: Side, b: Side, inputs: Mapping[str, Array], ways: Mapping[str, str]) -> dict[str, Array]:
    """A's inputs, in the arrangement that `compare_outputs` chose for B."""
    return next(feed for feed, own in _feeds(a, b, inputs, Ledger()) if own == ways)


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
) -> tuple[Gap | None, str]:
    """The gap between two outputs, once they are read alike, and what that took."""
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
    results = [
        (gap_between(wanted, moved), "; ".join(filter(None, [remark, way and f"B's is read {way}"])))
        for wanted, got, remark in readings
        for moved, way in arrangements(got, wanted.shape, even_if_equal=is_permuted)
        if a.is_foreign_to(b) or not way
    ]
    return min(results, key=lambda result: result[0].relative) if results else (None, "")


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


def _is_split(name: str, twins: Mapping[str, str]) -> bool:
    later = list(twins)[list(twins).index(name) + 1 :]
    return any(twins[each] == twins[name] for each in later)
