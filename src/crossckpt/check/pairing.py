"""Which of B's units stands for which of A's: by name where names mean something, and else by structure."""

import difflib
import shlex
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from crossckpt.check.ledger import Difference, Ledger
from crossckpt.check.sides import Side
from crossckpt.check.units import COUNTER, Unit, has_packed_projections, units_of
from crossckpt.core.exchange import Renames
from crossckpt.core.tensor import raw_bytes
from crossckpt.formats.pytorch.dialect import Dialect


@dataclass
class Pairing:
    """`by_name`: both sides are loaded by name, so another name is a mismatch even where the structure fits."""

    by_name: bool
    only_a: list[Unit]
    only_b: list[Unit]
    pairs: list[tuple[Unit, Unit]] = field(default_factory=list)

    def join_by(self, key: Callable[[Unit], Hashable | None]) -> None:
        """Pair the units that are alone on their side with their key."""
        groups: list[dict[Hashable, list[Unit]]] = [{}, {}]
        for group, units in zip(groups, (self.only_a, self.only_b), strict=True):
            for unit in units if self.only_a and self.only_b else ():
                group.setdefault(key(unit), []).append(unit)
        left, right = groups
        shared = (each for each in left if each is not None and len(left[each]) == len(right.get(each, ())) == 1)
        self.join([(left[each][0], right[each][0]) for each in shared])

    def join(self, pairs: Sequence[tuple[Unit, Unit]]) -> None:
        taken = {unit for pair in pairs for unit in pair}
        self.pairs += pairs
        self.only_a, self.only_b = ([each for each in own if each not in taken] for own in (self.only_a, self.only_b))


def pair_units(a: Side, b: Side) -> Pairing:
    by_name = a.has_own_names and b.has_own_names
    unpacked = not by_name and has_packed_projections(a.checkpoint) != has_packed_projections(b.checkpoint)
    left, right = (units_of(side.checkpoint, by_name=by_name, unpacked=unpacked) for side in (a, b))
    pairing = Pairing(by_name, left, right)
    names_a, names_b = ({unit.name for unit in units if not unit.is_spare} for units in (left, right))
    # Made-up names can coincide, as DL4J's layer1 does with a module's.
    if by_name or names_a <= names_b or names_b <= names_a:
        pairing.join_by(lambda unit: unit.name)
    # Equal values in another place are swapped layers, and no pair, if both sides know their places.
    depths = [sorted(unit.depth or 0 for unit in units if not unit.is_spare) for units in (left, right)]
    has_depths = all(map(all, depths)) and depths[0] == depths[1]
    if has_depths:
        pairing.join_by(lambda unit: (unit.depth, _fingerprint(unit)))
        pairing.join_by(lambda unit: (unit.depth, _outline(unit)))
    elif len(left) != len(right) or not all(map(_keeps_order, (a, b))) or all(map(all, depths)):
        pairing.join_by(_fingerprint)
    _join_copies(pairing)
    _join_in_order(pairing)
    order = {unit: index for index, unit in enumerate(left)}
    pairing.pairs.sort(key=lambda pair: order[pair[0]])
    return pairing


def report_names(a: Side, b: Side, pairing: Pairing, ledger: Ledger) -> None:
    """Every tensor that only one side has, or has under another name, with the --rename that cures the latter."""
    for unit in pairing.only_a:
        _report_lone(unit, "missing_key", pairing.by_name and b.format == "pytorch", ledger)
    for unit in pairing.only_b:
        _report_lone(unit, "unexpected_key", pairing.by_name and a.format == "pytorch", ledger)
    if not pairing.by_name:
        return
    keys_a, keys_b = (_keys(side) if a.format == b.format == "pytorch" else {} for side in (a, b))
    renamed = {}
    for left, right in pairing.pairs:
        for role in [role for role in left.parts if role in right.parts]:
            wanted, found = left.parts[role], right.parts[role]
            key_a, key_b = keys_a.get(wanted.name, wanted.name), keys_b.get(found.name, found.name)
            renamed[key_b] = key_a
            if key_a != key_b:
                ledger.add(Difference("missing_key", key_a, list(wanted.tensor.shape), None, left.layer))
                ledger.add(Difference("unexpected_key", key_b, None, list(found.tensor.shape), left.layer))
    if rules := _rules(renamed):
        _diagnose_names(rules, a, b, ledger)


def _diagnose_names(rules: dict[str, str], a: Side, b: Side, ledger: Ledger) -> None:
    wrappers = {"module.": "DataParallel or DistributedDataParallel", "_orig_mod.": "torch.compile"}
    changed = b
    if all(new.endswith(old) and new.removesuffix(old).endswith(tuple(wrappers)) for old, new in rules.items()):
        changed, rules = a, {new: old for old, new in rules.items()}
    culprits = [
        f"the {prefix} prefix of {tool}"
        for prefix, tool in wrappers.items()
        if any(f".{old}".count(f".{prefix}") > f".{new}".count(f".{prefix}") for old, new in rules.items())
    ]
    cause = f"{changed.label} has {' and '.join(culprits) or 'these layers under other names'}"
    flags = " ".join(f"--rename {shlex.quote(f'{old}={new}')}" for old, new in rules.items())
    suffix = {"bundle": "crossckpt", "safetensors": "safetensors"}.get(changed.format, "pt")
    subject = ", ".join(old or new for old, new in rules.items())
    ledger.diagnose(subject, cause, f"crossckpt convert {shlex.quote(changed.title)} renamed.{suffix} {flags}")


def _rules(renamed: dict[str, str]) -> dict[str, str]:
    """Few rules that give each key its new name: the shortest prefixes that catch no other key."""
    rules: dict[str, str] = {}
    for old, new in renamed.items():
        if Renames(rules)(old) == new:
            continue
        before, after = old.split("."), new.split(".")
        shared = 0
        while shared < min(len(before), len(after)) and before[-1 - shared] == after[-1 - shared]:
            shared += 1
        for kept in range(shared, -1, -1):
            rule = ["".join(f"{word}." for word in words[:-kept]) for words in (before, after)] if kept else [old, new]
            covered = [key for key in renamed if Renames.covers(rule[0], key)]
            if not kept or all(Renames({rule[0]: rule[1]})(key) == renamed[key] for key in covered):
                rules[rule[0]] = rule[1]
                break
    return rules


def _keys(side: Side) -> dict[str, str]:
    checkpoint = side.checkpoint
    return Dialect.of(checkpoint.origin).stored_keys([*checkpoint.tensors, *checkpoint.aliases])


def _report_lone(unit: Unit, kind: str, needs_every_key: bool, ledger: Ledger) -> None:
    if unit.is_spare and not needs_every_key:
        return
    for part in (part for role, part in unit.parts.items() if role != COUNTER):
        shape = list(part.tensor.shape)
        if kind == "missing_key":
            ledger.add(Difference("missing_key", part.name, shape, None, unit.layer))
        else:
            ledger.add(Difference("unexpected_key", part.name, None, shape, unit.layer))


def _keeps_order(side: Side) -> bool:
    """A state dict lists its layers as they were declared, and a safetensors file by the alphabet."""
    network = side.checkpoint.network
    has_layers = network is not None and sum(bool(node.tensors) for node in network.nodes) > 1
    return has_layers or not (side.has_own_names or side.is_weights_only)


def _join_copies(pairing: Pairing) -> None:
    """A format without ties holds a copy for each place where a tied tensor is used."""
    for key in dict.fromkeys(_fingerprint(unit) for unit in [*pairing.only_a, *pairing.only_b] if unit.is_spare):
        left, right = (
            [unit for unit in units if _outline(unit) == key[:-1] and _fingerprint(unit) == key]
            for units in (pairing.only_a, pairing.only_b)
        )
        pairing.join(list(zip(left, right, strict=False)))


def _join_in_order(pairing: Pairing) -> None:
    """One layer too many must not put every later one out of step."""
    left, right = ([unit for unit in units if not unit.is_spare] for units in (pairing.only_a, pairing.only_b))
    if len(left) == len(right):
        blocks = [(left, right)]
    else:
        matcher = difflib.SequenceMatcher(None, list(map(_outline, left)), list(map(_outline, right)), autojunk=False)
        blocks = [(left[i:j], right[k:m]) for _, i, j, k, m in matcher.get_opcodes()]
    for wanted, found in blocks:
        pairs = zip(wanted, found, strict=False)
        # Under another name, only equal shapes make it likely that a layer is the same one.
        pairing.join([(x, y) for x, y in pairs if _outline(x) == _outline(y) or (not pairing.by_name and _akin(x, y))])
    if pairing.by_name:
        pairing.join_by(_outline)


def _akin(left: Unit, right: Unit) -> bool:
    first, second = left.main.tensor, right.main.tensor
    return len(first.shape) == len(second.shape) or first.size == second.size


def _outline(unit: Unit) -> tuple[object, ...]:
    return ("running_mean" in unit.parts, *(size for size in unit.main.tensor.shape if size != 1))


def _fingerprint(unit: Unit) -> tuple[object, ...]:
    return (*_outline(unit), xxhash.xxh3_128_digest(raw_bytes(unit.main.tensor.numpy().astype(np.float32))))
