"""The manual's examples run, and its lists are complete."""

import re
import shlex
import shutil

import pytest

import crossckpt
from crossckpt.cli import run
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The README makes the example itself, and the tutorial has a test of its own.
USING_THE_EXAMPLE = [
    f"docs/{page.name}"
    for page in PAGES[1:]
    if re.search("```(console|python)", page.read_text()) and page.name != "transfer-learning.md"
]


def run_examples(page, monkeypatch):
    """Each `console` and `python` block, in order. Returns how many there were."""
    blocks = re.findall(r"```(console|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, {})
            continue
        for program, *arguments in map(shlex.split, re.findall(r"^\$ (.*)", code, re.MULTILINE)):
            if program == "cd":
                monkeypatch.chdir(*arguments)
            else:
                assert (program, run(arguments)) == ("crossckpt", 0), arguments
    return len(blocks)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "example"
    assert run(["demo", "--keep", str(folder)]) == 0
    return folder


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("README.md", monkeypatch)
    assert (tmp_path / "crossckpt-demo/m.py").exists()


@pytest.mark.parametrize("page", USING_THE_EXAMPLE)
def test_a_pages_examples_run(page, example, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example, tmp_path / "example"))
    monkeypatch.syspath_prepend(tmp_path / "example")
    assert run_examples(page, monkeypatch)


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in crossckpt.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    links = {page: re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()) for page in PAGES}
    assert [link for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert {ROOT / link for link in links[ROOT / "README.md"]} >= set(PAGES[1:])
