"""Checkpoints that leave something about the next step open."""

import numpy as np
import pytest
import torch
from torch import nn

import crossckpt
from tests.support import relative_error

DATA = {name: np.random.default_rng(0).normal(size=(4, width)).astype("f") for name, width in [("x", 3), ("y", 2)]}


def step(model, optimizer):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(torch.tensor(DATA["x"])), torch.tensor(DATA["y"])).backward()
    optimizer.step()


def saved_run(folder, optimizer_class):
    """The script freezes the first layer; the module that --arch names does not."""
    source = "nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))"
    (folder / "net.py").write_text(f"from torch import nn\n\ndef make():\n    return {source}\n")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    model[0].requires_grad_(False)
    optimizer = optimizer_class(model.parameters(), lr=0.05)
    step(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "run.pt")
    return model, optimizer, {"arch": f"{folder / 'net.py'}:make", "loss": "mse"}


def test_a_listed_parameter_that_was_never_updated_stays_frozen(tmp_path):
    model, optimizer, options = saved_run(tmp_path, torch.optim.AdamW)
    trainer = crossckpt.Trainer(tmp_path / "run.pt", **options)
    trainer.train(DATA, batch_size=4)
    step(model, optimizer)
    assert [(finding.kind, "0.weight" in finding.subject) for finding in trainer.findings] == [("assumed", True)]
    for name, expected in model.state_dict().items():
        assert relative_error(trainer.checkpoint.tensors[name].numpy(), expected) < 1e-5


def test_an_optimizer_that_cannot_be_read_is_not_replaced_unasked(tmp_path):
    *_, options = saved_run(tmp_path, torch.optim.Rprop)
    with pytest.raises(crossckpt.UsageError, match="--optimizer"):
        crossckpt.Trainer(tmp_path / "run.pt", **options)
    crossckpt.convert(tmp_path / "run.pt", tmp_path / "run.crossckpt", **options)
    with pytest.raises(crossckpt.UsageError, match="--optimizer"):
        crossckpt.Trainer(tmp_path / "run.crossckpt")
    assert crossckpt.Trainer(tmp_path / "run.pt", optimizer="sgd", **options).train(DATA)
