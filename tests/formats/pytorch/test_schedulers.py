"""torch's own schedulers are the oracle for the rates that follow a stop, and for the state that goes back."""

import functools

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as stock

import crossckpt
from tests.formats.pytorch.test_optimizer_state import square, two_groups
from tests.formats.pytorch.torch_runs import as_data, batches, findings_of, resume, save, train, worst_error
from tests.support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|epoch parameter)")
ARCH = f"{__file__}:square"
DATA = batches(24, (4,), (4,))


def in_sequence(optimizer, *members, at):
    return stock.SequentialLR(optimizer, [each(optimizer) for each in members], at)


FOLLOWED = {
    "step": lambda each: stock.StepLR(each, 4, 0.5),
    "multistep": lambda each: stock.MultiStepLR(each, [3, 9, 9, 20], 0.7),
    "exponential": lambda each: stock.ExponentialLR(each, 0.9),
    "cosine": lambda each: stock.CosineAnnealingLR(each, 30, 1e-3),
    "restarts": lambda each: stock.CosineAnnealingWarmRestarts(each, 7, eta_min=1e-3),
    "linear": lambda each: stock.LinearLR(each, 0.2, 0.9, 18),
    "constant": lambda each: stock.ConstantLR(each, 0.3, 9),
    "polynomial": lambda each: stock.PolynomialLR(each, 20, 2.0),
    "one cycle": lambda each: stock.OneCycleLR(each, [0.05, 0.03], 30, cycle_momentum=False),
    "three phases": lambda each: stock.OneCycleLR(
        each, 0.05, 30, three_phase=True, anneal_strategy="linear", cycle_momentum=False
    ),
    "warm-up, cosine": lambda each: in_sequence(
        each, lambda o: stock.LinearLR(o, 0.1, total_iters=8), lambda o: stock.CosineAnnealingLR(o, 20), at=[8]
    ),
    "three in a row": lambda each: in_sequence(
        each,
        lambda o: stock.LinearLR(o, 0.1, total_iters=6),
        lambda o: stock.ConstantLR(o, 0.5, 9),
        lambda o: stock.ExponentialLR(o, 0.9),
        at=[8, 12],
    ),
}


def start(make):
    torch.manual_seed(0)
    model = square()
    optimizer = optim.AdamW(two_groups(model), lr=0.03)
    return model, optimizer, make(optimizer)


def steps(run, data):
    rates = []
    for batch in data:
        rates.append([group["lr"] for group in run[1].param_groups])
        train(*run[:2], [batch])
        run[2].step()
    return rates


def stopped(folder, make, count=5, **extras):
    run = start(make)
    steps(run, DATA[:count])
    return run, save(folder / "run.pt", *run[:2], lr_sched=run[2].state_dict(), **extras)


def loaded(path, make):
    run, saved = start(make), torch.load(path, weights_only=True)
    for part, key in zip(run, ("model", "optimizer", "lr_sched"), strict=True):
        part.load_state_dict(saved[key])
    return run


def rates_from(checkpoint, count, by="iteration"):
    def rate(group, ahead):
        return group.schedule.rate(
            checkpoint.iteration + ahead * (by == "iteration"), checkpoint.epoch + ahead * (by == "epoch")
        )

    return [[rate(group, ahead) for group in checkpoint.optimizer.groups] for ahead in range(count)]


def ten_steps(source, out, **options):
    crossckpt.resume_train(source, as_data(DATA[5:15]), out, steps=10, batch_size=6, shuffle=False, **options)


@pytest.mark.parametrize("name", FOLLOWED)
def test_the_rates_go_on_here_and_then_under_the_users_own_scheduler(tmp_path, name):
    whole, path = stopped(tmp_path, FOLLOWED[name])
    checkpoint, expected = crossckpt.load(path), steps(whole, DATA[5:])
    assert findings_of(checkpoint) == [("approximated", "learning rate")] * ("cosine" in name)
    assert relative_error(rates_from(checkpoint, 19), expected) < 1e-9
    ten_steps(path, tmp_path / "m.pt", arch=ARCH, loss="mse")
    last = loaded(tmp_path / "m.pt", FOLLOWED[name])
    assert relative_error(steps(last, DATA[15:18]), expected[10:13]) < 1e-9
    again = crossckpt.load(save(tmp_path / "again.pt", *last[:2], lr_sched=last[2].state_dict()))
    assert relative_error(rates_from(again, 6), expected[13:]) < 1e-9
    assert relative_error(steps(last, DATA[18:]), expected[13:]) < 1e-9
    assert worst_error(crossckpt.load(save(tmp_path / "end.pt", *last[:2])), whole[0].state_dict()) < 1e-4


def test_the_script_can_take_the_schedulers_place_and_hand_it_back(tmp_path):
    make = FOLLOWED["step"]
    whole, path = stopped(tmp_path, make)
    expected = steps(whole, DATA[5:])
    crossckpt.convert(path, tmp_path / "m.pt", arch=ARCH, loss="mse", strict=True)
    script, model, optimizer = resume(tmp_path / "m.pt")
    train(model, optimizer, DATA[5:15], script.loss)
    moved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(torch.load(tmp_path / "m.pt") | moved, tmp_path / "m.pt")
    crossckpt.convert(tmp_path / "m.pt", tmp_path / "back.pt", strict=True)
    assert relative_error(steps(loaded(tmp_path / "back.pt", make), DATA[15:]), expected[10:]) < 1e-9


def test_without_a_network_the_optimizer_scheduler_and_scaler_come_back_unchanged(tmp_path):
    _, path = stopped(tmp_path, FOLLOWED["multistep"], amp=torch.amp.GradScaler("cpu").state_dict())
    crossckpt.convert(path, tmp_path / "a.crossckpt")
    crossckpt.convert(tmp_path / "a.crossckpt", tmp_path / "m.pt")
    source, back = torch.load(path), torch.load(tmp_path / "m.pt")
    assert (back["lr_sched"], back["amp"]) == (source["lr_sched"], source["amp"])
    for old, new in zip(source["optimizer"]["param_groups"], back["optimizer"]["param_groups"], strict=True):
        assert new == old | {"lr": pytest.approx(old["lr"], rel=1e-12)}


@pytest.mark.parametrize(
    ("epoch", "spec", "kinds"),
    [(4, None, []), (3, None, []), (5, None, []), (None, None, ["assumed"]), (None, "per=epoch", [])],
)
def test_a_scheduler_that_counts_epochs_is_told_by_its_count(tmp_path, epoch, spec, kinds):
    run = start(FOLLOWED["exponential"])
    train(*run[:2], DATA[:16])
    steps(run, DATA[:4])
    path = save(tmp_path / "run.pt", *run[:2], scheduler=run[2].state_dict(), epoch=epoch)
    checkpoint = crossckpt.load(path, schedule=spec)
    assert [each.kind for each in checkpoint.findings] == kinds
    assert relative_error(rates_from(checkpoint, 5, "epoch"), steps(run, DATA[:5])) < 1e-9


@pytest.mark.parametrize(
    "make",
    [
        lambda each: stock.LambdaLR(each, lambda step: 1 / (step + 1)),
        lambda each: stock.CyclicLR(each, 0.01, 0.1, 4, cycle_momentum=False),
        lambda each: stock.CosineAnnealingWarmRestarts(each, 3, T_mult=2),
        lambda each: stock.ChainedScheduler([stock.ConstantLR(each), stock.ExponentialLR(each, 0.9)]),
        lambda each: stock.CosineAnnealingLR(each, 3),
        lambda each: type("Own", (stock.StepLR,), {"get_lr": lambda self: [0.5, 0.25]})(each, 2),
    ],
)
def test_a_scheduler_that_is_not_followed_leaves_the_saved_rate_and_says_so(tmp_path, make):
    run, path = stopped(tmp_path, make)
    checkpoint = crossckpt.load(path)
    assert findings_of(checkpoint) == [("approximated", "learning rate")]
    assert rates_from(checkpoint, 3) == [[group["lr"] for group in run[1].param_groups]] * 3


def test_two_schedulers_on_one_optimizer_are_not_followed(tmp_path):
    run, _ = stopped(tmp_path, FOLLOWED["step"])
    later = stock.MultiStepLR(run[1], [9]).state_dict()
    checkpoint = crossckpt.load(save(tmp_path / "run.pt", *run[:2], a=run[2].state_dict(), b=later))
    assert findings_of(checkpoint) == [("approximated", "learning rate")] * 2


def test_lr_replaces_the_scheduler_on_the_way_back_too(tmp_path):
    result = crossckpt.convert(stopped(tmp_path, FOLLOWED["step"])[1], tmp_path / "m.pt", lr=0.5)
    assert (("dropped", "lr_sched") in findings_of(result), "lr_sched" in torch.load(tmp_path / "m.pt")) == (
        True,
        False,
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("constant_with_warmup", {}),
        ("inverse_sqrt", {}),
        ("inverse_sqrt", {"timescale": 3}),
        ("polynomial", {"power": 2, "lr_end": 0.001}),
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("cosine_with_min_lr", {"min_lr": 0.002}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.2}),
    ],
)
def test_schedule_names_what_a_lambda_of_transformers_computes(tmp_path, kind, settings):
    get_scheduler = pytest.importorskip("transformers.optimization").get_scheduler
    arguments = {"num_warmup_steps": 8, "num_training_steps": 24, "scheduler_specific_kwargs": settings}
    run, path = stopped(tmp_path, functools.partial(get_scheduler, kind, **arguments))
    spec = ",".join([kind, "warmup=8,steps=24", *(f"{key}={value}" for key, value in settings.items())])
    checkpoint = crossckpt.load(path, schedule=spec)
    assert checkpoint.findings == ()
    assert relative_error(rates_from(checkpoint, 19), steps(run, DATA[5:])) < 1e-9
    assert "wins" in crossckpt.load(path, schedule=spec.replace("warmup=8", "warmup=10")).findings[0].detail


@pytest.mark.parametrize(
    "spec", ["wavy", "linear", "linear,steps=x", "per=hour", "warmup=3", "cosine,steps=9,num_cycles=2"]
)
def test_a_bad_schedule_is_a_usage_error(tmp_path, cli, spec):
    outcome = cli("inspect", stopped(tmp_path, FOLLOWED["step"])[1], "--schedule", spec)
    assert (outcome.code, "--schedule" in outcome.stderr) == (2, True)
