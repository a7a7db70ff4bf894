"""--select, --optimizer-file and --param-order: what a file leaves open is asked for, and never guessed."""

import copy
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import crossckpt
from tests.formats.pytorch.test_optimizer_state import assert_right_moments, square, trained
from tests.formats.pytorch.torch_runs import batches, findings_of, train, worst_error


def run_of(width):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4))
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer, batches(2, (4,), (4,)))
    return model, optimizer


def saved(folder, name="run.pt", **parts):
    def state(each):
        return [state(item) for item in each] if isinstance(each, list) else each.state_dict()

    torch.save({key: state(each) for key, each in parts.items()}, folder / name)
    return folder / name


def test_one_of_several_models_comes_with_the_optimizer_that_only_it_fits(tmp_path, cli):
    g, d = run_of(5), run_of(6)
    path = saved(tmp_path, generator=g[0], critic=d[0], optimizers=[d[1], g[1]])
    outcome = cli("inspect", path)
    assert (outcome.code, "generator, critic" in outcome.stderr, "--select" in outcome.stderr) == (2, True, True)
    assert cli("convert", path, tmp_path / "m.pt", "--select", "generator").code == 0
    assert_right_moments(crossckpt.load(tmp_path / "m.pt"), *g)
    assert findings_of(crossckpt.load(path, select="critic")) == [("dropped", "generator, optimizers.1")]
    both = crossckpt.load(path, select=["generator", "critic"])
    optimizer = optim.Adam(g[0].parameters())
    optimizer.state = g[1].state | d[1].state
    assert_right_moments(both, nn.ModuleDict({"generator": g[0], "critic": d[0]}), optimizer)


def test_between_models_of_equal_shapes_only_a_key_or_the_user_decides(tmp_path):
    a, b = run_of(5), run_of(5)
    assert_right_moments(
        crossckpt.load(saved(tmp_path, netA=a[0], netB=b[0], opt_b=b[1], opt_a=a[1]), select="netB"), *b
    )
    path = saved(tmp_path, x=a[0], y=b[0], first=a[1], second=b[1])
    assert crossckpt.load(path, select="y").optimizer is None
    assert_right_moments(crossckpt.load(path, select="y,second"), *b)


def test_an_averaged_copy_does_not_get_the_moments_of_the_live_model(tmp_path):
    model, optimizer = run_of(5)
    average = copy.deepcopy(model)
    nn.init.ones_(average[0].weight)
    path = saved(tmp_path, ema=average, model=model, optimizer=optimizer)
    assert_right_moments(crossckpt.load(path), model, optimizer)
    chosen = crossckpt.load(path, select="ema")
    assert (worst_error(chosen, average.state_dict()), chosen.optimizer) == (0, None)


def test_a_child_is_cut_out_with_its_state(tmp_path):
    model = square()
    optimizer = optim.Adam(model.parameters())
    checkpoint = crossckpt.load(trained(tmp_path, model, optimizer), select="b", arch="mlp:4,4")
    assert_right_moments(checkpoint, model.b, optimizer)
    assert findings_of(checkpoint) == [("dropped", "a, c")]


def test_two_optimizers_over_equal_layers_are_ambiguous(tmp_path):
    model = square()
    first, second = optim.Adam(model.c.parameters()), optim.Adam([*model.a.parameters(), *model.b.parameters()])
    for each in (first, second):
        train(model, each, batches(1, (4,), (4,)))
    path = saved(tmp_path, model=model, first=first, second=second)
    assert findings_of(crossckpt.load(path)) == [("dropped", "optimizer")]
    assert_right_moments(crossckpt.load(path, select="first", param_order=["c.weight", "c.bias"]), model, first)


def test_an_optimizer_in_a_file_of_its_own(tmp_path, cli):
    model, optimizer = run_of(5)
    weights, moments = tmp_path / "model_3.pth", tmp_path / "optimizer_3.pth"
    torch.save(optimizer.state_dict(), moments)
    assert "--optimizer-file" in cli("inspect", moments).stderr
    torch.save(model.state_dict(), weights)
    alone, paired = crossckpt.load(weights), crossckpt.load(moments)
    assert (alone.optimizer, findings_of(alone)) == (None, [("assumed", "optimizer file")])
    assert findings_of(paired) == [("assumed", "weights")]
    assert cli("convert", weights, tmp_path / "m.pt", "--optimizer-file", moments, "--strict").code == 0
    for checkpoint in (paired, crossckpt.load(tmp_path / "m.pt")):
        assert_right_moments(checkpoint, model, optimizer)
    other = crossckpt.load(weights, optimizer_file=saved(tmp_path, optim=run_of(6)[1]))
    assert findings_of(other) == [("dropped", "optimizer")]


@settings(max_examples=15)
@given(st.permutations(range(6)), st.integers(1, 6))
def test_param_order_settles_any_order_and_the_users_optimizer_gets_it_back(tmp_path_factory, order, split):
    folder, model = tmp_path_factory.mktemp("run"), square()
    names, tensors = zip(*(list(model.named_parameters())[index] for index in order), strict=True)
    optimizer = optim.Adam([{"params": part} for part in (tensors[:split], tensors[split:]) if part])
    crossckpt.convert(trained(folder, model, optimizer), folder / "m.pt", param_order=names, strict=True)
    assert_right_moments(crossckpt.load(folder / "m.pt"), model, optimizer)
    torch.testing.assert_close(torch.load(folder / "m.pt")["optimizer"]["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("write", [json.dumps, "\n".join])
def test_param_order_may_be_a_file_with_the_keys_as_saved(tmp_path, cli, write):
    model = square()
    optimizer = optim.Adam(list(model.parameters())[::-1])
    train(model, optimizer, batches(1, (4,), (4,)))
    path = saved(tmp_path, model=nn.DataParallel(model), optimizer=optimizer)
    (tmp_path / "order").write_text(write([f"module.{name}" for name, _ in model.named_parameters()][::-1]))
    assert cli("convert", path, tmp_path / "m.pt", "--param-order", tmp_path / "order").code == 0
    assert_right_moments(crossckpt.load(tmp_path / "m.pt"), model, optimizer)


@pytest.mark.parametrize(
    ("flag", "value", "code", "message"),
    [
        ("--param-order", "0.weight,0.bias", 2, "expected 4 names"),
        ("--param-order", "0.weight,0.bias,2.weight,nothing", 2, "found nothing"),
        ("--param-order", "0.weight,0.bias,2.weight,0.bias", 2, "0.bias again"),
        ("--param-order", "2.weight,2.bias,0.weight,0.bias", 1, "other shapes"),
        ("--select", "nothing", 2, "model, optimizer"),
        ("--optimizer-file", "absent.pt", 2, "found no file"),
        ("--clip-norm", "-1", 2, "not negative"),
    ],
)
def test_a_wrong_flag_says_what_was_expected(tmp_path, cli, flag, value, code, message):
    model, optimizer = run_of(5)
    outcome = cli(
        "convert", saved(tmp_path, model=model, optimizer=optimizer), tmp_path / "m.pt", flag, value, "--json"
    )
    assert (outcome.code, message in outcome.json["error"]["message"], (tmp_path / "m.pt").exists()) == (
        code,
        True,
        False,
    )


def test_another_format_does_not_ignore_the_flags(tmp_path, cli):
    crossckpt.convert(saved(tmp_path, model=square()), tmp_path / "a.crossckpt")
    assert cli("inspect", tmp_path / "a.crossckpt", "--select", "a").code == 2


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_parameter_that_is_listed_twice_lends_its_state_to_no_other(tmp_path):
    model = square()
    optimizer = optim.Adam([*model.a.parameters(), *model.a.parameters(), *model.c.parameters()])
    (finding,) = crossckpt.load(trained(tmp_path, model, optimizer)).findings
    assert (finding.is_dropped_optimizer, "twice" in finding.detail) == (True, True)
