"""crossckpt convert."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from crossckpt import api
from crossckpt.cli import options, render
from crossckpt.cli.progress import bytes_shown
from crossckpt.formats.djl.folders import split_name


@click.command()
@click.argument("source", metavar="SRC", type=options.PATH)
@click.argument("destination", metavar="DST", type=options.PATH)
@options.target_format
@options.batch_size
@click.option(
    "--weights",
    type=click.Choice(["live", "average", "best"]),
    help="Which of a bundle's sets of weights. Default: live, or any moving average for a weights-only target.",
)
@click.option("--strict", is_flag=True, help="Fail unless the conversion is exact.")
@options.force
@options.source_options
def convert(source: Path, destination: Path, as_json: bool, **settings: Any) -> None:
    """Convert a checkpoint, with its training state.

    The suffix of DST picks the format, and .crossckpt is the neutral bundle.
    """
    with bytes_shown():
        result = api.convert(source, destination, **settings)
    report(result, as_json=as_json)


def report(result: api.ConvertResult, *, as_json: bool, is_edited: bool = False) -> None:
    render.findings(result.findings)
    for warning in result.warnings:
        render.say(f"warning: {warning}", warning=True)
    if as_json:
        render.json_object(dataclasses.asdict(result))
        return
    count = len(result.findings)
    verdict = f"with {count} finding{'s' * (count > 1)}" if count else "with no findings" if is_edited else "exactly"
    render.say(f"{'Edited' if is_edited else 'Converted'} {result.source_format} to {result.target_format} {verdict}:")
    for path in result.files:
        render.say(f"  {path}")
    if result.target_format == "djl" and (parts := split_name(result.files[0])):
        render.say(f"DJL loads it from its folder, with the prefix {parts[0]}")
