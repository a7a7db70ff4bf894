"""The command line: options and rendering, with no logic of its own."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from crossckpt._version import __version__
from crossckpt.cli import render
from crossckpt.cli.convert import convert
from crossckpt.cli.demo import demo
from crossckpt.cli.djl_helper import djl_helper
from crossckpt.cli.doctor import doctor
from crossckpt.cli.edit import edit
from crossckpt.cli.formats import formats
from crossckpt.cli.inspect import inspect
from crossckpt.cli.resume_train import resume_train
from crossckpt.cli.validate import validate
from crossckpt.core.errors import CrossckptError, MachineError, UsageError

_INTERRUPTED = 130
_INTERNAL_ERROR = 70


@click.group(
    commands=[convert, inspect, validate, resume_train, edit, formats, doctor, demo, djl_helper],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="crossckpt %(version)s")
def commands() -> None:
    """Move a training run between frameworks, with its optimizer state, and resume it.

    \b
    Exit codes: 0 done, 1 mismatch or divergence, 2 usage, 3 unreadable input,
    4 unsupported, 5 the machine lacks something.
    """


def run(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code. Every failure becomes a message, and with --json an object too."""
    as_json = "--json" in arguments
    failure: CrossckptError
    try:
        return commands.main(list(arguments), "crossckpt", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return UsageError.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "crossckpt"
        failure = UsageError(f"{error.format_message()} See '{command} --help'.")
    except click.Abort:
        render.failure("interrupted", "Interrupted.", as_json=as_json)
        return _INTERRUPTED
    except MemoryError:
        failure = MachineError("Out of memory. Use a smaller --batch-size, or a machine with more.")
    except CrossckptError as error:
        failure = error
    except Exception as error:
        if os.environ.get("CROSSCKPT_DEBUG"):
            raise
        message = f"A bug in crossckpt: {error!r}. Please report it, with the output of a run with CROSSCKPT_DEBUG=1."
        render.failure("internal", message, as_json=as_json)
        return _INTERNAL_ERROR
    render.failure(failure.kind, str(failure), getattr(failure, "mismatches", ()), as_json=as_json)
    return failure.exit_code


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))
