"""crossckpt formats."""

import click

from crossckpt.cli import render
from crossckpt.formats import FORMATS


@click.command()
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def formats(markdown: bool, as_json: bool) -> None:
    """List the formats, and which layers, optimizers and losses each can be written with."""
    from crossckpt import support

    tables = support.tables()
    if as_json:
        listed = [{key: getattr(each, key) for key in ("name", "suffixes", "reads", "writes")} for each in FORMATS]
        render.json_object({"formats": listed, **tables})
        return
    words = {True: "yes", False: "no"}
    overview = [[each.name, " ".join(each.suffixes), words[each.reads], words[each.writes]] for each in FORMATS]
    _print([["format", "suffixes", "read", "write"], *overview], markdown)
    render.say(support.LEGEND)
    for title, table in tables.items():
        render.say()
        _print([[title, *support.TARGETS], *([name, *row.values()] for name, row in table.items())], markdown, False)


def _print(rows: list[list[str]], markdown: bool, blank_after: bool = True) -> None:
    if markdown:
        render.say("\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]))
    else:
        render.table(rows[0], rows[1:])
    if blank_after:
        render.say()
