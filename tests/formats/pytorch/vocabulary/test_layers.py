"""Every layer that torch.nn has, against itself."""

import pytest
import torch

import crossckpt
from crossckpt.arch.torch_module import load_architecture
from tests.arch.torch_module import models
from tests.formats.pytorch.torch_runs import batches, resume, save, train, worst_error
from tests.formats.pytorch.vocabulary import modules
from tests.formats.pytorch.vocabulary.side_by_side import TOLERANCE, check_continuations
from tests.support import relative_error


@pytest.mark.parametrize("name", modules.CASES)
def test_a_layer_gives_torchs_outputs_and_steps(tmp_path, name):
    (shape, make), arch = modules.CASES[name], f"{modules.__file__}:make_{name}"
    load_architecture(arch, shape)  # It is in the vocabulary, and needs no exported graph.
    model, tokens = make(), 7 * (shape == modules.TOKENS)
    data = batches(8, shape, make()(batches(1, shape, (), tokens=tokens)[0][0]).shape[1:], tokens=tokens)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.8)
    check_continuations(tmp_path, model, optimizer, data, arch=arch, input_shape=shape)


def test_several_inputs_and_outputs_train_as_in_torch(tmp_path):
    model = models.TwoHeads()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    shapes = {"board": (5,), "history": (2, 9), "policy": (3,), "value": ()}
    data = [{name: torch.randn(6, *shape) for name, shape in shapes.items()} for _ in range(8)]
    pairs = [(each, each) for each in data]

    def criterion(model, x, y):
        return sum((output - y[name]).square().mean() for name, output in model(x["board"], x["history"]).items())

    train(model, optimizer, pairs[:3], criterion)
    run = crossckpt.load(save(tmp_path / "run.pt", model, optimizer), arch=f"{models.__file__}:TwoHeads", loss="mse")
    losses, trainer = train(model, optimizer, pairs[3:], criterion), crossckpt.Trainer(run)
    rows = {name: torch.cat([each[name] for each in data[3:]]).numpy() for name in shapes}
    assert relative_error(trainer.train(rows, batch_size=6, shuffle=False), losses) < TOLERANCE
    assert worst_error(trainer.checkpoint, model.state_dict()) < TOLERANCE
    crossckpt.save(run, tmp_path / "m.pt")
    script, generated, its_optimizer = resume(tmp_path / "m.pt")
    assert relative_error(train(generated, its_optimizer, pairs[3:], script.loss), losses) < TOLERANCE
