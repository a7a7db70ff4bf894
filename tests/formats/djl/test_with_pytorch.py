"""A DJL run goes on in real PyTorch."""

import numpy as np
import pytest
import torch

import crossckpt
from tests.formats.djl.saved_runs import DJL, REPEATABLE
from tests.support import import_file, relative_error

CASES = ["cnn_bn_adam", "adam_decay_clip", "activations", "lstm_last_step", "resnet", "max_pool"]


@pytest.mark.parametrize("case", CASES + [case for case in REPEATABLE if case.startswith("tracker")])
def test_pytorch_takes_djl_s_next_twenty_steps(case, tmp_path):
    crossckpt.convert(DJL / case, tmp_path / "m.pt")
    script, saved = import_file(tmp_path / "m.py"), torch.load(tmp_path / "m.pt", weights_only=True)
    model = script.Model()
    model.load_state_dict(saved["model"])
    optimizer = script.make_optimizer(model)
    optimizer.load_state_dict(saved["optimizer"])
    data, losses = np.load(DJL / case / "data.npz"), []
    for x, y in zip(torch.tensor(data["x"]).split(4), torch.tensor(data["y"]).split(4), strict=True):
        optimizer.zero_grad()
        loss = script.loss(model, x, y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert relative_error(losses, np.load(DJL / case / "expected.npz")["losses"]) < 1e-4

    crossckpt.convert(tmp_path / "m.pt", tmp_path / "back-0000.params")
    assert (tmp_path / "back-0000.params").read_bytes() == (DJL / case / "model-0000.params").read_bytes()
