"""Runs the real module once, and compares it with its trace and with the network made from that."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction

from crossckpt.arch.torch_module.builder import BATCH, refusal
from crossckpt.arch.torch_module.tracing import Trace
from crossckpt.arch.torch_module.translation import Translation
from crossckpt.arch.torch_module.user_code import describe_failure
from crossckpt.core.errors import MismatchError, UsageError
from crossckpt.core.layers import Embedding
from crossckpt.core.network import Network

_ROWS = 3
_EQUAL_SIZES = (*range(7, 1025), *range(2, 7))
_UNEQUAL_SIZES = range(2, 66)
_MOST_UNEQUAL_GUESSES = len(_UNEQUAL_SIZES) ** 2
_MOST_GUESSED_ELEMENTS = 1 << 22


def check_against_module(trace: Trace, network: Network) -> None:
    shapes = _example_shapes(network)
    if shapes is None:
        raise UsageError(
            f"--arch {trace.spec}: found no input size that fits its layers, so the trace cannot be checked. "
            "Pass --input-shape, without the batch axis."
        )
    recorder = _ShapeRecorder(trace.root, graph=trace.graph)
    try:
        real = _tensors(trace.root(_example(trace, network, shapes)))
        replayed = _tensors(recorder.run(_example(trace, network, shapes)))
    except Exception as error:
        raise UsageError(
            f"--arch {trace.spec}: the module fails on rows of {[list(each) for each in shapes.values()]} with "
            f"{describe_failure(error, trace.spec)}. Check --input-shape, and that the module runs."
        ) from error
    problems = dict.fromkeys(_custom_gradients(real), "is an autograd.Function, whose own backward a trace loses")
    if len(real) != len(replayed) or not all(map(_agree, real, replayed)):
        problems["forward"] = "gives other values than its trace, so it depends on something that tracing cannot see"
    for node, dims in Translation(trace, shapes).dims.items():
        expected = [_ROWS if size == BATCH else size for size in dims]
        if (found := recorder.shapes.get(node)) != expected:
            problems[node.name] = f"gives the shape {found}, where its layer would give {expected}"
    if problems:
        raise refusal(trace.spec, problems)


class _ShapeRecorder(fx.Interpreter):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        self.shapes: dict[fx.Node, list[int]] = {}
        return super().run(*args, **kwargs)

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, torch.Tensor):
            self.shapes[n] = list(result.shape)
        return result


def _example_shapes(network: Network) -> dict[str, tuple[int, ...]] | None:
    """Sizes for the free axes that every layer takes: equal ones if there are any, and else small unequal ones."""
    free = sum(each.shape.count(None) for each in network.inputs)
    unequal = itertools.islice(itertools.product(_UNEQUAL_SIZES, repeat=free), _MOST_UNEQUAL_GUESSES)
    for guess in itertools.chain(((size,) * free for size in _EQUAL_SIZES), unequal):
        sizes = iter(guess)
        shapes = {each.name: tuple(size or next(sizes) for size in each.shape) for each in network.inputs}
        guessed = (shapes[each.name] for each in network.inputs if None in each.shape)
        if max(map(math.prod, guessed), default=0) <= _MOST_GUESSED_ELEMENTS:
            with contextlib.suppress(MismatchError):
                network.shapes(shapes)
                return shapes
    return None


def _example(trace: Trace, network: Network, shapes: dict[str, tuple[int, ...]]) -> list[torch.Tensor]:
    """Also reseeds, so that two runs draw the same dropout masks."""
    torch.default_generator.manual_seed(0)
    if trace.inventory.device.type == "cuda":
        torch.cuda.manual_seed(0)
    rows = min((node.layer.rows for node in network.nodes if isinstance(node.layer, Embedding)), default=1)
    return [
        torch.randint(rows, (_ROWS, *shapes[each.name])).to(trace.inventory.device)
        if each.dtype == "int64"
        else torch.randn(_ROWS, *shapes[each.name]).to(trace.inventory.device, trace.inventory.dtype)
        for each in network.inputs
    ]


def _tensors(result: Any) -> list[torch.Tensor]:
    return list(
        result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple) else [result]
    )


def _agree(real: object, replayed: torch.Tensor) -> bool:
    if not isinstance(real, torch.Tensor) or real.shape != replayed.shape:
        return False
    return real.is_meta or torch.allclose(real, replayed, rtol=1e-4, atol=1e-6, equal_nan=True)


def _custom_gradients(outputs: list[torch.Tensor]) -> Iterator[str]:
    pending, seen = [getattr(each, "grad_fn", None) for each in outputs], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            if isinstance(step, BackwardCFunction):
                yield type(step).__name__.removesuffix("Backward")
