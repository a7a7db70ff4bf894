"""ONNX files as sources. The file's own outputs in onnxruntime, or those of the framework behind it, are the oracle."""

import shutil
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional as F

import crossckpt
from crossckpt.engine import probing
from tests.exported.modules import Wrapped
from tests.support import FIXTURES, onnx_outputs, relative_error

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.normal(size=shape).astype("float32")


def kinds(checkpoint):
    return " ".join(getattr(node.layer, "kind", type(node.layer).__name__) for node in checkpoint.network.nodes)


def outputs(checkpoint, x):
    (start,), tensors = checkpoint.network.inputs, {name: each.numpy() for name, each in checkpoint.tensors.items()}
    return next(iter(probing.outputs(checkpoint.network, tensors, {start.name: x.astype(start.dtype)}).values()))


def exported(model, x, path, free=(0,), **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        axes = {"x": dict.fromkeys(free[:1], "batch") | dict.fromkeys(free[1:], "time")}
        torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamic_axes=axes, dynamo=False, **options)
    return path


def written(path, nodes, shape, result, opset=17, **weights):
    x, y = (helper.make_tensor_value_info(name, 1, ["n", *each]) for name, each in [("x", shape), ("y", result)])
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(v, k) for k, v in weights.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
    return path


KERAS = {
    "mlp": "Dense relu BatchNorm Dense Softmax",
    "cnn": "Permute Conv relu max Conv tanh Permute Flatten Dense Softmax",
    "residual": "ScaleShift ScaleShift Permute Conv clip BatchNorm Conv swish add Concat average Dense",
    "text": "Embedding Permute Conv elu max Dense sigmoid",
    "lstm": "Recurrent Select Dense",
}


@pytest.mark.parametrize("name", KERAS)
def test_a_keras_model_gives_the_outputs_that_keras_gave(name):
    checkpoint, recorded = (
        crossckpt.load(FIXTURES / f"onnx/keras_{name}.onnx"),
        np.load(FIXTURES / f"onnx/keras_{name}.npz"),
    )
    assert relative_error(outputs(checkpoint, recorded["x"]), recorded["output"]) < 1e-5
    assert kinds(checkpoint) == KERAS[name]
    assert checkpoint.optimizer is None


def _residual(m, x):
    x = F.max_pool2d(F.relu(m.norm(m.conv(x))), 3, 2, ceil_mode=True)
    x = x + F.silu(m.depthwise(F.pad(x, (1, 0, 0, 1))))
    return F.log_softmax(m.fc(F.gelu(x).view(x.size(0), -1)), 1)


TORCH = {
    "residual": (
        lambda: Wrapped(
            (),
            _residual,
            conv=nn.Conv2d(2, 4, 3),
            norm=nn.BatchNorm2d(4),
            depthwise=nn.Conv2d(4, 4, 2, groups=4),
            fc=nn.Linear(24, 3),
        ),
        (2, 8, 7),
        "Conv BatchNorm relu max ZeroPad Conv swish add gelu Flatten Dense Softmax",
    ),
    "lstm": (
        lambda: Wrapped(
            (),
            lambda m, x: m.fc(m.norm(m.rnn(x)[0]))[:, -1],
            rnn=nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
            norm=nn.LayerNorm(8),
            fc=nn.Linear(8, 2),
        ),
        (5, 3),
        "Recurrent Recurrent LayerNorm Dense Select",
    ),
    "gru": (
        lambda: Wrapped((), lambda m, x: m.fc(m.rnn(x)[1][0]), rnn=nn.GRU(3, 4, batch_first=True), fc=nn.Linear(4, 1)),
        (5, 3),
        "Recurrent Select Dense",
    ),
    "decoder": (
        lambda: nn.Sequential(
            nn.ConvTranspose2d(2, 3, 3, 2, 1, 1),
            nn.PReLU(3),
            nn.Upsample(scale_factor=2),
            nn.Mish(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        ),
        (2, 3, 4),
        "ConvTranspose PRelu Upsample mish average",
    ),
}


@pytest.mark.parametrize(("opset", "free"), [(17, (0,)), (20, ())])
@pytest.mark.parametrize("name", TORCH)
def test_a_pytorch_export_becomes_layers_that_take_any_batch(name, opset, free, tmp_path):
    (build, shape, expected), options = TORCH[name], {"opset_version": opset, "do_constant_folding": False}
    model, x = build(), floats(5, *shape)
    checkpoint = crossckpt.load(exported(model, torch.ones(1, *shape), tmp_path / "m.onnx", free, **options))
    assert kinds(checkpoint) == expected, checkpoint.network.exported[0].reason
    assert relative_error(outputs(checkpoint, x), model(torch.from_numpy(x)).detach()) < 1e-5


def test_an_old_opset_with_folded_weights_keeps_its_free_length(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(0.2), nn.Linear(4, 2), nn.Softmax(-1))
    checkpoint = crossckpt.load(exported(model, torch.ones(2, 5, 3), tmp_path / "m.onnx", (0, 1), opset_version=9))
    assert kinds(checkpoint) == "Dense leaky_relu Dense Softmax"
    assert list(checkpoint.tensors) == list(model.state_dict())
    x = floats(3, 9, 3)
    assert relative_error(outputs(checkpoint, x), model(torch.from_numpy(x)).detach()) < 1e-5


@pytest.mark.parametrize("stays_a_graph", [False, True])
def test_conv_and_batch_norm_train_as_in_pytorch_with_no_list_of_parameters(stays_a_graph, tmp_path):
    """onnxruntime 17879: running_var is an initializer too, and has no gradient."""
    last = torch.sin if stays_a_graph else torch.tanh
    model = Wrapped(
        (), lambda m, x: last(m.norm(m.conv(x))), conv=nn.Conv2d(2, 3, 2, bias=False), norm=nn.BatchNorm2d(3)
    )
    source = exported(model, torch.ones(2, 2, 4, 5), tmp_path / "m.onnx", do_constant_folding=False)
    data = {"x": floats(12, 2, 4, 5), "y": floats(12, 3, 3, 4)}
    options = {"loss": "mse", "optimizer": "adam", "lr": 0.01, "batch_size": 4, "shuffle": False}
    crossckpt.resume_train(source, data, tmp_path / "b.crossckpt", steps=3, **options)
    optimizer = torch.optim.Adam(model.train().parameters(), 0.01)
    for x, y in zip(*(torch.from_numpy(each).split(4) for each in data.values()), strict=True):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    trained = crossckpt.load(tmp_path / "b.crossckpt")
    assert bool(trained.network.exported) == stays_a_graph
    assert trained.buffers == {"norm.running_mean", "norm.running_var"}
    for name, tensor in trained.tensors.items():
        # ONNX's own batch norm keeps the biased variance, of 48 values here.
        limit = 1 / 47 if stays_a_graph and name == "norm.running_var" else 1e-5
        assert relative_error(tensor.numpy(), model.state_dict()[name]) < limit


def test_a_graph_of_a_fixed_batch_takes_another_where_only_a_reshape_holds_it(tmp_path):
    model = Wrapped((), lambda m, x: m.fc(x.view(1, 6)).sin(), fc=nn.Linear(6, 2))
    checkpoint, x = crossckpt.load(exported(model, torch.ones(1, 2, 3), tmp_path / "m.onnx", ())), floats(5, 2, 3)
    assert [each.subject for each in checkpoint.findings] == ["parameters"]
    assert relative_error(outputs(checkpoint, x), model.fc(torch.from_numpy(x).flatten(1)).sin().detach()) < 1e-5


def test_a_graph_is_refused_by_targets_that_need_layers(cli, tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Hardmax", ["h"], ["y"], "bend")]
    source, x = written(tmp_path / "m.onnx", nodes, [3], [2], w=floats(3, 2)), floats(4, 3)
    outcome = cli("convert", source, tmp_path / "m.zip")
    assert outcome.code == 4
    assert "bend (Hardmax)" in outcome.stderr
    assert cli("convert", source, tmp_path / "a.crossckpt").code == 0
    assert (
        relative_error(onnx_outputs(tmp_path / "a.crossckpt/model.onnx", x)["y"], onnx_outputs(source, x)["y"]) < 1e-6
    )
    np.savez(tmp_path / "d.npz", x=x, y=floats(4, 2))
    outcome = cli("resume-train", source, "--data", tmp_path / "d.npz", "--loss", "mse", "--out", tmp_path / "b.pt")
    assert outcome.code == 4
    assert "Hardmax has no gradient" in outcome.stderr


@pytest.mark.parametrize(
    ("kind", "gates", "settings"),
    [("LSTM", 4, {"direction": "bidirectional"}), ("GRU", 3, {}), ("RNN", 1, {"direction": "reverse"})],
)
def test_a_recurrent_graph_with_lengths_is_unrolled_faithfully(kind, gates, settings, tmp_path):
    ways = 1 + (settings.get("direction") == "bidirectional")
    nodes = [
        helper.make_node("Transpose", ["x"], ["t"], perm=[1, 0, 2]),
        helper.make_node("ArgMax", ["x"], ["peaks"], axis=1, keepdims=0),
        helper.make_node("ReduceMax", ["peaks"], ["last"], axes=[1], keepdims=0),
        helper.make_node("Cast", ["last"], ["lengths"], to=onnx.TensorProto.INT32),
        helper.make_node(kind, ["t", "w", "r", "b", "lengths"], ["all"], hidden_size=2, **settings),
        helper.make_node("Transpose", ["all"], ["y"], perm=[2, 0, 1, 3]),
    ]
    weights = {"w": floats(ways, 2 * gates, 3), "r": floats(ways, 2 * gates, 2), "b": floats(ways, 4 * gates)}
    source, x = written(tmp_path / "m.onnx", nodes, [6, 3], [6, ways, 2], **weights), floats(5, 6, 3)
    network, expected = crossckpt.load(source).network, onnx_outputs(source, x)["y"]
    assert not expected.all()
    assert relative_error(probing.gradients(network, weights, {"x": x}, {"y": expected}).outputs["y"], expected) < 1e-5


@pytest.mark.parametrize("source", ["dl4j/example/model.zip", "bundle/version-1.crossckpt"])
def test_our_own_file_gives_its_network_back(source, tmp_path):
    before = crossckpt.load(FIXTURES / source)
    crossckpt.save(before, tmp_path / "m.onnx")
    crossckpt.save(before, tmp_path / "a.crossckpt")
    for path in (tmp_path / "m.onnx", tmp_path / "a.crossckpt/model.onnx"):
        after = crossckpt.load(path)
        assert after.network == before.network
        assert all(
            np.array_equal(each.numpy(), before.tensors[name].numpy())
            for name, each in after.tensors.items()
            if each.is_float
        )

    model = onnx.load(tmp_path / "m.onnx")
    model.graph.node[-1].op_type = "Neg"
    onnx.save(model, tmp_path / "edited.onnx")
    x = floats(3, *(size or 4 for size in before.network.inputs[0].shape))
    assert relative_error(outputs(crossckpt.load(tmp_path / "edited.onnx"), x), -outputs(before, x)) < 1e-5


def test_external_data_stays_in_the_folder(cli, tmp_path):
    (inside := tmp_path / "model").mkdir()
    model = onnx.load(
        written(inside / "m.onnx", [helper.make_node("MatMul", ["x", "w"], ["y"])], [3], [2], w=floats(3, 2))
    )
    weight = numpy_helper.to_array(model.graph.initializer[0])
    onnx.save(model, inside / "m.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    assert np.array_equal(crossckpt.load(inside / "m.onnx").tensors["dense.weight"].numpy(), weight.T)
    shutil.copy(inside / "w.data", tmp_path / "outside.data")
    (inside / "link.data").symlink_to(tmp_path / "outside.data")
    (inside / "short.data").write_bytes(b"1234")
    problems = dict.fromkeys(["../outside.data", str(tmp_path / "outside.data"), "link.data"], "leads outside")
    for location, message in (problems | {"none.data": "no such file", "short.data": "cut short"}).items():
        model = onnx.load(inside / "m.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        (inside / "bad.onnx").write_bytes(model.SerializeToString())
        outcome = cli("inspect", inside / "bad.onnx")
        assert outcome.code == 3
        assert message in " ".join(outcome.stderr.split())


def test_a_damaged_or_foreign_file_gets_a_short_error(cli, tmp_path):
    content = (FIXTURES / "onnx/keras_cnn.onnx").read_bytes()
    for length in (8, 40, len(content) // 2, len(content) - 30):
        (tmp_path / "cut.onnx").write_bytes(content[:length])
        assert cli("inspect", tmp_path / "cut.onnx").code == 3
    for _ in range(40):
        flipped = bytearray(content)
        flipped[RNG.integers(len(content))] ^= 1 << RNG.integers(8)
        (tmp_path / "flipped.onnx").write_bytes(flipped)
        assert cli("inspect", tmp_path / "flipped.onnx").code in (0, 2, 3, 4)
    node = helper.make_node("FastGelu", ["x"], ["y"], domain="com.microsoft")
    outcome = cli("inspect", written(tmp_path / "m.onnx", [node], [3], [3]))
    assert outcome.code == 4
    assert "com.microsoft.FastGelu" in outcome.stderr


NOT_FROM_PYTORCH = {
    "LRN": ([], {"size": 3, "alpha": 0.5}),
    "Selu": ([], {"alpha": 1.2, "gamma": 0.8}),
    "Mean": (["h", "x"], {}),
    "SpaceToDepth": ([], {"blocksize": 2}),
    "DepthToSpace": ([], {"blocksize": 2}),
    "GlobalMaxPool": ([], {}),
    "ReduceSumSquare": ([], {"axes": [-1, 1]}),
    "AveragePool": ([], {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_LOWER"}),
    "Conv": (["kernel"], {"auto_pad": "SAME_UPPER", "strides": [2, 1], "group": 2}),
    "Resize": (["", "scales"], {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}),
}


@pytest.mark.parametrize("kind", NOT_FROM_PYTORCH)
def test_a_graph_has_the_slope_that_the_file_has_in_onnxruntime(kind, tmp_path):
    (operands, settings), rng = NOT_FROM_PYTORCH[kind], np.random.default_rng(1)
    nodes = [
        helper.make_node("Mul", ["x", "w"], ["h"]),
        helper.make_node(kind, ["h", *operands], ["g"], **settings),
        helper.make_node("Flatten", ["g"], ["y"]),
    ]
    x, w, step, kernel = (
        rng.normal(size=each).astype("float32") for each in [(2, 4, 4, 6), (4, 4, 6), (4, 4, 6), (6, 2, 2, 2)]
    )

    def file(weight):
        constants = {"kernel": kernel, "scales": np.float32([1, 1, 1.5, 2])}
        return written(tmp_path / "m.onnx", nodes, [4, 4, 6], [None], w=weight, **constants)

    rise = onnx_outputs(file(w + 1e-3 * step), x)["y"] - onnx_outputs(file(w - 1e-3 * step), x)["y"]
    checkpoint = crossckpt.load(file(w))
    tensors = {name: each.numpy() for name, each in checkpoint.tensors.items()}
    gradient = probing.gradients(checkpoint.network, tensors, {"x": x}, {"y": rise}).gradients["w"]
    assert relative_error((gradient * step).sum(), (rise * rise).sum() / 2e-3) < 1e-2
