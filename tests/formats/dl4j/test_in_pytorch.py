"""DL4J zips, converted to m.pt and m.py, continue in plain PyTorch as they did in DL4J."""

import numpy as np
import pytest
import torch

import crossckpt
from tests.formats.dl4j.cases import EXACT, Recorded, under
from tests.support import import_file, relative_error


# Masks that come with the data are tested with the generated script.
@pytest.mark.parametrize("case", [case for case in EXACT if not case.startswith("masked_")])
def test_plain_pytorch_takes_dl4js_own_next_steps(case, tmp_path):
    run = Recorded(case)
    result = crossckpt.convert(run.zip, tmp_path / "m.pt")
    assert "approximated" not in [finding.kind for finding in result.findings]
    code, saved = import_file(tmp_path / "m.py"), torch.load(tmp_path / "m.pt", weights_only=True)
    model = code.Model()
    model.load_state_dict(saved["model"])
    optimizer = code.make_optimizer(model)
    optimizer.load_state_dict(saved["optimizer"])
    assert type(optimizer).__module__.startswith("torch.optim")
    dtype = next(model.parameters()).dtype

    def batch(step):
        rows = slice(step * run.batch_size, (step + 1) * run.batch_size)
        arrays = {}
        for key, array in run.data.items():
            name = {"x": "input", "y": "output"}.get(key, key)
            tensor = torch.tensor(array[rows], dtype=torch.int64 if key == "x" and "embedding" in case else dtype)
            arrays[key] = code.normalize(tensor, name) if name in getattr(code, "SCALINGS", {}) else tensor
        if "x" in arrays:
            return arrays["x"], arrays["y"]
        return {name: arrays[name] for name in ("left", "right")}, {name: arrays[name] for name in ("value", "label")}

    if not under(run.expected, "output"):
        assert relative_error(model.eval()(batch(0)[0]).detach(), run.expected["output"]) < 1e-5
    model.train()
    losses = []
    for step in range(len(run.expected["losses"])):
        optimizer.zero_grad()
        loss = code.loss(model, *batch(step))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    assert relative_error(losses, run.expected["losses"]) < 1e-4
    for name, expected in run.tensors("final").items():
        if name.endswith("running_log10_std"):
            name, expected = name.replace("running_log10_std", "running_var"), 10 ** (2 * expected.astype(np.float64))
        assert relative_error(model.state_dict()[name], expected) < 1e-4, name
