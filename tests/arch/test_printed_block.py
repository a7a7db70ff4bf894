"""DJL's printed block as --arch."""

import numpy as np
import pytest

import crossckpt
from crossckpt.core.errors import MismatchError, UnreadableError, UsageError
from tests.formats.djl.foreign_runs import bare_file, new_run
from tests.formats.djl.saved_runs import DJL, XOR, findings_of, without_sidecar
from tests.support import onnx_outputs, relative_error

XOR_TEXTS = {
    "uninitialized": "Mlp {\n\tbatchFlatten\n" + "\tLinear\n\tLambdaBlock\n" * 3 + "\tLinear\n}",
    "loaded, in a log, from Windows": "\ufeffstart\r\nINFO - Mlp(1, 2) {\r\n  batchFlatten(1, 2) -> (1, 2)\r\n"
    + "  Linear(1) -> (10)\r\n  LambdaBlock(1, 10) -> (1, 10)\r\n" * 3
    + "  Linear(1) -> (1)\r\n} -> (1, 1)\r\ndone\r\n",
}
OLD_FORM = "Sequential(\n\tLambda()\n\tLinear(2 -> 10)\n" + "\tLambda()\n\tLinear(10 -> 10)\n" * 2
OLD_FORM += "\tLambda()\n\tLinear(Uninitialized)\n)"


def load_xor(folder, text):
    (folder / "block.txt").write_bytes(text.encode())
    return crossckpt.load(XOR, arch=str(folder / "block.txt"))


@pytest.mark.parametrize(
    ("case", "assumed"),
    [
        ("linear", []),
        ("embedding", []),
        ("mlp_adam_djl025", ["LambdaBlock", "LambdaBlock"]),
        ("conv1d", ["Conv1d", "maxPool1d"]),
        ("residual", ["ParallelBlock"]),
        ("concat", ["ParallelBlock"]),
        ("global_pool", ["Conv2d", "ParallelBlock"]),
        ("dropout", ["Dropout"]),
        ("batch_norm_fixed_scale", ["BatchNorm"]),
        ("gru_stacked", ["GRU"]),
    ],
)
def test_the_text_and_the_file_give_djl_s_outputs_and_say_what_was_assumed(case, assumed, tmp_path):
    result = crossckpt.convert(without_sidecar(case, tmp_path), tmp_path / "m.onnx", arch=str(DJL / case / "block.txt"))
    assert [subject.split()[0] for kind, subject in findings_of(result) if kind == "assumed"] == assumed
    [found] = onnx_outputs(tmp_path / "m.onnx", np.load(DJL / case / "data.npz")["x"][:4]).values()
    assert relative_error(found, np.load(DJL / case / "expected.npz")["output"]) < 1e-5


@pytest.mark.parametrize("case", ["anonymous_activations", "activations", "lstm_last_step", "rnn"])
def test_what_nothing_tells_is_refused_with_yaml_to_correct(case, tmp_path):
    params = without_sidecar(case, tmp_path)
    with pytest.raises(UsageError) as refusal:
        crossckpt.load(params, arch=str(DJL / case / "block.txt"))
    (tmp_path / "net.yaml").write_text(yaml := str(refusal.value).split("\n\n")[1])
    assert "# guess" in yaml
    assert crossckpt.load(params, arch=str(tmp_path / "net.yaml")).network


@pytest.mark.parametrize("name", XOR_TEXTS)
def test_other_printings_give_the_same_network(name, tmp_path):
    layers = [node.layer for node in load_xor(tmp_path, XOR_TEXTS[name]).network.nodes]
    assert layers == [node.layer for node in crossckpt.load(XOR, arch="mlp:2,10,10,10,1").network.nodes]


def test_a_batch_norm_is_put_on_the_axis_that_fits(tmp_path):
    params = bare_file(new_run("input: [3, 4]\nlayers: [batch_norm: {axis: 2}]"), tmp_path)
    (tmp_path / "block.txt").write_text("SequentialBlock {\n\tBatchNorm\n}")
    assert crossckpt.load(params, arch=str(tmp_path / "block.txt")).network.nodes[0].layer.axis == 2


def test_the_old_form_names_no_lambda_and_so_is_refused_with_yaml(tmp_path):
    with pytest.raises(UsageError, match=r"(?s)Lambda on line 2.*dense: 10.*dense: 1\n"):
        load_xor(tmp_path, OLD_FORM)


def test_another_network_s_text_gets_every_mismatch(tmp_path):
    with pytest.raises(MismatchError) as error:
        load_xor(tmp_path, (DJL / "mlp_adam/block.txt").read_text())
    assert [each.kind for each in error.value.mismatches] == ["size"] * 3 + ["unexpected_key"] * 2


@pytest.mark.parametrize(
    "text", ["", "Mlp {\n\tLinear\n", "a, b\n1, 2\n", "Mlp {\n(\n}", "A {\n" * 999, "A {\n}\nB {\n}"]
)
def test_other_text_is_refused(text, tmp_path):
    with pytest.raises(UnreadableError, match=r"block\.txt"):
        load_xor(tmp_path, text)
