"""inspect as a model summary."""

import numpy as np

from tests.support import FIXTURES

CASE = FIXTURES / "dl4j/frozen_first"


def test_each_layer_has_its_count_and_its_frozen_mark(cli):
    recorded, summary = np.load(CASE / "expected.npz"), cli("inspect", CASE / "model.zip", "--json").json
    first = recorded["start/0_W"].size + recorded["start/0_b"].size
    assert [(each["name"], each["parameters"]) for each in summary["layers"] if each["frozen"]] == [("layer0", first)]
    assert summary["counts"] == {"trainable": summary["parameters"] - first, "frozen": first, "buffer": 0}
    assert sum(each["parameters"] for each in summary["layers"]) == summary["parameters"]
    lines = [line.split() for line in cli("inspect", CASE / "model.zip").stdout.splitlines()]
    assert ["layer0", "Dense", f"[{recorded['start/0_b'].size}]", str(first), "frozen"] in lines
