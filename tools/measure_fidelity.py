"""Print the worst errors against real DL4J's recorded runs. Run from the root: python -m tools.measure_fidelity"""

import tempfile
from pathlib import Path

import crossckpt
from tests.formats.dl4j.cases import MAIN, Recorded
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


if __name__ == "__main__":
    print("| run | outputs | losses | weights | losses, fresh optimizer | weights, fresh optimizer |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in MAIN:
            print(f"| `{name}` |", " | ".join(f"{error:.0e}" for error in errors_of(name, Path(scratch))), "|")
