"""The command line: options and rendering, with no logic of its own."""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn, cast

import click

from crossckpt._version import __version__
from crossckpt.cli import render
from crossckpt.core.errors import CrossckptError, MachineError, UsageError

# Each is the function of its name in the module of its name.
_COMMANDS = ("convert", "inspect", "validate", "resume-train", "edit", "formats", "doctor", "demo", "djl-helper")
_INTERRUPTED = 130
_INTERNAL_ERROR = 70


class _LazyCommands(Mapping[str, click.Command]):
    """Each command is imported when it is asked for, so that `convert` does not pay for training's modules."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in _COMMANDS:
            raise KeyError(name)
        own = name.replace("-", "_")
        command = cast(click.Command, getattr(importlib.import_module(f"{__name__}.{own}"), own))
        # Unless it is set, click cuts the first sentence short in the list of commands.
        command.short_help = command.get_short_help_str(limit=200)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


@click.group(commands=_LazyCommands(), context_settings={"help_option_names": ["-h", "--help"]})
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
