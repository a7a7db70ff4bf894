"""Public checkpoints. Each model's parameters are named here from its source code, and torch.load gives the values."""

import io
import json
import pickle
import types
import zipfile

import numpy as np
import pytest
import torch

import crossckpt

SLOTS = {"momentum_buffer", "exp_avg", "exp_avg_sq", "square_avg"}
BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "task_weights", "output_transform.mean", ".scale")
FILES = [
    "ai8x_mnist_extrasmall.pth.tar", "cgcnn_band_gap.pth.tar", "chemprop_lightning.ckpt", "gtcrn_dns3.tar",
    "mnist_cnn_model.pth", "mnist_cnn_optimizer.pth", "nanogpt_tiny.pt", "sb3_a2c_mountaincar.zip",
    "sb3_sac_pendulum.zip", "sb3_trpo_mountaincar.zip",
]  # fmt: skip


class Inert(dict):
    def __init__(self, *arguments):
        pass

    def __setstate__(self, state):
        pass


class TensorsOnly(pickle.Unpickler):
    """weights_only=True refuses several of the files, so torch rebuilds their tensors and nothing else."""

    def find_class(self, module, name):
        is_tensor = module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2")
        return (
            super().find_class(module, name) if is_tensor or (module, name) == ("collections", "OrderedDict") else Inert
        )


def torch_load(content):
    module = types.SimpleNamespace(
        Unpickler=TensorsOnly, load=lambda file, **_: TensorsOnly(file).load(), __name__="inert"
    )
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False, pickle_module=module)


def oracle(path):
    """The weights, and each optimizer with the names that its positions stand for."""

    def parameters(weights, prefix=""):
        return [name for name in weights if name.startswith(prefix) and not name.endswith(BUFFERS)]

    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            parts = {name[:-4]: torch_load(archive.read(name)) for name in archive.namelist() if name.endswith(".pth")}
        weights = parts["policy"] | parts.get("tensors", {})
        scopes = {"policy.": "", "actor.": "actor.", "critic.": "critic.", "ent_coef_": "log_ent_coef"}
        found = {key: parts.get(f"{key}optimizer") for key in scopes}
        return weights, [(each, parameters(weights, scopes[key])) for key, each in found.items() if each]
    if path.name.startswith("mnist"):
        weights = torch_load(path.with_name("mnist_cnn_model.pth").read_bytes())
        return weights, [(torch_load(path.read_bytes()), list(weights))] * ("optimizer" in path.name)
    saved = torch_load(path.read_bytes())
    weights = saved.get("model") or saved["state_dict"]
    names = parameters(weights)
    if path.name.startswith("nanogpt"):
        names = sorted((name for name in names if name != "lm_head.weight"), key=lambda name: weights[name].ndim < 2)
    return weights, [
        (saved.get("optimizer") or saved.get("optimizer_state_dict") or saved["optimizer_states"][0], names)
    ]


def test_the_list_is_whole(corpus):
    assert sorted(each["file"] for each in json.loads((corpus / "pytorch" / "files.json").read_text())) == FILES


@pytest.mark.parametrize("name", FILES)
def test_each_is_inspected_and_converted_with_no_flag_and_every_slot_in_its_place(corpus, cli, tmp_path, name):
    path = corpus / "pytorch" / name
    assert cli("inspect", path, "--json").json["format"] == "pytorch"
    assert cli("convert", path, tmp_path / "a.crossckpt").code == 0
    assert cli("convert", tmp_path / "a.crossckpt", tmp_path / "m.pt").code == 0
    weights, optimizers = oracle(path)
    expected = {}
    for optimizer, names in optimizers:
        ids = [each for group in optimizer["param_groups"] for each in group["params"]]
        for each, parameter in zip(ids, names, strict=True):
            if slots := [value for key, value in optimizer["state"].get(each, {}).items() if key in SLOTS]:
                expected[parameter] = slots
    back = torch.load(tmp_path / "m.pt", weights_only=True)
    torch.testing.assert_close(dict(back["model"]), dict(weights), rtol=0, atol=0)
    for checkpoint in map(crossckpt.load, (tmp_path / "a.crossckpt", tmp_path / "m.pt")):
        assert checkpoint.slots.keys() == expected.keys()
        for parameter, slots in expected.items():
            found = checkpoint.slots[parameter]
            assert all(np.array_equal(found[key].numpy(), each) for key, each in zip(sorted(found), slots, strict=True))
    if len(optimizers) == 1 and name != "chemprop_lightning.ckpt":
        for old, new in zip(optimizers[0][0]["param_groups"], back["optimizer"]["param_groups"], strict=True):
            assert {key: new[key] for key in old} | {"params": old["params"]} == old
