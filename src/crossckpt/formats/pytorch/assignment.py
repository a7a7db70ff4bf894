"""Works out which parameter each position of an optimizer's groups stands for.

Saved names come first. Otherwise each group is presumed to keep the model's order, if exactly one such assignment
fits the shapes; the usual decay split breaks a tie. Otherwise only an assignment that the shapes force is taken.
"""

import collections
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]
Names = tuple[tuple[str, ...], ...]
_Allowed = Callable[[str, int], bool]

_MOST_SEARCH_STEPS = 500_000
_NORM = re.compile(r"norm|(^|[._])(bn|ln)", re.IGNORECASE)
_DECAY_SPLITS: tuple[Callable[[str, Shape], bool], ...] = (
    lambda name, shape: len(shape) >= 2,
    lambda name, shape: "bias" not in name,
    lambda name, shape: "bias" not in name and not _NORM.search(name),
    lambda name, shape: "bias" not in name and (len(shape) >= 2 or not _NORM.search(name)),
)


class UnassignableError(ValueError):
    """Says why the positions cannot be given names."""


@dataclass(frozen=True)
class Positions:
    """One group. A position without state has no shape. Groups with equal `settings` treat a parameter alike."""

    shapes: tuple[Shape | None, ...]
    settings: Hashable
    decays: bool
    names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Assignment:
    names: Names
    by_decay_split: bool = False


def assign(
    groups: Sequence[Positions], shapes: Mapping[str, Shape], orders: Sequence[Sequence[str]], frozen: frozenset[str]
) -> Assignment:
    """`orders` lists the parameters in each order that the model may have had."""
    if named := _by_saved_names(groups, shapes):
        return Assignment(named)
    # First presume that the optimizer was built for what is trainable now.
    for known_frozen in (frozen, None) if frozen else (None,):
        search = _Search(groups, shapes, known_frozen)
        found = search.in_order(orders, [lambda name, group: True])
        if not found and not search.gave_up:
            continue
        split = search.in_order(orders, list(_decay_splits(groups, shapes)))
        if len(found) == 1:
            # The two can differ only in where the frozen parameters are listed.
            return Assignment((split or found)[0])
        if len(split) == 1:
            return Assignment(split[0], by_decay_split=True)
        raise _ambiguous(found)
    return Assignment(_by_shapes_alone(groups, shapes))


def _by_saved_names(groups: Sequence[Positions], shapes: Mapping[str, Shape]) -> Names | None:
    if any(len(group.names or ()) != len(group.shapes) for group in groups):
        return None
    pairs = [pair for group in groups for pair in zip(group.names or (), group.shapes, strict=True)]
    fit = all(name in shapes and shape in (None, shapes[name]) for name, shape in pairs)
    return tuple(group.names or () for group in groups) if fit and len(dict(pairs)) == len(pairs) else None


def _decay_splits(groups: Sequence[Positions], shapes: Mapping[str, Shape]) -> Iterator[_Allowed]:
    def allowed_by(decays: Callable[[str, Shape], bool]) -> _Allowed:
        return lambda name, group: decays(name, shapes[name]) == groups[group].decays

    if len({group.decays for group in groups if group.shapes}) == 2:
        yield from map(allowed_by, _DECAY_SPLITS)


# The group that each parameter so far went to, or None, as a linked list from the last.
_Trail = tuple["_Trail", int | None] | None


class _Search:
    """Deals the parameters, in order, to the groups. With `frozen`, those have no state and the rest are listed."""

    def __init__(self, groups: Sequence[Positions], shapes: Mapping[str, Shape], frozen: frozenset[str] | None) -> None:
        self._groups, self._shapes, self._frozen = groups, shapes, frozen
        self.gave_up = False

    def in_order(self, orders: Sequence[Sequence[str]], rules: Sequence[_Allowed]) -> list[Names]:
        """Assignments that would train differently: none, the only one, or at least two."""
        self.gave_up = False
        found = [names for order, rule in itertools.product(orders, rules) for names in self._deal(order, rule)]
        return [] if self.gave_up else list({self._effects(names): names for names in found}.values())

    def _deal(self, order: Sequence[str], allowed: _Allowed) -> list[Names]:
        sizes = tuple(len(group.shapes) for group in self._groups)
        spare, steps = len(order) - sum(sizes), 0
        # For each count of positions filled in each group, up to two ways to get there that differ in effect.
        reached: dict[tuple[int, ...], dict[int, _Trail]] = {(0,) * len(sizes): {0: None}}
        for dealt, name in enumerate(order):
            following: dict[tuple[int, ...], dict[int, _Trail]] = collections.defaultdict(dict)
            effect_numbers: dict[Hashable, int] = {}
            for filled, trails in reached.items():
                for group, after in self._moves(name, filled, allowed, may_skip=dealt - sum(filled) < spare):
                    effect = None if group is None else self._effect(name, group, filled[group])
                    for earlier, trail in trails.items():
                        if len(following[after]) < 2:
                            number = effect_numbers.setdefault((earlier, effect), len(effect_numbers))
                            following[after].setdefault(number, (trail, group))
                    steps += len(sizes)
                    if steps > _MOST_SEARCH_STEPS:
                        self.gave_up = True
                        return []
            reached = following
        return [self._names(order, trail) for trail in reached.get(sizes, {}).values()]

    def _moves(
        self, name: str, filled: tuple[int, ...], allowed: _Allowed, *, may_skip: bool
    ) -> Iterator[tuple[int | None, tuple[int, ...]]]:
        fitting = (None,) if self._frozen and name in self._frozen else (None, self._shapes[name])
        for index, (group, at) in enumerate(zip(self._groups, filled, strict=True)):
            if at == len(group.shapes) or group.shapes[at] not in fitting or not allowed(name, index):
                continue
            # Names saved from a child's `named_parameters()` lack the child's own.
            if group.names is None or f".{name}".endswith(f".{group.names[at]}"):
                yield index, (*filled[:index], at + 1, *filled[index + 1 :])
        if may_skip and (self._frozen is None or name in self._frozen):
            yield None, filled

    def _effect(self, name: str, group: int, at: int) -> Hashable:
        if self._frozen and name in self._frozen:
            return None
        return (self._groups[group].settings,) if self._groups[group].shapes[at] is None else (group, at)

    def _effects(self, names: Names) -> Hashable:
        places = ((name, group, at) for group, members in enumerate(names) for at, name in enumerate(members))
        return frozenset((place[0], effect) for place in places if (effect := self._effect(*place)) is not None)

    def _names(self, order: Sequence[str], trail: _Trail) -> Names:
        members: list[list[str]] = [[] for _ in self._groups]
        for name in reversed(order):
            assert trail is not None
            trail, group = trail
            if group is not None:
                members[group].append(name)
        return tuple(tuple(reversed(names)) for names in members)


def _by_shapes_alone(groups: Sequence[Positions], shapes: Mapping[str, Shape]) -> Names:
    wanted = collections.Counter(shape for group in groups for shape in group.shapes)
    if wanted.total() > len(shapes):
        raise UnassignableError(f"it lists {wanted.total()} parameters, and the model has {len(shapes)}")
    candidates = {shape: [name for name in shapes if shapes[name] == shape] for shape in wanted if shape is not None}
    for shape, names in candidates.items():
        if len(names) < wanted[shape]:
            raise UnassignableError(
                f"it has state for {wanted[shape]} parameters of shape {list(shape)}, and the model has {len(names)}"
            )
    left = [name for name in shapes if shapes[name] not in candidates]
    stateless_settings = {group.settings for group in groups if None in group.shapes}
    alike = [names for names in candidates.values() if len(names) > 1]
    if wanted[None] and (len(left) != wanted[None] or len(stateless_settings) > 1):
        alike.append(left)
    if alike:
        raise UnassignableError(f"it is ambiguous: only shapes can place its state, and {alike[0][:4]} are alike")
    return tuple(
        tuple(left.pop(0) if shape is None else candidates[shape][0] for shape in group.shapes) for group in groups
    )


def _ambiguous(found: Sequence[Names]) -> UnassignableError:
    for group, (first, second) in enumerate(zip(*found[:2], strict=True)):
        for at, (one, other) in enumerate(zip(first, second, strict=True)):
            if one != other:
                return UnassignableError(f"it is ambiguous: position {at} of group {group} fits {one!r} and {other!r}")
    return UnassignableError("it is ambiguous: its groups fit the model in too many ways")
