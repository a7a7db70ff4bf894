import numpy as np
import pytest
import torch
from torch import nn

import crossckpt
from tests.formats.pytorch.test_optimizer_state import assert_right_moments, square, trained
from tests.support import FIXTURES


def old_names():
    model = square()
    return nn.ModuleDict({"fc": model.a, "fc2": model.b, "c": model.c}), model


def test_weights_state_and_groups_follow_a_rename_before_the_architecture_is_fitted(cli, tmp_path):
    saved_as, model = old_names()
    optimizer = torch.optim.Adam(model.parameters())
    saved = torch.load(trained(tmp_path, model, optimizer))
    torch.save(saved | {"model": nn.DataParallel(saved_as).state_dict()}, tmp_path / "run.pt")
    rules = ["--rename", "module.=", "--rename", "fc=a", "--rename", "fc2.=b."]
    assert cli("convert", tmp_path / "run.pt", tmp_path / "m.pt", *rules, "--arch", f"{__file__}:square").code == 0
    assert list(torch.load(tmp_path / "m.pt")["model"]) == list(model.state_dict())
    assert_right_moments(crossckpt.load(tmp_path / "m.pt"), model, optimizer)


def test_two_names_swap_and_a_wrapper_that_is_not_named_stays(tmp_path):
    model = square()
    torch.save(nn.DataParallel(model).state_dict(), tmp_path / "run.pt")
    crossckpt.convert(tmp_path / "run.pt", tmp_path / "m.pt", rename={"a.": "b.", "b.": "a."})
    back = torch.load(tmp_path / "m.pt")["model"]
    assert torch.equal(back["module.a.weight"], model.b.weight)
    assert torch.equal(back["module.b.bias"], model.a.bias)


def test_a_source_with_a_network_keeps_it():
    path = FIXTURES / "pytorch" / "version-1" / "m.pt"
    before, after = crossckpt.load(path), crossckpt.load(path, rename=["=net."])
    assert list(after.network.tensor_specs()) == [f"net.{name}" for name in before.network.tensor_specs()]
    for name, slots in before.slots.items():
        assert all(np.array_equal(after.slots[f"net.{name}"][slot].numpy(), slots[slot].numpy()) for slot in slots)


@pytest.mark.parametrize(
    ("rule", "message"),
    [("a", "OLD=NEW"), ("z.=a.", "called 'z.'"), ("a.=b.", "a.weight, b.weight"), ("a.bias=", "''")],
)
def test_a_rule_that_is_malformed_idle_or_collides_is_refused(cli, tmp_path, rule, message):
    torch.save(square().state_dict(), tmp_path / "run.pt")
    outcome = cli("inspect", tmp_path / "run.pt", "--rename", rule)
    assert (outcome.code, message in outcome.stderr) == (2, True)
