"""What can be wrong with one checkpoint. Reading a tensor also verifies its checksum, where the format has one."""

from collections.abc import Iterator

import numpy as np

from crossckpt.check.ledger import Difference, Ledger, plain_number
from crossckpt.check.sides import Side
from crossckpt.core.tensor import Array, Tensor

_NEVER_NEGATIVE = ("second_moment", "sum_of_squares", "infinity_norm", "running_var")


def check_integrity(side: Side, ledger: Ledger) -> None:
    """A Checkpoint exists only if its network fits its tensors, and its slots their parameters."""
    checkpoint, count = side.checkpoint, 0
    if checkpoint.network:
        checkpoint.network.shapes()
    for name, layer, tensor in _stored(side):
        array, count = tensor.numpy(), count + 1
        if not tensor.is_float:
            continue
        if (broken := ~np.isfinite(array)).any():
            _report(side, name, layer, array, broken, "finite values", ledger)
            fix = "Go back to an earlier checkpoint, and lower the learning rate or clip the gradients."
            ledger.diagnose(name, f"{side.label} holds NaN or infinity, as after a run that diverged", fix)
        elif name.endswith(_NEVER_NEGATIVE) and (broken := array < 0).any():
            _report(side, name, layer, array, broken, "no negative value", ledger)
            cause = f"in {side.label} a mean of squares is negative, so its place holds something else"
            ledger.diagnose(name, cause, "Check the order in which the code that wrote it stores these tensors.")
    fit = "fit the network and " if checkpoint.network else ""
    ledger.checked.append(f"{side.label}: {count} tensors {fit}were read whole and checked for impossible values")


def _stored(side: Side) -> Iterator[tuple[str, str | None, Tensor]]:
    checkpoint = side.checkpoint
    nodes = checkpoint.network.nodes if checkpoint.network else ()
    owners = {name: node.name for node in reversed(nodes) for role, name in node.tensors.items() if name != role}
    for name, tensor in checkpoint.tensors.items():
        layer = owners.get(name) or name.rpartition(".")[0] or None
        yield name, layer, tensor
        yield from ((f"{name}/{slot}", layer, each) for slot, each in checkpoint.slots.get(name, {}).items())
    yield from ((name, None, tensor) for name, tensor in checkpoint.kept.items())


def _report(
    side: Side, name: str, layer: str | None, array: Array, broken: Array, expected: str, ledger: Ledger
) -> None:
    index = np.unravel_index(int(broken.argmax()), array.shape)
    detail = f"in {side.label}: {int(broken.sum()):,} of {array.size:,} values, the first at {list(map(int, index))}"
    ledger.add(Difference("value", name, expected, plain_number(float(array[index])), layer, detail))
