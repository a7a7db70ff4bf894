"""The manual's lists agree with the code, both ways, and its links lead somewhere."""

import inspect
import re
import shutil
from pathlib import Path
from typing import get_args

import click
import pytest

import crossckpt
from crossckpt import formats
from crossckpt.cli import commands
from crossckpt.core.rules import Rule
from crossckpt.formats.bundle.manifest import Manifest
from crossckpt.loading import SourceOptions
from crossckpt.train.sources import TableOptions
from tests.docs.pages import PAGES, blocks_of, code_in, flags_in, prose_of, rows_in, section_of, text_of
from tests.support import ROOT

PACKAGE = ROOT / "src/crossckpt"
CONTEXT = click.Context(commands)
FLAGS = {
    name: {flag for each in command.params for flag in each.opts + each.secondary_opts if flag.startswith("--")}
    for name in commands.list_commands(CONTEXT)
    if (command := commands.get_command(CONTEXT, name))
}


def first_cells(page, heading):
    return " ".join(row[0] for row in rows_in(section_of(page, heading)))


def test_the_synopsis_has_every_command_with_exactly_its_flags():
    groups = {
        "SOURCE FLAGS": flags_in(first_cells("docs/cli.md", "What a source does not say")),
        "TABLE FLAGS": flags_in(first_cells("docs/data.md", "Tables")),
    }
    synopsis = next(content for language, content in blocks_of("docs/cli.md") if language == "text")
    shown = {}
    for entry in re.split("^crossckpt ", synopsis, flags=re.MULTILINE)[1:]:
        name, *_ = entry.split()
        pairs = {f"--{no}{word}" for word in re.findall(r"--\[no-\]([a-z-]+)", entry) for no in ("", "no-")}
        shown[name] = flags_in(entry).union(pairs, *(flags for title, flags in groups.items() if title in entry))
    assert shown == FLAGS | {"--version": {"--version"}}


@pytest.mark.parametrize("page", PAGES)
def test_a_flag_or_command_in_the_text_exists(page):
    everything = set().union(*FLAGS.values(), {"--help", "--version"}, {"--nnodes", "--nproc-per-node"})
    for code in code_in(prose_of(page)):
        first, *rest = code.removeprefix("crossckpt ").split()
        if first in FLAGS:
            assert flags_in(" ".join(rest)) <= FLAGS[first], code
        elif first.startswith("--"):
            assert flags_in(code) <= everything, code
        elif code.startswith("crossckpt "):
            assert first == "COMMAND", code


def test_the_names_of_losses_and_optimizers_are_each_frameworks():
    rows = rows_in(section_of("docs/cli.md", "Losses and optimizers"))[1:]
    shown = {title.split(",")[0].lower(): [set(code_in(cell)) for cell in cells] for title, *cells in rows}
    names = ["pytorch", *(each.name for each in formats.FORMATS if each.has_conventions)]
    conventions = {name: formats.conventions_of(name) for name in names}
    assert shown == {name: [set(each.losses), set(each.optimizers)] for name, each in conventions.items()}


def test_the_json_keys_are_those_printed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PACKAGE / "example", tmp_path / "example"))
    calls = {
        "convert": ["spiral.zip", "a.crossckpt"],
        "edit": ["spiral.zip", "b.crossckpt", "--freeze", "layer0"],
        "inspect": ["spiral.zip"],
        "resume-train": ["spiral.zip", "--data", "spiral.npz", "--out", "c.crossckpt", "--steps", "1"],
        "djl-helper": [],
        "doctor": [],
    }
    rows = rows_in(section_of("docs/cli.md", "JSON"))
    shown = {name: {key.split(":")[0] for key in code_in(keys)} for names, keys in rows for name in code_in(names)}
    for name, arguments in calls.items():
        assert set(cli(name, *arguments, "--json").json) == shown[name], name
    assert set(cli("validate", "spiral.zip", "--json").json) == set(code_in(first_cells("docs/validation.md", "JSON")))


def test_every_public_name_is_documented():
    assert [name for name in crossckpt.__all__ if not re.search(rf"`{name}\b", text_of("docs/api.md"))] == []


@pytest.mark.parametrize(("heading", "owner"), [("Functions", crossckpt), ("Trainer", crossckpt.Trainer)])
def test_the_signatures_are_the_real_ones(heading, owner):
    said_once = {*TableOptions.__annotations__, "self", "table"}
    signatures = re.findall(r"`(\w+)\((.*?)\)`", first_cells("docs/api.md", heading))
    assert signatures
    for name, parameters in signatures:
        real = inspect.signature(getattr(crossckpt if name == "Trainer" else owner, name)).parameters
        assert re.findall(r"(?<![=\w])\w+", parameters) == [each for each in real if each not in said_once], name


def test_the_options_that_functions_share_are_listed():
    assert set(code_in(prose_of("docs/api.md"))) >= {*SourceOptions.__annotations__, *TableOptions.__annotations__}


def test_the_bundles_keys_and_slots_are_listed():
    assert set(code_in(first_cells("docs/bundle.md", "The manifest"))) == set(Manifest.__struct_fields__)
    rules = [rule(0.9) if rule.__struct_fields__ else rule() for rule in get_args(Rule)]
    assert {slot for rule in rules for slot in rule.slots} <= set(code_in(prose_of("docs/bundle.md")))


def test_the_architecture_names_every_module():
    modules = {f"{each.parent.name}/" for each in PACKAGE.glob("*/__init__.py")}
    modules |= {each.name for each in PACKAGE.glob("[!_]*.py")}
    assert set(code_in(first_cells("docs/architecture.md", "Architecture"))) - {"src/crossckpt/"} == modules


@pytest.mark.parametrize("page", PAGES)
def test_a_path_in_the_text_exists(page):
    tops = "|".join(["src/crossckpt", "tests", "tools", "fixtures", "docs", "core", "graph", "containers", "train"])
    paths = [code for code in code_in(prose_of(page)) if re.fullmatch(rf"({tops})/[\w./-]*", code)]
    assert [path for path in paths if not (ROOT / path).exists() and not (PACKAGE / path).exists()] == []


def links_of(page):
    targets = (each.partition("#") for each in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)))
    return [(((ROOT / page).parent / (file or Path(page).name)).resolve(), anchor) for file, _, anchor in targets]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for file, anchor in links_of(page):
        assert file.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", prose_of(file), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


def test_every_page_is_in_the_readme():
    assert {(ROOT / page).resolve() for page in PAGES[1:]} - {file for file, _ in links_of("README.md")} == set()
