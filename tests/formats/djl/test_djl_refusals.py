"""What the helper does with checkpoints that are damaged, foreign or written by another program."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tools.djl_oracle import CURRENT, XOR_REPORT, Job, Json, Result, described, read_description, run, sidecar_of
from tools.make_djl_fixtures import CASES, FIXTURES, adam, momentum, new_job

pytestmark = pytest.mark.java

MLP = CASES["mlp_adam"].network
VERSIONS = [CURRENT, XOR_REPORT]


def copy_case(name: str, folder: Path) -> Path:
    shutil.copytree(FIXTURES / name, folder)
    return folder / "model-0000.params"


def rewrite(params: Path, change: Callable[[Json], object], **metadata: str) -> Path:
    """Write the sidecar anew with the safetensors library, as a program other than the helper would."""
    description, sidecar = read_description(params), sidecar_of(params)
    with safe_open(sidecar, "np") as file:
        original = file.metadata()
    tensors = {name: values.copy() for name, values in load_file(sidecar).items()}
    change(description)
    save_file(tensors, sidecar, original | {"description": json.dumps(description)} | metadata)
    return params


def resized(file: Path, change: int) -> None:
    content = file.read_bytes()
    file.write_bytes(content[:change] if change < 0 else content + bytes(change))


def java_network(folder: Path, name: str, body: str) -> Path:
    imports = ["ndarray", "ndarray.types", "nn", "nn.core", "nn.convolutional", "nn.pooling"]
    source = folder / f"{name}.java"
    source.write_text(
        "package generated;\n"
        + "".join(f"import ai.djl.{package}.*;\n" for package in imports)
        + f"public class {name} {{\n"
        + "  static Block linear(int units) { return Linear.builder().setUnits(units).build(); }\n"
        + f"  public static Block build() {{ return new SequentialBlock(){body}; }}\n}}\n"
    )
    return source


def mlp_source(folder: Path, name: str, activation: str) -> Path:
    layers = f".add(linear(7)).add({activation}).add(linear(6)).add({activation}).add(linear(3))"
    return java_network(folder, name, ".add(Blocks.batchFlattenBlock())" + layers)


def refusals(root: Path) -> dict[str, tuple[Job, str]]:
    def case(folder: str) -> Path:
        return copy_case("mlp_adam", root / folder)

    def resume(path: Path, network: str | Path = MLP, optimizer: Json | None = None) -> Job:
        return Job(network, optimizer=optimizer or adam()).resume(path)

    def state(description: Json) -> Json:
        return description["optimizer"]["state"]

    good, stale, cut, longer, cut_sidecar, junk, stub = map(case, "abcdefg")
    shutil.copy(FIXTURES / "adamw/model-0000.params", stale)
    resized(cut, -5)
    resized(longer, 3)
    sidecar_of(cut).unlink()
    sidecar_of(longer).unlink()
    resized(sidecar_of(cut_sidecar), -1)
    sidecar_of(junk).write_bytes(b"")
    shutil.copy(FIXTURES / "cases/xorModel2-0000.params", stub.with_name("model-0001.params"))
    swapped = {"means": "optimizer/04Linear_bias/means"}
    return {
        "other optimizer": (resume(good, optimizer=momentum()), "saved with ai.djl.training.optimizer.Adam, but"),
        "stale": (resume(stale), "is stale"),
        "other widths": (resume(good, "mlp:5,8,6,3"), "04Linear_weight is (6, 8) in the block and (6, 7) in the file"),
        "fewer layers": (resume(good, "mlp:5,7,6"), "bytes are left over"),
        "more layers": (resume(good, "mlp:5,7,6,3,3"), "ends early"),
        "other layers": (resume(FIXTURES / "residual/model-0000.params", "layer_norm"), "its layers are others"),
        "layers out of step": (resume(good, "layer_norm"), "does not fit the block"),
        "other input": (resume(good, "mlp:3,7,6,3"), "rejects inputs of [(4, 5)]"),
        "other activation": (resume(good, mlp_source(root, "Tanh", "Activation::tanh")), "outputs differ"),
        "cut short": (resume(cut), "does not fit the block"),
        "trailing bytes": (resume(longer), "3 bytes are left over"),
        "not a model": (resume(FIXTURES / "cases/headerless_mlp.bin"), "is not a DJL model file"),
        "stub": (resume(stub.parent), "Delete it to resume from model-0000.params"),
        "no folder": (resume(root / "absent"), "does not exist"),
        "no checkpoint": (resume(root), "There is no model-NNNN.params"),
        "sidecar cut short": (resume(cut_sidecar), "is damaged: it has"),
        "sidecar empty": (resume(junk), "is damaged: it ends early"),
        "newer sidecar": (resume(rewrite(case("h"), len, version="2")), "has format version 2"),
        "parameter missing": (resume(rewrite(case("i"), lambda d: d["parameters"].pop())), "lists 5 parameters"),
        "unknown parameter": (resume(rewrite(case("j"), lambda d: state(d).update(x={}))), "x, which is not a"),
        "slot of another shape": (
            resume(rewrite(case("k"), lambda d: state(d)["02Linear_bias"].update(swapped))),
            "means of 02Linear_bias is",
        ),
        "slot missing": (
            resume(rewrite(case("l"), lambda d: state(d)["02Linear_bias"].pop("means"))),
            "02Linear_bias lacks means",
        ),
        "negative count": (
            resume(rewrite(case("m"), lambda d: d["optimizer"].update(numUpdate=-1))),
            "-1 is not a count",
        ),
        "nothing to save": (Job(MLP).save(root / "n", "model"), "call trainer.initialize first"),
    }


@pytest.mark.parametrize("version", VERSIONS)
def test_refusals_say_why(version: str, tmp_path: Path) -> None:
    scenarios = refusals(tmp_path)
    results = run([job.must_fail() for job, _ in scenarios.values()], version)
    for (name, (_, text)), result in zip(scenarios.items(), results, strict=True):
        assert text in result.errors[0], name


def test_a_refusal_leaves_the_block_as_it_was(tmp_path: Path) -> None:
    misfit, good = FIXTURES / "cases/xorModel-0000.params", FIXTURES / "mlp_adam/model-0000.params"
    source = mlp_source(tmp_path, "Relu", "Activation::relu")
    job = Job(source, optimizer=adam(), batch_size=4).print_block().resume(misfit).must_fail().print_block()
    [result] = run([job.resume(good).data(good.with_name("data.npz")).train(20)])
    assert result.printed[0] == result.printed[1]
    assert_fixture_losses(result, "mlp_adam")


def assert_fixture_losses(result: Result, case: str) -> None:
    np.testing.assert_allclose(result.losses, np.load(FIXTURES / case / "expected.npz")["losses"], rtol=1e-4)


def test_the_least_sidecar_is_enough_and_its_extra_member_is_not_carried_over(tmp_path: Path) -> None:
    def strip(description: Json) -> None:
        optimizer = description["optimizer"]
        least = {
            "paramsSha256": description["paramsSha256"],
            "engine": "PyTorch",
            # Names are only keys: parameters are paired by position.
            "parameters": [{"name": "net." + parameter["name"]} for parameter in description["parameters"]],
            "optimizer": {
                "class": optimizer["class"],
                "numUpdate": optimizer["numUpdate"],
                "state": {"net." + name: slots for name, slots in optimizer["state"].items()},
            },
            "crossckpt": {"anything": [1, None]},
        }
        description.clear()
        description.update(least)

    params = rewrite(copy_case("mlp_adam", tmp_path / "a"), strip)
    job = new_job("mlp_adam").resume(params).data(params.with_name("data.npz")).train(20)
    [result] = run([job.save(params.parent, "model")])
    assert_fixture_losses(result, "mlp_adam")
    assert result.notices == []
    saved = read_description(result.saved[0])
    assert "crossckpt" not in saved
    assert saved["optimizer"]["numUpdate"] == 30


def test_momentum_saved_on_mxnet_changes_sign(tmp_path: Path) -> None:
    params = copy_case("mlp_momentum", tmp_path / "a")
    tensors = {k: -v if k.startswith("optimizer/") else v.copy() for k, v in load_file(sidecar_of(params)).items()}
    with safe_open(sidecar_of(params), "np") as file:
        metadata = file.metadata()
    save_file(tensors, sidecar_of(params), metadata)
    rewrite(params, lambda description: description.update(engine="MXNet"))
    [result] = run([new_job("mlp_momentum").resume(params).data(params.with_name("data.npz")).train(20)])
    assert_fixture_losses(result, "mlp_momentum")
    assert "from MXNet to PyTorch" in result.notices[0]


def test_what_can_go_on_does_so_with_a_notice(tmp_path: Path) -> None:
    good, stale, bare = (copy_case("mlp_adam", tmp_path / name) for name in "abc")
    shutil.copy(FIXTURES / "adamw/model-0000.params", stale)
    rewrite(bare, lambda description: description.update(optimizer=None))
    tanh = mlp_source(tmp_path, "Tanh", "Activation::tanh")
    scenarios = [
        (Job(MLP, optimizer=momentum()).resume(good, fresh_optimizer=True), "starts fresh, as asked"),
        (Job(MLP).resume(stale, fresh_optimizer=True), "It is not used, and the optimizer starts fresh"),
        (Job(MLP).resume(bare), "holds no optimizer"),
        (Job(tanh).resume(good, skip_probe=True), "learningRateTracker.value was 0.01 and is 0.001"),
        (Job(MLP, optimizer=adam(), loss=described("L1Loss")).resume(good), "L1Loss"),
        (Job(MLP, optimizer=adam()).freeze("02").resume(good), "was training 02Linear_weight, 02Linear_bias"),
    ]
    for (_, text), result in zip(scenarios, run([job for job, _ in scenarios]), strict=True):
        [notice] = result.notices
        assert text in notice


def test_saving_never_replaces_a_checkpoint_or_leaves_litter(tmp_path: Path) -> None:
    params = copy_case("mlp_adam", tmp_path / "a")
    out = tmp_path / "out"
    job = new_job("mlp_adam").resume(params).data(params.with_name("data.npz"))
    job.save(out, "m", epoch=7).train(1).save(out, "m").save(out, "m", epoch=2, probe_rows=3)
    job.save(out, "m", epoch="soon").must_fail()
    [result, _] = run([job, new_job("mlp_adam").load(out, "m")])
    assert [path.name for path in result.saved] == ["m-0007.params", "m-0008.params", "m-0009.params"]
    assert sorted(out.iterdir()) == sorted([*result.saved, *map(sidecar_of, result.saved)])
    assert load_file(sidecar_of(result.saved[2]))["probe/input/0"].shape == (3, 5)


def test_samples_of_a_large_network_stay_small(tmp_path: Path) -> None:
    body = (
        ".add(Conv2d.builder().setFilters(32).setKernelShape(new Shape(3, 3)).build()).add(Activation::relu)"
        ".add(Pool.maxPool2dBlock(new Shape(3, 3), new Shape(2, 2))).add(Pool.globalAvgPool2dBlock()).add(linear(3))"
    )
    job = Job(java_network(tmp_path, "Large", body), batch_size=8).data({"x": np.zeros((8, 3, 96, 96))})
    [result] = run([job.initialize().save(tmp_path, "m")])
    children = read_description(result.saved[0])["network"]["children"]
    assert [child["function"]["sample"]["reduced"] for child in children[1:4]] == [True] * 3
    tensors = load_file(sidecar_of(result.saved[0]))
    assert sum(values.nbytes for name, values in tensors.items() if name.startswith("sample/")) < 20_000
    np.testing.assert_array_equal(tensors["sample/0/output/0"], np.maximum(tensors["sample/0/input/0/0"], 0))
