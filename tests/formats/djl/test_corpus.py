"""Public files that others saved, with DJL 0.8 to 0.28."""

import json

import numpy as np
import pytest

import crossckpt
from tests.support import onnx_outputs, relative_error

LENET = """
layers:
  - conv: {out_channels: 6, kernel: 5, padding: 2, bias: false}
  - sigmoid
  - avg_pool: {kernel: 5, stride: 2, padding: 2}
  - conv: {out_channels: 16, kernel: 5}
  - sigmoid
  - avg_pool: {kernel: 5, stride: 2, padding: 2}
  - flatten
  - dense: 120
  - sigmoid
  - dense: 84
  - sigmoid
  - dense: 43
"""
ARCHITECTURES = {
    "demo": "mlp:784,128,64,10",
    "flappy": "mlp:784,128,64,10",
    "linreg": "mlp:2,1",
    "ojl5": "mlp:784,5,10",
    "ojl10": "mlp:784,10,10",
    "ojl49": "mlp:784,49,10",
    "ojl": "mlp:150528,2",
}


@pytest.fixture
def entries(corpus):
    listed = json.loads((corpus / "djl/files.json").read_text())
    assert {entry["file"] for entry in listed} == {path.name for path in (corpus / "djl").glob("*.params")}
    return {corpus / "djl" / entry["file"]: entry for entry in listed}


def test_every_file_parses_and_comes_back_from_a_bundle_byte_for_byte(entries, tmp_path, cli):
    for number, (path, entry) in enumerate(entries.items()):
        listed = cli("inspect", path, "--json").json
        assert [each["shape"] for each in listed["tensors"]] == entry["tensors"]
        assert (listed["origin"], listed["findings"]) == (entry["kind"], [])
        if entry["kind"] == "djl":
            found = listed["name"], listed["epoch"], listed["properties"], len(listed["blocks"])
            assert found == (entry["model_name"], entry["epoch"], entry["properties"], entry["n_block_records"])
        crossckpt.convert(path, tmp_path / f"{number}.crossckpt", strict=True)
        crossckpt.convert(tmp_path / f"{number}.crossckpt", copy := tmp_path / f"copy{number}-0000.params", strict=True)
        assert copy.read_bytes() == path.read_bytes(), path.name


def test_no_chain_is_suggested_for_a_detector_with_many_heads(corpus):
    assert "shapes do not explain" in crossckpt.load(corpus / "djl/ssd_pikachu-ssd-0002.params").origin.arch_advice


def test_recorded_outputs_are_reproduced(entries, tmp_path):
    (tmp_path / "lenet.yaml").write_text(LENET)
    recorded = {path: entry.get("djl_0_36_output_for_all_ones") for path, entry in entries.items()}
    assert sum(map(bool, recorded.values())) == 8
    for path, probe in recorded.items():
        if probe:
            name = path.name.partition("_")[0]
            bundle, arch = tmp_path / f"{name}.crossckpt", ARCHITECTURES.get(name, str(tmp_path / "lenet.yaml"))
            crossckpt.convert(path, bundle, arch=arch, strict=True)
            found = onnx_outputs(bundle / "model.onnx", np.ones(probe["input_shape"], np.float32))["output"]
            assert relative_error(found[0], probe["output"]) < 1e-5, path.name
            files = crossckpt.convert(bundle, tmp_path / f"{name}-0000.params").files
            assert (files[0].read_bytes(), files[-1].suffix) == (path.read_bytes(), ".java")
