"""What several test modules share."""

import importlib.util
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"


def relative_error(found, expected):
    """max|found - expected| / max|expected|, the measure of every tolerance.

    NaN fails here, since max() over several errors would skip it.
    """
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    assert expected.size
    error = np.abs(found - expected).max() / max(np.abs(expected).max(), np.finfo(np.float32).tiny)
    assert not np.isnan(error)
    return error


def largest_error(found, expected):
    """The worst relative error among arrays by name."""
    return max(relative_error(found[name], expected[name]) for name in expected)


def onnx_outputs(model, inputs):
    """Run a model file in plain onnxruntime. `inputs` is by name, or the array of the only input."""
    import onnxruntime

    session = onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    feed = inputs if isinstance(inputs, dict) else {session.get_inputs()[0].name: inputs}
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


def import_file(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def folder_bytes(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
