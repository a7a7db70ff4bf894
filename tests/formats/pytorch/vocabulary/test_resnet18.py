"""A pretrained ResNet-18 from the Hugging Face hub: traced into layers, resumed, and taken to both JVM frameworks."""

import copy

import numpy as np
import pytest
import torch

import crossckpt
from crossckpt.core.layers import Conv
from tests.formats.pytorch.torch_runs import as_data, resume, save, train, worst_error
from tests.support import relative_error
from tools import djl_oracle, dl4j_oracle

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.hub

SHAPE, ROWS = (3, 64, 48), 8


def resnet18():
    return timm.create_model("resnet18.a1_in1k")


def criterion(model, x, y):
    return torch.nn.functional.cross_entropy(model(x), y)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The run after two steps as crossckpt reads it, PyTorch's own model and optimizer, and the next batches."""
    torch.manual_seed(0)
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    # At ten times this rate, rounding alone takes PyTorch's float32 2e-2 from its own float64 within five steps.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)
    data = [(torch.randn(ROWS, *SHAPE), torch.randint(1000, (ROWS,))) for _ in range(7)]
    train(model, optimizer, data[:2], criterion)
    path = save(tmp_path_factory.mktemp("resnet") / "run.pt", model, optimizer)
    run = crossckpt.load(path, arch=f"{__file__}:resnet18", input_shape=SHAPE, loss="cross-entropy")
    return run, (model, optimizer), data[2:]


@pytest.fixture(scope="module")
def probe(stopped):
    _, (model, _), [(x, y), *_] = stopped
    with torch.no_grad():
        return {"x": x.numpy(), "y": y.numpy()}, copy.deepcopy(model).eval()(x).numpy()


def test_it_resumes_here_and_in_the_generated_script(stopped, tmp_path):
    run, own, data = stopped
    assert (run.findings, sum(isinstance(node.layer, Conv) for node in run.network.nodes)) == ((), 20)
    model, optimizer = copy.deepcopy(own)
    losses, trainer = train(model, optimizer, data, criterion), crossckpt.Trainer(run)
    found = trainer.train(as_data(data), batch_size=ROWS, shuffle=False)
    assert relative_error(found, losses) < 1e-3
    assert worst_error(trainer.checkpoint, model.state_dict()) < 1e-3
    crossckpt.save(run, tmp_path / "m.pt")
    script, generated, its_optimizer = resume(tmp_path / "m.pt")
    assert relative_error(train(generated, its_optimizer, data, script.loss), losses) < 1e-3
    model, optimizer = copy.deepcopy(own)
    optimizer.state.clear()
    assert relative_error(train(model, optimizer, data, criterion), losses) > 1e-3, (
        "the tolerance must not hide a lost momentum"
    )


@pytest.mark.java
def test_djl_gives_its_outputs(stopped, probe, tmp_path):
    files = crossckpt.save(stopped[0], tmp_path / "m-0000.params").files
    (source,) = (each for each in files if each.suffix == ".java" and each.name != "CrossCkpt.java")
    job = djl_oracle.Job.resuming(source, tmp_path / "m-0000.params", batch_size=ROWS).data(probe[0]).predict()
    (result,) = djl_oracle.run([job])
    assert relative_error(result.outputs[0], probe[1]) < 1e-4


@pytest.mark.java
def test_dl4j_gives_its_outputs_as_probabilities(stopped, probe, tmp_path):
    findings = crossckpt.save(stopped[0], tmp_path / "m.zip").findings
    assert any(each.kind == "interface" and "softmax" in each.detail for each in findings)
    np.savez(tmp_path / "data.npz", x=probe[0]["x"], y=np.eye(1000, dtype="float32")[probe[0]["y"]])
    dl4j_oracle.record(tmp_path / "m.zip", tmp_path / "data.npz", tmp_path / "out", ROWS, 0)
    output = np.load(tmp_path / "out" / "expected.npz")["output"]
    assert relative_error(output, torch.tensor(probe[1]).softmax(1)) < 1e-4
