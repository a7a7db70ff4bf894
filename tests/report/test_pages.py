"""The report and the loss plot, as text and in a real browser."""

import math
import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import crossckpt
from crossckpt.report.plot import write_plot
from tests.check.runs import HOSTILE_NAMES, data_of, hostile_run, run_of, saved, with_values

SVG = "{http://www.w3.org/2000/svg}"
# Without these, Chromium calls its maker's servers as it starts.
OFFLINE = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data + "\n"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a run with hostile names, in which one weight is transposed."""
    folder, run = tmp_path_factory.mktemp("report"), hostile_run()
    broken = saved(with_values(run, np.transpose, f"{HOSTILE_NAMES[3]}.weight"), folder, "nntrainer")
    crossckpt.validate(saved(run, folder, "bundle"), broken, data=data_of("cnn"), steps=12, html=folder / "r.html")
    return folder / "r.html"


def assert_is_the_report(page):
    assert page.text.count(f"first at layer {HOSTILE_NAMES[3]}\n") == 2  # The title and the heading.
    assert all(words in page.text for words in ["B has it transposed", "Error by layer", "gives probabilities"])
    assert all(name in page.text for name in HOSTILE_NAMES[:3])
    assert page.tags.count("polyline") == 2
    assert not {"script", "img", "link", "iframe", "a"} & {*page.tags}
    assert not {"src", "href"} & page.attributes


def test_the_page_has_every_part_and_needs_nothing_else(report):
    assert_is_the_report(Page(report.read_text()))


@pytest.mark.browser
def test_chromium_draws_the_page_and_runs_no_name(report, tmp_path):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program and not os.environ.get("CROSSCKPT_REQUIRE_BROWSER"):
        pytest.skip("needs Chromium")
    command = [
        program or "chromium",
        "--headless",
        "--disable-gpu",
        *OFFLINE,
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command += ["--window-size=1100,2600", f"--screenshot={tmp_path / 'page.png'}", "--dump-dom", report.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    assert_is_the_report(Page(shown))
    # A blank page of this size compresses to less than 20 kB.
    assert (tmp_path / "page.png").stat().st_size > 60_000


def test_a_report_replaces_only_an_earlier_one(tmp_path):
    for _ in range(2):
        crossckpt.validate(run_of("cnn"), html=tmp_path / "r.html")
    assert "Passed: A is sound" in (tmp_path / "r.html").read_text()
    (tmp_path / "r.html").write_text("mine")
    with pytest.raises(crossckpt.UsageError):
        crossckpt.validate(run_of("cnn"), html=tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text() == "mine"


def curve_of(path):
    line = ElementTree.parse(path).getroot().find(f"{SVG}polyline")
    return np.array([point.split(",") for point in line.get("points").split()], float).reshape(-1, 2)


def test_the_plot_draws_each_loss_at_its_height(tmp_path):
    losses = [2.0, 1.5, 1.75, 1.0]
    write_plot(tmp_path / "loss.svg", losses, 7)
    x, y = curve_of(tmp_path / "loss.svg").T
    assert np.corrcoef(x, range(4))[0, 1] == pytest.approx(1) == -np.corrcoef(y, losses)[0, 1]


def test_a_long_plot_keeps_its_spike(tmp_path):
    write_plot(tmp_path / "loss.svg", [9.0 if step == 31_337 else 1.0 for step in range(100_000)], 1)
    heights = curve_of(tmp_path / "loss.svg")[:, 1]
    assert (len(heights) < 3000, len({*heights})) == (True, 2)


@pytest.mark.parametrize("losses", [[], [0.0], [1.0, 1.0], [-1.0, math.nan, 3e38], [1e-30, 1.0]])
def test_any_losses_can_be_drawn(losses, tmp_path):
    write_plot(tmp_path / "loss.svg", losses, 1)
    points = curve_of(tmp_path / "loss.svg")
    assert np.isfinite(points).all()
    assert len(points) == np.isfinite(losses).sum()


def test_resume_train_draws_its_losses(cli, tmp_path):
    np.savez(tmp_path / "d.npz", **data_of("cnn"))
    arguments = ["resume-train", saved(run_of("cnn"), tmp_path, "bundle"), "--data", tmp_path / "d.npz", "--steps", 5]
    assert cli(*arguments, "--out", tmp_path / "out.crossckpt", "--plot", tmp_path / "loss.png").code == 2
    assert cli(*arguments, "--out", tmp_path / "out.crossckpt", "--plot", tmp_path / "loss.svg").code == 0
    assert len(curve_of(tmp_path / "loss.svg")) == 5
