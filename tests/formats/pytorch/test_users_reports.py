"""What went wrong for users of other tools, reduced. Swapped layers (Lightning 17025) and a frozen first layer
(lora-scripts-next 320) are in test_optimizer_state.py, and the Trainer's RNG file (transformers 40500) in
test_trainer_folder.py.
"""

import numpy as np
import pytest
import torch
from torch import nn, optim

import crossckpt
from tests.formats.pytorch.test_container import rewritten
from tests.formats.pytorch.test_optimizer_state import assert_right_moments, square, trained
from tests.formats.pytorch.torch_runs import as_data, batches, findings_of, save, train, worst_error
from tests.support import largest_error, relative_error


def test_adam_over_a_set_maps_unique_shapes_and_refuses_equal_ones(tmp_path):
    """Detectron.pytorch 118. A set's order changes from run to run, so one such order is spelled out."""
    unique, equal = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 3)), square()
    optimizer = optim.Adam(list(set(unique.parameters())))
    assert_right_moments(crossckpt.load(trained(tmp_path, unique, optimizer)), unique, optimizer)
    optimizer = optim.Adam([list(equal.parameters())[index] for index in (3, 0, 4, 1, 5, 2)])
    (finding,) = crossckpt.load(trained(tmp_path, equal, optimizer)).findings
    assert (finding.is_dropped_optimizer, "ambiguous" in finding.detail, "--param-order" in finding.detail) == (
        True,
    ) * 3


@pytest.mark.parametrize("form", ["int", "cpu", "cuda"])
def test_adams_step_in_any_form_comes_back_as_a_cpu_tensor(tmp_path, form):
    """pytorch 80809."""
    model = square()
    saved = torch.load(path := trained(tmp_path, model, optim.Adam(model.parameters())))
    for state in saved["optimizer"]["state"].values():
        state["step"] = 3 if form == "int" else state["step"]
    torch.save(saved, path)
    if form == "cuda":

        def on_a_gpu(name, content):
            return (
                content.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
                if name.endswith(".pkl")
                else content
            )

        path = rewritten(path, tmp_path / "gpu.pt", on_a_gpu)
        assert b"cuda:0" in path.read_bytes()
    crossckpt.convert(path, tmp_path / "m.pt", strict=True)
    steps = [state["step"] for state in torch.load(tmp_path / "m.pt")["optimizer"]["state"].values()]
    assert [(each.item(), each.device.type) for each in steps] == [(3, "cpu")] * 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_models_names_are_plain_here_and_its_own_again_on_return(tmp_path, whole):
    """nanoGPT 325."""
    model = square()
    optimizer, plain = optim.Adam(model.parameters()), list(model.state_dict())
    train(model, optimizer, batches(2, (4,), (4,)))
    if whole:
        model = torch.compile(nn.DataParallel(model), backend="eager")
    else:
        model.b = torch.compile(model.b, backend="eager")
    crossckpt.convert(save(tmp_path / "run.pt", model, optimizer), tmp_path / "a.crossckpt", strict=True)
    assert list(crossckpt.load(tmp_path / "a.crossckpt").tensors) == plain != list(model.state_dict())
    crossckpt.convert(tmp_path / "a.crossckpt", tmp_path / "m.pt")
    model.load_state_dict(torch.load(tmp_path / "m.pt")["model"], strict=True)


def test_one_numpy_scalar_spoils_nothing(tmp_path):
    """transformers 40500."""
    model = square()
    path = trained(tmp_path, model, optim.Adam(model.parameters(), lr=np.float64(0.5)))
    with pytest.raises(Exception, match="weights_only"):
        torch.load(path, weights_only=True)
    crossckpt.convert(path, tmp_path / "m.pt", strict=True)
    assert torch.load(tmp_path / "m.pt", weights_only=True)["optimizer"]["param_groups"][0]["lr"] == 0.5


def normalized():
    return nn.Sequential(nn.Linear(5, 3, bias=False), nn.BatchNorm1d(3))


def frozen_statistics():
    model = normalized()
    model[1].eval()
    return model


@pytest.mark.parametrize("make", [normalized, frozen_statistics])
def test_running_statistics_move_as_in_pytorch_unless_frozen(tmp_path, make):
    """onnxruntime 19370."""
    model, data = make(), batches(1, (5,), (3,), rows=3)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    trainer = crossckpt.Trainer(
        save(tmp_path / "run.pt", model, optimizer), arch=f"{__file__}:{make.__name__}", loss="mse"
    )
    trainer.train(as_data(data), batch_size=3)
    train(model, optimizer, data)
    assert worst_error(trainer.checkpoint, model.state_dict()) < 1e-5
    assert trainer.checkpoint.tensors["1.running_mean"].numpy().any() == (make is normalized)


class Erm(nn.Module):
    def __init__(self, features, classifier):
        super().__init__()
        self._net_invar_feat, self._net_classifier = features, classifier

    def forward(self, x):
        return self._net_classifier(self._net_invar_feat(x))


def decorated():
    """DomainLab's layout: the decorated model nests under `_decoratee`, and shares its networks with the outer one."""
    torch.manual_seed(0)
    features = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
    model = Erm(features, nn.Linear(4, 3))
    model._decoratee = Erm(features, model._net_classifier)
    return model


@pytest.mark.parametrize("arch", [None, f"{__file__}:decorated"])
def test_a_domainlab_model_converts_with_each_shared_tensor_once(tmp_path, arch):
    model = decorated()
    torch.save(model.state_dict(), tmp_path / "task_te_d0_erm_seed_0.model")
    crossckpt.convert(tmp_path / "task_te_d0_erm_seed_0.model", tmp_path / "a.crossckpt", arch=arch, strict=True)
    checkpoint = crossckpt.load(tmp_path / "a.crossckpt")
    assert (len(checkpoint.tensors), len(checkpoint.aliases), worst_error(checkpoint, model.state_dict())) == (6, 6, 0)


def test_domainlabs_adam_over_a_set_resumes_with_each_shared_tensor_updated_once(tmp_path):
    model, data = decorated(), batches(25, (4,), (3,))
    listed = list({*model.parameters(), *model._decoratee.parameters()})
    optimizer, names = optim.Adam(listed, lr=0.02), {each: name for name, each in model.named_parameters()}
    train(model, optimizer, data[:5])
    path, options = save(tmp_path / "run.pt", model, optimizer), {"arch": f"{__file__}:decorated", "loss": "mse"}
    # Whatever order the set took, even the model's own, equal shapes prove nothing here.
    assert findings_of(crossckpt.load(path, **options)) == [("dropped", "optimizer")]
    order, taken = [f"_decoratee.{names[each]}" for each in listed], []
    crossckpt.convert(path, tmp_path / "a.crossckpt", param_order=order, strict=True, **options)
    crossckpt.resume_train(
        tmp_path / "a.crossckpt",
        as_data(data[5:]),
        tmp_path / "m.pt",
        batch_size=6,
        shuffle=False,
        on_step=taken.append,
    )
    expected, back = train(model, optimizer, data[5:]), torch.load(tmp_path / "m.pt")
    errors = relative_error([step.loss for step in taken], expected), largest_error(back["model"], model.state_dict())
    assert max(errors) < 1e-5
    assert list(back["model"]) == list(model.state_dict())
    assert [state["step"].item() for state in back["optimizer"]["state"].values()] == [25] * 6
    assert crossckpt.load(tmp_path / "m.pt").slots.keys() == set(names.values())
