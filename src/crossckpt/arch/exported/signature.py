"""Finds out, by running a module, which sizes of its inputs are free and how its outputs follow them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from crossckpt.arch.exported.modes import WithoutDropout
from crossckpt.arch.exported.subject import Argument, ExportError, Outcome, Shapes, Subject, examples
from crossckpt.core.layers.exported import Port

ROWS, OTHER_ROWS = 3, 4

_Axes = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Signature:
    """`other_shapes` has another size on every free axis. `left_out` names the results that have no batch axis."""

    arguments: tuple[Argument, ...]
    inputs: tuple[Port, ...]
    outputs: dict[str, Port]
    other_shapes: Shapes
    left_out: tuple[str, ...]


def probe(subject: Subject, arguments: Sequence[Argument], rows: int, shapes: Shapes | None = None) -> Outcome:
    with torch.no_grad(), WithoutDropout():
        return subject.run(arguments, examples(arguments, rows, shapes), training=True)


def signature_of(subject: Subject, arguments: Sequence[Argument], *, frees_axes: bool) -> Signature:
    first, second = (probe(subject, arguments, rows).outputs for rows in (ROWS, OTHER_ROWS))
    rows: dict[str, list[int | str]] = {
        name: list(each.shape[1:])
        for name, each in first.items()
        if each.is_floating_point()
        and each.shape[:1] == (ROWS,)
        and second[name].shape == (OTHER_ROWS, *each.shape[1:])
    }
    if not rows:
        found = ", ".join(f"{each.dtype} {list(each.shape)}" for each in first.values()) or "no tensor"
        raise ExportError(f"it must return floats with the batch on axis 0, and for {ROWS} rows it returns {found}")
    inputs: list[list[int | str]] = [list(each.shape) for each in arguments]
    other = [each.shape for each in arguments]
    for axes, size, outcome in _free_axes(subject, arguments) if frees_axes else ():
        at, axis = axes[0]
        old, label = arguments[at].shape[axis], f"x{at}_axis{axis + 1}"
        if any(name not in outcome.outputs or outcome.outputs[name].dim() != first[name].dim() for name in rows):
            continue
        pairs = {name: list(zip(first[name].shape, outcome.outputs[name].shape, strict=True))[1:] for name in rows}
        if all(a == b or (a, b) == (old, size) for each in pairs.values() for a, b in each):
            rows = {
                name: [n if a == b else label for n, (a, b) in zip(rows[name], pairs[name], strict=True)]
                for name in rows
            }
            other = _resized(other, axes, size)
            for at, axis in axes:
                inputs[at][axis] = label
    limits = [2 if each.kind == "bool" else each.limit for each in arguments]
    return Signature(
        tuple(arguments),
        tuple(
            Port(tuple(shape), limit, each.default, is_boolean=each.kind == "bool")
            for shape, limit, each in zip(inputs, limits, arguments, strict=True)
        ),
        {name: Port(tuple(shape)) for name, shape in rows.items()},
        other,
        tuple(name for name in first if name not in rows),
    )


def counters_of(subject: Subject, arguments: Sequence[Argument]) -> tuple[str, ...]:
    """The buffers that only count steps. Refuses all other state that a step changes and a graph cannot hold."""

    def hidden_state() -> dict[str, object]:
        state: dict[str, object] = {"Python's random state": random.getstate()}
        state["NumPy's random state"] = repr(np.random.get_state())
        for path, child in subject.module.named_modules():
            numbers = ((key, each) for key, each in vars(child).items() if type(each) in (int, float))
            state |= {f"{path}.{key}".lstrip("."): repr(each) for key, each in numbers}
        return state | {name: subject.tensors[name]._version for name in subject.parameters}

    probe(subject, arguments, ROWS)
    before, outcome = hidden_state(), probe(subject, arguments, ROWS)
    if changed := [name for name, value in hidden_state().items() if value != before.get(name)]:
        raise ExportError(f"its forward changes {changed[0]}, which is not a buffer")
    counters: list[str] = []
    for name, new in outcome.new_buffers.items():
        old = subject.tensors[name]
        if new.shape != old.shape or not (
            new.is_floating_point() or (new.numel() == 1 and 0 < int(new) - int(old) < 99)
        ):
            raise ExportError(f"its forward changes the buffer {name}, other than by counting or by new floats")
        counters += [] if new.is_floating_point() else [name] * (int(new) - int(old))
    return tuple(counters)


def _free_axes(subject: Subject, arguments: Sequence[Argument]) -> Iterator[tuple[_Axes, int, Outcome]]:
    """Each axis that may change alone, and then those of equal size in several inputs that may change together."""
    shapes = [each.shape for each in arguments]

    def attempt(axes: _Axes) -> tuple[_Axes, int, Outcome] | None:
        old = shapes[axes[0][0]][axes[0][1]]
        for size in (each for each in (old // 2 + 1, old * 2) if each != old):
            try:
                return axes, size, probe(subject, arguments, ROWS, _resized(shapes, axes, size))
            except Exception:  # The module says no in its own way.
                continue
        return None

    bound: dict[int, list[tuple[int, int]]] = {}
    for at, axis in ((at, axis) for at, shape in enumerate(shapes) for axis, size in enumerate(shape) if size > 1):
        if found := attempt(((at, axis),)):
            yield found
        else:
            bound.setdefault(shapes[at][axis], []).append((at, axis))
    yield from filter(None, (attempt(tuple(axes)) for axes in bound.values() if len({at for at, _ in axes}) > 1))


def _resized(shapes: Shapes, axes: _Axes, size: int) -> list[tuple[int, ...]]:
    return [tuple(size if (at, axis) in axes else n for axis, n in enumerate(shape)) for at, shape in enumerate(shapes)]
