"""One side of the training benchmark, as a process of its own: sides.py SIDE CASE FOLDER.

For each line of input, a number, it takes that many steps and prints their seconds and losses as JSON. At an empty
line it saves the run and prints its peak memory. Dl4jSide.java answers the numbers likewise.
"""

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmark.cases import CASES, RATE, Case

# A side yields once its imports are done, and then its functions for training and for saving.
Side = Iterator[tuple[Callable[[int], list[float]], Callable[[], object]] | None]


def ours(name: str, folder: Path) -> Side:
    import crossckpt
    from crossckpt.engine import ort_engine, runtime  # noqa: F401

    runtime.version()
    yield None
    trainer, data = crossckpt.Trainer(folder / "start.crossckpt"), _data(folder)
    yield (
        lambda steps: trainer.train(data, steps=steps, batch_size=CASES[name].batch_size, shuffle=False),
        lambda: trainer.save(folder / "end.crossckpt", force=True),
    )


def pytorch(name: str, folder: Path) -> Side:
    import torch
    import torch._dynamo  # Any optimizer imports it.

    from tools.benchmark import models

    yield None
    model, saved = getattr(models, name)(), torch.load(folder / "start.pt")
    model.load_state_dict(saved.pop("model"))
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    saved["optimizer"]["param_groups"][0]["fused"] = True
    optimizer.load_state_dict(saved.pop("optimizer"))
    measure = torch.nn.MSELoss() if CASES[name].loss == "mse" else torch.nn.CrossEntropyLoss()

    def step(x: Any, y: Any) -> float:
        optimizer.zero_grad()
        loss = measure(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    yield (
        _looping(step, CASES[name], folder, torch.from_numpy),
        lambda: torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "end.pt"),
    )


def stock(name: str, folder: Path) -> Side:
    import onnx
    import onnxruntime
    from onnxruntime.training import api, artifacts, onnxblock

    yield None
    forward = onnx.load(folder / "start.crossckpt/model.onnx")
    artifacts.generate_artifacts(
        forward,
        requires_grad=[each.name for each in forward.graph.initializer],
        loss=artifacts.LossType.MSELoss if CASES[name].loss == "mse" else artifacts.LossType.CrossEntropyLoss,
        optimizer=onnxblock.optim.AdamW(eps=1e-8, weight_decay=0.0),
        artifact_directory=folder,
    )
    update = onnx.load(folder / "optimizer_model.onnx")
    update.ir_version = forward.ir_version  # A current onnx writes a version that this onnxruntime cannot load.
    onnx.save(update, folder / "optimizer_model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = int(os.environ["OMP_NUM_THREADS"]), 3
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(RATE)

    def step(x: Any, y: Any) -> float:
        loss = module(x, y)
        optimizer.step()
        module.lazy_reset_grad()
        return float(loss)

    yield _looping(step, CASES[name], folder, np.asarray), lambda: None


def _data(folder: Path) -> dict[str, np.ndarray]:
    return {key: np.load(folder / f"{key}.npy") for key in "xy"}


def _looping(step: Callable[..., float], case: Case, folder: Path, adopt: Any) -> Callable[[int], list[float]]:
    """A peer's batches are cut beforehand, while ours are cut in the time that counts."""
    batches = itertools.cycle(
        zip(*(map(adopt, np.split(each, case.batches)) for each in _data(folder).values()), strict=True)
    )
    return lambda steps: [step(*batch) for batch in itertools.islice(batches, steps)]


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(side: str, name: str, folder: str) -> None:
    stages = {"ours": ours, "pytorch": pytorch, "stock": stock}[side](name, Path(folder))
    next(stages)
    imports, (train, save) = _peak_bytes(), next(stages)
    while line := sys.stdin.readline().strip():
        start = time.perf_counter()
        losses = train(int(line))
        print(json.dumps({"seconds": time.perf_counter() - start, "losses": losses}), flush=True)
    save()
    print(json.dumps({"imports": imports, "peak": _peak_bytes()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
