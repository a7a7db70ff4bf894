"""crossckpt djl-helper."""

import re
from importlib import resources

import click

from crossckpt.cli import render

_PACKAGE_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)


@click.command("djl-helper")
@click.option("--package", metavar="NAME", help="The Java package to put it in. Default: crossckpt.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, on failure too.")
def djl_helper(package: str | None, as_json: bool) -> None:
    """Print CrossCkpt.java, which saves and resumes a whole DJL run.

    Redirect it to a file of that name in your project.
    """
    source = resources.files("crossckpt.formats.djl").joinpath("CrossCkpt.java").read_text(encoding="utf-8")
    if package is not None:
        if not _PACKAGE_NAME.fullmatch(package):
            raise click.BadParameter(f"expected a name such as com.example, found {package!r}.", param_hint="--package")
        source = source.replace("package crossckpt;", f"package {package};", 1)
    if as_json:
        render.json_object({"name": "CrossCkpt.java", "source": source})
    else:
        click.echo(source, nl=False)
