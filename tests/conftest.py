import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from crossckpt.cli import run

# Tests also import onnxruntime themselves.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    """The live tests need a JVM. Where CROSSCKPT_REQUIRE_JAVA is set, as in CI, they fail without one."""
    has_java = shutil.which("java") and shutil.which("mvn")
    if item.get_closest_marker("java") and not has_java and not os.environ.get("CROSSCKPT_REQUIRE_JAVA"):
        pytest.skip("needs a JDK and Maven")


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process: cli("inspect", path, "--json").json. A bug raises."""
    monkeypatch.setenv("CROSSCKPT_DEBUG", "1")

    def invoke(*arguments):
        capsys.readouterr()
        code = run([str(each) for each in arguments])
        return Outcome(code, *capsys.readouterr())

    return invoke


@pytest.fixture(scope="session")
def corpus():
    """The folder of public checkpoints, which are not part of the repository."""
    if not os.environ.get("CROSSCKPT_CORPUS"):
        pytest.skip("CROSSCKPT_CORPUS is not set")
    return Path(os.environ["CROSSCKPT_CORPUS"])
