import copy
from pathlib import Path

import pytest
import torch

import crossckpt
from crossckpt.arch.torch_module import load_architecture
from crossckpt.core.layers import Dropout
from tests.arch.torch_module import models
from tests.formats.pytorch.torch_runs import as_data, batches, findings_of, resume, save, train, worst_error
from tests.support import onnx_outputs, relative_error

MODELS = Path(models.__file__)
each_model = pytest.mark.parametrize("name", models.TRACEABLE)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def started(name, folder):
    """A run after three steps, as crossckpt reads it, with its next batches."""
    torch.manual_seed(1)
    model, shape, tokens = getattr(models, name)(), models.TRACEABLE[name], models.TOKENS.get(name)
    output = copy.deepcopy(model)(batches(1, shape, (), tokens=tokens)[0][0])
    data = batches(8, shape, output.shape[1:], tokens=tokens)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8)
    train(model, optimizer, data[:3])
    path = save(folder / "run.pt", model, optimizer)
    return model, optimizer, crossckpt.load(path, arch=f"{MODELS}:{name}", input_shape=shape, loss="mse"), data[3:]


@each_model
def test_the_traced_network_trains_as_the_module_does(name, tmp_path):
    model, optimizer, checkpoint, data = started(name, tmp_path)
    assert checkpoint.findings == ()
    trainer = crossckpt.Trainer(checkpoint)
    losses = trainer.train(as_data(data), batch_size=6, shuffle=False)
    assert relative_error(losses, train(model, optimizer, data)) < 1e-5
    assert worst_error(trainer.checkpoint, model.state_dict()) < 1e-5


@each_model
def test_the_traced_network_infers_as_the_module_does(name, tmp_path):
    model, _, checkpoint, [(x, _), *_] = started(name, tmp_path)
    crossckpt.save(checkpoint, tmp_path / "m.onnx")
    found = onnx_outputs(tmp_path / "m.onnx", {"input": x.numpy()})["output"]
    assert relative_error(found, model.eval()(x).detach()) < 1e-5


@each_model
def test_the_generated_script_trains_as_the_module_does_and_traces_again(name, tmp_path):
    model, optimizer, checkpoint, data = started(name, tmp_path)
    crossckpt.save(checkpoint, tmp_path / "m.pt")
    script, generated, its_optimizer = resume(tmp_path / "m.pt")
    expected = train(model, optimizer, data)
    assert relative_error(train(generated.train(), its_optimizer, data, script.loss), expected) < 1e-6
    if name != "single_norm":
        assert list(generated.state_dict()) == list(model.state_dict())

    trainer = crossckpt.Trainer(tmp_path / "m.pt", arch=f"{tmp_path / 'm.py'}:Model")
    assert relative_error(trainer.train(as_data(data), batch_size=6, shuffle=False), expected) < 1e-5


def test_a_sigmoid_before_a_final_squeeze_still_gives_the_loss_probabilities(tmp_path):
    model, data = models.Probability(), [(x, y.sigmoid()) for x, y in batches(3, (5,), ())]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    path = save(tmp_path / "run.pt", model, optimizer)
    trainer = crossckpt.Trainer(path, arch=f"{MODELS}:Probability", loss="bce")
    expected = train(model, optimizer, data, lambda model, x, y: torch.nn.functional.binary_cross_entropy(model(x), y))
    assert relative_error(trainer.train(as_data(data), batch_size=6, shuffle=False), expected) < 1e-5
    assert worst_error(trainer.checkpoint, model.state_dict()) < 1e-5


def test_layers_and_tensors_keep_their_names():
    architecture = load_architecture(f"{MODELS}:Residual", None)
    tensors = {node.name: node.tensors for node in architecture.network.nodes}
    assert tensors["stem.1"] == {"weight": "stem.1.weight", "bias": "stem.1.bias"}
    assert tensors["body"] == tensors["body_2"]
    assert list(architecture.tensors) == list(models.Residual().state_dict())
    assert architecture.frozen == {"stem.1.bias"}


def test_ties_and_unused_buffers_are_known():
    architecture = load_architecture(f"{MODELS}:Tied", None)
    assert architecture.aliases == {"head.weight": "embed.weight"}
    assert architecture.tensors["unused"].is_buffer


@pytest.mark.parametrize(
    ("name", "given", "shape", "dtype"),
    [
        ("sequential", None, (5,), "float32"),
        ("sequential", (9, 5), (9, 5), "float32"),
        ("LeNet", None, (2, None, None), "float32"),
        ("LastStep", None, (None, 3), "float32"),
        ("LastStep", (6, 3), (None, 3), "float32"),
        ("TimeMajor", (6, 3), (None, 3), "float32"),
        ("Tied", None, (None,), "int64"),
    ],
)
def test_the_input_follows_from_the_first_layers_and_time_stays_free(name, given, shape, dtype):
    (found,) = load_architecture(f"{MODELS}:{name}", given).network.inputs
    assert (found.name, found.shape, found.dtype) == ("input", shape, dtype)
    assert found.example == (given if None in shape else None)


def test_several_inputs_and_outputs_keep_their_names(tmp_path):
    model, board, history = models.TwoHeads(), torch.randn(4, 5), torch.randn(4, 2, 9)
    torch.save(model.state_dict(), tmp_path / "run.pt")
    result = crossckpt.convert(tmp_path / "run.pt", tmp_path / "m.onnx", arch=f"{MODELS}:TwoHeads")
    found = onnx_outputs(tmp_path / "m.onnx", {"board": board.numpy(), "history": history.numpy()})
    for name, expected in model(board, history).items():
        assert relative_error(found[name], expected.detach()) < 1e-5
    assert findings_of(result) == []


def test_dropout_keeps_its_rate_and_kind():
    layers = [node.layer for node in load_architecture(f"{MODELS}:WithDropout", None).network.nodes]
    assert layers[1:] == [Dropout(0.25, whole_channels=True), Dropout(0.4)]


def test_tracing_puts_back_what_it_stands_in_for():
    makers = torch.zeros, torch.Tensor.new_zeros
    load_architecture(f"{MODELS}:AllFinalStates", (6, 3))
    assert torch.autograd.Variable is models.Variable
    assert (torch.zeros, torch.Tensor.new_zeros) == makers


def test_tracing_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    load_architecture(f"{MODELS}:WithDropout", None)
    assert torch.equal(torch.get_rng_state(), before)
