import re
import shutil

import numpy as np
import pytest

import crossckpt
from tests.docs.running import run_examples
from tests.support import ROOT
from tools import dl4j_oracle

PAGE = "docs/transfer-learning.md"


@pytest.mark.java
def test_the_tutorial_runs_and_real_dl4j_gets_its_accuracy(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(corpus / "dl4j/beta4_lenet_nesterovs_trained.zip", "mnist-model.zip")
    run_examples(PAGE, monkeypatch)
    printed = [int(each) for each in re.findall(r"\.zip (\d+)%", capsys.readouterr().out)]
    promised = [int(each) for each in re.search(r"from (\d+)% to (\d+)%", (ROOT / PAGE).read_text()).groups()]
    assert printed == pytest.approx(promised, abs=1)

    source, result = crossckpt.load("mnist-model.zip"), crossckpt.load("digits.zip")
    assert len(result.frozen) == 4
    assert all(np.array_equal(source.tensors[name].numpy(), result.tensors[name].numpy()) for name in result.frozen)

    with np.load("held-out.npz") as held_out:
        x, y = held_out["x"], held_out["y"]
    np.savez("one-hot.npz", x=x, y=np.eye(10, dtype="float32")[y])
    dl4j_oracle.record(tmp_path / "digits.zip", tmp_path / "one-hot.npz", tmp_path / "dl4j", len(x), 1)
    with np.load("dl4j/expected.npz") as recorded:
        assert round(100 * np.mean(recorded["output"].argmax(1) == y)) == printed[1]
        assert [np.array_equal(recorded[f"start/{i}_W"], recorded[f"final/{i}_W"]) for i in (0, 2, 4, 5)] == [
            1,
            1,
            0,
            0,
        ]
