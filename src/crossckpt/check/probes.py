"""Compares a network with outputs that were recorded in its own framework."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from crossckpt.check.feeding import arrangements, fit_inputs, trailing_axes, ways_to_feed
from crossckpt.check.heads import as_probabilities, before_head
from crossckpt.check.ledger import Difference, Gap, Ledger, gap_between
from crossckpt.check.running import Activations, run_side
from crossckpt.check.sides import Side
from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.network import Output
from crossckpt.core.tensor import Array
from crossckpt.train.sources import NamedArrays

_MOST_TRIES = 6


def compare_with_probe(side: Side, probe: NamedArrays, ledger: Ledger) -> None:
    network = side.checkpoint.require_network("--expect")
    inputs = picked(probe, [each.name for each in network.inputs], "x")
    recorded = picked(probe, [each.name for each in network.outputs], "output")
    if len(rows := {len(array) for array in [*inputs.values(), *recorded.values()]}) > 1:
        raise MismatchError(f"{probe.title}: expected the same number of rows in every array, found {sorted(rows)}.")
    limit, chosen = ledger.limit("outputs"), None
    for feed, remarks in itertools.islice(feeds_for(side, inputs, probe.title), _MOST_TRIES):
        run = run_side(side, feed)
        judged = [_closest(side, output, recorded[output.name], run, limit) for output in network.outputs]
        agrees = all(gap and gap.relative <= limit for gap, _ in judged)
        if agrees or chosen is None:
            chosen = run, judged, remarks
        if agrees:
            break
    assert chosen
    run, judged, remarks = chosen
    for name, remark in remarks.items():
        ledger.allow(name, f"{side.label} takes the probe's input {remark}")
    for output, (gap, remark) in zip(network.outputs, judged, strict=True):
        name = output.name if side.label == "A" else f"{output.name} of B"
        if gap is None:
            shapes = list(recorded[output.name].shape[1:]), list(run.values[output.node].shape[1:])
            ledger.add(Difference("shape", name, *shapes, None, "outputs"))
        elif not ledger.judge("outputs", name, gap, None):
            cause = f"{side.label} does not give the outputs that the probe recorded"
            fix = "Record the probe in inference mode, from these very weights. Then check activations and padding."
            ledger.diagnose(name, cause, fix)
        elif remark:
            ledger.allow(name, remark)
    ledger.checked.append(f"{side.label} ran in {run.runtime} on the {rows.pop()} rows of {probe.title}")


def picked(data: NamedArrays, names: Sequence[str], short: str) -> dict[str, Array]:
    """Each name's array: under that name, or under the short one if there is only one."""
    keys = {
        name: short if len(names) == 1 and (short in data.arrays or name not in data.arrays) else name for name in names
    }
    if missing := [key for key in keys.values() if key not in data.arrays]:
        raise MismatchError(
            f"{data.title}: expected the arrays {list(keys.values())}, found {list(data.arrays)}.",
            [Mismatch("missing_key", key, "an array", None) for key in missing],
        )
    for key in keys.values():
        array = data.arrays[key]
        if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
            raise MismatchError(
                f"{data.title}: for {key!r} expected rows of numbers, found {array.dtype} {list(array.shape)}."
            )
    return {name: data.arrays[key] for name, key in keys.items()}


def feeds_for(side: Side, inputs: Mapping[str, Array], title: str) -> Iterator[tuple[dict[str, Array], dict[str, str]]]:
    """The rows in each arrangement that the network takes: as they are, and then through its normalizer."""
    network, normalizer = side.network, side.checkpoint.normalizer
    choices = [list(ways_to_feed(inputs[each.name], each, network)) for each in network.inputs]
    for each, ways in zip(network.inputs, choices, strict=True):
        if not ways:
            found = list(inputs[each.name].shape[1:])
            raise MismatchError(
                f"{title}: for input {each.name!r} expected rows of {list(each.shape)}, found {found}.",
                [Mismatch("shape", each.name, list(each.shape), found)],
            )
    fit_inputs(inputs, network, title)
    for choice in itertools.product(*choices):
        feed = {each.name: array for each, (array, _) in zip(network.inputs, choice, strict=True)}
        remarks = {each.name: way for each, (_, way) in zip(network.inputs, choice, strict=True) if way}
        yield feed, remarks
        scaled = {
            name: scaling.apply(feed[name])
            for name, scaling in normalizer.items()
            if name in feed and scaling.terms()[0].size in (1, *feed[name].shape[1:2])
        }
        if scaled:
            yield feed | scaled, remarks | dict.fromkeys(scaled, "through its normalizer")


def _closest(side: Side, output: Output, recorded: Array, run: Activations, limit: float) -> tuple[Gap | None, str]:
    """The probe's framework may keep in its loss the softmax that this side has in its network, or the reverse."""
    values = run.values[output.node]
    readings = [(values, "")]
    readings += [
        (each, f"the probe holds the {how} of what {side.label} gives")
        for each, how in as_probabilities(side, output.name, values)
    ]
    if logits := before_head(side, output.name):
        readings.append((run.values[logits], f"the probe holds the values before {side.label}'s last layer"))
    results = [
        (gap_between(recorded, moved), "; ".join(filter(None, [remark, way and f"{side.label}'s is read {way}"])))
        for array, remark in readings
        for moved, way in arrangements(array, recorded.shape, even_if_equal=bool(trailing_axes(output, side.network)))
    ]
    return next((each for each in results if each[0].relative <= limit), results[0] if results else (None, ""))
