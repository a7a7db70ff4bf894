"""Every command that the manual shows is run."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from crossckpt.cli import run
from tests.docs.pages import PAGES, blocks_of, code_in, prose_of
from tests.docs.running import run_examples
from tests.docs.scenes import SCENES
from tests.support import ROOT

RUN = {"console", "python", "yaml"}
# It needs a public model, and tests/editing/test_tutorial.py runs it.
TUTORIAL = "docs/transfer-learning.md"
# test_install.py does the same in a new environment, and test_reference.py checks the synopsis.
INSTALLING = "python3 -m venv .venv && .venv/bin/pip install . && .venv/bin/crossckpt demo\n"
SYNOPSIS = next(content for language, content in blocks_of("docs/cli.md") if language == "text")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "example"
    assert run(["demo", "--keep", str(folder)]) == 0
    return folder


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("README.md", monkeypatch)
    assert (tmp_path / "crossckpt-demo/m.py").exists()


@pytest.mark.parametrize(
    "page", [each for each in PAGES[1:] if each != TUTORIAL and RUN & dict(blocks_of(each)).keys()]
)
def test_a_pages_examples_run(page, example, tmp_path, monkeypatch):
    if sys.platform != "linux" and "$ torchrun" in (ROOT / page).read_text(encoding="utf-8"):
        pytest.skip("the launcher names Linux's loopback interface")
    folder = shutil.copytree(example, tmp_path / "example")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    if page in SCENES:
        SCENES[page]()
    try:
        run_examples(page, monkeypatch)
    finally:
        for script in folder.glob("*.py"):
            sys.modules.pop(script.stem, None)


@pytest.mark.parametrize("page", PAGES)
def test_no_example_stands_in_a_block_that_is_not_run(page):
    for language, content in blocks_of(page):
        assert language in {*RUN, "sh", "text", "java", "json"}, content
        if language not in RUN and content not in (INSTALLING, SYNOPSIS):
            assert not re.search(r"(^|[$&|;] |/|-m )(crossckpt +[a-z-]|torchrun )", content, re.MULTILINE), content


@pytest.mark.parametrize("page", PAGES)
def test_a_maintainers_command_names_files_that_exist(page):
    """These run the tests or remake fixtures, and so are not run from a test."""
    lines = [line for language, content in blocks_of(page) if language == "sh" for line in content.splitlines()]
    for line in lines + code_in(prose_of(page)):
        if re.match(r"(pytest|python3?|sh) ", line):
            words = [word for word in shlex.split(line, comments=True) if re.match(r"(tests|tools)[./]", word)]
            paths = [ROOT / (word if "/" in word else Path(*word.split("."))) for word in words]
            assert [path for path in paths if not path.exists() and not path.with_suffix(".py").exists()] == []
