"""Which format holds which layer, optimizer and loss, found by asking each writer to plan a small sample."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from crossckpt import formats, overrides
from crossckpt.containers.network_yaml.kinds import KINDS
from crossckpt.containers.network_yaml.reader import read_network
from crossckpt.core import layers
from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.network import Node
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import Clip, ClipNorm, ClipValue, Group, Optimizer, Sgd
from crossckpt.core.schedules import Constant, Cosine, Exponential, Inverse, Piecewise, Polynomial, Schedule, WarmUp
from crossckpt.core.tensor import Tensor
from crossckpt.saving import plan_for

Verdict = Literal["yes", "partly", "drifts", "dropped", "no"]
Table = dict[str, dict[str, Verdict]]
LEGEND = (
    "- yes: it is written, and the next step is exact.\n"
    "- partly: that holds for some frameworks' variants of it.\n"
    "- drifts: it is written with an `approximated` finding.\n"
    "- dropped: the rest is written without it, with a `dropped` finding.\n"
    "- no: the conversion is refused with exit 4."
)
TARGETS = ("bundle", "pytorch", "dl4j", "djl", "nntrainer")

_VECTOR, _IMAGE, _SEQUENCE = "input: [4]", "input: [2, 6, 8]", "input: [5, 3]"
_DENSE, _CONV = "{dense: 3}", "{conv: 4, kernel: 2}"
_LAST_STEP = "{select: {axis: 1, index: -1}}"
_BRANCHES = "{dense: 3, name: a}, {dense: 3, name: b, from: input}"
_MASK = "{mask_of: 0, name: mask}, {lstm: 4, biases: 1, masked: true, from: [input, mask], name: run}"
_SETTINGS = {"leaky_relu": "0.1", "scaled_swish": "2", "threshold": "1", "clip": "{alpha: 0, beta: 6}",
             "hard_sigmoid": "{alpha: 0.2, beta: 0.5}"}  # fmt: skip

# Each sample is an input and some layers in a network's YAML. A dense head is added.
_LAYERS = {
    "dense": (_VECTOR, _DENSE),
    "embedding": ("input: [5]", "{embedding: {rows: 7, width: 3}}, {lstm: 4, biases: 1}, " + _LAST_STEP),
    "convolution, 1D": ("input: [2, 6]", f"{_CONV}, global_avg_pool"),
    "convolution, 2D": (_IMAGE, f"{_CONV}, flatten"),
    "convolution, 3D": ("input: [2, 3, 4, 5]", f"{_CONV}, flatten"),
    "convolution, dilated": (_IMAGE, "{conv: 4, kernel: 2, dilation: 2}, flatten"),
    "convolution, grouped": ("input: [4, 6, 8]", "{conv: 6, kernel: 2, groups: 2}, flatten"),
    "convolution, depthwise": (_IMAGE, "{conv: 4, kernel: 2, groups: 2}, flatten"),
    "convolution, transposed": (_IMAGE, "{conv_transpose: 4, kernel: 2, stride: 2}, flatten"),
    "convolution, same padding": (_IMAGE, "{conv: 4, kernel: 2, padding: same}, flatten"),
    "convolution, causal": ("input: [2, 6]", "{conv: 4, kernel: 3, padding: [[2, 0]]}, global_avg_pool"),
    **{f"{kind} pooling": (_IMAGE, f"{_CONV}, {{{word}_pool: 2}}, flatten")
       for kind, word in [("max", "max"), ("average", "avg"), ("p-norm", "pnorm")]},
    **{f"global {kind} pooling": (_IMAGE, f"{_CONV}, global_{word}_pool")
       for kind, word in [("max", "max"), ("average", "avg"), ("sum", "sum"), ("p-norm", "pnorm")]},
    "batch norm": (_IMAGE, f"{_CONV}, batch_norm, flatten"),
    "layer norm": (_VECTOR, f"{_DENSE}, layer_norm"),
    "local response norm": (_IMAGE, f"{_CONV}, {{local_response_norm: 3}}, flatten"),
    "dropout": (_VECTOR, f"{_DENSE}, {{dropout: 0.5}}"),
    "PReLU": (_VECTOR, f"{_DENSE}, {{prelu: 3}}"),
    "zero padding": (_IMAGE, f"{_CONV}, {{zero_pad: 1}}, flatten"),
    "cropping": (_IMAGE, f"{_CONV}, {{crop: 1}}, flatten"),
    "upsampling": (_IMAGE, f"{_CONV}, {{upsample: 2}}, flatten"),
    "space to depth": ("input: [2, 5, 7]", f"{_CONV}, {{space_to_depth: 2, cells_first: true}}, flatten"),
    "LSTM": (_SEQUENCE, "{lstm: 4, biases: 1}, " + _LAST_STEP),
    "LSTM, peepholes": (_SEQUENCE, "{lstm: 4, biases: 1, peepholes: true}, " + _LAST_STEP),
    "LSTM, stacked": (_SEQUENCE, "{lstm: 4, biases: 1, depth: 2}, " + _LAST_STEP),
    "LSTM, bidirectional": (_SEQUENCE, "{lstm: 4, biases: 1, bidirectional: true}, " + _LAST_STEP),
    "LSTM, masked": (_SEQUENCE, _MASK + ", {last_step: [run, mask]}"),
    "GRU": (_SEQUENCE, "{gru: 4}, " + _LAST_STEP),
    "simple RNN": (_SEQUENCE, "{rnn: 4, biases: 1}, " + _LAST_STEP),
    "self-attention": (_SEQUENCE, "{self_attention: 1, bias: false}, " + _LAST_STEP),
    **{word: (_VECTOR, f"{_BRANCHES}, {{{word}: [a, b]}}")
       for word in ("add", "subtract", "multiply", "average", "max", "concat")},
    "subset": (_VECTOR, f"{_DENSE}, {{slice: {{axis: 1, start: 1}}}}"),
    "scale and shift": (_VECTOR, f"{_DENSE}, {{scale_shift: 2, shift: 1}}"),
    "L2 normalize": (_VECTOR, f"{_DENSE}, l2_normalize"),
    "shared weights": (_VECTOR, "{dense: 4, name: a}, {dense: 4, tensors: {weight: a.weight, bias: a.bias}}"),
    "several inputs": ("inputs: {input: [4], more: [2]}", "{dense: 3, name: a}, {concat: [a, more]}"),
    "several outputs": (f"{_VECTOR}\noutputs: {{one: a, two: head}}", "{dense: 3, name: a}, {dense: 3, from: input}"),
}  # fmt: skip
_ACTIVATIONS = {
    word: (_VECTOR, f"{_DENSE}, {{{word}: {_SETTINGS.get(word, '{}')}}}")
    for word, kind in KINDS.items()
    if kind.record in (layers.Activation, layers.Softmax)
}
_SCHEDULES: dict[str, Schedule] = {
    "step": Exponential(0.1, 0.5, 10, staircase=True),
    "exponential": Exponential(0.1, 0.99),
    "polynomial": Polynomial(0.1, 0.001, 100, 2),
    "inverse": Inverse(0.1, 0.01, 0.75),
    "cosine": Cosine(0.1, 0.001, 100),
    "map": Piecewise((0, 10), (0.1, 0.02)),
    "warm-up": WarmUp(0.01, 0.1, 10, Constant(0.1)),
}


def tables() -> dict[str, Table]:
    """By title, each row's verdict for each target."""
    plain = _sample(_VECTOR, _DENSE)
    names = plain.trainable
    clips: dict[str, Clip] = {"clipping by value": ClipValue(names, -1, 1), "clipping by norm": ClipNorm(names[:2], 1)}
    trainings = {f"{name} schedule": Optimizer((Group(names, Sgd(), each),)) for name, each in _SCHEDULES.items()}
    trainings |= {
        name: Optimizer((Group(names, Sgd(), Constant(0.1)),), clipping=(each,)) for name, each in clips.items()
    }
    trainings["a rate for each layer"] = Optimizer(
        (Group(names[:2], Sgd(), Constant(0.1)), Group(names[2:], Sgd(), Constant(0.2)))
    )
    return {
        "layer": _table({name: [_sample(*text)] for name, text in _LAYERS.items()}),
        "activation": _table({name: [_sample(*text)] for name, text in _ACTIVATIONS.items()}),
        "optimizer": _table(_variants("optimizers", lambda start, name: overrides.with_optimizer(start, name, None))),
        "setting": _table({name: [_sample(_VECTOR, _DENSE, optimizer=each)] for name, each in trainings.items()}),
        "loss": _table(_variants("losses", _with_loss)),
    }


def _sample(inputs: str, listed: str, origin: str = "bundle", optimizer: Optimizer | None = None) -> Checkpoint:
    network = read_network(f"{inputs}\nlayers: [{listed}, {{dense: 2, name: head}}]", "a sample").network
    specs = network.tensor_specs()
    parameters = tuple(name for name, spec in specs.items() if not spec.is_buffer)
    return Checkpoint(
        tensors={name: Tensor.zeros(spec.shape, "float32") for name, spec in specs.items()},
        buffers=frozenset(specs) - frozenset(parameters),
        network=network,
        objective=Objective(tuple(Loss(each.name, "squared_error", "elements") for each in network.outputs)),
        optimizer=optimizer or Optimizer((Group(parameters, Sgd(), Constant(0.1)),)),
        origin=Origin(origin),
    )


def _variants(kind: str, apply: Callable[[Checkpoint, str], Checkpoint]) -> dict[str, list[Checkpoint]]:
    """For each name that --optimizer or --loss takes, a sample in each framework that has it."""
    samples: dict[str, list[Checkpoint]] = {}
    for framework in TARGETS[1:]:
        for name in getattr(formats.conventions_of(framework), kind):
            samples.setdefault(name, []).append(apply(_sample(_VECTOR, _DENSE, framework), name))
    return samples


def _with_loss(start: Checkpoint, name: str) -> Checkpoint:
    """The network ends as this loss expects."""
    template = formats.conventions_of(start.origin.format).losses[name]
    network = start.require_network("A loss")
    if template.output_is != "logits":
        is_binary = template.kind == "binary_cross_entropy"
        last = (
            layers.Activation("sigmoid") if is_binary else layers.Softmax(1, template.output_is == "log_probabilities")
        )
        end = Node("end", last, ("head",))
        network = replace(network, nodes=(*network.nodes, end), outputs=(replace(network.outputs[0], node="end"),))
    return overrides.with_loss(dataclasses.replace(start, network=network), name)


def _table(samples: Mapping[str, list[Checkpoint]]) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        return {
            name: {target: _together(_verdict(each, Path(folder), target) for each in variants) for target in TARGETS}
            for name, variants in samples.items()
        }


def _verdict(sample: Checkpoint, folder: Path, target: str) -> Verdict:
    written, _ = formats.named(target)
    try:
        findings = plan_for(written, sample, folder / f"sample-0000{written.suffixes[0]}").findings
    except UnsupportedError:
        return "no"
    kinds = {each.kind for each in findings}
    return "dropped" if "dropped" in kinds else "drifts" if "approximated" in kinds else "yes"


def _together(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    return found.pop() if len(found) == 1 else "partly" if "yes" in found else "drifts"
