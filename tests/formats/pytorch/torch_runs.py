"""Real PyTorch as the oracle."""

import torch

from tests.support import import_file, relative_error


def batches(count, x_shape, y_shape, seed=0, rows=6, tokens=None):
    generator = torch.Generator().manual_seed(seed)

    def draw(shape, high=None):
        if high:
            return torch.randint(high, (rows, *shape), generator=generator)
        return torch.randn(rows, *shape, generator=generator)

    return [(draw(x_shape, tokens), draw(y_shape)) for _ in range(count)]


def mse(model, x, y):
    return torch.nn.functional.mse_loss(model(x), y)


def train(model, optimizer, data, loss=mse):
    losses = []
    for x, y in data:
        optimizer.zero_grad()
        losses.append(loss(model, x, y))
        losses[-1].backward()
        optimizer.step()
    return [each.item() for each in losses]


def save(path, model, optimizer, **extras):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **extras}, path)
    return path


def resume(path):
    """The script beside a written checkpoint, with its model and optimizer loaded."""
    script, saved = import_file(path.with_suffix(".py")), torch.load(path, weights_only=True)
    model = script.Model()
    model.load_state_dict(saved["model"])
    optimizer = script.make_optimizer(model) if "optimizer" in saved else None
    if optimizer:
        optimizer.load_state_dict(saved["optimizer"])
    return script, model, optimizer


def worst_error(checkpoint, state_dict):
    assert {*checkpoint.tensors, *checkpoint.aliases} == set(state_dict)
    return max(relative_error(tensor.numpy(), state_dict[name]) for name, tensor in checkpoint.tensors.items())


def as_data(data):
    return {"x": torch.cat([x for x, _ in data]).numpy(), "y": torch.cat([y for _, y in data]).numpy()}


def findings_of(result):
    return [(each.kind, each.subject) for each in result.findings]
