"""The .ini, as people type it and mistype it."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import crossckpt
from crossckpt.core.schedules import Constant, Piecewise
from crossckpt.formats.nntrainer import ini as ini_files
from crossckpt.formats.nntrainer.architecture import load_architecture
from crossckpt.formats.nntrainer.blueprint import blueprint_of
from crossckpt.formats.nntrainer.decode_training import training_of
from tests.builders import values
from tests.formats.nntrainer.recorded import CASE_NAMES, ROOT, Case, kinds, outputs_of
from tests.support import relative_error

CASE = Case("fc_adam_clip")
EXPORTED_KEYS = "loss_scale = 0.000000\nmemory_swap_path = .\nmodel_tensor_type = FP32-FP32\ntensor_format = NCHW\n"
RATE = "learning_rate = 0.01"


def essence(checkpoint):
    return checkpoint.network, checkpoint.objective, checkpoint.optimizer, checkpoint.frozen, checkpoint.run


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: text.upper().encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("; d\xe9j\xe0 vu\n" + text).encode("latin-1"),
        lambda text: text.replace("\n", "\t# why\n  ").encode(),
        lambda text: text.replace(" = ", "=").replace("1:1:5", '"1 : 1 : 5" ; rows').encode(),
        lambda text: text.replace("1:1:5", "5").encode(),
        lambda text: text.replace("1:1:5", "32:1:\\\n1:5").encode(),
        lambda text: text.replace("unit = 6\nactivation", "unit = 6 | activation").encode(),
        lambda text: (text.replace("unit = 6", "unit = 9") + "\n[FC1]\nunit = 6").encode(),
        lambda text: text.replace("[fc2]", "[fc2]\ninput_layers = FC1(0)\nname = other").encode(),
        lambda text: text.replace("[Optimizer]\ntype = adam", "optimizer = adam").encode(),
        lambda text: text.replace("type = adam\n", "").encode(),
        lambda text: text.replace("loss =", EXPORTED_KEYS + "loss =").encode(),
    ],
)
def test_another_spelling_is_the_same_run(retyped, tmp_path):
    path = CASE.copy_to(tmp_path)
    content = retyped(CASE.ini.read_text())
    assert content != CASE.ini.read_bytes()
    path.with_suffix(".ini").write_bytes(content)
    assert essence(crossckpt.load(path)) == essence(CASE.load())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("unit = 6", "unit : 6", ["line 19", "`key = value`", "unit : 6"]),
        ("unit = 6", "units = 6", ["line 19", "[fc1]", "Did you mean `unit`"]),
        ("unit = 6", "unit =", ["line 19", "a value for 'unit'"]),
        ("unit = 6", "unit = 6.5", ["line 19", "whole number", "6.5"]),
        ("unit = 6", "", ["[fc1]", "`unit`", "no such key"]),
        (RATE, "learning_rate = 0,01", ["line 11", "point", "0,01"]),
        (RATE, "learning_rate = nan", ["line 11", "nan"]),
        (RATE, "beta1 = 1", ["below 1"]),
        ("[Model]", "[Network]", ["[Model] section"]),
        ("loss = mse", "loss = cross", ["[fc2]", "softmax or a sigmoid"]),
        ("[fc2]", "[fc2]\ninput_layers = fc9", ["[fc2]", "fc9"]),
        ("[fc1]", "[fc1]\ninput_layers = fc2", ["cycle"]),
        ("[fc2]", "[fc 2]", ["'fc 2'", "Rename"]),
        ("[fc2]", "[sum]\ntype = addition\ninput_layers = in, fc1\n[fc2]", ["[sum]", "[5]", "[6]"]),
        ("[in]", "[LearningRateScheduler]\ntype = step\nlearning_rate = 1,2\niteration = 3,4\n[in]", ["`iteration`"]),
        ("[in]", "[all]\nbackbone = m.ini\n[in]", ["does not include itself"]),
        ("[in]", "[all]\nbackbone = absent.ini\n[in]", ["absent.ini"]),
    ],
)
def test_a_mistake_is_named_with_its_place(old, new, words, cli, tmp_path):
    outcome = cli("convert", CASE.copy_to(tmp_path, (old, new)), tmp_path / "out.crossckpt", "--json")
    assert outcome.code == 3
    assert [word for word in ["m.ini", *words] if word not in outcome.json["error"]["message"]] == []
    assert not (tmp_path / "out.crossckpt").exists()


def test_everything_unsupported_is_named_at_once(tmp_path):
    edits = [
        ("loss = mse", "model_tensor_type = QINT4-FP16"),
        ("[fc1]", "[look]\ntype = mol_attention\n[old]\ntype = gru\nunit = 5\ndropout_rate = 0.5\n[fc1]"),
        ("[fc2]", "[fc2]\nlora_rank = 2"),
    ]
    with pytest.raises(crossckpt.UnsupportedError, match=r"(?s)QINT4.*\[look\].*attention.*dropout.*lora_rank"):
        crossckpt.load(CASE.copy_to(tmp_path, *edits))


@pytest.mark.parametrize(
    ("new", "schedule"),
    [
        ("learning_rate = 1.54e-5", Constant(1.5e-5)),
        ("learning_rate = 4e-7", Constant(0.0)),
        ("", Constant(0.001)),
        (f"{RATE}\n[LearningRateScheduler]\ntype = constant\nlearning_rate = 1.54e-5", Constant(1.54e-5)),
        ("learning_rate = 0.4,0.3,0.2,0.1\niteration = 4,6,15", Piecewise((0, 5, 7, 16), (0.4, 0.3, 0.2, 0.1))),
    ],
)
def test_the_rate_is_the_one_that_nntrainer_trains_with(new, schedule, tmp_path):
    checkpoint = crossckpt.load(CASE.copy_to(tmp_path, (RATE, new)))
    assert {group.schedule for group in checkpoint.optimizer.groups} == {schedule}


def test_what_nntrainer_exports_and_cannot_load_is_written_back_so_that_it_can(tmp_path):
    edits = [(RATE, "learning_rate = 0.4,0.1\niteration = 4"), ("loss = mse", "loss = mse\nloss_scale = 0.000000")]
    crossckpt.convert(CASE.copy_to(tmp_path, *edits), tmp_path / "out.bin")
    text = (tmp_path / "out.ini").read_text()
    assert "[LearningRateScheduler]\ntype = step\nlearning_rate = 0.4,0.1\niteration = 4\n" in text
    assert (text.count("iteration ="), text.count("loss_scale")) == (1, 0)


@pytest.mark.parametrize(
    ("loss", "ends", "scale", "findings"),
    [
        ("loss = mse", "", 1, set()),
        ("", "[end]\ntype = cross_softmax", 1, set()),
        ("", "[end]\ntype = mse", 8, set()),
        ("", "[a]\ntype = mse\n[b]\ntype = cross_softmax\ninput_layers = fc2", 1, {("approximated", "loss_scale")}),
    ],
)
def test_a_loss_scale_multiplies_the_gradient_of_an_mse_layer_alone(loss, ends, scale, findings, tmp_path):
    path = Case("fc_sgd_mse").copy_to(tmp_path, ("loss = mse", f"loss_scale = 8\n{loss}"))
    with (tmp_path / "m.ini").open("a") as stream:
        stream.write(f"\n{ends}")
    checkpoint = crossckpt.load(path)
    assert (checkpoint.optimizer.gradient_scale, kinds(checkpoint.findings)) == (scale, findings)
    # Another rate makes the writer spell the training anew, where the scale must count once.
    crossckpt.convert(path, tmp_path / "out.bin", lr=0.01)
    written = crossckpt.load(tmp_path / "out.bin").optimizer
    assert written.gradient_scale * written.groups[0].schedule.rate(0, 0) == pytest.approx(0.01 * scale)


@pytest.mark.parametrize(
    ("kind", "clip", "l2"), [("adam", 0, {0.75, 0.125}), ("adamw", 0, {0.5, 0.0}), ("adamw", 1, {0.75, 0.125})]
)
def test_adamw_ignores_a_layers_decay_unless_the_layer_is_clipped(kind, clip, l2, tmp_path):
    keys = "weight_decay = 0.25\nbias_decay = 0.125\nweight_regularizer = l2norm\nweight_regularizer_constant = 0.5"
    layer = f"[fc]\ntype = fully_connected\ninput_shape = 2\nunit = 1\nclip_grad_by_norm = {clip}\n{keys}"
    (tmp_path / "m.ini").write_text(f"[Model]\n[Optimizer]\ntype = {kind}\n{layer}")
    (tmp_path / "m.bin").write_bytes(bytes(20))
    assert crossckpt.convert(tmp_path / "m.bin", tmp_path / "out.bin", target_format="nntrainer@0.6").findings == ()
    for name in ["m.bin", "out.bin"]:
        assert {group.regularization.l2 for group in crossckpt.load(tmp_path / name).optimizer.groups} == l2


def test_an_ini_that_nntrainer_exported_gives_its_outputs(tmp_path):
    folder = ROOT / "written" / "layers_image"
    checkpoint = crossckpt.load(folder / "m.bin", arch=str(folder / "exported.ini"))
    found = outputs_of(checkpoint, np.load(folder / "data.npz")["conv_input"], tmp_path)
    assert relative_error(found, np.load(folder / "expected.npz")["output"]) < 1e-5


@pytest.mark.parametrize(("key", "frozen"), [("", set()), ("trainable = false", {"fc1.weight", "fc1.bias"})])
def test_a_backbone_is_spliced_in_and_its_section_decides_what_trains(key, frozen, tmp_path):
    case = Case("fc_sgd_mse")
    settings, layers = case.ini.read_text().split("[in]")
    inner, head = layers.split("[fc2]")
    (tmp_path / "inner.ini").write_text(f"[Model]\nbatch_size = 99\n[in]{inner}trainable = {str(bool(key)).lower()}")
    (tmp_path / "outer.ini").write_text(f"{settings}[base]\nbackbone = inner.ini\n{key}\n[fc2]{head}")
    checkpoint = crossckpt.load(case.folder / "start.bin", arch=str(tmp_path / "outer.ini"))
    assert (checkpoint.network, checkpoint.run.batch_size, checkpoint.frozen) == (case.load().network, 4, frozen)
    np.testing.assert_equal(values(checkpoint), values(case.load()))


@pytest.mark.parametrize(
    ("layers", "subjects"),
    [
        ("type = activation\nactivation = swish", ["x"]),
        ("type = pooling2d\npooling = average\npool_size = 2,2\npadding = same", ["x"]),
        ("type = pooling2d\npooling = average\npool_size = 3,3\npadding = same", []),
        ("type = lstm\nunit = 2\ntrainable = false", ["x"]),
        ("type = lstm\nunit = 2", []),
        ("type = batch_normalization\ntrainable = false", ["x"]),
        ("type = batch_normalization", []),
        ("type = batch_normalization\ninput_layers = in", ["x"]),
        ("type = activation\nactivation = swish\ninput_layers = in", []),
        ("type = dropout\ndropout_rate = 0.5", ["x"]),
        ("type = activation\nactivation = swish\n[Model]\nmemory_optimization = false", []),
        ("type = activation\nactivation = elu\n[Model]\nmemory_optimization = false", ["x"]),
        ("type = activation\nactivation = gelu", ["x"]),
        ("type = activation\nactivation = relu\nflatten = true\n[y]\ntype = batch_normalization", ["x"]),
        ("type = batch_normalization\nactivation = relu", []),
    ],
)
def test_a_step_that_nntrainer_would_take_differently_is_reported(layers, subjects, tmp_path):
    text = f"[Model]\n[in]\ntype = input\ninput_shape = 1:4:4\n[fc]\ntype = fully_connected\nunit = 4\n[x]\n{layers}"
    (tmp_path / "m.ini").write_text(text)
    specs = load_architecture(tmp_path / "m.ini", None).tensors.values()
    (tmp_path / "m.bin").write_bytes(bytes(8 + 4 * sum(int(np.prod(spec.shape)) for spec in specs)))
    assert kinds(crossckpt.load(tmp_path / "m.bin").findings) == {("approximated", each) for each in subjects}


def test_an_ini_that_would_restart_the_optimizer_is_reported(tmp_path):
    checkpoint = crossckpt.load(CASE.copy_to(tmp_path, ("continue_train = true", "")))
    assert (kinds(checkpoint.findings), checkpoint.iteration) == ({("assumed", "continue_train")}, 3)


def test_an_ini_is_the_network_for_another_formats_tensors(tmp_path):
    case = Case("residual_add_concat")
    stored = case.tensors_in(case.bytes_of())
    shapes = {each["name"]: each["shape"] for each in case.facts["layout"] if each["role"] == "weight"}
    state = {
        name.replace(":", "."): torch.tensor(stored[name, "weight"].reshape(shape).T) for name, shape in shapes.items()
    }
    torch.save(state, tmp_path / "m.pt")
    checkpoint = crossckpt.load(tmp_path / "m.pt", arch=str(case.ini), input_shape=(5,))
    found = outputs_of(checkpoint, case.arrays("data")["x"].reshape(-1, 5), tmp_path)
    assert relative_error(found, case.arrays("expected")["output"]) < 1e-5


@given(st.sampled_from(CASE_NAMES), st.data())
def test_a_damaged_ini_is_read_or_refused_and_never_crashes(name, data):
    lines = Case(name).ini.read_text().splitlines()
    others = [line for each in CASE_NAMES for line in Case(each).ini.read_text().splitlines()]
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(lines) - 1))
        value = st.text('0123456789,:.-e()|"\\ ', max_size=6).map(f"{lines[at].partition('=')[0]}=".__add__)
        lines[at] = data.draw(st.sampled_from(others) | value)
    with contextlib.suppress(crossckpt.CrossckptError):
        ini = ini_files.parse("\n".join(lines), "m.ini")
        training_of(ini, blueprint_of(ini))
        assert ini_files.parse(ini_files.render(ini), "m.ini").layers == ini.layers


def test_cross_entropy_on_another_formats_tensors_finds_the_classes_in_the_inis_rows(tmp_path):
    case = Case("fc_adam_softmax")
    crossckpt.save(case.load(), tmp_path / "m.pt")
    torch.save(torch.load(tmp_path / "m.pt", weights_only=True)["model"], tmp_path / "bare.pt")
    crossckpt.convert(tmp_path / "bare.pt", tmp_path / "m.bin", arch=str(case.ini), loss="cross-entropy")
    (loss,) = crossckpt.Trainer(tmp_path / "m.bin").train(case.arrays("data"), steps=1, batch_size=4, shuffle=False)
    assert relative_error(loss, case.arrays("expected")["losses"][0]) < 1e-5
