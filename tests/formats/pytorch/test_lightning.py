"""Real Lightning stops a run, crossckpt takes 10 steps, and real Lightning carries on from the file that it wrote."""

import argparse

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import crossckpt
from tests.formats.pytorch.test_optimizer_state import square, two_groups
from tests.formats.pytorch.torch_runs import as_data, batches, findings_of, worst_error
from tests.support import largest_error, relative_error

lightning = pytest.importorskip("lightning.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore")

ARCH = f"{__file__}:square"
DATA = batches(5, (4,), (4,))
CLIP = 0.2


def warm_up(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8), lr_scheduler.PolynomialLR(optimizer, 30)]
    return lr_scheduler.SequentialLR(optimizer, phases, [8])


SCHEDULERS = {
    "warm-up": (warm_up, "step", None),
    "by epoch": (lambda each: lr_scheduler.MultiStepLR(each, [2, 4], 0.5), "epoch", None),
    "lambda": (
        lambda each: lr_scheduler.LambdaLR(each, lambda step: min(step / 8, (40 - step) / 32)),
        "step",
        "linear,warmup=8,steps=40",
    ),
}


class Task(lightning.LightningModule):
    def __init__(self, scheduler, options=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.model, self.losses = square(), []

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.model(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("validation", self.model(batch[0]).mean())

    def configure_optimizers(self):
        optimizer = optim.AdamW(two_groups(self), lr=0.03)
        make, interval, _ = SCHEDULERS[self.hparams.scheduler]
        return [optimizer], [{"scheduler": make(optimizer), "interval": interval}]


def fit(task, folder, start=None, data=DATA, saving=None, **limits):
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        gradient_clip_val=CLIP,
        callbacks=[lightning.callbacks.ModelCheckpoint(folder, "stopped", **(saving or {}))],
        **limits,
    )
    trainer.fit(
        task, *(torch.utils.data.DataLoader(each, batch_size=None) for each in (data, DATA[:1])), ckpt_path=start
    )
    return trainer


def resume(source, out, steps=10, data=DATA, **options):
    taken = []
    options = {"arch": ARCH, "loss": "mse", "clip_norm": CLIP} | options
    result = crossckpt.resume_train(
        source, as_data(data), out, steps=steps, batch_size=6, shuffle=False, on_step=taken.append, **options
    )
    return result, [step.loss for step in taken]


@pytest.mark.parametrize(
    ("scheduler", "saving", "limit"),
    [
        ("warm-up", {}, {"max_epochs": 5}),
        ("by epoch", {"every_n_train_steps": 5}, {"max_steps": 25}),
        ("by epoch", {"save_on_train_epoch_end": False}, {"max_epochs": 5}),
        ("lambda", {}, {"max_steps": 25}),
    ],
)
def test_a_run_comes_back_within_1e_4_of_the_uninterrupted_one(tmp_path, scheduler, saving, limit):
    whole, last = Task(scheduler), Task(scheduler)
    expected = fit(whole, tmp_path / "whole", **limit)
    fit(Task(scheduler), tmp_path, saving=saving, max_epochs=1)
    spec = SCHEDULERS[scheduler][2]
    result, losses = resume(tmp_path / "stopped.ckpt", tmp_path / "a.crossckpt", schedule=spec)
    assert (findings_of(result), result.iteration, result.epoch) == ([], 15, 3)
    back = crossckpt.convert(tmp_path / "a.crossckpt", tmp_path / "back.ckpt", strict=True)
    assert findings_of(back) == [("interface", "clipping")]
    found = fit(last, tmp_path / "last", tmp_path / "back.ckpt", **limit)
    errors = (
        relative_error(losses + last.losses, whole.losses[5:]),
        largest_error(last.state_dict(), whole.state_dict()),
    )
    assert max(errors) < 1e-4
    assert (found.global_step, found.current_epoch) == (expected.global_step, expected.current_epoch)
    assert Task.load_from_checkpoint(tmp_path / "back.ckpt").hparams.scheduler == scheduler

    # The written file needs no flag, and without the clipping the run would have gone elsewhere.
    _, again = resume(tmp_path / "back.ckpt", tmp_path / "b.crossckpt", arch=None, loss=None, clip_norm=None)
    assert relative_error(again, whole.losses[15:]) < 1e-4
    result, unclipped = resume(tmp_path / "stopped.ckpt", tmp_path / "c.crossckpt", clip_norm=None, schedule=spec)
    assert findings_of(result) == [("assumed", "clipping")]
    assert relative_error(unclipped, whole.losses[5:15]) > 1e-3


def test_accumulation_is_read_from_the_counters_and_a_part_done_epoch_is_finished(tmp_path):
    # Lightning starts its loader again inside an epoch, so each pair of batches is the same.
    data, whole, last = DATA[:2] * 3, Task("warm-up"), Task("warm-up")
    fit(whole, tmp_path / "whole", data=data, max_epochs=6, accumulate_grad_batches=2)
    fit(Task("warm-up"), tmp_path, data=data, max_epochs=1, accumulate_grad_batches=2)
    result, _ = resume(tmp_path / "stopped.ckpt", tmp_path / "back.ckpt", data=data)
    assert {("assumed", "accumulation"), ("approximated", "data order")} <= set(findings_of(result))
    found = fit(last, tmp_path / "last", tmp_path / "back.ckpt", data=data, max_epochs=6, accumulate_grad_batches=2)
    assert (found.global_step, len(last.losses)) == (18, 10)
    assert largest_error(last.state_dict(), whole.state_dict()) < 1e-4


def test_without_a_step_a_file_comes_back_as_it_was_but_for_pickled_objects(tmp_path):
    fit(Task("by epoch", argparse.Namespace()), tmp_path, saving={"monitor": "validation"}, max_epochs=3)
    result = crossckpt.convert(tmp_path / "stopped.ckpt", tmp_path / "a.crossckpt")
    assert ("dropped", "hyper_parameters.options") in findings_of(result)
    crossckpt.convert(tmp_path / "a.crossckpt", tmp_path / "back.ckpt")
    source, back = torch.load(tmp_path / "stopped.ckpt", weights_only=False), torch.load(tmp_path / "back.ckpt")
    del back["crossckpt"], source["hyper_parameters"]["options"]
    for saved in (source, back):
        saved["tensors"] = [saved.pop("state_dict"), saved["optimizer_states"][0].pop("state")]
    torch.testing.assert_close(back.pop("tensors"), source.pop("tensors"), rtol=0, atol=0)
    assert back == source


class Pair(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.automatic_optimization = nn.Linear(4, 5), nn.Linear(5, 4), False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(nn.functional.mse_loss(self.second(self.first(batch[0])), batch[1]))
            optimizer.step()

    def configure_optimizers(self):
        return optim.SGD(self.second.parameters(), lr=0.1, momentum=0.9), optim.Adam(self.first.parameters(), lr=0.1)


def test_two_optimizers_go_back_as_two(tmp_path):
    def run(epochs, start=None):
        task = Pair()
        trainer = lightning.Trainer(
            accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False, max_epochs=epochs
        )
        trainer.fit(task, torch.utils.data.DataLoader(DATA, batch_size=None), ckpt_path=start)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return task

    whole, _ = run(2), run(1)
    crossckpt.convert(tmp_path / "1.ckpt", tmp_path / "back.ckpt")
    run(2, tmp_path / "back.ckpt")
    assert worst_error(crossckpt.load(tmp_path / "2.ckpt"), whole.state_dict()) == 0
    assert crossckpt.load(tmp_path / "1.ckpt", select="optimizer_states.1").trainable == ("first.weight", "first.bias")


def test_a_run_that_never_saw_lightning_resumes_in_it(tmp_path):
    whole, last = Task("warm-up"), Task("warm-up")
    fit(whole, tmp_path / "whole", max_epochs=3)
    fit(Task("warm-up"), tmp_path, max_epochs=2)
    saved = torch.load(tmp_path / "stopped.ckpt")
    plain = {"optimizer": saved["optimizer_states"][0], "scheduler": saved["lr_schedulers"][0], "epoch": 2}
    torch.save({"model": saved["state_dict"], **plain}, tmp_path / "run.pt")
    crossckpt.convert(tmp_path / "run.pt", tmp_path / "m.ckpt", strict=True)
    fit(last, tmp_path / "last", tmp_path / "m.ckpt", max_epochs=3)
    assert last.losses == whole.losses[10:]
