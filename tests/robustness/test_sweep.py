"""One fixture of each kind through tools/sweep_fixtures.py, which can also take them all."""

import subprocess
import sys

import pytest

from tests.support import ROOT

KINDS = [
    "bundle/version-1.crossckpt/*",
    "djl/cnn_bn_adam/*",
    "dl4j/example/model.zip",
    "dl4j_old/0.8.0_graph_adam/model.zip",
    "nntrainer/written/cnn/m.*",
    "onnx/keras_mlp.onnx",
    "pytorch/version-1/m.pt",
]


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and caps its memory")
def test_a_damaged_file_gives_a_clean_error_or_a_result():
    command = [sys.executable, "-m", "tools.sweep_fixtures", *KINDS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("13 files, 3250 cases: ")
