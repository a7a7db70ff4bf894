"""A real PyTorch run, stopped after three steps and continued by PyTorch, by our engine and by the generated script."""

import copy

import torch

import crossckpt
from tests.formats.pytorch.torch_runs import as_data, mse, resume, save, train, worst_error
from tests.support import largest_error, onnx_outputs, relative_error

TOLERANCE = 1e-5


def check_continuations(folder, model, optimizer, data, criterion=mse, **options):
    """Compares the outputs, and then the losses and the tensors of the steps after the third. Returns the Trainer."""
    train(model, optimizer, data[:3], criterion)
    run = crossckpt.load(save(folder / "run.pt", model, optimizer), **{"loss": "mse", **options})
    assert run.findings == ()
    assert crossckpt.save(run, folder / "m.pt").findings == ()
    crossckpt.save(run, folder / "m.onnx")
    script, generated, its_optimizer = resume(folder / "m.pt")
    assert list(generated.state_dict()) == list(model.state_dict())

    x = data[3][0]
    with torch.no_grad():
        outputs = copy.deepcopy(model).eval()(x)
        assert relative_error(onnx_outputs(folder / "m.onnx", x.numpy())["output"], outputs) < TOLERANCE
        assert relative_error(copy.deepcopy(generated).eval()(x), outputs) < TOLERANCE

    losses, trainer = train(model, optimizer, data[3:], criterion), crossckpt.Trainer(run)
    assert len(losses) == 5
    assert relative_error(trainer.train(as_data(data[3:]), batch_size=len(x), shuffle=False), losses) < TOLERANCE
    assert worst_error(trainer.checkpoint, model.state_dict()) < TOLERANCE
    assert relative_error(train(generated, its_optimizer, data[3:], script.loss), losses) < TOLERANCE
    assert largest_error(generated.state_dict(), model.state_dict()) < TOLERANCE
    return trainer
