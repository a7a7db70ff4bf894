"""Our YAML as --arch."""

import re
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossckpt
from crossckpt.containers.network_yaml.kinds import KINDS
from crossckpt.containers.network_yaml.reader import read_network
from crossckpt.containers.network_yaml.writer import write_network
from crossckpt.core import layers
from crossckpt.core.errors import MismatchError, UnreadableError, UsageError
from crossckpt.core.network import Input, Network, Node, Output
from tests.formats.djl.saved_runs import CASES, DJL
from tests.support import ROOT
from tests.vocabulary import NETWORKS


def network_of(text, *shapes):
    return read_network(text, "net.yaml", *shapes).network


def test_sizes_follow_from_the_input():
    text = """
        input: [3, 8, 6]
        layers:
          - conv: 4
            kernel: [3, 1]
            padding: [1, [0, 2]]
          - batch-norm: {epsilon: 1e-3, momentum: .2}
          - MAX_POOL: 2
          - flatten
          - dense: {out_features: 5, bias: no}
    """
    assert [node.layer for node in network_of(text).nodes] == [
        layers.Conv(3, 4, layers.Window((3, 1), (1, 1), (1, 1), ((1, 1), (0, 2)))),
        layers.BatchNorm(4, 1e-3, 0.2),
        layers.Pool("max", layers.Window((2, 2), (2, 2), (1, 1), ((0, 0), (0, 0)))),
        layers.Flatten(),
        layers.Dense(64, 5, bias=False),
    ]


def test_the_flag_wins_over_the_text_and_the_text_over_the_file():
    with_input, without = "input: 3\nlayers: [relu]", "layers: [relu]"
    calls = [(with_input, (4,), (5,)), (with_input, None, (5,)), (without, None, (5,))]
    assert [network_of(*call).inputs[0].shape for call in calls] == [(4,), (3,), (5,)]
    with pytest.raises(UsageError, match="--input-shape"):
        network_of(without)


def test_every_core_layer_has_a_word_and_every_word_is_documented():
    typed = {each for each in get_args(layers.Layer) if not each.__module__.endswith(".exported")}
    assert {kind.record for kind in KINDS.values()} == typed
    page = (ROOT / "docs/networks.md").read_text()
    assert [word for word in KINDS if f"`{word}`" not in page] == []
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        network_of(example)


@pytest.mark.parametrize("case", CASES)
def test_a_written_network_reads_back_the_same(case):
    network = crossckpt.load(DJL / case).network
    assert network_of(write_network(network)) == network


@pytest.mark.parametrize("name", NETWORKS)
def test_every_field_is_written_and_read(name):
    assert network_of(write_network(NETWORKS[name])) == NETWORKS[name]


def test_one_number_serves_every_axis_and_attention_follows_its_input():
    text = "input: [2, 4, 6]\nlayers: [upsample: 2, crop: 1, reshape: [10, 12], self_attention: 3]"
    upsample, crop, _, attention = (node.layer for node in network_of(text).nodes)
    assert (upsample.scale, crop.cropping) == ((2, 2), ((1, 1), (1, 1)))
    assert attention == layers.SelfAttention(12, 3, 4, 12)


@given(st.lists(st.text(min_size=1), min_size=5, max_size=5, unique=True))
def test_any_names_survive(names):
    first, second, layer, tensor, output = names
    nodes = (Node(layer, layers.Embedding(3, 2), (second,), {"weight": tensor}),)
    network = Network((Input(first, (2,)), Input(second, (None,), "int64")), nodes, (Output(output, layer),))
    assert network_of(write_network(network)) == network


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ("dens: 3", "Did you mean 'dense'"),
        ("dense: {out_features: 3, bais: no}", "Did you mean 'bias'"),
        ("dense: {out_features: 3, out_features: 4}", "twice"),
        ("dense", "out_features"),
        ("dense: 0", ">= 1"),
        ("dense: 2.5", "int"),
        ("dense: 010", "int"),
        ("dropout: 0,5", "float"),
        ("leaky_relu", "needs alpha"),
        ("leaky_relu: nan", "finite"),
        ("relu: 3", "alone"),
        ("relu: {alpha: 3}", "no setting"),
        ("conv: 3", "kernel"),
        ("lstm: {hidden_size: 2, activation: softmax}", "such as `sigmoid`"),
        ("lstm: {hidden_size: 2, gate_activation: {relu: 2}}", "settings of relu"),
        ("rnn: {hidden_size: 2, activation: leaky_relu}", "needs alpha"),
        ("self_attention: 3", "head_size"),
        ("self_attention: 0", ">= 1"),
        ("add", "two"),
        ("add: [input, later]", "no input or earlier layer"),
        ("relu: {name: input}", "again"),
        ("!!python/object/apply:print [1]", "tag"),
        ("*other", "alias"),
        ("[" * 500 + "]" * 500, "deep"),
    ],
)
def test_a_fault_is_refused_with_its_line(layer, words):
    with pytest.raises(UnreadableError, match=f"net.yaml, line 3: .*{words}"):
        network_of(f"input: [4]\nlayers:\n  - {layer}\n")


@pytest.mark.parametrize(
    "text",
    ["", "layers: []", "input: [4]\nlayer: [relu]", "input: [4]\nlayers:\n\t- relu", "input: [x]\nlayers: [relu]"],
)
def test_a_document_that_is_no_network_is_refused(text):
    with pytest.raises(UnreadableError, match=r"net\.yaml"):
        network_of(text)


def test_a_layer_that_nothing_reads_is_refused():
    with pytest.raises(UnreadableError, match="nothing reads layer 'relu1'"):
        network_of("input: [4]\nlayers: [relu, tanh: {from: input}]")


def test_a_layer_that_cannot_take_its_input_is_a_mismatch():
    with pytest.raises(MismatchError, match=r"line 2: layer 'dense1' expects \[5\]"):
        network_of("input: [4]\nlayers: [dense: {in_features: 5, out_features: 2}]")
