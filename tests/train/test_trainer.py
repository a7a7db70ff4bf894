"""Iterables, manual loops, callbacks, validation, and the weights that a run keeps."""

import dataclasses
import itertools
import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import crossckpt
from tests.builders import values
from tests.support import folder_bytes, largest_error
from tests.train import domains

DATA, HELD_OUT = domains.data(22), domains.data(50, seed=1)
IN_ORDER = {"batch_size": 8, "shuffle": False}


def trainer_with(**recipe):
    return crossckpt.Trainer(domains.start(), recipe=recipe)


def loader(**settings):
    return DataLoader(TensorDataset(*map(torch.tensor, DATA.values())), 8, **settings)


def kept(checkpoint, purpose):
    return {name: checkpoint.kept[f"{purpose}/{name}"].numpy() for name in checkpoint.tensors}


@pytest.fixture(scope="module")
def expected():
    return trainer_with(regularizers=["mmd"]).train(DATA, epochs=2, **IN_ORDER)


@pytest.mark.parametrize(
    "batches",
    [
        loader(),
        [dict(zip(DATA, batch, strict=True)) for batch in loader()],
        [(x.numpy(), functional.one_hot(y, 3), functional.one_hot(d, 3)) for x, y, d in loader()],
    ],
)
def test_an_iterable_of_batches_trains_like_arrays_and_resumes_in_mid_epoch(batches, expected):
    first = trainer_with(regularizers=["mmd"])
    losses = first.train(batches, steps=2)
    second = crossckpt.Trainer(first.checkpoint)
    assert losses + second.train(batches, epochs=2) == expected
    assert (second.epoch, second.findings) == (2, ())


def test_a_generator_loses_no_batch_between_calls_and_may_reuse_its_memory(expected):
    def refilled():
        memory = [np.zeros((8, *array.shape[1:]), array.dtype) for array in DATA.values()]
        for batch in itertools.cycle(loader()):
            for array, part in zip(memory, batch, strict=True):
                array[: len(part)] = part
            yield [array[: len(batch[0])] for array in memory]

    trainer, generator = trainer_with(regularizers=["mmd"], ratio_batches=2), refilled()
    assert trainer.train(generator, steps=1) + trainer.train(generator, steps=5) == expected


def test_a_loader_that_shuffles_anew_restarts_its_epoch_and_says_so():
    first = trainer_with()
    first.train(loader(), steps=1)
    second = crossckpt.Trainer(first.checkpoint)
    assert len(second.train(loader(shuffle=True, generator=torch.Generator().manual_seed(0)))) == 3
    assert [finding.subject for finding in second.findings] == ["data order"]


@pytest.mark.parametrize(
    ("data", "settings", "words"),
    [
        ([], {}, "gives none"),
        (5, {}, "found int"),
        ((DATA["x"], DATA["y"]), {}, "Pass whole arrays as"),
        ([(DATA["x"],)], {}, "found 1 items"),
        ([([[1], [1, 2]], [0, 1])], {}, "arrays of numbers"),
        ([(DATA["x"], DATA["y"]), (DATA["x"], DATA["y"] + 1)], {}, "batch 2 does not fit"),
        (iter(loader()), {"epochs": 2}, "only once"),
        (loader(), {"batch_size": 2}, "its own batches"),
        (DATA, {"validation": {"x": DATA["x"]}}, "expected the arrays"),
        (DATA, {"accumulate": 0}, "--accumulate"),
    ],
)
def test_batches_that_cannot_be_used_are_refused(data, settings, words):
    trainer = trainer_with()
    with pytest.raises(crossckpt.CrossckptError, match=words):
        trainer.train(data, **settings)
    assert trainer.iteration == 0


def test_a_manual_loop_is_the_same_run():
    recipe = {"regularizers": ["mmd,warmup=3"], "average": "epoch", "keep_best": True}
    manual, looped, losses = trainer_with(**recipe), trainer_with(**recipe), []
    for _ in range(2):
        losses += [manual.step(batch).loss for batch in loader()]
        manual.end_epoch(HELD_OUT)
    assert losses == looped.train(loader(), epochs=2, validation=HELD_OUT)
    assert manual.checkpoint.progress == looped.checkpoint.progress
    assert manual.step(*loader()).loss == looped.train(loader(), accumulate=3, validation=HELD_OUT)[0]


def test_callbacks_come_in_order_and_may_stop_the_run():
    calls = []

    class Log(crossckpt.Callback):
        def after_batch(self, trainer, step):
            calls.append(f"step {step.iteration}")
            if step.iteration == 3:
                trainer.stop()

    for name in ["before_run", "before_epoch", "before_batch", "after_epoch", "after_run"]:
        setattr(Log, name, lambda *_, name=name: calls.append(name))
    assert len(trainer_with().train(DATA, epochs=5, batch_size=11, callbacks=[Log()])) == 3
    assert ", ".join(calls) == (
        "before_run, before_epoch, before_batch, step 1, before_batch, step 2, after_epoch, "
        "before_epoch, before_batch, step 3, after_run"
    )


def test_reset_is_a_new_optimizer_in_mid_run_too():
    class Reset(crossckpt.Callback):
        def after_batch(self, trainer, step):
            trainer.reset()

    model, trainer = domains.in_pytorch(domains.start()), trainer_with()
    for x, y, _ in list(loader()) * 2:
        model.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        torch.optim.Adam(model.parameters(), domains.RATE).step()
    trainer.train(DATA, epochs=2, callbacks=[Reset()], **IN_ORDER)
    assert largest_error(values(trainer.checkpoint), domains.state_of(model)) < 1e-4
    assert (trainer.iteration, trainer.epoch) == (0, 2)


@pytest.mark.parametrize("average", [{}, {"decay": 0.8}, {"overwrite": True}])
def test_the_moving_average_is_pytorchs_and_is_what_validation_sees(average):
    model, decay = domains.in_pytorch(domains.start()), average.get("decay")
    optimizer = torch.optim.Adam(model.parameters(), domains.RATE)
    rule = {"multi_avg_fn": torch.optim.swa_utils.get_ema_multi_avg_fn(decay)} if decay else {}
    averaged = torch.optim.swa_utils.AveragedModel(model, **rule)
    for step, (x, y, _) in enumerate(list(loader()) * 7, 1):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if decay or step % 3 == 0:
            averaged.update_parameters(model)
            if average.get("overwrite"):
                model.load_state_dict(averaged.module.state_dict())
    trainer, steps = trainer_with(average=average), []
    trainer.train(DATA, epochs=7, validation=HELD_OUT, on_step=steps.append, **IN_ORDER)
    assert largest_error(values(trainer.checkpoint), domains.state_of(model)) < 1e-4
    assert largest_error(kept(trainer.checkpoint, "average"), domains.state_of(averaged.module)) < 1e-4

    logits, found = averaged(torch.tensor(HELD_OUT["x"])), steps[-1].ended.validation
    right = logits.argmax(1).numpy() == HELD_OUT["y"]
    assert found.loss == pytest.approx(functional.cross_entropy(logits, torch.tensor(HELD_OUT["y"])).item(), rel=1e-5)
    assert (found.accuracy, found.rows) == (right.mean(), 50)
    assert found.accuracy_by_domain == {str(each): right[HELD_OUT["domain"] == each].mean() for each in range(3)}


def test_an_export_has_the_average_unless_other_weights_are_asked_for(tmp_path):
    trainer = trainer_with(average=0.9, keep_best=True, monitor="training_loss")
    trainer.train(DATA, steps=5, **IN_ORDER)
    trainer.save(tmp_path / "m.crossckpt")
    end = trainer.checkpoint
    live = {name: tensor.numpy() for name, tensor in end.tensors.items()}
    for weights, expected in [(None, kept(end, "average")), ("best", kept(end, "best")), ("live", live)]:
        crossckpt.convert(tmp_path / "m.crossckpt", tmp_path / "m.safetensors", weights=weights, force=True)
        np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "m.safetensors"), expected)
    crossckpt.convert(tmp_path / "m.crossckpt", tmp_path / "m.pt")
    np.testing.assert_equal(values(crossckpt.load(tmp_path / "m.pt")), values(end))


def test_domains_may_be_python_strings_and_inputs_bfloat16():
    x, names = torch.tensor(DATA["x"]).bfloat16(), np.array(["art", "photo", "sketch"], object)[DATA["domain"]]
    found = trainer_with().evaluate([(x, DATA["y"], names)])
    expected = trainer_with().evaluate(DATA | {"x": x.float()}).accuracy_by_domain
    assert found.accuracy_by_domain == dict(zip(["art", "photo", "sketch"], expected.values(), strict=True))


def test_an_average_that_no_longer_fits_starts_again_and_says_so():
    trainer = trainer_with(average=0.9, regularizers=["miro", "distance"])
    trainer.train(DATA)
    end = trainer.checkpoint
    assert not [each for each in crossckpt.Trainer(end).findings if each.kind == "dropped"]
    renamed = {key.replace("average/l4", "average/head"): tensor for key, tensor in end.kept.items()}
    trainer.load(dataclasses.replace(end, kept=renamed))
    assert (trainer.findings[-1].subject, trainer.checkpoint.progress.averaged) == ("kept average tensors", 0)


def test_early_stopping_keeps_the_best_epoch_and_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crossckpt.save(domains.start(), "m.crossckpt")
    np.savez("d.npz", **DATA)
    np.savez("v.npz", **HELD_OUT | {"y": np.where(np.arange(50) % 3, HELD_OUT["y"], 0)})

    def train(source, out, *flags):
        files = ["--data", "d.npz", "--out", out, "--metrics", f"{out[0]}.jsonl", "--json"]
        return cli("resume-train", source, *files, *flags)

    recipe = ["--keep-best", "--patience", 3, "--monitor", "loss", "--average", 0.5, "--batch-size", 8]
    validated = ["--validation", "v.npz"]
    result = train("m.crossckpt", "a.crossckpt", "--epochs", 200, *recipe, *validated).json
    lines = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    scores = [line["validation"]["loss"] for line in lines if "validation" in line]
    assert result["stopped_early"]
    assert 1 < result["best_epoch"] == np.argmin(scores) + 1 == result["epoch"] - 3
    assert cli("convert", "a.crossckpt", "best.crossckpt", "--weights", "best").code == 0
    assert crossckpt.Trainer("best.crossckpt").evaluate("v.npz").loss == min(scores)

    train("m.crossckpt", "b1.crossckpt", "--steps", result["steps"] - 4, *recipe, *validated)
    assert "--validation" in train("b1.crossckpt", "b2.crossckpt").json["error"]["message"]
    assert train("b1.crossckpt", "b2.crossckpt", "--epochs", 200, *validated).json["steps"] == 4
    assert folder_bytes("b2.crossckpt") == folder_bytes("a.crossckpt")
