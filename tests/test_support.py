import crossckpt
from crossckpt.core import layers as core
from tests.builders import chain, checkpoint_of
from tools.make_formats_page import INTRODUCTION, PAGE


def test_the_page_is_what_the_command_prints(cli):
    assert PAGE.read_text() == INTRODUCTION + cli("formats", "--markdown").stdout, "run tools/make_formats_page.py"


def test_the_tables_as_json(cli):
    tables = cli("formats", "--json").json
    assert set(tables["layer"]["dense"].values()) == {"yes"}
    assert tables["layer"]["convolution, 3D"]["nntrainer"] == "no"
    assert tables["optimizer"]["adadelta"]["nntrainer"] == "dropped"
    assert {row["bundle"] for name, table in tables.items() if name != "formats" for row in table.values()} == {"yes"}


def test_a_refusal_names_every_layer_and_the_targets_that_work(cli, tmp_path):
    layers = (
        core.LocalResponseNorm(3),
        core.Activation("relu"),
        core.Activation("cube"),
        core.Flatten(),
        core.Dense(24, 2),
    )
    crossckpt.save(checkpoint_of(chain((2, 3, 4), *layers)), tmp_path / "m.crossckpt")
    outcome = cli("convert", tmp_path / "m.crossckpt", tmp_path / "m.bin")
    assert (outcome.code, "l0" in outcome.stderr, "l1" in outcome.stderr, "l2" in outcome.stderr) == (
        4,
        True,
        False,
        True,
    )
    named = outcome.stderr.split("Targets that would work: ")[1].strip(".\n").split(", ")
    assert {"bundle (.crossckpt)", "pytorch (.pt)"} < set(named)
    assert [path.name for path in tmp_path.iterdir()] == ["m.crossckpt"]
    for suffix in (each.split("(")[1][:-1] for each in named):
        assert cli("convert", tmp_path / "m.crossckpt", tmp_path / f"out-0000{suffix}").code == 0
