"""The runs that real nntrainer recorded, and ways to compare with them that do not go through our reader."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import crossckpt
from tests.support import FIXTURES, onnx_outputs

ROOT = FIXTURES / "nntrainer"
CASE_NAMES = sorted(path.parent.name for path in ROOT.glob("*/case.json"))


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def folder(self) -> Path:
        return ROOT / self.name

    @property
    def ini(self) -> Path:
        return self.folder / "model.ini"

    @property
    def facts(self):
        return json.loads((self.folder / "case.json").read_text())

    def bytes_of(self, name="start.bin"):
        return (self.folder / name).read_bytes()

    def arrays(self, name):
        with np.load(self.folder / f"{name}.npz") as archive:
            return dict(archive)

    def load(self, name="start.bin", **options):
        return crossckpt.load(self.folder / name, arch=str(self.ini), **options)

    def tensors_in(self, content):
        """Cut up by the offsets that nntrainer itself reported."""
        return {
            (each["name"], each["role"]): np.frombuffer(content, "<f4", math.prod(each["shape"]), each["offset"])
            for each in self.facts["layout"]
            if "shape" in each
        }

    def offset_of(self, role):
        return next(each["offset"] for each in self.facts["layout"] if each["role"] == role)

    def copy_to(self, folder, *edits, content=None):
        """m.bin and m.ini, with each (old, new) of `edits` applied to the text. Returns the .bin."""
        text = self.ini.read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        (folder / "m.ini").write_bytes(text.encode())
        (folder / "m.bin").write_bytes(self.bytes_of() if content is None else content)
        return folder / "m.bin"


def counters(content):
    """(epoch, iteration)."""
    return tuple(np.frombuffer(content[-8:], "<u4").tolist())


def outputs_of(checkpoint, x, folder):
    """What plain onnxruntime gives for the checkpoint's model.onnx."""
    shutil.rmtree(folder / "outputs.crossckpt", ignore_errors=True)
    crossckpt.save(checkpoint, folder / "outputs.crossckpt")
    (only,) = checkpoint.network.inputs
    (output,) = onnx_outputs(folder / "outputs.crossckpt" / "model.onnx", x.astype(only.dtype)).values()
    return output


def kinds(findings):
    return {(finding.kind, finding.subject) for finding in findings}
