"""What the training benchmark runs, and the files from which each side starts."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

RATE = 1e-4
MODELS = Path(__file__).with_name("models.py")
TOKENS = 30522


@dataclass(frozen=True)
class Case:
    """`targets` has each peer that can run the model, and the speed over it that is asked for."""

    title: str
    row: tuple[int, ...]
    batch_size: int
    targets: dict[str, float | None] = field(default_factory=dict)
    batches: int = 64
    loss: str = "cross-entropy"


def _targets(pytorch: float, stock: float, dl4j: float) -> dict[str, float | None]:
    return {"pytorch": pytorch, "stock": stock, "dl4j": dl4j}


CASES = {
    "xor": Case("XOR MLP 2-10-10-10-1, batch 1", (2,), 1, _targets(15, 1.4, 5), 1024, "mse"),
    "mlp": Case("MLP 784-128-64-10, batch 32", (784,), 32, _targets(1.9, 0.95, 2)),
    "wide": Case("MLP 1024-2048-2048-10, batch 64", (1024,), 64, _targets(1, 1, 1.2)),
    "lenet": Case("LeNet, batch 64", (1, 28, 28), 64, _targets(1, 0.95, 1.5)),
    "lstm": Case("LSTM, 2 layers of 128, 50 steps, batch 32", (50, 64), 32, {"pytorch": None, "dl4j": None}, 16),
    "resnet": Case("ResNet-18, 224 by 224, batch 8", (3, 224, 224), 8, {"pytorch": None, "dl4j": None}, 8),
    "distilbert": Case("DistilBERT, 64 tokens, batch 8", (64,), 8, {"pytorch": None}, 8),
    "huge": Case("MLP 4096-8192-8192-10 (1.2 GB with Adam), batch 16", (4096,), 16, {"pytorch": None}, 8),
}


def prepare(name: str, folder: Path) -> None:
    """Writes x.npy, y.npy, and the same run as start.pt, start.crossckpt and, for DL4J, start.zip."""
    import torch

    import crossckpt
    from tools.benchmark import models

    case = CASES[name]
    for key, array in zip("xy", _data(name), strict=True):
        np.save(folder / f"{key}.npy", array)
    torch.manual_seed(0)
    model = getattr(models, name)()
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    # Moments of zero, which cost as much to load as any, because the stock API can start from no others.
    for each in (each for each in model.parameters() if each.requires_grad):
        moments = {"exp_avg": torch.zeros_like(each), "exp_avg_sq": torch.zeros_like(each)}
        optimizer.state[each] = {"step": torch.tensor(0.0), **moments}
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "start.pt")
    bundle = folder / "start.crossckpt"
    crossckpt.convert(folder / "start.pt", bundle, arch=f"{MODELS}:{name}", input_shape=case.row, loss=case.loss)
    if "dl4j" in case.targets:
        crossckpt.convert(bundle, folder / "start.zip")


def _data(name: str) -> tuple[np.ndarray, np.ndarray]:
    case, random = CASES[name], np.random.default_rng(0)
    shape = (case.batches * case.batch_size, *case.row)
    if name == "xor":
        x = random.integers(2, size=shape).astype(np.float32)
        return x, x.sum(1, keepdims=True) % 2
    x = random.integers(1, TOKENS, shape) if name == "distilbert" else random.standard_normal(shape, np.float32)
    return x, random.integers(10, size=shape[0])
