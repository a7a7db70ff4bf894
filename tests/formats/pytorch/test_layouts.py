"""Files and folders other than one dict from torch.save, each written by its real owner."""

import collections
import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint import metadata, state_dict

import crossckpt
from tests.formats.pytorch.test_container import CONTAINERS
from tests.formats.pytorch.test_optimizer_state import assert_right_moments, square
from tests.formats.pytorch.torch_runs import batches, findings_of, train, worst_error

pytestmark = pytest.mark.filterwarnings("ignore")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.b, self.norm, self.a = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.a.weight = self.b.weight

    def forward(self, x):
        return self.a(self.norm(self.b(x).tanh()))


class Rich(Tied):
    """A buffer that looks like a parameter, one that is not saved, and a frozen parameter."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(4))
        self.register_buffer("cache", torch.rand(4), persistent=False)
        self.b.bias.requires_grad_(False)


def stepped(model, order=list):
    optimizer = optim.Adam(order(list(model.parameters())))
    train(model, optimizer, batches(3, (4,), (4,)))
    return model, optimizer


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_pickled_module_and_optimizer_give_every_name_without_their_classes(tmp_path, container):
    model, optimizer = stepped(Rich(), lambda each: each[::-1])
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2)
    torch.save({"net": model, "opt": optimizer, "sched": scheduler}, tmp_path / "run.pt", **CONTAINERS[container])
    checkpoint = crossckpt.load(tmp_path / "run.pt", schedule="per=epoch")
    assert (worst_error(checkpoint, model.state_dict()), checkpoint.findings) == (0, ())
    assert (checkpoint.aliases, checkpoint.frozen) == ({"a.weight": "b.weight"}, {"b.bias"})
    assert checkpoint.buffers == {name for name, _ in model.named_buffers()} - {"cache"}
    assert checkpoint.optimizer.groups[0].schedule.rate(0, 2) == pytest.approx(1e-4)
    assert_right_moments(checkpoint, model, optimizer)
    torch.save(nn.DataParallel(model), tmp_path / "whole.pt", **CONTAINERS[container])
    assert worst_error(crossckpt.load(tmp_path / "whole.pt"), model.state_dict()) == 0


@pytest.mark.parametrize("zipped", [False, True])
def test_torchscript_gives_its_state_dict_also_from_the_zip_that_djl_serves(tmp_path, zipped):
    model, path = stepped(Rich())[0], tmp_path / "traced.pt"
    # Recent releases no longer export torch.jit.script.
    scripted = torch.jit._script.script(model)
    scripted.save(str(path))
    if zipped:
        with zipfile.ZipFile(path := tmp_path / "served.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(tmp_path / "traced.pt", "model/traced.pt")
            archive.writestr("model/synset.txt", "a\nb")
    checkpoint = crossckpt.load(path)
    assert (worst_error(checkpoint, scripted.state_dict()), findings_of(checkpoint)) == (0, [("dropped", "code")])
    assert ("scale" in checkpoint.buffers, checkpoint.aliases) == (True, {"a.weight": "b.weight"})


def test_an_exported_program_gives_its_state_dict(tmp_path):
    model = stepped(Tied())[0].eval()
    torch.export.save(torch.export.export(model, (torch.ones(2, 4),)), tmp_path / "m.pt2")
    checkpoint = crossckpt.load(tmp_path / "m.pt2")
    assert (worst_error(checkpoint, model.state_dict()), len(checkpoint.buffers)) == (0, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_safetensors_with_one_name_of_a_tie_takes_its_order_from_the_architecture(tmp_path, cli, dtype):
    model, optimizer = stepped(Tied())
    safetensors.torch.save_model(model.to(dtype), tmp_path / "m.safetensors")
    torch.save(optimizer.state_dict(), tmp_path / "adam.pt")
    assert cli("inspect", tmp_path / "m.safetensors", "--json").json["format"] == "safetensors"
    options = {"optimizer_file": tmp_path / "adam.pt"}
    assert findings_of(crossckpt.load(tmp_path / "m.safetensors", **options)) == [("dropped", "optimizer")]
    crossckpt.convert(tmp_path / "m.safetensors", tmp_path / "m.pt", arch=f"{__file__}:Tied", **options)
    torch.testing.assert_close(dict(torch.load(tmp_path / "m.pt")["model"]), dict(model.state_dict()), rtol=0, atol=0)
    assert_right_moments(crossckpt.load(tmp_path / "m.pt"), model, optimizer)


def test_sorted_names_are_never_taken_for_the_models_order(tmp_path):
    model, optimizer = stepped(
        nn.Sequential(collections.OrderedDict((name, nn.Linear(4, 4, bias=False)) for name in "za"))
    )
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.bin")
    assert findings_of(crossckpt.load(tmp_path)) == [("dropped", "optimizer")]
    assert_right_moments(crossckpt.load(tmp_path, param_order="z.weight,a.weight"), model, optimizer)


@pytest.fixture
def distributed(tmp_path):
    model, optimizer = stepped(square(), lambda each: each[::-1])
    weights, moments = state_dict.get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments, "epoch": 2}}, checkpoint_id=tmp_path / "dcp")
    return tmp_path / "dcp", model, optimizer


def change_metadata(folder, change):
    content = pickle.loads((folder / ".metadata").read_bytes())
    change(content)
    (folder / ".metadata").write_bytes(pickle.dumps(content))


def test_a_distributed_checkpoint_has_its_state_by_name_and_its_metadata_runs_nothing(distributed, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder, model, optimizer = distributed
    change_metadata(folder, lambda content: setattr(content, "storage_meta", MakesFolder()))
    checkpoint = crossckpt.load(folder)
    assert (worst_error(checkpoint, model.state_dict()), checkpoint.epoch, checkpoint.iteration) == (0, 2, 3)
    assert_right_moments(checkpoint, model, optimizer)
    assert not (tmp_path / "ran").exists()


def test_a_distributed_checkpoint_of_plain_state_dicts_goes_by_position(tmp_path):
    model, optimizer = stepped(square("cab"))
    dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
    assert_right_moments(crossckpt.load(tmp_path), model, optimizer)


def test_pieces_of_a_tensor_are_joined_as_pytorch_joins_them(tmp_path):
    whole = torch.randn(5, 7)
    corners = {"a": (0, 0), "b": (0, 3), "c": (2, 0)}
    dcp.save({"a": whole[:2, :3].clone(), "b": whole[:2, 3:].clone(), "c": whole[2:].clone()}, checkpoint_id=tmp_path)

    def as_shards(content):
        parts = content.state_dict_metadata
        chunks = [metadata.ChunkStorageMetadata(torch.Size(corners[name]), parts[name].size) for name in corners]
        content.state_dict_metadata = {"w": metadata.TensorStorageMetadata(parts["a"].properties, whole.shape, chunks)}
        places = content.storage_data.items()
        content.storage_data = {metadata.MetadataIndex("w", corners[key.fqn]): place for key, place in places}
        content.planner_data = {"w": ("w",)}

    change_metadata(tmp_path, as_shards)
    dcp.load(theirs := {"w": torch.zeros(5, 7)}, checkpoint_id=tmp_path)
    assert torch.equal(theirs["w"], whole)
    assert np.array_equal(crossckpt.load(tmp_path).tensors["w"].numpy(), whole)
    change_metadata(tmp_path, lambda content: content.state_dict_metadata["w"].chunks.pop())
    with pytest.raises(crossckpt.UnreadableError, match="found gaps"):
        crossckpt.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        (".metadata", None, "hidden file"),
        (".metadata", 300, "pickle"),
        ("__0_0.distcp", None, "__0_0"),
        ("__0_0.distcp", 900, "found 900"),
    ],
)
def test_a_distributed_checkpoint_with_a_missing_or_short_file_is_unreadable(distributed, name, keep, message):
    path = distributed[0] / name
    path.write_bytes(path.read_bytes()[:keep]) if keep else path.unlink()
    with pytest.raises(crossckpt.UnreadableError, match=message):
        crossckpt.load(distributed[0])


@pytest.mark.parametrize("stem", ["model.safetensors", "pytorch_model.bin"])
def test_shards_are_joined_and_must_lie_beside_their_index(tmp_path, stem):
    weights = square().state_dict()
    files = {key: f"{key[0]}-{stem}" for key in weights}
    for name in set(files.values()):
        part = {key: each for key, each in weights.items() if files[key] == name}
        (torch.save if stem.endswith("bin") else safetensors.torch.save_file)(part, tmp_path / name)
    index = tmp_path / f"{stem}.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert [worst_error(crossckpt.load(each), weights) for each in (tmp_path, index)] == [0, 0]
    for wrong in ("absent", f"../{tmp_path.name}/a-{stem}", f"b-{stem}"):
        index.write_text(json.dumps({"weight_map": files | {"a.bias": wrong}}))
        with pytest.raises(crossckpt.UnreadableError, match="leads outside" if ".." in wrong else "found no such"):
            crossckpt.load(tmp_path)


@pytest.mark.parametrize("lists_target", [False, True])
def test_a_dqns_target_network_gets_none_of_the_state(tmp_path, lists_target):
    policy = nn.ModuleDict({"q_net": square(), "q_net_target": square()})
    optimizer = optim.Adam((policy if lists_target else policy.q_net).parameters())
    train(policy.q_net, optimizer, batches(2, (4,), (4,)))
    with zipfile.ZipFile(tmp_path / "dqn.zip", "w") as archive:
        archive.writestr("data", json.dumps({"max_grad_norm": 10}))
        for name, part in [("policy.pth", policy), ("policy.optimizer.pth", optimizer)]:
            with archive.open(name, "w") as stream:
                torch.save(part.state_dict(), stream)
    checkpoint = crossckpt.load(tmp_path / "dqn.zip")
    assert_right_moments(checkpoint, policy, optimizer)
    assert (findings_of(checkpoint), checkpoint.optimizer.clipping[0].limit) == ([("dropped", "data")], 10)


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "training_args.bin", "pytorch_model.bin"])
def test_no_file_of_a_folder_can_write_one(tmp_path, name):
    class WritesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    (model, optimizer), folder = stepped(square()), tmp_path / "run"
    parts = {"pytorch_model.bin": model.state_dict(), "optimizer.pt": optimizer.state_dict(), "training_args.bin": {}}
    parts["scheduler.pt"] = optim.lr_scheduler.StepLR(optimizer, 2).state_dict()
    parts[name]["extra"] = WritesFile()
    folder.mkdir()
    (folder / "trainer_state.json").write_text('{"global_step": 3}')
    for file, content in parts.items():
        torch.save(content, folder / file)
    crossckpt.convert(folder, tmp_path / "m.pt")
    assert_right_moments(crossckpt.load(tmp_path / "m.pt"), model, optimizer)
    assert set(torch.load(tmp_path / "m.pt", weights_only=True)) >= {"model", "optimizer", "scheduler"}
    assert not (tmp_path / "written").exists()
    torch.load(folder / name, weights_only=False)["extra"].close()
    assert (tmp_path / "written").exists()


def test_reading_and_writing_import_no_torch(distributed, tmp_path):
    code = "import sys, crossckpt; crossckpt.convert(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, distributed[0], tmp_path / "m.ckpt"], check=True)
