"""Print the worst errors against real DL4J's recorded runs. Run from the root: python -m tools.measure_fidelity"""

import tempfile
from pathlib import Path

import numpy as np

import crossckpt
from tests.formats.dl4j.cases import EXACT, MAIN, Recorded
from tests.formats.dl4j.test_old_releases import CASES, FOLDER, WRONG_GRADIENT, load
from tests.support import onnx_outputs, relative_error


def errors_of(case: str, folder: Path) -> list[float]:
    run = Recorded(case)
    crossckpt.convert(run.zip, folder / f"{case}.crossckpt")
    (output,) = onnx_outputs(folder / f"{case}.crossckpt/model.onnx", run.data["x"][: run.batch_size]).values()
    errors = [relative_error(output, run.expected["output"])]
    for fresh in (False, True):
        trainer = crossckpt.Trainer(folder / f"{case}.crossckpt", fresh_optimizer=fresh)
        losses = trainer.train(run.data, steps=20, batch_size=run.batch_size, shuffle=False)
        tensors = trainer.checkpoint.tensors
        errors.append(relative_error(losses, run.expected["losses"]))
        errors.append(max(relative_error(tensors[name].numpy(), each) for name, each in run.tensors("final").items()))
    return errors


def drift(
    start: crossckpt.Checkpoint, data: dict, losses: np.ndarray, final: dict, rows: int, segments: int = 1
) -> list[float]:
    """The errors of the loss curve and of the worst tensor."""
    trainer = crossckpt.Trainer(start)
    found = trainer.train(data, steps=len(losses) * segments, batch_size=rows, shuffle=False)[segments - 1 :: segments]
    weights = (relative_error(trainer.checkpoint.tensors[name].numpy(), each) for name, each in final.items())
    return [relative_error(found, losses), max(weights)]


def current_drift(case: str) -> list[float]:
    run = Recorded(case)
    return drift(crossckpt.load(run.zip), run.data, run.expected["losses"], run.tensors("final"), run.batch_size)


def old_drift(case: str) -> list[float]:
    recorded = np.load(FOLDER / case / "recorded.npz")
    final = {name: tensor.numpy() for name, tensor in load(case, "final.zip").tensors.items()}
    data = {key: recorded[key] for key in "xy"}
    return drift(load(case), data, recorded["losses"], final, 4, 2 if "truncated" in case else 1)


if __name__ == "__main__":
    print("| run | outputs | losses | weights | losses, fresh optimizer | weights, fresh optimizer |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in MAIN:
            print(f"| `{name}` |", " | ".join(f"{error:.0e}" for error in errors_of(name, Path(scratch))), "|")
    print("\n| release | runs | worst losses | worst weights |\n|---|---|---|---|")
    old = [old_drift(case) for case in CASES if case not in WRONG_GRADIENT]
    for title, errors in [("1.0.0-M2.1", [current_drift(case) for case in EXACT]), ("0.5.0 to 1.0.0-M1.1", old)]:
        print(f"| {title} | {len(errors)} |", " | ".join(f"{error:.0e}" for error in np.max(errors, axis=0)), "|")
