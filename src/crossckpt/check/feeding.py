"""Inputs for a network, and the same inputs for another that takes its axes in another order."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from crossckpt.core.errors import MismatchError
from crossckpt.core.layers import ApplyMask, LastStep, Permute
from crossckpt.core.network import Input, Network, Output
from crossckpt.core.shapes import Shape, known, show
from crossckpt.core.tensor import Array

ROWS = 4
_EQUAL_SIZES = (*range(7, 513), *range(1, 7))
_UNEQUAL_SIZES = range(2, 66)
_MOST_ELEMENTS = 1 << 22
_End = TypeVar("_End", Input, Output)


def paired(left: Sequence[_End], right: Sequence[_End]) -> list[tuple[_End, _End]]:
    """By name where both have the same names, and else by order."""
    by_name = {each.name: each for each in right}
    if by_name.keys() == {each.name for each in left}:
        return [(each, by_name[each.name]) for each in left]
    return list(zip(left, right, strict=False))


def made_up_inputs(network: Network, other: Network) -> dict[str, Array] | None:
    """A few seeded rows, at sizes that both networks take if there are any. None if no size is found even for one."""
    random, shapes = np.random.default_rng(0), _row_shapes(network, other)
    if shapes is None:
        return None
    inputs = {}
    for each in network.inputs:
        shape = (ROWS, *shapes[each.name])
        if getattr(network.port_of(each.name), "is_boolean", False):
            # Whichever value a mask hides with, some position stays in view.
            inputs[each.name] = np.broadcast_to(np.arange(shape[-1]) % 2, shape).astype(each.dtype)
        elif _is_mask(each, network):
            # Every row but the first has padding at its end.
            lengths = np.maximum(shape[-1] - np.arange(ROWS), 1).reshape(-1, *[1] * (len(shape) - 1))
            inputs[each.name] = np.broadcast_to(np.arange(shape[-1]) < lengths, shape).astype(each.dtype)
        elif each.dtype == "float32":
            inputs[each.name] = random.standard_normal(shape).astype(np.float32)
        else:
            inputs[each.name] = random.integers(network.index_limit(each.name) or 2, size=shape)
    return inputs


def ways_to_feed(
    array: Array, target: Input, network: Network, source_axes: Sequence[int] = ()
) -> Iterator[tuple[Array, str]]:
    """The rows as they are, and then in each other arrangement that fits, with the words for it.

    Where they fit as they are, only a permutation that one of the networks starts with is a reason to try another.
    """
    fits = _fits(array.shape[1:], target, network)
    if fits:
        yield array, ""
    identity = tuple(range(1, array.ndim))
    own_axes = leading_axes(target, network)
    orders = list(itertools.permutations(identity)) if array.ndim <= 5 else []
    if len(source_axes or identity) == len(own_axes or identity) == len(identity):
        forward, backward = source_axes or identity, np.argsort(own_axes or identity)
        likely = tuple(int(forward[index]) for index in backward)
        orders = [likely] if fits else [likely, *orders]
    for axes in dict.fromkeys(order for order in orders if order != identity):
        moved = array.transpose(0, *axes)
        if _fits(moved.shape[1:], target, network):
            yield moved, f"with its axes in the order {[0, *axes]}"
    sizes = known(target.shape)
    if not fits and sizes and math.prod(sizes) == math.prod(array.shape[1:]):
        yield array.reshape(-1, *sizes), f"in rows of {show(sizes)}"
        if source_axes and len(source_axes) == len(identity):
            yield array.transpose(0, *source_axes).reshape(-1, *sizes), f"permuted, in rows of {show(sizes)}"


def leading_axes(target: Input, network: Network) -> tuple[int, ...]:
    """The permutation that the network starts with, if it does."""
    readers = [node.layer for node in network.nodes if target.name in node.inputs]
    return next((layer.axes for layer in readers if isinstance(layer, Permute)), ())


def trailing_axes(output: Output, network: Network) -> list[tuple[int, ...]]:
    """The permutations between the network's last weights and this output."""
    nodes, name, found = {node.name: node for node in network.nodes}, output.node, []
    while (node := nodes.get(name)) and not node.tensors:
        found += [node.layer.axes] if isinstance(node.layer, Permute) else []
        name = node.inputs[0]
    return found


def arrangements(array: Array, shape: tuple[int, ...], *, even_if_equal: bool) -> Iterator[tuple[Array, str]]:
    """The ways in which the same values could have this shape."""
    if array.shape == shape:
        yield array, ""
    if array.size != math.prod(shape) or (array.shape == shape and not even_if_equal):
        return
    identity = tuple(range(1, array.ndim))
    for axes in itertools.permutations(identity) if array.ndim <= 5 else ():
        moved = array.transpose(0, *axes)
        if axes != identity and moved.shape == shape:
            yield moved, f"with its axes in the order {[0, *axes]}"
    if array.ndim != len(shape):
        yield array.reshape(shape), f"in rows of {show(shape[1:])}"


def fit_inputs(arrays: Mapping[str, Array], network: Network, title: str) -> None:
    for each in network.inputs:
        array = arrays[each.name]
        limit = network.index_limit(each.name) or 2**62
        if each.dtype != "float32" and not (array >= 0).all() & (array < limit).all():
            raise MismatchError(f"{title}: input {each.name!r} has indices outside its embedding table.")


def _fits(row: tuple[int, ...], target: Input, network: Network) -> bool:
    with contextlib.suppress(MismatchError):
        network.shapes({target.name: row})
        return True
    return False


def _row_shapes(network: Network, other: Network) -> dict[str, tuple[int, ...]] | None:
    twins = {each.name: twin for each, twin in paired(network.inputs, other.inputs)}
    settled: dict[str, Shape] = {}
    for each in network.inputs:
        twin = twins.get(each.name)
        hint = known(each.shape) or (twin and (known(twin.shape) or twin.example)) or each.example or ()
        options = [*itertools.permutations(hint)] if len(hint) <= 4 else [hint]
        settled[each.name] = next((row for row in options if row and _fits(row, each, network)), each.shape)
    usable, free = None, sum(shape.count(None) for shape in settled.values())
    unequal = itertools.islice(itertools.product(_UNEQUAL_SIZES, repeat=free), len(_UNEQUAL_SIZES) ** 2)
    for guess in itertools.chain(((size,) * free for size in _EQUAL_SIZES), unequal):
        sizes = iter(guess)
        shapes = {name: tuple(each or next(sizes) for each in shape) for name, shape in settled.items()}
        if any(math.prod(shapes[name]) > _MOST_ELEMENTS for name in shapes if None in settled[name]):
            continue
        with contextlib.suppress(MismatchError):
            network.shapes(shapes)
            usable = usable or shapes
            rows = ((np.broadcast_to(0, (1, *shapes[name])), twin) for name, twin in twins.items())
            if not free or all(any(True for _ in ways_to_feed(row, twin, other)) for row, twin in rows):
                return shapes
    return usable


def _is_mask(target: Input, network: Network) -> bool:
    for node in network.nodes:
        takes_mask = getattr(node.layer, "masked", False) or isinstance(node.layer, ApplyMask | LastStep)
        if takes_mask and node.inputs[1:] == (target.name,):
            return True
    return target.name.endswith("mask") and len(target.shape) == 1
