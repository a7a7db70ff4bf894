"""Compares paired units tensor by tensor, in a form that does not depend on how a framework stores them."""

import dataclasses
import shlex
from dataclasses import dataclass

import numpy as np

from crossckpt.check.causes import explain
from crossckpt.check.ledger import Difference, Ledger, Stage, gap_between
from crossckpt.check.pairing import Pairing
from crossckpt.check.sides import Side
from crossckpt.check.units import COUNTER, Part, Unit, in_unflattened_order
from crossckpt.core.tensor import Array, Tensor

_ROUNDING = {"float16": 1e-3, "bfloat16": 8e-3}


@dataclass(frozen=True)
class Match:
    """One tensor on both sides. `gates` is the number of gates along its first axis."""

    layer: str
    role: str
    a: Part
    b: Part
    gates: int = 0

    @property
    def rounding(self) -> float:
        """What arithmetic at the coarser side's precision may cost."""
        return max(_ROUNDING.get(part.tensor.dtype, 1e-6) for part in (self.a, self.b))

    def arrays(self) -> tuple[Array, Array]:
        return self.a.tensor.numpy(), self.b.tensor.numpy()


def match_tensors(a: Side, b: Side, pairing: Pairing, ledger: Ledger) -> list[Match]:
    """The tensors that paired units share. One that only one unit has is reported, unless it changes nothing."""
    matches = []
    for left, right in pairing.pairs:
        if not pairing.by_name:
            left, right = _in_one_column_order(left, right, a, b)
            left, right = _with_one_bias(left, right), _with_one_bias(right, left)
            right = _with_roles_of(left, right)
        gates = _gates(left)
        is_respelled = bool(left.node and right.node and type(left.node.layer) is not type(right.node.layer))
        for role in left.parts | right.parts:
            wanted, found = left.parts.get(role), right.parts.get(role)
            if role == COUNTER and not (pairing.by_name and wanted and found):
                continue  # It affects no number, and only PyTorch keeps it.
            if wanted and found:
                matches.append(
                    Match(left.layer, role, wanted, _reshaped(found, wanted, pairing.by_name, is_respelled), gates)
                )
            elif wanted and not _is_needless(role, wanted, left, b, pairing.by_name):
                ledger.add(Difference("missing_key", wanted.name, list(wanted.tensor.shape), None, left.layer))
            elif found and not _is_needless(role, found, right, a, pairing.by_name):
                ledger.add(Difference("unexpected_key", found.name, None, list(found.tensor.shape), left.layer))
    return matches


def compare_weights(matches: list[Match], b: Side, ledger: Ledger) -> None:
    unexplained = []
    for match in matches:
        wanted, found = match.a.tensor, match.b.tensor
        if wanted.shape != found.shape:
            ledger.add(Difference("shape", match.a.name, list(wanted.shape), list(found.shape), match.layer))
            if not _diagnose(match, ledger):
                _diagnose_width(match, matches, b, ledger)
        elif not judge_match("weights", match, match.a.name, ledger) and not _diagnose(match, ledger):
            unexplained.append(match)
    others = [match for match in unexplained if not _diagnose_swap(match, unexplained, ledger)]
    for match in others:
        cause = "the values differ, and by no rearrangement"
        if 2 * len(others) > len(matches):
            cause = "most tensors differ, so these are two moments of training, or two runs"
        ledger.diagnose(match.a.name, cause, "Check that B was made from this very checkpoint, and convert it again.")
    ledger.checked.append(f"{len(matches)} weights and buffers were compared")


def judge_match(stage: Stage, match: Match, name: str, ledger: Ledger) -> bool:
    expected, found = match.arrays()
    if found.dtype != expected.dtype and np.array_equal(expected.astype(found.dtype), found):
        expected = found  # The dtype is reported, and is all that differs.
    # 10 ** (2 * s) magnifies the rounding of s.
    least = 10 * match.rounding if match.a.is_derived or match.b.is_derived else 0.0
    return ledger.judge(stage, name, gap_between(expected, found), match.layer, least)


def _diagnose(match: Match, ledger: Ledger) -> bool:
    if cause := explain(*match.arrays(), match.gates):
        ledger.diagnose(match.a.name, *cause)
    return cause is not None


def _diagnose_swap(match: Match, candidates: list[Match], ledger: Ledger) -> bool:
    found = match.b.tensor.numpy()
    for other in candidates:
        if other is not match and other.a.tensor.shape == found.shape and found.size > 1:
            expected = other.a.tensor.numpy()
            if expected.flat[0] == found.flat[0] and np.array_equal(expected, found):
                fix = "Two tensors of one shape have changed places. Check the order in which they are stored."
                ledger.diagnose(match.a.name, f"B has here what A has in {other.a.name}", fix)
                return True
    return False


def _diagnose_width(match: Match, matches: list[Match], b: Side, ledger: Ledger) -> None:
    wanted, found = match.a.tensor.shape, match.b.tensor.shape
    if not wanted or not found or wanted[1:] != found[1:] or match.gates:
        return
    misfits = {each.layer for each in matches if each.a.tensor.shape != each.b.tensor.shape}
    is_head = misfits == {match.layer} or match.layer == matches[-1].layer
    what = "class count, or number of outputs" if is_head else "width"
    flags = [*b.flags, *(() if b.checkpoint.network else ("--arch", "NETWORK"))]
    edit = shlex.join(["crossckpt", "edit", b.title, "resized.crossckpt", *flags])
    setting = shlex.quote(f"{match.b.name.rpartition('.')[0]}={wanted[0]}")
    fix = f"Use the network that B was trained in, or start that layer afresh: {edit} --set-width {setting}"
    ledger.diagnose(match.layer, f"B has another {what}: {found[0]}, where A has {wanted[0]}", fix)


def _gates(unit: Unit) -> int:
    shape = unit.parts["weight_hh"].tensor.shape if "weight_hh" in unit.parts else ()
    return shape[0] // shape[1] if len(shape) == 2 and shape[1] else 0


def _is_needless(role: str, part: Part, unit: Unit, other: Side, by_name: bool) -> bool:
    """A framework whose layer always has a bias, or a scale, makes one up that changes nothing."""
    if by_name:
        return other.format != "pytorch" and part.name != part.stored
    if role.startswith("bias"):
        return not part.tensor.numpy().any()
    is_norm = "running_mean" in unit.parts or "Norm" in type(unit.node and unit.node.layer).__name__
    return role == "weight" and is_norm and bool((part.tensor.numpy() == 1).all())


def _with_one_bias(unit: Unit, other: Unit) -> Unit:
    """Two recurrent biases act as their sum, except in a GRU's candidate, where the reset gate stands between them."""
    first, second = unit.parts.get("bias_ih"), unit.parts.get("bias_hh")
    if not (first and second) or "bias_hh" in other.parts or first.tensor.shape != second.tensor.shape:
        return unit
    resets_after = getattr(unit.node and unit.node.layer, "reset_after", True)
    if _gates(unit) == 3 and resets_after and np.split(second.tensor.numpy(), 3)[2].any():
        return unit
    total = first.tensor.map(lambda array: array.astype(np.float64) + second.tensor.numpy())
    parts = unit.parts | {"bias_ih": dataclasses.replace(first, tensor=total, also=second.stored)}
    return dataclasses.replace(unit, parts={role: part for role, part in parts.items() if role != "bias_hh"})


def _with_roles_of(left: Unit, right: Unit) -> Unit:
    """A block of the user's own has its own words for the roles."""
    shapes = [[part.tensor.shape for part in unit.parts.values()] for unit in (left, right)]
    if left.parts.keys().isdisjoint(right.parts) and shapes[0] == shapes[1]:
        return dataclasses.replace(right, parts=dict(zip(left.parts, right.parts.values(), strict=True)))
    return right


def _in_one_column_order(left: Unit, right: Unit, a: Side, b: Side) -> tuple[Unit, Unit]:
    """A framework that cannot permute before it flattens has the weight's columns permuted instead."""

    def distance(pair: tuple[Unit, Unit]) -> float:
        return gap_between(pair[0].main.tensor.numpy(), pair[1].main.tensor.numpy()).relative

    moved = in_unflattened_order(left, a.checkpoint.network), in_unflattened_order(right, b.checkpoint.network)
    if not any(moved) or left.main.tensor.shape != right.main.tensor.shape:
        return left, right
    return min((left, right), (moved[0] or left, moved[1] or right), key=distance)


def _reshaped(found: Part, wanted: Part, by_name: bool, is_respelled: bool) -> Part:
    """Between frameworks, axes of size 1 come and go: a slope with no axis, a 1-D kernel stored as a 2-D one."""
    shape, own = wanted.tensor.shape, found.tensor.shape
    is_same = [size for size in shape if size != 1] == [size for size in own if size != 1]
    is_same |= is_respelled and wanted.tensor.size == found.tensor.size
    if len(shape) == len(own) or not is_same or (by_name and found.tensor.size > 1):
        return found
    tensor = Tensor(shape, found.tensor.dtype, lambda: found.tensor.numpy().reshape(shape))
    return dataclasses.replace(found, tensor=tensor, view=lambda array: found.view(array).reshape(shape))
