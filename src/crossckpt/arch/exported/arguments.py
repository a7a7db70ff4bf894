"""Settles what a module's `forward` takes: from --input-shape, from the module's attributes, or by trying."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from crossckpt.arch.exported.signature import ROWS, probe
from crossckpt.arch.exported.subject import Argument, Subject
from crossckpt.arch.torch_module.tracing import input_names
from crossckpt.arch.torch_module.user_code import describe_failure
from crossckpt.core.errors import UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.shapes import Shape, show

_Kind = Literal["float", "index", "bool"]
_FREE_SIZES = (7, 32, 2, 64)
_MOST_ATTEMPTS = 300


def settle_arguments(
    subject: Subject, spec: str, input_shape: tuple[int, ...] | None
) -> tuple[list[Argument], list[Finding]]:
    module = subject.module
    names, kinds = input_names(module), _declared(module, "input_dtypes")
    stated: dict[str, Shape] = {name: tuple(each) for name, each in _declared(module, "input_shapes").items()}
    stated |= {names[0]: input_shape} if input_shape else {}
    if wrong := [name for name, each in kinds.items() if name not in names or not isinstance(each, torch.dtype)]:
        raise UsageError(
            f"--arch {spec}: expected input_dtypes to give torch dtypes for {list(names)}, found {wrong[0]!r}."
        )
    guesses = list(dict.fromkeys(_guessed_shapes(module)))
    shapes = itertools.product(*([stated[name]] if name in stated else guesses for name in names))
    choices = [[_kind_of(kinds[name])] if name in kinds else _likely_kinds(name) for name in names]
    failure = None
    for arguments in itertools.islice(_candidates(names, shapes, choices), _MOST_ATTEMPTS):
        try:
            probe(subject, arguments, ROWS)
        except Exception as error:
            # The complaint about floats where indices belong is not the one that helps.
            failure = error if failure is None or "indices" in str(failure) else failure
            continue
        return arguments, list(_doubts(arguments, stated, kinds))
    remedy = "Pass --input-shape, without the batch axis"
    if names[1:]:
        remedy = f"Give the module an attribute such as input_shapes = {dict.fromkeys(names, (3, 5))}"
    tried = f"rows of {', '.join(map(show, stated.values()))}" if len(stated) == len(names) else "every guessed input"
    problem = f"fails on {tried} ({describe_failure(failure, spec)})" if failure else "does not show its input's shape"
    raise UsageError(f"--arch {spec}: the module must be run to be exported, and it {problem}. {remedy}.")


def _declared(module: nn.Module, attribute: str) -> Mapping[str, Any]:
    declared = getattr(module, attribute, None)
    return declared if isinstance(declared, dict) else {}


def _candidates(
    names: Sequence[str], shapes: Iterator[tuple[Shape, ...]], choices: Sequence[Sequence[_Kind]]
) -> Iterator[list[Argument]]:
    for rows in shapes:
        for size in _FREE_SIZES if any(None in row for row in rows) else _FREE_SIZES[:1]:
            sized = [tuple(each or size for each in row) for row in rows]
            for kinds in itertools.product(*choices):
                yield [Argument(*each) for each in zip(names, sized, kinds, strict=True)]


def _guessed_shapes(module: nn.Module) -> Iterator[Shape]:
    """What the module's first layer with weights could take. An embedding is taken to come first."""
    layers = [each for each in module.modules() if next(each.parameters(recurse=False), None) is not None]
    if any(isinstance(each, nn.Embedding) for each in layers):
        yield (None,)
    for layer in layers[:1]:
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d):
            yield (layer.in_channels, *[None] * len(layer.kernel_size))
        elif isinstance(layer, nn.Linear):
            yield from [(layer.in_features,), (None, layer.in_features)]
        elif isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            yield None, layer.input_size if isinstance(layer, nn.RNNBase) else layer.embed_dim


def _kind_of(dtype: torch.dtype) -> _Kind:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "index"


def _likely_kinds(name: str) -> list[_Kind]:
    return ["bool", "index", "float"] if "mask" in name.lower() else ["float", "index", "bool"]


def _doubts(arguments: Sequence[Argument], stated: Mapping[str, Shape], kinds: Mapping[str, Any]) -> Iterator[Finding]:
    for each in arguments:
        if each.name not in stated:
            detail = (
                f"the module runs on rows of {show(each.shape)}, so it is exported for those; --input-shape sets it"
            )
            yield Finding("assumed", each.name, detail)
        if each.kind == "bool" and each.name not in kinds:
            detail = "it is taken as booleans, and given as 0 and 1; the module's attribute input_dtypes sets it"
            yield Finding("assumed", each.name, detail)
