"""Short runs that between them have every layer, activation, loss, update rule, clipping and regularizer."""

import tempfile
import typing
from dataclasses import dataclass, field
from dataclasses import replace as with_fields
from pathlib import Path

import numpy as np
from msgspec.structs import replace

import crossckpt
from crossckpt.core import layers, recipe, rules
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.layers import Activation, Conv, Dense, GlobalPool, Pool, Recurrent
from crossckpt.core.objective import Loss, LossKind, Objective, Penalty
from crossckpt.core.optimizer import ClipNorm, ClipValue, Regularization, Renormalize
from tests import vocabulary
from tests.builders import checkpoint_of
from tests.exported.test_runs import CASES, started
from tests.train import domains
from tests.vocabulary import IMAGE, MIX, STEPS, WIDEN, chain, window

ROWS = 4
_SAME = window((3, 3), (2, 2), "same")
_COMMON = {
    "images": chain(
        IMAGE,
        MIX,
        layers.Elementwise("add"),
        layers.ZeroPad(((1, 0), (0, 1))),
        Conv(2, 4, _SAME, 2),
        layers.BatchNorm(4, counts_batches=True),
        Activation("relu"),
        Pool("max", window((2, 2), (1, 1), ((0, 0), (0, 0)))),
        Pool("average", _SAME),
        layers.Dropout(0.2),
        layers.Flatten(),
        layers.Softmax(),
    ),
    "volumes": chain(
        (2, 3, 4, 5),
        Conv(2, 4, window((2, 2, 2), (1, 1, 1), "same"), 2),
        Pool("average", window((2, 2, 2), (1, 1, 1), "same")),
        Pool("max", window((2, 2, 2), (1, 1, 1), "same")),
        GlobalPool("max"),
    ),
    "signals": chain(
        (2, 7),
        Conv(2, 4, window((2,), (1,), "same"), 2),
        Pool("average", window((2,), (1,), "same")),
        Pool("max", window((2,), (1,), "same")),
        GlobalPool("average"),
    ),
    "sequences": chain(
        STEPS,
        Recurrent("lstm", 3, 4),
        Recurrent("gru", 4, 4),
        layers.LayerNorm((4,)),
        layers.Select(1, -1),
        layers.Reshape((2, 2)),
    ),
    "stopped": chain(STEPS, WIDEN, layers.StopGradient(), Dense(4, 2)),
    "activations": chain(
        (3,), *(each for kind in typing.get_args(layers.ActivationKind) for each in (Dense(3, 3), Activation(kind)))
    ),
}


@dataclass
class Run:
    start: Checkpoint
    data: dict
    settings: dict = field(default_factory=dict)

    def on(self, device, steps=3):
        """The losses and the trainer."""
        trainer = crossckpt.Trainer(self.start, device=device)
        return trainer.train(self.data, steps=steps, batch_size=ROWS, **self.settings), trainer


def with_random_data(start, classes=None, **settings):
    random, network = np.random.default_rng(0), start.network
    shapes = network.shapes()
    data = {
        each.name: random.uniform(0, 2, (2 * ROWS, *shapes[each.name])).astype(each.dtype) for each in network.inputs
    }
    for each in network.outputs:
        shape = (2 * ROWS, *shapes[each.node])
        data[each.name] = random.integers(classes, size=2 * ROWS) if classes else random.random(shape, np.float32)
    return Run(start, data, settings)


def _of(network, loss=None, **fields):
    return checkpoint_of(network, loss or Loss("out", "squared_error", "elements"), rate=0.01, **fields)


def of_the_vocabulary():
    joined = chain((3,), WIDEN, layers.Concat(1))
    joined = replace(joined, nodes=(joined.nodes[0], replace(joined.nodes[1], inputs=("l0", "in"))))
    runs = {
        name: with_random_data(_of(each)) for name, each in (vocabulary.NETWORKS | _COMMON | {"joined": joined}).items()
    }

    plain, sure = chain((3,), WIDEN), chain((3,), WIDEN, layers.Softmax())
    for kind in typing.get_args(LossKind):
        runs[kind] = with_random_data(_of(plain, Loss("out", kind, "rows")))
        floored = Loss("out", kind, "rows", output_is="probabilities", probability_floor=1e-5, labels_sum_to_one=True)
        runs[f"floored {kind}"] = with_random_data(_of(sure, floored))
    for classes in (4, 200):
        loss = Loss(
            "out", "cross_entropy", "label_weights", weights=(2.0,) * classes, ignore_index=1, label_smoothing=0.1
        )
        runs[f"{classes} classes"] = with_random_data(_of(chain((3,), Dense(3, classes)), loss), classes, accumulate=2)
    penalties = tuple(Penalty(("l0.weight",), measure, 0.1) for measure in ("sum_abs", "sum_squares", "l2_norm"))
    runs["penalties"] = with_random_data(_of(plain, objective=Objective((Loss("out", "hinge", "rows"),), penalties)))
    segmented = Objective((Loss("out", "squared_error", "rows", class_axis=2),), segment_length=3)
    runs["segments"] = with_random_data(_of(chain(STEPS, Recurrent("lstm", 3, 4)), objective=segmented))

    special = [rules.Momentum(0.9, nesterov=True), rules.RmsProp(centered=True, momentum=0.5)]
    for number, rule in enumerate(
        [*(kind(0.9) if kind is rules.Momentum else kind() for kind in typing.get_args(rules.Rule)), *special]
    ):
        runs[f"rule {number}, {rule.name}"] = with_random_data(_of(plain, rule=rule))
    start = _of(plain)
    names, (group,) = start.trainable, start.optimizer.groups
    pulled = replace(group, regularization=Regularization(0.1, 0.1, 0.1, sign_decay=0.1))
    for clip in (ClipValue(tuple(names), -0.1, 0.1), ClipNorm(tuple(names), 0.1), Renormalize(tuple(names))):
        optimizer = replace(start.optimizer, groups=(pulled,), clipping=(clip,), gradient_scale=2, works_on_sums=True)
        runs[type(clip).__name__] = with_random_data(with_fields(start, optimizer=optimizer))

    every = recipe.Recipe(
        regularizers=tuple(kind() for kind in typing.get_args(recipe.BuiltIn)), average=recipe.MovingAverage(0.5)
    )
    runs["regularizers"] = Run(domains.start(recipe=every), domains.data(2 * ROWS), {"validation": domains.data(ROWS)})
    return runs


def exported():
    """A Transformer with padding, and a convolutional network, both as exported graphs."""
    runs = {}
    for name in ("Language", "Images"):
        with tempfile.TemporaryDirectory() as folder:
            path, *flags = started(name, Path(folder))[2]
            options = {flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
            options["input_shape"] = (2, 5, 6) if name == "Images" else None
            runs[f"exported {name}"] = Run(crossckpt.load(path, **options), CASES[name][1])
    return runs
