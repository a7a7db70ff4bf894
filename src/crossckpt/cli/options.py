"""The options that commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

# Existence and rights are checked by the library, whose errors have the right exit codes.
PATH = click.Path(path_type=Path, readable=False)


def _shape(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    sizes = re.split(r"\s*[,x:]\s*|\s+", text.strip("()[], "))
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", size) for size in sizes):
        raise click.BadParameter(f"expected positive sizes such as 1,28,28, without the batch axis, found {text!r}.")
    return tuple(map(int, sizes))


def _if_given(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...] | None:
    return values or None


_SOURCE_OPTIONS = [
    click.option(
        "--from", "source_format", metavar="FORMAT[@RELEASE]", help="The source's format. Default: by its content."
    ),
    click.option(
        "--arch",
        metavar="ARCH",
        help="The network, for a source that has none: mlp:2,10,1, a .yaml, an nntrainer .ini, a text file with "
        "DJL's printed block, file.py:callable, hf:FOLDER, or another checkpoint.",
    ),
    click.option("--input-shape", metavar="1,28,28", callback=_shape, help="The shape of one input row."),
    click.option(
        "--loss",
        metavar="NAME",
        help="mse, cross-entropy, binary-cross-entropy, ..., as the source framework defines them.",
    ),
    click.option("--optimizer", metavar="NAME", help="sgd, adam, ..."),
    click.option("--lr", type=float, help="A fixed learning rate."),
    click.option(
        "--rename",
        metavar="OLD=NEW",
        multiple=True,
        callback=_if_given,
        help="Rename a tensor, or all with this prefix: fc.=head. or module.= Repeatable.",
    ),
    click.option("--clip-norm", type=float, metavar="LIMIT", help="Clip the joint norm of the gradients. 0: do not."),
    click.option(
        "--select",
        metavar="KEY",
        multiple=True,
        callback=_if_given,
        help="PyTorch: which of a file's models, optimizers or schedulers, or which child of its model. Repeatable.",
    ),
    click.option("--optimizer-file", type=PATH, help="PyTorch: the optimizer's state dict, where it is saved apart."),
    click.option(
        "--param-order",
        metavar="A,B,C",
        help="PyTorch: the parameters' names as the optimizer lists them, or a file of them.",
    ),
    click.option(
        "--schedule",
        metavar="SPEC",
        help="PyTorch: what a LambdaLR computes (linear,warmup=100,steps=5000), or per=step or per=epoch.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object, on failure too."),
]

_TABLE_OPTIONS = [
    click.option(
        "--label",
        metavar="COLUMN",
        multiple=True,
        callback=_if_given,
        help="A table's column of labels: a name, or a number from 0 (-1 is the last). Repeatable. "
        "For an .npy, the .npy of the labels.",
    ),
    click.option(
        "--ignore-column", metavar="COLUMN", multiple=True, callback=_if_given, help="Not an input. Repeatable."
    ),
    click.option(
        "--classes", metavar="A,B,C", help="The class names, in the model's order. Default: the run's, or alphabetical."
    ),
    click.option("--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark. Default: by content."),
]

target_format = click.option("--to", "target_format", metavar="FORMAT", help="The target's format. Default: by suffix.")
batch_size = click.option(
    "--batch-size", type=int, metavar="N", help="The rows of a batch, for a target that stores them or steps by them."
)
force = click.option("--force", is_flag=True, help="Replace an existing destination.")


def source_options(command: F) -> F:
    for option in reversed(_SOURCE_OPTIONS):
        command = option(command)
    return command


def table_options(command: F) -> F:
    for option in reversed(_TABLE_OPTIONS):
        command = option(command)
    return command
