"""Every supported class of torch.optim, against itself."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import crossckpt
from tests.formats.pytorch.torch_runs import batches, findings_of, save, train
from tests.formats.pytorch.vocabulary.side_by_side import TOLERANCE, check_continuations
from tests.support import largest_error

ARCH = f"{__file__}:mlp"
DATA = batches(8, (5,), (3,))
MOMENTS = {"betas": (0.8, 0.6), "eps": 1e-3}
OPTIMIZERS = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.8, dampening=0.2),
    "nesterov": partial(optim.SGD, momentum=0.8, nesterov=True),
    "adam": partial(optim.Adam, **MOMENTS),
    "adamw": partial(optim.AdamW, **MOMENTS),
    "amsgrad": partial(optim.Adam, amsgrad=True, **MOMENTS),
    "amsgrad_decoupled": partial(optim.AdamW, amsgrad=True, **MOMENTS),
    "adamax": partial(optim.Adamax, **MOMENTS),
    "nadam": partial(optim.NAdam, momentum_decay=0.3, **MOMENTS),
    "nadam_decoupled": partial(optim.NAdam, decoupled_weight_decay=True),
    "adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.2, eps=1e-3),
    "adadelta": partial(optim.Adadelta, rho=0.7, eps=1e-2),
    "rmsprop": partial(optim.RMSprop, alpha=0.8, eps=1e-3),
    "rmsprop_centered": partial(optim.RMSprop, alpha=0.8, eps=1e-3, centered=True, momentum=0.5),
}


def mlp():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))


def in_two_groups(make, model):
    # Plain SGD has no state whose shapes would show which parameters a group holds.
    named = [(name, each) if make is optim.SGD else each for name, each in model.named_parameters()]
    weights, biases = named[::2], named[1::2]
    return make([{"params": weights, "weight_decay": 0.1}, {"params": biases, "lr": 0.05, "weight_decay": 0}], lr=0.02)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_continues_here_and_goes_back_into_its_own_optimizer(tmp_path, name):
    model = mlp()
    optimizer = in_two_groups(OPTIMIZERS[name], model)
    trainer = check_continuations(tmp_path, model, optimizer, DATA, arch=ARCH)
    assert "hook" not in (tmp_path / "m.py").read_text()

    crossckpt.save(trainer.checkpoint, tmp_path / "back.pt")
    saved, fresh = torch.load(tmp_path / "back.pt", weights_only=True), mlp()
    fresh.load_state_dict(saved["model"])
    (its_optimizer := in_two_groups(OPTIMIZERS[name], fresh)).load_state_dict(saved["optimizer"])
    for index, state in optimizer.state_dict()["state"].items():
        assert saved["optimizer"]["state"][index].keys() == state.keys()
        assert largest_error(saved["optimizer"]["state"][index], state) < TOLERANCE
    train(fresh, its_optimizer, DATA[:2])
    train(model, optimizer, DATA[:2])
    assert largest_error(fresh.state_dict(), model.state_dict()) < TOLERANCE


@pytest.mark.parametrize("name", ["adamax", "nadam", "adagrad", "adadelta", "rmsprop", "amsgrad"])
def test_a_name_given_to_the_flag_has_torchs_defaults(tmp_path, name):
    model, make = mlp(), OPTIMIZERS[name].func
    optimizer = make(model.parameters(), **{"amsgrad": True} if name == "amsgrad" else {})
    train(model, optimizer, DATA[:1])
    torch.save(model.state_dict(), tmp_path / "bare.pt")
    read = crossckpt.load(save(tmp_path / "run.pt", model, optimizer))
    assert crossckpt.load(tmp_path / "bare.pt", optimizer=name).optimizer.groups == read.optimizer.groups


@pytest.mark.parametrize(("name", "flag"), [("amsgrad", "adam"), ("amsgrad_decoupled", "adamw")])
def test_naming_the_class_keeps_amsgrad(tmp_path, name, flag):
    model = mlp()
    train(model, optimizer := in_two_groups(OPTIMIZERS[name], model), DATA[:1])
    run = crossckpt.load(save(tmp_path / "run.pt", model, optimizer), optimizer=flag)
    assert (run.findings, run.optimizer) == ((), crossckpt.load(tmp_path / "run.pt").optimizer)


def test_adagrads_state_for_a_frozen_layer_does_not_thaw_it(tmp_path):
    model = mlp()
    model[0].requires_grad_(False)
    train(model, optimizer := OPTIMIZERS["adagrad"](model.parameters()), DATA[:2])
    run = crossckpt.load(save(tmp_path / "run.pt", model, optimizer), arch=ARCH)
    assert (run.frozen, [each.kind for each in run.findings]) == ({"0.weight", "0.bias"}, ["assumed"])


def test_a_nadam_whose_momentum_was_changed_on_the_way_is_reported(tmp_path):
    model = mlp()
    train(model, optimizer := optim.NAdam(model.parameters()), DATA[:2])
    optimizer.param_groups[0]["betas"] = (0.5, 0.999)
    assert findings_of(crossckpt.load(save(tmp_path / "run.pt", model, optimizer))) == [("approximated", "optimizer")]
