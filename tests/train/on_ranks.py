"""What test_ranks.py runs under torchrun. Starting ranks is slow, so one start has many cases."""

import sys
from pathlib import Path

import numpy as np
import torch

import crossckpt
from crossckpt.core.objective import Loss
from crossckpt.core.recipe import Distance, MovingAverage, Recipe
from tests.support import FIXTURES
from tests.train import domains
from tests.train.test_batches import sequences

SIZE = 4


def cases():
    """The last batches have 3 rows, or 1, which leaves a rank with none."""
    clipped = FIXTURES / "dl4j/gradient_clip_layer"
    ignoring = domains.data(19)
    ignoring["y"][[4, 5, 6, 7, 9]] = -100
    weighted = Loss("output", "cross_entropy", "label_weights", weights=(1.0, 2.0, 0.5), ignore_index=-100)
    recipe = Recipe(regularizers=(Distance(),), average=MovingAverage(overwrite=True), keep_best=True)
    segmented, in_time, _ = sequences(segment_length=3)
    return {
        "short": (domains.start(), domains.data(19), {"epochs": 7}),
        "empty": (domains.start(), domains.data(17), {"epochs": 3}),
        "summed": (domains.start(Loss("output", "cross_entropy", "nothing")), domains.data(17), {"epochs": 2}),
        "ignoring": (domains.start(weighted), ignoring, {"epochs": 2, "shuffle": False}),
        "accumulated": (domains.start(), domains.data(33), {"epochs": 2, "accumulate": 3, "weighting": "fixed"}),
        "recipe": (domains.start(recipe=recipe), domains.data(17), {"epochs": 3, "validation": domains.data(9)}),
        "segments": (segmented, {name: np.r_[each, each[:2]] for name, each in in_time.items()}, {"steps": 8}),
        "clipped": (clipped / "model.zip", clipped / "data.npz", {"steps": 6}),
    }


def main(folder):
    for name, (start, data, settings) in cases().items():
        trainer = crossckpt.Trainer(start, distributed=True)
        losses = trainer.train(data, batch_size=SIZE, **settings)
        if trainer.save(folder / f"{name}.crossckpt").files:
            np.save(folder / f"{name}.npy", losses)

    rank, data = trainer.rank, domains.data(19)
    trainer.load(domains.start())
    losses = trainer.train(domains.batches(data, SIZE)[rank::2], epochs=2)
    if rank == 0:
        np.save(folder / "iterable.npy", losses)

    outcomes = []
    for bad in (domains.data(19, seed=rank), [(data["x"] * (np.nan if rank else 1), data["y"])]):
        try:
            trainer.train(bad)
        except crossckpt.CrossckptError as error:
            outcomes.append(error.kind)
    losses = trainer.train(data, steps=9, on_step=lambda step: rank and step.remaining == 7 and trainer.stop())
    (folder / f"{rank}.txt").write_text(" ".join([*outcomes, str(len(losses))]))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
