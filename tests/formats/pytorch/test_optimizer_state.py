"""Real PyTorch runs: their state reaches the right weights, resumes exactly, and goes back to their own code."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

import crossckpt
from crossckpt.core.errors import MismatchError
from tests.formats.pytorch.torch_runs import as_data, batches, findings_of, resume, save, train, worst_error
from tests.support import relative_error

ARCH = f"{__file__}:network"
DATA = batches(25, (5,), (3,))
OPTIMIZERS = {
    "sgd": lambda groups: optim.SGD(groups, lr=0.05),
    "momentum": lambda groups: optim.SGD(groups, lr=0.05, momentum=0.9, dampening=0.2),
    "nesterov": lambda groups: optim.SGD(groups, lr=0.05, momentum=0.8, nesterov=True),
    "adam": lambda groups: optim.Adam(groups, lr=0.01, betas=(0.8, 0.95), eps=1e-4),
    "adamw": lambda groups: optim.AdamW(groups, lr=0.01),
}


def network():
    torch.manual_seed(0)
    layers = {"stem": nn.Linear(5, 6), "a": nn.Tanh(), "body": nn.Linear(6, 7, bias=False), "norm": nn.BatchNorm1d(7)}
    model = nn.Sequential(collections.OrderedDict(layers, b=nn.ReLU(), head=nn.Linear(7, 3)))
    model.stem.requires_grad_(False)
    return model


def square(order="abc"):
    """Layers that only their names tell apart."""

    class Square(nn.Module):
        def forward(self, x):
            return self.c(self.b(self.a(x).tanh()).tanh())

    model = Square()
    for name in order:
        model.add_module(name, nn.Linear(4, 4))
    return model


def reversed_square():
    return square("cba")


def first_frozen():
    model = square()
    model.a.requires_grad_(False)
    return model


def two_groups(model, lists_frozen=True):
    listed = [each for each in model.parameters() if lists_frozen or each.requires_grad]
    weights, others = [each for each in listed if each.ndim > 1], [each for each in listed if each.ndim == 1]
    return [{"params": weights, "weight_decay": 0.05}, {"params": others, "lr": 0.02, "weight_decay": 0.0}]


def trained(folder, model, optimizer, **extras):
    sizes = (4, 4) if hasattr(model, "c") else (5, 3)
    train(model, optimizer, batches(3, sizes[:1], sizes[1:]))
    return save(folder / "run.pt", model, optimizer, **extras)


def assert_right_moments(checkpoint, model, optimizer):
    expected = {
        name: optimizer.state[each]["exp_avg"] for name, each in model.named_parameters() if each in optimizer.state
    }
    assert checkpoint.slots.keys() == expected.keys()
    assert all(np.array_equal(checkpoint.slots[name]["first_moment"].numpy(), expected[name]) for name in expected)


@pytest.mark.parametrize("lists_frozen", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_with_two_groups_and_a_frozen_layer_resumes_within_1e_5(tmp_path, name, lists_frozen):
    model = network()
    optimizer = OPTIMIZERS[name](two_groups(model, lists_frozen))
    train(model, optimizer, DATA[:5])
    crossckpt.convert(
        save(tmp_path / "run.pt", model, optimizer, epoch=1), tmp_path / "a.crossckpt", arch=ARCH, loss="mse"
    )
    expected, options = train(model, optimizer, DATA[5:]), {"steps": 20, "batch_size": 6, "shuffle": False}
    steps = []
    crossckpt.resume_train(
        tmp_path / "a.crossckpt", as_data(DATA[5:]), tmp_path / "m.pt", on_step=steps.append, **options
    )
    assert relative_error([step.loss for step in steps], expected) < 1e-5
    assert worst_error(crossckpt.load(tmp_path / "m.pt"), model.state_dict()) < 1e-5

    script, generated, its_optimizer = resume(tmp_path / "m.pt")
    assert (
        relative_error(train(generated, its_optimizer, DATA[:5], script.loss), train(model, optimizer, DATA[:5])) < 1e-5
    )
    if name != "sgd":
        fresh = crossckpt.Trainer(tmp_path / "a.crossckpt", fresh_optimizer=True)
        assert relative_error(fresh.train(as_data(DATA[5:]), **options), expected) > 1e-3


@pytest.mark.parametrize("arch", [ARCH, None])
@pytest.mark.parametrize("name", ["momentum", "adam", "adamw"])
def test_through_a_bundle_the_users_own_code_gets_its_state_dicts_back(tmp_path, name, arch):
    model = nn.DataParallel(network())
    optimizer = OPTIMIZERS[name]([group | {"name": "mine"} for group in two_groups(model)])
    source = torch.load(trained(tmp_path, model, optimizer))
    crossckpt.convert(tmp_path / "run.pt", tmp_path / "a.crossckpt", arch=arch)
    crossckpt.convert(tmp_path / "a.crossckpt", tmp_path / "m.pt")
    back = torch.load(tmp_path / "m.pt", weights_only=True)
    assert (list(back["model"]), back["model"]._metadata) == (list(source["model"]), source["model"]._metadata)
    assert back["optimizer"]["param_groups"] == source["optimizer"]["param_groups"]
    torch.testing.assert_close(back["model"], source["model"], rtol=0, atol=0)
    torch.testing.assert_close(back["optimizer"]["state"], source["optimizer"]["state"], rtol=0, atol=0)
    if arch:
        assert torch.equal(resume(tmp_path / "m.pt")[1].head.weight, model.module.head.weight)


def test_nested_and_inner_wrappers_are_stripped_and_restored(tmp_path):
    saved = {
        "_orig_mod.module." + key.replace("body.", "body._orig_mod."): each
        for key, each in network().state_dict().items()
    }
    torch.save({"model_state_dict": saved}, tmp_path / "run.pt")
    assert list(crossckpt.load(tmp_path / "run.pt").tensors) == list(network().state_dict())
    crossckpt.convert(tmp_path / "run.pt", tmp_path / "m.pt", arch=ARCH)
    assert list(torch.load(tmp_path / "m.pt")["model"]) == list(saved)
    assert torch.equal(resume(tmp_path / "m.pt")[1].body.weight, network().body.weight)


def test_the_first_step_of_a_damped_momentum_is_undamped(tmp_path):
    model = network()
    optimizer = OPTIMIZERS["momentum"](model.parameters())
    trainer = crossckpt.Trainer(save(tmp_path / "run.pt", model, optimizer, iteration=9), arch=ARCH, loss="mse")
    found = trainer.train(as_data(DATA[:4]), batch_size=6, shuffle=False)
    assert relative_error(found, train(model, optimizer, DATA[:4])) < 1e-5


@given(st.permutations(range(6)), st.integers(0, 6), st.integers(0, 6))
def test_saved_names_settle_any_order(tmp_path_factory, order, split, count):
    model = square()
    named = [list(model.named_parameters())[index] for index in order][: max(count, 1)]
    optimizer = optim.Adam([{"params": part} for part in (named[:split], named[split:]) if part])
    checkpoint = crossckpt.load(trained(tmp_path_factory.mktemp("run"), model, optimizer))
    assert_right_moments(checkpoint, model, optimizer)
    assert set(checkpoint.trainable) == {name for name, _ in named}


@given(st.lists(st.sampled_from([0, 1, None]), min_size=6, max_size=6).filter(lambda each: 0 in each))
def test_groups_in_the_models_order_are_right_or_reported(tmp_path_factory, group_of):
    model = square()
    members = [[p for p, group in zip(model.parameters(), group_of, strict=True) if group == each] for each in (0, 1)]
    optimizer = optim.Adam([{"params": members[0]}, {"params": members[1], "lr": 0.1}])
    checkpoint = crossckpt.load(trained(tmp_path_factory.mktemp("run"), model, optimizer))
    if checkpoint.optimizer:
        assert_right_moments(checkpoint, model, optimizer)
    else:
        assert "ambiguous" in checkpoint.findings[0].detail


def test_any_order_is_found_where_the_shapes_force_it_and_nowhere_else(tmp_path):
    model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 3))
    optimizer = optim.Adam(list(model.parameters())[::-1])
    assert_right_moments(crossckpt.load(trained(tmp_path, model, optimizer)), model, optimizer)
    model = square()
    checkpoint = crossckpt.load(trained(tmp_path, model, optim.Adam(list(model.parameters())[::-1])))
    assert (checkpoint.optimizer, findings_of(checkpoint)) == (None, [("dropped", "optimizer")])


def test_layers_declared_in_another_order_keep_their_own_moments(tmp_path):
    model = square()
    optimizer = optim.Adam(model.parameters())
    crossckpt.convert(trained(tmp_path, model, optimizer), tmp_path / "m.pt", arch=f"{__file__}:reversed_square")
    assert_right_moments(crossckpt.load(tmp_path / "m.pt"), *resume(tmp_path / "m.pt")[1:])
    assert_right_moments(crossckpt.load(tmp_path / "m.pt"), model, optimizer)


def test_a_listed_parameter_without_state_shifts_nothing_and_is_reported_unless_known_frozen(tmp_path):
    model = first_frozen()
    optimizer = optim.Adam(model.parameters())
    checkpoint = crossckpt.load(trained(tmp_path, model, optimizer))
    assert_right_moments(checkpoint, model, optimizer)
    assert ("a.weight" in checkpoint.optimizer.steps, checkpoint.iteration) == (False, 3)
    assert findings_of(checkpoint) == [("assumed", "a.weight, a.bias")]
    assert findings_of(crossckpt.load(tmp_path / "run.pt", arch=f"{__file__}:first_frozen")) == []


def test_the_architecture_tells_which_of_equal_layers_was_left_out(tmp_path):
    model = first_frozen()
    optimizer = optim.Adam(each for each in model.parameters() if each.requires_grad)
    assert crossckpt.load(trained(tmp_path, model, optimizer)).optimizer is None
    assert_right_moments(crossckpt.load(tmp_path / "run.pt", arch=f"{__file__}:first_frozen"), model, optimizer)


def test_the_decay_split_breaks_a_tie_and_is_reported(tmp_path):
    model = network().requires_grad_()
    parts = [
        [each for name, each in model.named_parameters() if ("bias" in name) == wanted] for wanted in (False, True)
    ]
    optimizer = optim.AdamW([{"params": parts[0]}, {"params": parts[1], "weight_decay": 0}])
    result = crossckpt.convert(trained(tmp_path, model, optimizer), tmp_path / "m.pt")
    assert findings_of(result) == [("assumed", "optimizer")]
    assert_right_moments(crossckpt.load(tmp_path / "m.pt"), model, optimizer)


@pytest.mark.parametrize(
    ("chosen", "rule", "kinds"), [(None, "adamw", ["assumed"]), ("adam", "adam", []), ("adamw", "adamw", [])]
)
def test_an_older_file_does_not_say_adam_or_adamw(tmp_path, chosen, rule, kinds):
    model = square()
    saved = torch.load(trained(tmp_path, model, optim.AdamW(model.parameters())))
    del saved["optimizer"]["param_groups"][0]["decoupled_weight_decay"]
    torch.save(saved, tmp_path / "run.pt")
    result = crossckpt.convert(tmp_path / "run.pt", tmp_path / "m.pt", optimizer=chosen)
    assert [each.kind for each in result.findings] == kinds
    back = crossckpt.load(tmp_path / "m.pt")
    assert (back.optimizer.groups[0].rule_name, back.findings) == (rule, ())


@pytest.mark.parametrize(
    ("make", "kind", "word"),
    [
        (lambda each: optim.SGD(each, maximize=True), "dropped", "maximize"),
        (lambda each: optim.SGD([{"params": each, "lr_scale": 0.5}]), "approximated", "lr_scale"),
        (lambda each: optim.lr_scheduler.StepLR(optim.SGD(each), 2).optimizer, "approximated", "scheduler"),
        *((getattr(optim, name), "dropped", name) for name in ("RAdam", "ASGD", "Rprop")),
    ],
)
def test_whatever_else_would_change_the_step_is_reported_and_the_weights_are_read(tmp_path, make, kind, word):
    model = square()
    checkpoint = crossckpt.load(trained(tmp_path, model, make(model.parameters())))
    ((found_kind, detail),) = [(each.kind, each.detail) for each in checkpoint.findings]
    assert (found_kind, word in detail, checkpoint.optimizer is None) == (kind, True, kind == "dropped")
    assert worst_error(checkpoint, model.state_dict()) == 0


def test_a_scheduler_or_a_scaler_in_the_file_is_reported(tmp_path):
    model = square()
    optimizer = optim.SGD(model.parameters())
    extras = {"plateau": optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict()}
    extras["amp"] = torch.amp.GradScaler("cpu").state_dict()
    plateau, amp = crossckpt.load(trained(tmp_path, model, optimizer, **extras)).findings
    assert ("scheduler" in plateau.detail, "scaler" in amp.detail) == (True, True)


def test_a_file_that_does_not_fit_the_architecture_gets_every_mismatch(tmp_path):
    model = square()
    with pytest.raises(MismatchError) as caught:
        crossckpt.load(trained(tmp_path, model, optim.Adam(model.parameters())), arch=ARCH)
    assert {"a.weight", "c.bias", "head.bias"} <= {each.name for each in caught.value.mismatches}


def test_a_layer_that_the_user_thawed_is_read_as_trainable(tmp_path):
    model = first_frozen()
    path = trained(tmp_path, model, optim.Adam(model.parameters()))
    crossckpt.convert(path, tmp_path / "m.pt", arch=f"{__file__}:first_frozen")
    _, generated, optimizer = resume(tmp_path / "m.pt")
    generated.a.weight.requires_grad_()
    back = crossckpt.load(trained(tmp_path, generated, optimizer, crossckpt=torch.load(tmp_path / "m.pt")["crossckpt"]))
    assert (back.frozen, back.iteration, back.optimizer.steps["a.weight"]) == ({"a.bias"}, 6, 3)


def test_a_layer_thawed_in_the_script_is_trainable_though_sgd_leaves_no_sign(tmp_path):
    model = first_frozen()
    path, script = trained(tmp_path, model, optim.SGD(model.parameters())), tmp_path / "m.py"
    crossckpt.convert(path, tmp_path / "m.pt", arch=f"{__file__}:first_frozen")
    script.write_text(script.read_text().replace("self.a.weight.requires_grad_(False)", ""))
    assert crossckpt.load(tmp_path / "m.pt", arch=f"{script}:Model").frozen == {"a.bias"}
