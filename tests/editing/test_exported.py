"""Freezing inside an exported graph, against PyTorch with the same modules frozen and in eval mode."""

import copy

import numpy as np
import pytest
import torch

import crossckpt

MODULE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4, affine=False), nn.Tanh(), nn.Dropout(RATE),
            nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.GroupNorm(2, 4),
        )
        self.side = nn.Conv2d(2, 4, 3, bias=False)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.norm((self.side(x) * self.trunk(x)).amax((2, 3))))
"""
RANDOM = np.random.default_rng(0)
DATA = {"x": RANDOM.normal(size=(32, 2, 6, 5)).astype(np.float32), "y": RANDOM.integers(3, size=32)}


def steps(model, optimizer, count):
    losses = []
    for x, y in zip(*(torch.tensor(each).split(8)[:count] for each in DATA.values()), strict=True):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(x), y))
        losses[-1].backward()
        optimizer.step()
    return [each.item() for each in losses]


def stopped_run(folder, rate):
    torch.manual_seed(0)
    script, text = {}, MODULE.replace("RATE", str(rate))
    exec(text, script)
    model = script["Net"]()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    steps(model, optimizer, 3)
    (folder / "net.py").write_text(text)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "run.pt")
    arch = f"{folder / 'net.py'}:Net"
    return crossckpt.load(folder / "run.pt", arch=arch, input_shape=(2, 6, 5), loss="cross-entropy"), model, optimizer


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {rate: stopped_run(tmp_path_factory.mktemp("run"), rate) for rate in (0, 0.5)}


@pytest.mark.parametrize(
    ("rate", "step", "layer", "still"),
    [
        (0.5, "freeze_through", "trunk.5", [f"trunk.{index}" for index in range(6)]),
        (0.5, "freeze_through", "norm", ["trunk", "side", "norm"]),
        (0, "freeze", "trunk", ["trunk"]),
        (0, "freeze", "norm", ["norm"]),
    ],
)
def test_a_frozen_part_runs_as_in_eval_mode(runs, tmp_path, rate, step, layer, still):
    source, (model, optimizer) = runs[rate][0], copy.deepcopy(runs[rate][1:])
    assert source.network.exported
    crossckpt.save(getattr(crossckpt.Editor(source), step)(layer).build(), tmp_path / "edited.crossckpt")
    for name in still:
        model.get_submodule(name).requires_grad_(False).eval()
    trainer = crossckpt.Trainer(tmp_path / "edited.crossckpt")
    losses = trainer.train(DATA, steps=4, batch_size=8, shuffle=False)
    np.testing.assert_allclose(losses, steps(model, optimizer, 4), rtol=1e-4)
    for name, expected in model.state_dict().items():
        np.testing.assert_allclose(trainer.checkpoint.tensors[name].numpy(), expected, atol=1e-4, err_msg=name)


def test_unfreezing_says_that_the_statistics_stay(runs):
    edited = crossckpt.Editor(crossckpt.Editor(runs[0][0]).freeze("norm").build()).unfreeze("norm").build()
    assert not edited.frozen
    assert (edited.findings[-1].kind, edited.findings[-1].subject) == ("approximated", "norm")


@pytest.mark.parametrize("change", [lambda e: e.set_width("head", 5), lambda e: e.fine_tune(dropout=0.2).build()])
def test_what_the_graph_fixes_is_refused(runs, change):
    with pytest.raises(crossckpt.UnsupportedError, match="convert it again"):
        change(crossckpt.Editor(runs[0][0]))
