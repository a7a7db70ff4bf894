import sys
import textwrap

import pytest

from crossckpt.arch.torch_module import load_architecture
from crossckpt.core.errors import MachineError, MismatchError, UnreadableError, UnsupportedError, UsageError
from crossckpt.core.layers import Dropout

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
ATTENTION = "self.a = nn.MultiheadAttention(4, 2, batch_first=True)"


@pytest.fixture
def load(tmp_path):
    def from_source(source, shape=None, name="make"):
        (tmp_path / "net.py").write_text(IMPORTS + textwrap.dedent(source))
        return load_architecture(f"{tmp_path / 'net.py'}:{name}", shape)

    return from_source


def with_forward(body, init="pass"):
    body = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    return (
        "class make(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        self.fc = nn.Linear(4, 4)\n        {init}\n    def forward(self, x):\n{body}\n"
    )


def test_every_offending_layer_is_named_at_once(load):
    source = """
    def make():
        return nn.Sequential(
            nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"), nn.AvgPool2d(2, ceil_mode=True), nn.ReLU(),
            nn.BatchNorm2d(2, momentum=None), nn.GroupNorm(1, 2), nn.AvgPool2d(2, divisor_override=3),
            nn.MaxPool2d(2, dilation=2), nn.Softplus(beta=2), nn.BatchNorm2d(2, track_running_stats=False),
        )
    """
    with pytest.raises(UnsupportedError) as caught:
        load(source, (1, 20, 24))
    assert str(caught.value).splitlines()[1:] == [
        "  0 (Conv2d): has padding_mode='reflect'",
        "  3 (BatchNorm2d): has momentum=None",
        "  4 (GroupNorm): is not among the supported layers",
        "  5 (AvgPool2d): has divisor_override=3",
        "  6 (MaxPool2d): has dilation=2",
        "  7 (Softplus): has beta=2",
        "  8 (BatchNorm2d): has track_running_stats=False",
    ]


@pytest.mark.parametrize(
    ("init", "body", "reason"),
    [
        ("self.e = nn.Embedding(5, 4, max_norm=1.0)", "return self.e(x)", "max_norm"),
        ("self.a = nn.MultiheadAttention(4, 2)", "return self.a(x, x, x)[0]", "batch_first"),
        (ATTENTION, "return self.a(self.fc(x), x, x)[0]", "not one tensor"),
        (ATTENTION, "return self.a(x, x, x)[1]", "attention weights"),
        (ATTENTION, "return self.a(x, x, x, attn_mask=torch.ones(5, 5).triu(1))[0]", "causal"),
        (ATTENTION, "return self.a(x, x, x, key_padding_mask=x[:, :, 0])[0]", "mask"),
        ("pass", "return F.interpolate(self.fc(x), scale_factor=1.5)", "equally often"),
        ("pass", "return F.interpolate(self.fc(x), scale_factor=2, mode='linear')", "mode='linear'"),
        ("pass", "return F.lp_pool1d(self.fc(x), 3, 2)", "even power"),
        ("pass", "return F.normalize(self.fc(x), p=1)", "p=1"),
        ("self.fc.register_forward_hook(lambda m, i, o: 2 * o)", "return self.fc(x)", "fc: has a hook"),
        ("self.register_forward_pre_hook(lambda m, i: None)", "return self.fc(x)", "has a hook"),
        ("self.fc.weight.register_hook(lambda g: 2 * g)", "return self.fc(x)", "gradient hook"),
        ("nn.utils.parametrizations.weight_norm(self.fc)", "return self.fc(x)", "parametrization"),
        ("self.fc.forward = lambda x: x", "return self.fc(x)", "its own forward"),
        ("self.b = nn.Linear(4, 4); self.b.weight.data = self.fc.weight.data", "return self.b(x)", "shares memory"),
        ("self.register_buffer('n', torch.zeros(()))", "self.n += 1\nreturn self.fc(x)", "n: is changed by forward"),
        ("self.r = nn.GRU(4, 3, 2, dropout=0.1)", "return self.r(x)[0]", "dropout=0.1"),
        ("self.r = nn.GRU(4, 3)", "return self.r(x)[0]", "batch_first"),
        ("self.r = nn.LSTM(4, 3, batch_first=True)", "return self.r(x)[1][1][0]", "cell state"),
        ("self.r = nn.GRU(4, 3, 2, batch_first=True)", "return self.r(x)[1][0]", "last level"),
        ("self.r = nn.GRU(4, 3, batch_first=True)", "return self.r(x, torch.ones(1, 3, 3))[0]", "other than zeros"),
        ("pass", "return self.fc(x) if self.training else self.fc(x).softmax(-1)", "in training than in eval"),
        ("pass", "return F.dropout(self.fc(x), 0.5)", "training=self.training"),
        ("pass", "return self.fc(x) if x.sum() > 0 else x", "cannot be traced"),
        ("pass", "x = self.fc(x)\nwith torch.no_grad():\n    x.relu_()\nreturn x", "gradients off"),
        ("pass", "y = self.fc(x)\ny.flatten(1).relu_()\nreturn y", "in-place"),
        ("pass", "return self.fc(x).softmax(0)", "batch axis"),
        ("pass", "return self.fc(x.view(-1, 4))", "over the batch axis"),
        ("pass", "return 1 / self.fc(x)", "divides by a tensor"),
        ("pass", "return self.fc(x) / len(x)", "size of the batch"),
        ("pass", "return self.fc(x) * x.mean(2)", "broadcasts"),
        ("pass", "return self.fc(x) if len(x) > 1 else x", "cannot be traced"),
        ("pass", "return nn.Linear(4, 4)(x)", "not one of the module's children"),
        ("pass", "return nn.Dropout()(self.fc(x))", "drops in eval mode"),
        ("self.e = nn.EmbeddingBag(5, 4, padding_idx=0).requires_grad_(False)", "return self.e(x)", "padding_idx"),
        ("self.r = nn.GRU(4, 3, batch_first=True)", "h = self.r(x)[1]\nh.relu_()\nreturn h[-1]", "in-place"),
        ("self.r = nn.GRU(4, 3, batch_first=True)", "h = self.r(x)[1]\nh[0].relu_()\nreturn h[0]", "in-place"),
        ("self.r = nn.GRU(4, 3, 1, True, True, 0, True)", "return self.r(x)[1].view(-1, 6)", "not the batch"),
        ("pass", "return self.fc(x)[:, ::2]", "step"),
        ("pass", "return self.fc(x).half()", "not among the supported operations"),
        ("pass", "return self.fc(x).relu() if isinstance(x, torch.Tensor) else self.fc(x)", "other values"),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(load, init, body, reason):
    with pytest.raises(UnsupportedError, match=reason):
        load(with_forward(body, init), (5, 4))


def test_a_subclass_is_a_layer_or_with_its_own_forward_is_traced_through(load):
    source = "class make(nn.Linear):\n    def __init__(self):\n        super().__init__(4, 2)\n"
    assert [node.tensors for node in load(source).network.nodes] == [{"weight": "weight", "bias": "bias"}]
    traced = load(source + "    def forward(self, x):\n        return super().forward(x).relu()\n")
    assert [type(node.layer).__name__ for node in traced.network.nodes] == ["Dense", "Activation"]


def test_a_custom_backward_is_refused_though_its_forward_does_nothing(load):
    reverse = """
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x)
        backward = staticmethod(lambda context, gradient: -gradient)
    """
    with pytest.raises(UnsupportedError, match="Reverse"):
        load(textwrap.dedent(reverse) + with_forward("return Reverse.apply(self.fc(x))"))


def test_a_forward_that_cannot_be_traced_still_lists_the_layers(load):
    with pytest.raises(UnsupportedError, match=r"(?s)g \(GroupNorm\).*cannot be traced.*line 10"):
        load(with_forward("return self.g(x) if x.sum() > 0 else x", "self.g = nn.GroupNorm(1, 4)"))


def test_a_tie_that_torch_breaks_otherwise_is_reported(load):
    findings = load(with_forward("return torch.maximum(self.fc(x), x)")).findings
    assert [(each.kind, each.subject) for each in findings] == [("approximated", "maximum")]


def test_a_batch_norm_whose_result_is_discarded_is_reported(load):
    findings = load(with_forward("self.n(x)\nreturn self.fc(x)", "self.n = nn.BatchNorm1d(4)")).findings
    assert [(each.kind, each.subject) for each in findings] == [("approximated", "n")]


def test_a_module_that_comes_in_eval_mode_is_trained_and_that_is_reported(load):
    architecture = load("make = lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval()")
    assert not architecture.network.nodes[1].layer.frozen_statistics
    assert [each.kind for each in architecture.findings] == ["assumed"]


def test_a_shape_that_the_layers_do_not_imply_is_asked_for_or_assumed(load):
    with pytest.raises(UsageError, match="--input-shape"):
        load(with_forward("return self.fc(x.unsqueeze(1))"))
    flat = load("make = lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 2))")
    assert (flat.network.inputs[0].shape, flat.findings[0].kind) == ((12,), "assumed")


def test_free_sizes_need_not_be_square(load):
    source = "make = lambda: nn.Sequential(nn.Conv2d(2, 1, 3), nn.Flatten(), nn.Linear(3 * 5, 2))"
    assert load(source).network.inputs[0].shape == (2, None, None)


def test_time_stays_fixed_where_a_layer_depends_on_it(load):
    source = with_forward("return self.fc(self.r(x)[0].flatten(1))", "self.r = nn.GRU(3, 2, batch_first=True)")
    assert load(source, (2, 3)).network.inputs[0].shape == (2, 3)


def test_a_branch_on_a_size_needs_that_size_and_fixes_it(load):
    source = with_forward("return self.r(x)[0][:, -1 if x.size(1) > 4 else 0]", "self.r = nn.GRU(3, 2, 1, True, True)")
    with pytest.raises(UnsupportedError, match="--input-shape"):
        load(source)
    for length, index in [(4, 0), (5, -1)]:
        network = load(source, (length, 3)).network
        assert (network.inputs[0].shape, network.nodes[-1].layer.index) == ((length, 3), index)


@pytest.mark.filterwarnings("ignore:dropout2d")
def test_dropout2d_after_a_dense_layer_drops_elements(load):
    network = load("make = lambda: nn.Sequential(nn.Linear(4, 3), nn.Dropout2d(0.25))", (4,)).network
    assert network.nodes[-1].layer == Dropout(0.25)


def test_a_wrong_input_shape_names_the_layer(load):
    with pytest.raises(MismatchError, match=r"fc \(Linear\) expects \[4\] for each row, found \[6\]"):
        load(with_forward("return self.fc(x)"), (6,))


@pytest.mark.parametrize(
    ("source", "name", "error", "message"),
    [
        ("def make(): pass", "other", UsageError, "defines: make"),
        ("def make(): return 3", "make", UsageError, "found int"),
        ("def make(width): pass", "make", UsageError, "needs no arguments"),
        ("raise SystemExit(2)", "make", UsageError, "SystemExit: 2, at line 4"),
        ("def make(:", "make", UnreadableError, "syntax error"),
        ("import a_package_that_is_absent", "make", MachineError, "a_package_that_is_absent"),
    ],
)
def test_a_file_that_gives_no_module_gets_a_short_error(load, source, name, error, message):
    with pytest.raises(error, match=message):
        load(source, name=name)


def test_a_missing_file_is_named():
    with pytest.raises(UnreadableError, match=r"cannot read absent\.py"):
        load_architecture("absent.py:Net", None)


def test_the_file_imports_its_neighbours_and_leaves_no_trace(load, tmp_path, capsys):
    (tmp_path / "net_sizes.py").write_text("WIDTH = 9")
    architecture = load("from net_sizes import WIDTH\nprint('hello')\nmake = lambda: nn.Linear(WIDTH, 2)")
    assert architecture.network.inputs[0].shape == (9,)
    assert "net_sizes" not in sys.modules
    assert str(tmp_path) not in sys.path
    assert capsys.readouterr().out == ""
