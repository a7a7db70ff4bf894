"""Does what a page shows, in the present folder."""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path

import crossckpt
from crossckpt.cli import run
from crossckpt.containers.network_yaml.reader import read_network
from crossckpt.core.errors import MachineError
from crossckpt.train.recipes import with_recipe
from tests.docs.pages import blocks_of, commands_in


def run_examples(page, monkeypatch):
    """Each console, Python and YAML block, in order. The Python blocks share their names."""
    names = {"__name__": "__main__"}
    monkeypatch.setenv("CROSSCKPT_DEBUG", "1")
    for language, content in blocks_of(page):
        if language == "python":
            exec(compile(content, page, "exec"), names)
        elif language == "yaml":
            _read_yaml(content)
        elif language == "console":
            for command in commands_in(content):
                _run(command, monkeypatch)


def _read_yaml(content):
    if re.search("^layers:", content, re.MULTILINE):
        read_network(content, "the page").network.shapes()
        return
    path = Path("from-the-page.yaml")
    path.write_text(content)
    if content.startswith("- "):
        crossckpt.Editor("spiral.zip").apply_plan(path).build()
    else:
        with_recipe(crossckpt.load("spiral.zip"), path)


def _run(command, monkeypatch):
    program, *arguments = command.words
    if program == "cd":
        monkeypatch.chdir(*arguments)
        return
    code, printed = {"crossckpt": _crossckpt, "torchrun": _torchrun, "python": _python}[program](arguments)
    if "cuda" in arguments and code == MachineError.exit_code:
        return  # The arguments are sound, and this machine has no GPU.
    assert code == command.exit_code, f"{command.words}\n{printed}"
    lines = [_without_figures(line) for line in printed.splitlines()]
    assert [line for line in command.output if line.strip(". ") and _without_figures(line) not in lines] == [], printed


def _without_figures(line):
    """Decimals, and so the columns' widths, depend on the processor."""
    return re.sub(r"-?\d+\.\d+(e-\d+)?", "0.0", line).split()


def _crossckpt(arguments):
    *own, redirection, target = arguments if ">" in arguments else [*arguments, None, None]
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        code = run(own)
    if redirection:
        Path(target).write_text(stdout.getvalue())
    return code, stderr.getvalue() + stdout.getvalue()


def _torchrun(arguments):
    from tests.train.test_ranks import torchrun

    # That launcher starts two ranks, and keeps them on the loopback interface.
    assert arguments[:3] == ["--nproc-per-node", "2", "-m"]
    if "cuda" in arguments:
        return _crossckpt(arguments[4:])
    with torchrun(*arguments[3:], cwd=Path.cwd()) as process:
        stdout, stderr = process.communicate(timeout=400)
    return process.returncode, stderr + stdout


def _python(arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    return done.returncode, done.stderr + done.stdout
