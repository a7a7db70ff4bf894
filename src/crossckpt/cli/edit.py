"""crossckpt edit."""

import re
from pathlib import Path
from typing import Any

import click

from crossckpt import api
from crossckpt.cli import options
from crossckpt.cli.convert import report


def _widths(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    widths = {}
    for text in texts:
        match = re.fullmatch(r"\s*(.+?)\s*=\s*([0-9]{1,9})\s*", text)
        if match is None:
            raise click.BadParameter(f"expected a layer and a width, such as fc2=10, found {text!r}.")
        widths[match[1]] = int(match[2])
    return widths


@click.command()
@click.argument("source", metavar="SRC", type=options.PATH)
@click.argument("destination", metavar="DST", type=options.PATH)
@click.option("--freeze-through", metavar="LAYER", multiple=True, help="Freeze a layer and all that leads to it.")
@click.option("--freeze", metavar="LAYER", multiple=True, help="Freeze one layer, module or tensor.")
@click.option("--unfreeze", metavar="LAYER", multiple=True, help="Unfreeze one, or everything with '*'.")
@click.option(
    "--set-width",
    metavar="LAYER=N",
    multiple=True,
    callback=_widths,
    help="It and the layers that it feeds start anew.",
)
@click.option("--init", metavar="SCHEME", default="xavier", help="For --set-width: xavier, he, normal:0,0.02, ...")
@click.option("--l2", type=float, help="For the weights that are not frozen.")
@click.option("--weight-decay", type=float, help="Decoupled, for the weights that are not frozen.")
@click.option("--dropout", type=float, help="The share dropped before each layer that is not frozen.")
@click.option("--seed", type=int, help="For the new weights, and for training.")
@click.option("--plan", metavar="P.yaml", type=options.PATH, help="Steps to take before those of the flags.")
@options.target_format
@options.batch_size
@click.option("--strict", is_flag=True, help="Fail if there is any finding.")
@options.force
@options.source_options
def edit(source: Path, destination: Path, as_json: bool, **settings: Any) -> None:
    """Freeze layers, change widths or replace the head, keeping the training state of the rest.

    A LAYER is a name that `inspect` shows, or a position. The flags that name layers are repeatable.
    --optimizer, --lr and --loss are for the edited model.
    """
    report(api.edit(source, destination, **settings), as_json=as_json, is_edited=True)
