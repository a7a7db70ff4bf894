"""What one command must remember or allow for on behalf of another."""

import dataclasses
import shlex

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import crossckpt
from crossckpt.cli import run
from tests.support import FIXTURES

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 4)).astype(np.float32), np.arange(12) % 3
NAMES = ["low", "medium", "high"]
SOURCE = {"arch": "mlp:4,5,3", "loss": "cross-entropy"}


def module(classes=3):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.ReLU(), torch.nn.Linear(5, classes))


@pytest.fixture
def source(tmp_path):
    model = module()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    torch.nn.functional.cross_entropy(model(torch.tensor(X)), torch.tensor(Y)).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    return tmp_path / "run.pt"


def table(path, rows=slice(None), header="a,b,c,d", names=NAMES):
    lines = [",".join([*map(str, x), names[y]]) for x, y in zip(X[rows], Y[rows], strict=True)]
    path.write_text("\n".join([f"{header},level", *lines]))
    return path


def one_step(source, data, out, **options):
    return crossckpt.resume_train(source, data, out, steps=1, batch_size=12, shuffle=False, force=True, **options)


@pytest.fixture
def named(source, tmp_path):
    one_step(source, table(tmp_path / "all.csv"), tmp_path / "a.crossckpt", label="level", classes=NAMES, **SOURCE)
    return tmp_path / "a.crossckpt"


@pytest.mark.parametrize("rows", [slice(None), Y > 0])
def test_a_run_remembers_the_order_of_its_classes(named, tmp_path, rows):
    found = one_step(named, table(tmp_path / "next.csv", rows), tmp_path / "b.crossckpt", label="level")
    assert found.loss == one_step(named, {"x": X[rows], "y": Y[rows]}, tmp_path / "c.crossckpt").loss
    assert not found.findings
    assert crossckpt.load(tmp_path / "c.crossckpt").run.classes == tuple(NAMES)


def test_other_classes_need_the_flag_or_a_new_head(named, tmp_path):
    other = table(tmp_path / "other.csv", names=["cat", "dog", "low"])
    with pytest.raises(crossckpt.MismatchError, match="found 'cat'"):
        one_step(named, other, tmp_path / "b.crossckpt", label="level")
    crossckpt.edit(named, tmp_path / "e.crossckpt", set_width={"-1": 3})
    one_step(tmp_path / "e.crossckpt", other, tmp_path / "b.crossckpt", label="level")
    assert crossckpt.load(tmp_path / "b.crossckpt").run.classes == ("cat", "dog", "low")


def test_columns_that_changed_places_are_reported(named, tmp_path):
    result = one_step(named, table(tmp_path / "next.csv", header="A,c,b,d"), tmp_path / "b.crossckpt", label="level")
    assert ["'c' stands where the run had 'b'" in each.detail for each in result.findings] == [True]


def test_flat_rows_for_a_free_shape_ask_for_it(tmp_path):
    folder = FIXTURES / "dl4j" / "normalizer_image"
    x, y = (np.load(folder / "data.npz")[key] for key in "xy")
    np.savetxt(tmp_path / "d.csv", np.c_[x.reshape(len(x), -1), y.argmax(1)], delimiter=",")
    ends = (folder / "model.zip", tmp_path / "d.csv", tmp_path / "a.crossckpt")
    with pytest.raises(crossckpt.MismatchError, match="--input-shape"):
        one_step(*ends, label=-1)
    expected = one_step(ends[0], {"x": x, "y": y}, ends[2]).loss
    assert one_step(*ends, label=-1, input_shape=x.shape[1:]).loss == pytest.approx(expected, rel=1e-6)


def test_class_weights_on_probabilities_are_reported_and_can_be_exact(source, tmp_path):
    y, model = RANDOM.dirichlet([1, 1, 1], 12).astype(np.float32), module()
    model.load_state_dict(torch.load(source)["model"])
    expected = torch.nn.functional.cross_entropy(model(torch.tensor(X)), torch.tensor(y), torch.tensor([1, 4, 0.5]))

    def step(labels, more=""):
        loss = f"cross-entropy,weights=1:4:0.5{more}"
        return one_step(source, {"x": X, "y": labels}, tmp_path / "a.crossckpt", **{**SOURCE, "loss": loss})

    assert [each.subject for each in step(y).findings] == ["loss"]
    assert not step(np.eye(3)[Y]).findings
    exact = step(y, ",divide_by=labels")
    assert (exact.loss, exact.findings) == (pytest.approx(expected.item(), rel=1e-6), ())


@pytest.mark.parametrize("name", ["m.pt", "m.zip", "m-0000.params", "m.bin"])
def test_every_target_hears_once_of_accumulation_and_of_ranks(source, tmp_path, name):
    checkpoint = crossckpt.load(source, **SOURCE)
    spread = dataclasses.replace(checkpoint, run=replace(checkpoint.run, batch_size=4, accumulate=3, ranks=2))
    details = [each.detail for each in crossckpt.save(spread, tmp_path / name).findings]
    assert [sum(words in each for each in details) for words in ("3 batches", "2 processes", "6 batches")] == [1, 1, 0]


def test_another_class_count_blames_the_head_alone_and_prints_a_command_that_works(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crossckpt.edit(source, "five.crossckpt", set_width={"-1": 5}, **SOURCE)
    result = crossckpt.validate("five.crossckpt", source, **SOURCE)
    assert not [each.name for each in result.mismatches if each.name.startswith("0.")]
    (command,) = (each.fix.partition(": crossckpt ")[2] for each in result.diagnoses if "--set-width" in each.fix)
    assert run(shlex.split(command)) == 0
    assert crossckpt.load("resized.crossckpt").tensors["2.bias"].shape == (5,)


def test_a_frozen_trunk_and_a_new_rate_load_into_the_users_optimizer(source, tmp_path):
    crossckpt.edit(source, tmp_path / "m.pt", freeze_through="0", lr=0.5, **SOURCE)
    optimizer = torch.optim.Adam(module().parameters())
    optimizer.load_state_dict(torch.load(tmp_path / "m.pt")["optimizer"])
    assert [group["lr"] for group in optimizer.param_groups] == [0.5]


@pytest.mark.parametrize(("given", "rows"), [(None, 32), (4, 4)])
def test_an_edited_old_zip_steps_as_before_at_its_batch_size(tmp_path, given, rows):
    folder = FIXTURES / "dl4j_old" / "0.9.1_cnn_adam"
    recorded = np.load(folder / "recorded.npz")
    data = {key: np.concatenate([recorded[key]] * 32)[:64] for key in "xy"}
    weights = []
    for name in ("a.crossckpt", "a.zip"):
        crossckpt.edit(folder / "model.zip", tmp_path / name, lr=0.02, batch_size=given)
        trainer = crossckpt.Trainer(tmp_path / name)
        before = [each.numpy().copy() for each in trainer.checkpoint.tensors.values()]
        trainer.train(data, steps=1, batch_size=rows, shuffle=False)
        after = [each.numpy() for each in trainer.checkpoint.tensors.values()]
        weights.append(np.concatenate([(new - old).ravel() for old, new in zip(before, after, strict=True)]))
    # Today's DL4J has no place for the old L1 term, which is reported.
    assert np.linalg.norm(weights[1]) == pytest.approx(np.linalg.norm(weights[0]), rel=0.1)


@pytest.mark.parametrize("rows", [None, 4])
def test_an_old_zip_validates_against_its_form_for_the_current_release(tmp_path, rows):
    old = FIXTURES / "dl4j_old" / "0.9.1_cnn_adam" / "model.zip"
    crossckpt.convert(old, tmp_path / "new.zip", target_format="dl4j@m2.1", batch_size=rows)
    assert crossckpt.validate(old, tmp_path / "new.zip", batch_size=rows).ok
    assert not crossckpt.validate(old, tmp_path / "new.zip", batch_size=8).ok


def test_modules_named_like_the_parts_of_one_layer_stay_apart(tmp_path):
    text = """
from collections import OrderedDict
from torch import nn

def Net():
    return nn.Sequential(OrderedDict(
        input_first=nn.Linear(4, 4), fc=nn.Linear(4, 5), fc_norm=nn.LayerNorm(5), out_first=nn.Linear(5, 6),
        out_last=nn.Linear(6, 3),
    ))
"""
    script = {}
    exec(text, script)
    (tmp_path / "net.py").write_text(text)
    torch.save(script["Net"]().state_dict(), tmp_path / "m.pt")
    source = crossckpt.load(tmp_path / "m.pt", arch=f"{tmp_path / 'net.py'}:Net")
    for layer, name in [(0, "input_first"), ("fc", "fc"), ("out_first", "out_first")]:
        assert crossckpt.Editor(source).freeze(layer).build().frozen == {f"{name}.weight", f"{name}.bias"}
    assert "out_first.weight" in crossckpt.Editor(source).remove_output_layer().build().tensors


def test_an_edit_that_splits_the_groups_names_them_where_no_script_builds_the_optimizer(source, tmp_path):
    findings = crossckpt.edit(source, tmp_path / "m.ckpt", weight_decay=0.1, **SOURCE).findings
    (detail,) = (each.detail for each in findings if each.subject == "parameter groups")
    assert detail.endswith("these 2: 0.weight, 2.weight; 0.bias, 2.bias")
    assert not crossckpt.edit(source, tmp_path / "m.pt", weight_decay=0.1, **SOURCE).findings
