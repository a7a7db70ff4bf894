"""Each target loads converted files, gives its outputs for the first batch, and trains on."""

from dataclasses import dataclass

import numpy as np
import torch

import crossckpt
from crossckpt.api import ConvertResult
from tests.formats.pytorch import torch_runs
from tests.matrix.starts import STEPS, Start, batches
from tests.support import onnx_outputs
from tools import djl_oracle, dl4j_oracle

FILE_NAMES = {"pytorch": "m.pt", "dl4j": "m.zip", "djl": "m-0000.params", "nntrainer": "m.bin"}


@dataclass
class Converted:
    start: Start
    result: ConvertResult

    @property
    def path(self):
        return self.result.files[0]

    @property
    def interface(self):
        return " ".join(each.detail for each in self.result.findings if each.kind == "interface")


def in_pytorch(cells):
    for cell in cells:
        (script, model, optimizer), start = torch_runs.resume(cell.path), cell.start
        output = model.eval()(torch.tensor(start.x[: start.batch_size])).detach().numpy()
        data = batches(start.x, start.y, start.batch_size)
        yield output, torch_runs.train(model.train(), optimizer, data, script.loss)


def in_dl4j(cells):
    recordings = []
    for cell in cells:
        folder, start = cell.path.parent, cell.start
        np.savez(folder / "data.npz", x=start.x, y=start.y.squeeze() if "size 1" in cell.interface else start.y)
        recordings.append(dl4j_oracle.Recording(cell.path, folder / "data.npz", folder, start.batch_size, STEPS))
    dl4j_oracle.record_all(recordings)
    for recording in recordings:
        recorded = np.load(recording.out_dir / "expected.npz")
        yield recorded["output"], recorded["losses"]


def in_djl(cells):
    jobs = []
    for cell in cells:
        start, (java,) = cell.start, (each for each in cell.result.files if each.suffix == ".java")
        takes_indices = djl_oracle.read_description(cell.path)["loss"]["settings"].get("sparseLabel")
        y = start.y.argmax(-1, keepdims=start.y.ndim > 2) if takes_indices else start.y
        job = djl_oracle.Job(java, own_config=True, batch_size=start.batch_size).resume(cell.path)
        jobs.append(job.data({"x": start.x, "y": y}).predict(start.batch_size).train(STEPS))
    for result in djl_oracle.run(jobs):
        assert not result.notices
        yield result.outputs[0], result.losses


def in_nntrainer(cells):
    """No package holds nntrainer, so the reader and the engine stand in. Its own recorded runs check those."""
    for cell in cells:
        checkpoint, start = crossckpt.load(cell.path), cell.start
        network = checkpoint.network
        x = start.x.reshape(-1, *network.inputs[0].shape)
        y = start.y.reshape(-1, *network.shapes()[network.outputs[0].node])
        crossckpt.save(checkpoint, cell.path.with_suffix(".onnx"))
        (output,) = onnx_outputs(cell.path.with_suffix(".onnx"), x[: start.batch_size]).values()
        trainer = crossckpt.Trainer(checkpoint)
        yield output, trainer.train({"x": x, "y": y}, steps=STEPS, batch_size=start.batch_size, shuffle=False)


TARGETS = {"pytorch": in_pytorch, "dl4j": in_dl4j, "djl": in_djl, "nntrainer": in_nntrainer}
