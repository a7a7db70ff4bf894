"""The files that a page supposes beyond those of the example, made in the present folder."""

import shutil
from pathlib import Path

import numpy as np

import crossckpt
from tests.support import FIXTURES, import_file

CONVOLUTIONAL = """from torch import nn

def Net():
    return nn.Sequential(nn.Conv2d(1, 2, 5), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(72, 10))
"""
BEYOND_THE_TRACER = """from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.head = nn.Embedding(10, 4), nn.GroupNorm(2, 4), nn.Conv1d(4, 10, 1)

    def forward(self, tokens):
        return self.head(self.norm(self.words(tokens).transpose(1, 2)))
"""


def _torch_run(script, source, x, y):
    """The module in `script`, `run.pt` after one step of Adam, and the data in `d.npz`."""
    import torch

    Path(script).write_text(source)
    torch.manual_seed(0)
    model = import_file(script).Net()
    optimizer = torch.optim.Adam(model.parameters())
    torch.nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    np.savez("d.npz", x=x, y=y)


def image_classifier():
    _torch_run("net.py", CONVOLUTIONAL, np.random.default_rng(0).random((10, 1, 28, 28), "float32"), np.arange(10))


def tagger():
    tokens, tags = np.random.default_rng(0).integers(10, size=(2, 4, 128))
    _torch_run("model.py", BEYOND_THE_TRACER, tokens, tags)


def nntrainer_run():
    image_classifier()
    case = FIXTURES / "nntrainer/fc_adam_softmax"
    for source, name in [("start.bin", "model.bin"), ("model.ini", "model.ini"), ("data.npz", "d.npz")]:
        shutil.copy(case / source, name)


def xor_model():
    Path("xorModel").mkdir()
    shutil.copy(FIXTURES / "djl/cases/xorModel-0000.params", "xorModel")


def keras_model():
    shutil.copy(FIXTURES / "onnx/keras_mlp.onnx", "keras.onnx")
    with np.load(FIXTURES / "onnx/keras_mlp.npz") as recorded:
        np.savez("d.npz", x=recorded["x"], y=recorded["output"].argmax(1))


def lightning_and_trainer_runs():
    from tests.formats.pytorch import test_lightning, test_trainer_folder
    from tests.formats.pytorch.torch_runs import as_data

    test_lightning.fit(test_lightning.Task("warm-up"), ".", max_epochs=1)
    Path("stopped.ckpt").rename("last.ckpt")
    Path("net.py").write_text(f"from {test_lightning.square.__module__} import square as Net\n")
    np.savez("d.npz", **as_data(test_lightning.DATA))

    test_trainer_folder.fit("gpt2", "runs")
    Path("runs/checkpoint-5").rename("checkpoint-500")
    np.savez("tokens.npz", input_ids=test_trainer_folder.TOKENS, labels=test_trainer_folder.TOKENS)


def transposed_weight():
    from tests.check.runs import run_of, with_values

    crossckpt.save(run_of("cnn"), "a.crossckpt")
    crossckpt.save(with_values(run_of("cnn"), np.transpose, "fc2.weight"), "b.crossckpt")


def table():
    with np.load("spiral.npz") as data:
        arms = np.array(["red", "green", "blue"])[data["y"].argmax(1)]
        rows = [f"{index},{u},{v},{arm}" for index, ((u, v), arm) in enumerate(zip(data["x"], arms, strict=True))]
    Path("points.csv").write_text("\n".join(["id,u,v,arm", *rows]))


SCENES = {
    "docs/data.md": table,
    "docs/djl.md": xor_model,
    "docs/exported.md": tagger,
    "docs/networks.md": xor_model,
    "docs/nntrainer.md": nntrainer_run,
    "docs/onnx.md": keras_model,
    "docs/pytorch-checkpoints.md": lightning_and_trainer_runs,
    "docs/pytorch.md": image_classifier,
    "docs/validation.md": transposed_weight,
}
