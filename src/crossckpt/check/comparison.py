"""The order in which two sides are compared."""

import itertools

from crossckpt.check.allowances import report_settings
from crossckpt.check.blame import compare_epsilons
from crossckpt.check.feeding import made_up_inputs
from crossckpt.check.ledger import Ledger
from crossckpt.check.outputs import compare_outputs
from crossckpt.check.pairing import pair_units, report_names
from crossckpt.check.probes import feeds_for, picked
from crossckpt.check.sides import Side
from crossckpt.check.steps import Rehearsal, rehearse
from crossckpt.check.training_state import compare_slots, differing_settings
from crossckpt.check.weights import compare_weights, match_tensors
from crossckpt.core.errors import UsageError
from crossckpt.core.tensor import Array
from crossckpt.train.sources import NamedArrays

_MOST_ROWS = 16


def compare(
    a: Side,
    b: Side,
    rows: NamedArrays | None,
    rehearsal: Rehearsal | None,
    ledger: Ledger,
    *,
    weights_only: bool,
    strict: bool,
) -> None:
    """`rows` holds real inputs to run both on, in place of made-up ones."""
    pairing = pair_units(a, b)
    report_names(a, b, pairing, ledger)
    matches = match_tensors(a, b, pairing, ledger)
    compare_weights(matches, b, ledger)
    compare_epsilons(pairing, ledger)
    bare = [side.label for side in (a, b) if side.is_weights_only and not side.checkpoint.optimizer]
    training = not (weights_only or (bare and not strict))
    if training:
        compare_slots(a, b, matches, ledger)
    else:
        reason = (
            "--weights-only was given" if weights_only else f"the format of {' and '.join(bare)} has no place for it"
        )
        ledger.skipped.append(f"training state was not compared: {reason}")
    settings = differing_settings(a, b, pairing, matches, training=training)
    report_settings(a, b, settings, ledger, training=training, strict=strict)
    if training and a.checkpoint.optimizer and b.checkpoint.optimizer:
        ledger.checked.append("update rules, rates, frozen marks and counters were compared")

    if lacking := [side.label for side in (a, b) if side.checkpoint.network is None]:
        ledger.skipped.append(f"outputs were not compared: pass --arch for the network of {' and '.join(lacking)}")
        return
    if (inputs := _inputs(a, b, rows, rehearsal)) is None:
        raise UsageError(f"{a.title}: found no input size that fits its network. Pass --input-shape, or --data.")
    ways = compare_outputs(a, b, pairing, inputs, ledger)
    if rehearsal and (ways is None or any(each.kind in ("shape", "size") for each in ledger.differences)):
        ledger.skipped.append("no steps were taken, since the two differ in shape")
    elif rehearsal and ways is not None:
        rehearse(a, b, ways, rehearsal, ledger)


def _inputs(a: Side, b: Side, rows: NamedArrays | None, rehearsal: Rehearsal | None) -> dict[str, Array] | None:
    names = [each.name for each in a.network.inputs]
    if rehearsal:
        return {name: rehearsal.arrays[name][:_MOST_ROWS] for name in names}
    if rows is None:
        return made_up_inputs(a.network, b.network)
    first = {name: array[:_MOST_ROWS] for name, array in picked(rows, names, "x").items()}
    feeds = [feed for feed, _ in itertools.islice(feeds_for(a, first, rows.title), 2)]
    return feeds[-1] if a.checkpoint.normalizer else feeds[0]
