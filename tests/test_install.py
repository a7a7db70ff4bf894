"""The package as a user gets it. Dependencies are borrowed from this environment, since they are gigabytes."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.install


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def sources(tmp_path):
    copy = tmp_path / "sources"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(sources):
    run(sys.executable, "-m", "build", "--outdir", sources.parent / "dist", cwd=sources)
    return next((sources.parent / "dist").glob("*.whl"))


def git_url(sources):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *arguments, cwd=sources)
    return f"git+{sources.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed_outside_the_checkout_it_runs_the_main_job(package, sources, tmp_path):
    home = tmp_path / "env"
    venv.create(home, with_pip=True)
    scripts, libraries = (Path(sysconfig.get_path(name, vars={"base": home})) for name in ("scripts", "purelib"))
    run(scripts / "python", "-m", "pip", "install", "--no-deps", package(sources), cwd=tmp_path)
    shutil.rmtree(sources)
    (libraries / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    assert str(home) in run(scripts / "python", "-c", "import crossckpt; print(crossckpt.__file__)", cwd=tmp_path)
    assert (libraries / "crossckpt/py.typed").exists()
    assert (libraries / "crossckpt/formats/bundle/manifest.schema.json").exists()
    gaps = re.search(r"(\S+) resumed, (\S+) with weights only", run(scripts / "crossckpt", "demo", cwd=tmp_path))
    assert float(gaps[1]) < 1e-4 < 1e-2 < float(gaps[2])
