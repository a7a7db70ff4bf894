"""One MLP with Adam's state, saved by each real framework that can run here. Values are random, so hardly compress."""

import itertools
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tools import djl_oracle, dl4j_oracle

CROSSCKPT = (sys.executable, "-m", "crossckpt")
NAMES = {
    "pytorch": "run.pt",
    "bundle": "run.crossckpt",
    "dl4j": "run.zip",
    "djl": "djl/run-0001.params",
    "nntrainer": "run.bin",
}
_WRITE_MODEL = Path(__file__).with_name("WriteModel.java")


@dataclass(frozen=True)
class Sources:
    """Dense layers that lead from `width` to four times that and back, as in a transformer."""

    folder: Path
    width: int
    layers: int

    @property
    def sizes(self) -> list[int]:
        return [self.width * (1, 4)[number % 2] for number in range(self.layers + 1)]

    @property
    def arch(self) -> str:
        return f"mlp:{','.join(map(str, self.sizes))}"

    def path(self, format_name: str) -> Path:
        """The checkpoint in this format, which is made if it is not there yet."""
        path = self.folder / NAMES[format_name]
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            makers = {"pytorch": self._save_with_torch, "dl4j": self._save_with_dl4j, "djl": self._save_with_djl}
            makers.get(format_name, self._convert)(path)
        return path

    def arguments(self, format_name: str) -> list[str]:
        """What names the source on a command line. A state dict does not say what its network is."""
        hints = ["--arch", self.arch, "--loss", "mse"] if format_name == "pytorch" else []
        return [str(self.path(format_name)), *hints]

    def _convert(self, path: Path) -> None:
        subprocess.run([*CROSSCKPT, "convert", *self.arguments("pytorch"), path], check=True, capture_output=True)

    def _save_with_torch(self, path: Path) -> None:
        import torch

        torch.manual_seed(0)
        model = torch.nn.ModuleList(torch.nn.Linear(*pair) for pair in itertools.pairwise(self.sizes))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter) * 1e-3
            optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)

    def _save_with_dl4j(self, path: Path) -> None:
        ours = path.with_name("by-crossckpt.zip")
        self._convert(ours)
        write_model(ours, path)
        ours.unlink()

    def _save_with_djl(self, path: Path) -> None:
        # Many rows, so that nearly every weight has a gradient.
        random = np.random.default_rng(0)
        data = {"x": random.normal(size=(64, self.sizes[0])), "y": random.normal(size=(64, self.sizes[-1]))}
        job = djl_oracle.Job(self.arch, batch_size=32).data(data).initialize().train(2)
        djl_oracle.run([job.save(path.parent, "run", epoch=1)])


def write_model(source: Path, target: Path) -> float:
    """Has DL4J restore a zip and save it again. Returns the seconds that saving and flushing took."""
    return float(dl4j_oracle.run_source(_WRITE_MODEL, source, target).split()[-1])
