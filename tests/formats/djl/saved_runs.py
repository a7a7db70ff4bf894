"""The runs that real DJL saved, under fixtures/djl."""

import json
import shutil
from pathlib import Path

import numpy as np

import crossckpt
from tests.support import FIXTURES, relative_error

DJL = FIXTURES / "djl"
CASES = list(json.loads((DJL / "index.json").read_text()))
XOR = DJL / "cases/xorModel-0000.params"
STUB = DJL / "cases/xorModel2-0000.params"
REPEATABLE = [case for case in CASES if case != "dropout"]


def assert_continues_as_djl(source, case, **options):
    expected = np.load(DJL / case / "expected.npz")
    trainer = crossckpt.Trainer(source, **options)
    losses = trainer.train(DJL / case / "data.npz", steps=20, batch_size=int(expected["batch_size"]), shuffle=False)
    assert relative_error(losses, expected["losses"]) < 1e-4
    finals = [expected[key] for key in expected.files if key.startswith("final/")]
    for (name, tensor), final in zip(trainer.checkpoint.tensors.items(), finals, strict=True):
        assert relative_error(tensor.numpy(), final) < 1e-4, name
    return trainer


def without_sidecar(case, folder):
    return Path(shutil.copy(DJL / case / "model-0000.params", folder))


def findings_of(result):
    return [(each.kind, each.subject) for each in result.findings]
