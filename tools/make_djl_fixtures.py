"""Remakes `fixtures/djl/<case>/` on real DJL: `python -m tools.make_djl_fixtures [CASE...]`.

Each case trains 10 steps, saves through the helper, and then, without a break, trains 20 more on `data.npz`.
"""

from __future__ import annotations

import json
import shutil
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tools.djl_oracle import CURRENT, ROOT, XOR_REPORT, Job, Json, Result, described, fixed, run

FIXTURES = ROOT / "fixtures" / "djl"
BATCH_SIZE = 4
STEPS_BEFORE = 10
STEPS_AFTER = 20
OUTPUTS = 3
VOCABULARY = 11

IMAGE = (2, 7, 6)
SEQUENCE = (5, 3)
CROSS_ENTROPY = described("SoftmaxCrossEntropyLoss")


def adam(kind: str = "Adam", **settings: Any) -> Json:
    return described(kind, learningRateTracker=fixed(0.01), **settings)


def momentum(tracker: Json | None = None, **settings: Any) -> Json:
    return described("Sgd", learningRateTracker=tracker or fixed(0.05), momentum=0.9, **settings)


@dataclass(frozen=True)
class Case:
    network: str = "mlp:5,7,6,3"
    input_shape: tuple[int, ...] = (5,)
    optimizer: Json = field(default_factory=adam)
    loss: Json = field(default_factory=lambda: described("L2Loss"))
    labels: Literal["values", "indices", "distribution", "bits"] = "values"
    index_inputs: bool = False
    frozen: str | None = None
    #: False where training is random, so that only the output can be compared.
    repeatable: bool = True
    version: str = CURRENT


def _scheduled(kind: str, **settings: Any) -> Case:
    """Every schedule changes course between steps 11 and 30, and most have done so before the save as well."""
    return Case(optimizer=momentum(described(kind, **settings)))


def _cnn_bn(optimizer: Json, version: str = CURRENT) -> Case:
    return Case("cnn_bn", IMAGE, optimizer, CROSS_ENTROPY, "indices", version=version)


# The clip is low enough to bite on most steps.
_REGULARIZED: Json = {"weightDecays": 0.05, "rescaleGrad": 0.5, "clipGrad": 0.02}
_COSINE = {"baseValue": 0.05, "finalValue": 0.005}

CASES: dict[str, Case] = {
    "mlp_adam": Case(),
    "mlp_momentum": Case(optimizer=momentum()),
    "cnn_bn_adam": _cnn_bn(adam()),
    "cnn_bn_momentum": _cnn_bn(momentum()),
    "mlp_adam_djl025": Case(version=XOR_REPORT),
    "cnn_bn_momentum_djl025": _cnn_bn(momentum(), XOR_REPORT),
    "adamw": Case(optimizer=adam("AdamW", weightDecays=0.1)),
    "sgd": Case(optimizer=described("Sgd", learningRateTracker=fixed(0.05))),
    "momentum_decay_clip": Case(optimizer=momentum(**_REGULARIZED)),
    # An epsilon this large shows on which side of the bias correction it sits.
    "adam_decay_clip": Case(optimizer=adam(beta1=0.8, beta2=0.99, epsilon=1e-3, **_REGULARIZED)),
    "tracker_multi_factor": _scheduled("MultiFactorTracker", baseValue=0.05, steps=[6, 15, 24], factor=0.6),
    "tracker_factor": _scheduled("FactorTracker", baseValue=0.05, factor=0.93, maxUpdates=24),
    "tracker_cosine": _scheduled("CosineTracker", **_COSINE, maxUpdates=24),
    "tracker_polynomial": _scheduled(
        "PolynomialDecayTracker", baseValue=0.05, endLearningRate=0.005, decaySteps=24, power=2
    ),
    "tracker_linear": _scheduled("LinearTracker", baseValue=0.05, slope=-0.0015, maxUpdates=24),
    "tracker_warm_up": _scheduled(
        "WarmUpTracker",
        mainTracker=described("CosineTracker", **_COSINE, maxUpdates=12),
        warmUpSteps=15,
        warmUpBeginValue=0.002,
    ),
    "loss_l2": Case(optimizer=momentum(), loss=described("L2Loss", weight=1)),
    "loss_l1": Case(optimizer=momentum(), loss=described("L1Loss")),
    "loss_softmax_sparse": Case(optimizer=momentum(), loss=CROSS_ENTROPY, labels="indices"),
    "loss_softmax_dense": Case(
        optimizer=momentum(), loss=described("SoftmaxCrossEntropyLoss", sparseLabel=False), labels="distribution"
    ),
    "loss_sigmoid_bce": Case(optimizer=momentum(), loss=described("SigmoidBinaryCrossEntropyLoss"), labels="bits"),
    "linear": Case("linear"),
    "residual": Case("residual"),
    "resnet": Case("resnet"),
    "concat": Case("concat"),
    "avg_pool": Case("avg_pool", (1, 7, 6)),
    "max_pool": Case("max_pool", (1, 8, 6)),
    "global_pool": Case("global_pool", (1, 7, 6)),
    "conv_groups": Case("conv_groups", (2, 7, 5)),
    "conv1d": Case("conv1d", (2, 11)),
    "activations": Case("activations"),
    "anonymous_activations": Case("anonymous_activations"),
    "layer_norm": Case("layer_norm"),
    "batch_norm_fixed_scale": Case("batch_norm_fixed_scale"),
    "embedding": Case("embedding", (5,), index_inputs=True),
    **{
        name: Case(name, SEQUENCE)
        for name in ("lstm", "lstm_stacked", "lstm_last_step", "gru", "gru_stacked", "rnn", "rnn_stacked")
    },
    "frozen": Case(frozen="02Linear"),
    "dropout": Case("dropout", repeatable=False),
}


def make_data(name: str, steps: int) -> dict[str, Any]:
    """Rows for `steps` different batches. Inputs are multiples of 1/64, so that the file compresses."""
    case, rows = CASES[name], steps * BATCH_SIZE
    random = np.random.default_rng([zlib.crc32(name.encode()), steps])
    shape = (rows, *case.input_shape)
    if case.index_inputs:
        x = random.integers(VOCABULARY, size=shape)
    else:
        x = (np.round(random.standard_normal(shape) * 64) / 64).astype(np.float32)
    y = {
        "values": random.standard_normal((rows, OUTPUTS)).astype(np.float32),
        "indices": random.integers(OUTPUTS, size=rows),
        "distribution": random.dirichlet(np.ones(OUTPUTS), rows).astype(np.float32),
        "bits": random.integers(2, size=(rows, OUTPUTS)).astype(np.float32),
    }[case.labels]
    return {"x": x, "y": y}


def new_job(name: str) -> Job:
    """A case's network, loss and optimizer, with no action yet."""
    case = CASES[name]
    return Job(case.network, loss=case.loss, optimizer=case.optimizer, batch_size=BATCH_SIZE, seed=1)


def warmed_up(name: str) -> Job:
    """A job that has trained a case up to the point where it is saved."""
    job = new_job(name).data(make_data(name, STEPS_BEFORE)).initialize()
    if frozen := CASES[name].frozen:
        job.freeze(frozen)
    return job.train(STEPS_BEFORE)


def _job(name: str, folder: Path) -> Job:
    job = warmed_up(name).save(folder, "model").print_block()
    return job.data(make_data(name, STEPS_AFTER)).predict(BATCH_SIZE).train(STEPS_AFTER).weights()


def _write(name: str, folder: Path, result: Result) -> None:
    expected: dict[str, Any] = {"batch_size": np.int64(BATCH_SIZE), "output": result.outputs[0]}
    if CASES[name].repeatable:
        expected["losses"] = result.losses[STEPS_BEFORE:]
        expected |= {f"final/{parameter}": values for parameter, values in result.weights[0].items()}
    np.savez_compressed(folder / "expected.npz", **expected)
    np.savez_compressed(folder / "data.npz", **make_data(name, STEPS_AFTER))
    (folder / "block.txt").write_text(result.printed[0] + "\n", encoding="utf-8")


def main(names: Sequence[str]) -> None:
    if unknown := sorted(set(names) - set(CASES)):
        sys.exit(f"There is no case called {', '.join(unknown)}. The cases are {', '.join(CASES)}.")
    for version in sorted({CASES[name].version for name in names or CASES}):
        chosen = [name for name in names or CASES if CASES[name].version == version]
        for name in chosen:
            shutil.rmtree(FIXTURES / name, ignore_errors=True)
        for name, result in zip(chosen, run([_job(name, FIXTURES / name) for name in chosen], version), strict=True):
            _write(name, FIXTURES / name, result)
    index = {name: {"network": case.network, "djl": case.version} for name, case in CASES.items()}
    (FIXTURES / "index.json").write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
