"""An m.pt and m.py as version 1 wrote them. These files are never remade."""

import numpy as np
import pytest

import crossckpt
from tests.support import FIXTURES, relative_error

PAIR, RECORDED = FIXTURES / "pytorch/version-1", FIXTURES / "dl4j/residual_adam"


@pytest.mark.parametrize("arch", [None, f"{PAIR / 'm.py'}:Model"], ids=["alone", "traced"])
def test_it_still_opens_and_takes_dl4js_next_steps(arch):
    expected = np.load(RECORDED / "expected.npz")
    trainer = crossckpt.Trainer(PAIR / "m.pt", arch=arch)
    losses = trainer.train(RECORDED / "data.npz", batch_size=int(expected["batch_size"]), shuffle=False)
    assert relative_error(losses, expected["losses"]) < 1e-4
    assert not trainer.findings
