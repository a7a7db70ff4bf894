"""Real PyTorch runs of the exported modules."""

import numpy as np
import torch

from tests.support import relative_error


def train(model, optimizer, loss, data, steps, rows):
    """Consecutive batches, as with --no-shuffle. Gives each step's loss."""
    losses = []
    for step in steps:
        optimizer.zero_grad()
        value = loss(
            model, {key: torch.from_numpy(each[step * rows : (step + 1) * rows]) for key, each in data.items()}
        )
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


def save(model, optimizer, path):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return path


def save_rows(data, start, stop, path):
    np.savez(path, **{key: each[start:stop] for key, each in data.items()})
    return path


def worst_weight(found, model, skipped=()):
    """The largest relative error in a state dict, and where it is."""
    expected = {name: each for name, each in model.state_dict().items() if not name.endswith(skipped)}
    return max((relative_error(found[name], each), name) for name, each in expected.items())
