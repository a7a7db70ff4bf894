"""Each regularizer against its formula in plain PyTorch autograd."""

import copy
import itertools
import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import crossckpt
from crossckpt import recipes
from crossckpt.core import layers as core
from crossckpt.train import draws
from tests.builders import chain, values
from tests.support import FIXTURES, folder_bytes, largest_error, relative_error
from tests.train import domains

DATA, SIZE, SEED = domains.data(80), 16, 3
IN_ORDER = {"batch_size": SIZE, "shuffle": False, "seed": SEED}


class Reference:
    def __init__(self, checkpoint, *layers):
        self.model = domains.in_pytorch(checkpoint, *layers)
        self.first = copy.deepcopy(self.model).requires_grad_(False).eval()
        self.b = torch.full((6,), math.log(math.expm1(0.1 - 1e-5)), requires_grad=True)

    def train(self, penalty, steps=20):
        optimizer, losses = torch.optim.Adam([*self.model.parameters(), self.b], domains.RATE), []
        for self.step, batch in zip(range(steps), itertools.cycle(domains.batches(DATA, SIZE))):
            self.x, self.y, self.d = batch
            self.before = copy.deepcopy(self.model).eval()
            self.features = self.model[:-1](self.x)
            self.logits = self.model[-1](self.features)
            self.task = functional.cross_entropy(self.logits, self.y)
            loss = self.task + penalty(self)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def by_domain(self, values):
        return [values[self.d == each] for each in self.d.unique()]


def discrepancy(a, b):
    def kernel(one, other):
        distances = (one[:, None] - other).square().sum(-1).clamp_min(1e-30)
        return sum(torch.exp(-(10.0**power) * distances) for power in range(-3, 4)).mean()

    return kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)


def coral(run):
    covariances = [torch.cov(each.T) for each in run.by_domain(run.features) if len(each) > 1]
    return torch.stack([(a - b).square().sum() / (4 * 6**2) for a, b in itertools.combinations(covariances, 2)]).mean()


def mmd(run):
    return sum(discrepancy(a, b) for a, b in itertools.combinations(run.by_domain(run.features), 2))


def causal_irl(run):
    split = int(draws.uniform(1, SEED, "causalirl", run.step)[0] * SIZE)
    return discrepancy(run.features[:split], run.features[split:]) if 2 <= split <= SIZE - 2 else 0


def irm(run):
    def slope(logits, y):
        scale = torch.ones((), requires_grad=True)
        return torch.autograd.grad(functional.cross_entropy(logits * scale, y), scale, create_graph=True)[0]

    groups = [each for each in zip(run.by_domain(run.logits), run.by_domain(run.y), strict=True) if len(each[1]) > 1]
    return sum(len(y) / SIZE * slope(z[::2], y[::2]) * slope(z[1::2], y[1::2]) for z, y in groups)


def miro(run):
    variance = functional.softplus(run.b) + 1e-5
    return 0.5 * ((run.features - run.first[:-1](run.x)).square() / variance + variance.log()).mean()


def dial(run):
    natural = run.before(run.x).detach().softmax(1)
    found = run.x + 0.001 * torch.tensor(draws.normal(tuple(run.x.shape), SEED, "dial/input", run.step))
    for _ in range(3):
        logits = run.before(found.requires_grad_())
        climbed = functional.kl_div(logits.log_softmax(1), natural, reduction="sum")
        (slope,) = torch.autograd.grad(climbed + functional.cross_entropy(logits, run.y, reduction="sum"), found)
        found = (found.detach() + 0.02 * slope.sign()).clamp(run.x - 0.031, run.x + 0.031).clamp(0, 1)
    buffers = {name: each.clone() for name, each in run.model.named_buffers()}
    return functional.cross_entropy(torch.func.functional_call(run.model, buffers, found), run.y)


def distance(run):
    return sum((w - w0).square().sum() for w, w0 in zip(run.model.parameters(), run.first.parameters(), strict=True))


def own(seen):
    spread = seen.activations["l3"][seen.domains == 0].square().sum() / 5
    return {"spread": spread, "head": seen.weights["l4.weight"].abs() * seen.x.mean() * (seen.y > 0).float().mean()}


def own_in_pytorch(run):
    head = run.model[4].weight.abs().mean() * run.x.mean() * (run.y > 0).float().mean()
    return 0.2 * run.features[run.d == 0].square().sum() / 5 + 2 * head


def stacked(run):
    by_epoch, by_batch = min(1, (run.step // 5 + 1) / 3), 2 / (1 + math.exp(-10 * (run.step + 1) / 30)) - 1
    return 0.5 * by_epoch * mmd(run) + 0.4 * by_batch * miro(run)


def scaled(run):
    term = coral(run)
    run.ratio = getattr(run, "ratio", term.item() / run.task.item())
    return 0.3 * term / run.ratio


CASES = {
    "coral": ([recipes.Coral(multiplier=200)], lambda run: 200 * coral(run)),
    "mmd": ([recipes.Mmd(multiplier=0.5)], lambda run: 0.5 * mmd(run)),
    "causalirl": ([recipes.CausalIrl()], causal_irl),
    "irm": ([recipes.Irm(multiplier=2)], lambda run: 2 * irm(run)),
    "miro": ([recipes.Miro(multiplier=0.5)], lambda run: 0.5 * miro(run)),
    "dial": ([recipes.Dial(multiplier=0.7, step_size=0.02)], lambda run: 0.7 * dial(run)),
    "distance": ([recipes.Distance()], lambda run: 0.1 * distance(run)),
    "own": ([recipes.Custom(own, layers=("l3",), multiplier=0.2, multipliers={"head": 2})], own_in_pytorch),
    "stacked": (
        [
            recipes.Mmd(multiplier=0.5, warmup=recipes.Warmup(3)),
            recipes.Miro(multiplier=0.4, warmup=recipes.Warmup(30, "batch", "sigmoid")),
        ],
        stacked,
    ),
    "scaled": ([recipes.Coral(multiplier=0.3, scale_by_ratio=True)], scaled),
}


def trainer_with(*regularizers, start=None):
    return crossckpt.Trainer(start or domains.start(), recipe={"regularizers": regularizers})


@pytest.mark.parametrize("case", CASES)
def test_20_steps_match_autograd_and_a_resumed_run_is_the_unbroken_one(case, tmp_path):
    regularizers, penalty = CASES[case]
    reference, plain, trainer = Reference(domains.start()), Reference(domains.start()), trainer_with(*regularizers)
    losses = trainer.train(DATA, steps=20, **IN_ORDER)
    assert relative_error(losses, reference.train(penalty)) < 1e-4
    assert largest_error(values(trainer.checkpoint), domains.state_of(reference.model)) < 1e-4
    plain.train(lambda run: 0)
    assert largest_error(domains.state_of(plain.model), domains.state_of(reference.model)) > 1e-2

    first = trainer_with(*regularizers)
    head = first.train(DATA, steps=7, **IN_ORDER)
    first.save(tmp_path / "7.crossckpt")
    second = crossckpt.Trainer(
        tmp_path / "7.crossckpt", recipe={"regularizers": regularizers} if case == "own" else None
    )
    assert head + second.train(DATA, steps=13, shuffle=False) == losses
    second.save(tmp_path / "resumed.crossckpt")
    trainer.save(tmp_path / "whole.crossckpt")
    assert folder_bytes(tmp_path / "resumed.crossckpt") == folder_bytes(tmp_path / "whole.crossckpt")


def test_further_passes_leave_batch_norm_statistics_alone():
    layers = core.Dense(5, 6, bias=False), core.BatchNorm(6, counts_batches=True), core.Activation("tanh")
    start = domains.start(network=chain((5,), *layers, core.Dense(6, 3)))
    reference = Reference(start, nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    trainer = trainer_with(recipes.Dial(step_size=0.02), recipes.Miro(), start=start)
    expected = reference.train(lambda run: 0.1 * (dial(run) + miro(run)), 8)
    assert relative_error(trainer.train(DATA, steps=8, **IN_ORDER), expected) < 1e-4
    assert largest_error(values(trainer.checkpoint), domains.state_of(reference.model)) < 1e-4


def test_a_users_term_sees_the_dropout_masks_of_its_step():
    start = domains.start(network=chain((5,), core.Dense(5, 6), core.Dropout(0.5), core.Dense(6, 3)))
    again = recipes.Custom(lambda seen: functional.cross_entropy(seen.activations["l2"], seen.y), layers=("l2",))
    step = trainer_with(again, start=start).step(DATA)
    assert step.terms["lambda"] == pytest.approx(step.terms["task"], rel=1e-6)


def test_ratios_are_probed_on_the_coming_batches_and_change_nothing():
    reference, sums = Reference(domains.start()), np.zeros(2)
    for reference.x, y, reference.d in domains.batches(DATA, SIZE)[:3]:
        reference.features = reference.model[:-1](reference.x)
        sums += [mmd(reference).item(), functional.cross_entropy(reference.model(reference.x), y).item()]
    trainer = crossckpt.Trainer(domains.start(), recipe={"regularizers": ["mmd=0"], "ratio_batches": 3})
    losses = trainer.train(DATA, **IN_ORDER)
    assert trainer.ratios == {"mmd": pytest.approx(sums[0] / sums[1], rel=1e-4)}
    assert losses == pytest.approx(crossckpt.Trainer(domains.start()).train(DATA, **IN_ORDER), rel=1e-6)


def test_flags_and_a_yaml_file_say_the_same_as_code(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crossckpt.save(domains.start(), "m.crossckpt")
    np.savez("d.npz", **DATA | {"domain": np.array(["art", "photo", "sketch"])[DATA["domain"]]})
    (tmp_path / "r.yaml").write_text(
        "regularizers:\n- {type: mmd, multiplier: 5e-1, warmup: 3}\n"
        "- {type: miro, multiplier: 0.4, warmup: {length: 30, unit: batch, shape: sigmoid}}\n"
    )
    flags = ["--regularize", "mmd=0.5,warmup=3", "--regularize", "miro=.4,warmup={length=30,unit=batch,shape=sigmoid}"]
    expected = trainer_with(*CASES["stacked"][0]).train(DATA, **IN_ORDER)
    for recipe in (flags, ["--recipe", "r.yaml"]):
        common = ["--batch-size", SIZE, "--no-shuffle", "--metrics", "m.jsonl", "--force", "--json"]
        result = cli("resume-train", "m.crossckpt", "--data", "d.npz", "--out", "o.crossckpt", *common, *recipe).json
        lines = [json.loads(line) for line in (tmp_path / "m.jsonl").read_text().splitlines()]
        assert [line["loss"] for line in lines] == expected
        assert list(lines[0]["terms"]) == ["task", *result["ratios"]] == ["task", "mmd", "miro"]

    again = ["--data", "d.npz", "--out", "plain.crossckpt", "--regularize", "none"]
    assert cli("resume-train", "o.crossckpt", *again).code == 0
    assert not crossckpt.load("plain.crossckpt").kept
    dropped = cli("convert", "o.crossckpt", "m.pt", "--json").json["findings"]
    assert [each["subject"] for each in dropped if each["kind"] == "dropped"] == ["regularizer mmd", "regularizer miro"]


@pytest.mark.parametrize(
    ("regularizers", "data", "words"),
    [
        (["corral"], DATA, "expected a regularizer's type"),
        (["coral=much"], DATA, "multiplier"),
        (["coral=inf"], DATA, "finite"),
        (["coral,layr=l1"], DATA, "unknown field `layr`"),
        (["coral,layer=l9"], DATA, "expected a layer, such as"),
        (["coral,layer"], DATA, "a value for `layer`"),
        (["mmd"], DATA | {"domain": np.full(80, np.nan)}, "found NaN"),
        (["coral", "coral"], DATA, "two regularizers"),
        ([own], DATA, "wrap a function"),
        (["coral"], {"x": DATA["x"], "y": DATA["y"]}, "needs an array 'domain'"),
        (["dial"], DATA | {"x": DATA["x"] * 255}, "Set its `low` and `high`"),
        (["distance,scale_by_ratio=true"], DATA, "has no ratio"),
        ([{"type": "user", "name": "mine"}], DATA, "Pass it again"),
        ([recipes.Custom(lambda seen: 1.0)], DATA, "expected a torch tensor"),
        ([recipes.Custom(own, layers=("l3",), multipliers={"haed": 1})], DATA, "multiplier for 'haed'"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(regularizers, data, words):
    with pytest.raises((crossckpt.UsageError, crossckpt.MismatchError), match=words):
        trainer_with(*regularizers).train(data)


def test_short_spellings_and_blank_keys(tmp_path):
    trainer = trainer_with("dial,low=null,high=null", "miro=.5,layers=l1")
    expected = recipes.Dial(low=None, high=None), recipes.Miro(multiplier=0.5, layers=("l1",))
    assert trainer.checkpoint.recipe.regularizers == expected
    trainer.train(DATA | {"x": DATA["x"] * 9 - 4}, steps=1)
    (tmp_path / "r.yaml").write_text("regularizers:\naverage:\nmonitor: null\n")
    trainer.load(trainer.checkpoint, recipe=tmp_path / "r.yaml")
    assert trainer.checkpoint.recipe == recipes.Recipe()


def test_the_draws_have_their_distributions():
    normal, uniform = draws.normal((20000,), 1, "a", 2), draws.uniform(20000, 1, "b", 2)
    assert [normal.mean(), normal.std(), uniform.mean()] == pytest.approx([0, 1, 0.5], abs=0.02)


def test_all_stack_on_a_convolutional_network_from_dl4j_and_resume():
    folder = FIXTURES / "dl4j/lenet_bn_adam"
    data, start = dict(np.load(folder / "data.npz")), crossckpt.load(folder / "model.zip")
    data["domain"] = np.arange(len(data["x"])) % 2
    first_conv = next(node.name for node in start.network.nodes if isinstance(node.layer, core.Conv))
    names = ["coral", "mmd", "causalirl", "irm", "distance", "dial,low=null,high=null", f"miro,layers=[{first_conv}]"]
    whole, steps = trainer_with(*names, start=start), []
    whole.train(data, steps=2, batch_size=8)
    resumed = crossckpt.Trainer(whole.checkpoint)
    assert resumed.train(data, steps=2) == whole.train(data, steps=2, on_step=steps.append)
    assert all(any(step.terms[name] for step in steps) for name in whole.ratios)
    variances = whole.checkpoint.kept[f"learned/miro/{first_conv}"].numpy()
    assert variances.shape == (start.network.shapes()[first_conv][0], 1, 1)
    assert np.ptp(variances)
