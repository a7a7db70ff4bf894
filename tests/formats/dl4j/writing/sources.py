"""Runs from no framework in particular, one for each thing that the DL4J writer has to express."""

from dataclasses import dataclass, field, replace

import numpy as np

from crossckpt.core import layers, schedules
from crossckpt.core import optimizer as rules
from crossckpt.core.layers import (
    Activation,
    BatchNorm,
    Conv,
    ConvTranspose,
    Dense,
    Flatten,
    GlobalPool,
    Permute,
    Pool,
    Recurrent,
    Select,
    Softmax,
)  # fmt: skip
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import ClipNorm, ClipValue, Group, Optimizer, Regularization, Renormalize
from tests.builders import chain, checkpoint_of
from tests.matrix.drawing import network_of
from tests.vocabulary import window

ROWS, BATCH = 24, 4
NESTEROV, RAW_ADAM = rules.Momentum(0.8, nesterov=True), rules.Adam(0.8, 0.9, 1e-3, "raw")
TANH, RELU = Activation("tanh"), Activation("relu")
MSE, LOGITS = Loss("output", "squared_error", "elements"), Loss("output", "cross_entropy", "labels")
IMAGE, STEPS, VOLUME = (2, 7, 6), (5, 3), (2, 4, 5, 3)
NO_PADS = ((0, 0), (0, 0))
MIX, WIDEN = Conv(2, 4, window((1, 1), (1, 1), NO_PADS)), Dense(3, 4)
MIX_LINE, MIX_VOLUME = Conv(5, 4, window((1,), (1,), ((0, 0),))), Conv(2, 3, window((1,) * 3, (1,) * 3, ((0, 0),) * 3))
MLP = chain((5,), Dense(5, 6), TANH, Dense(6, 4), TANH, Dense(4, 3))
LSTM = chain(STEPS, Recurrent("lstm", 3, 4), Select(1, -1), Dense(4, 3))
CNN = chain(
    IMAGE, Conv(2, 3, window((3, 2), (1, 1), ((1, 1), (0, 0))), bias=False), BatchNorm(3, unbiased=False), RELU,
    Pool("max", window((2, 2), (2, 2), NO_PADS)), Flatten(), Dense(18, 3),
)  # fmt: skip


@dataclass
class Case:
    """`drifts` is a word of the finding that excuses the losses, and `remarks` of one that does not affect them."""

    network: Network
    loss: Loss | Objective = MSE
    rule: rules.Rule = NESTEROV
    schedule: schedules.Schedule = field(default_factory=lambda: schedules.Constant(0.05))
    regularization: Regularization = field(default_factory=Regularization)
    clipping: tuple = ()
    gradient_scale: float = 1.0
    frozen: tuple[str, ...] = ()
    edit: object = None
    drifts: str = ""
    remarks: str = ""

    def checkpoint(self):
        made = checkpoint_of(self.network, objective=None)
        group = Group(made.trainable, self.rule, self.schedule, self.regularization)
        return replace(
            made,
            objective=self.loss if isinstance(self.loss, Objective) else Objective((self.loss,)),
            optimizer=Optimizer((group,), clipping=self.clipping, gradient_scale=self.gradient_scale),
            frozen=frozenset(name for name in made.trainable if name.startswith(self.frozen)),
        )


def data_for(checkpoint):
    random, network, data = np.random.default_rng(1), checkpoint.network, {}
    for each in network.inputs:
        shape = (ROWS, *each.shape)
        data[each.name] = random.integers(7, size=shape) if each.dtype == "int64" else random.normal(size=shape)
    for loss in checkpoint.objective.losses:
        labels = random.normal(size=(ROWS, *network.shapes()[network.node_of(loss.output).name]))
        if loss.kind in ("cross_entropy", "kl_divergence"):
            labels = labels == labels.max(loss.class_axis, keepdims=True)
        elif loss.kind in ("binary_cross_entropy", "hinge", "squared_hinge"):
            labels = labels > 0 if loss.kind.startswith("binary") else np.sign(labels)
        data[loss.output] = labels * 1.0
    return {name: array if array.dtype == np.int64 else array.astype(np.float32) for name, array in data.items()}


def graph(inputs, outputs, *nodes):
    return Network(
        tuple(Input(*each) for each in inputs.items()),
        tuple(Node.of(*each) for each in nodes),
        tuple(Output(*each) for each in outputs.items()),
    )


def combined(layer, shape=(3,), mix=WIDEN, count=2):
    branches = [(f"b{index}", mix, "input") for index in range(count)]
    return graph(
        {"input": shape},
        {"output": "end"},
        *branches,
        ("join", layer, *(each[0] for each in branches)),
        ("end", TANH, "join"),
    )


def activated(*settings, **more):
    return chain((3,), Dense(3, 6), layers.ScaleShift(3.0), Activation(*settings, **more), Dense(6, 2))


def attending(heads, head_size, width, **more):
    return chain(STEPS, WIDEN, layers.SelfAttention(4, heads, head_size, width, bias=False, **more), Dense(width, 2))


def backbone(last):
    """Vertices without parameters lie between and behind the layers that are to be frozen."""
    return graph(
        {"input": IMAGE},
        {"output": "head"},
        ("stem", MIX, "input"),
        ("pool", Pool("max", window((2, 2), (2, 2), NO_PADS)), "stem"),
        ("bn", STILL, "pool"),
        ("add", layers.Elementwise("add"), "bn", "pool"),
        ("tanh", TANH, "add"),
        ("flat", Flatten(), "tanh"),
        ("block", Dense(36, 4), "flat"),
        ("last", last, "block"),
        ("head", Dense(4, 3), "last"),
    )


def restarted(checkpoint):
    """The last layer's state begins afresh, as after its replacement."""
    steps = {name: count for name, count in checkpoint.optimizer.steps.items() if not name.startswith("l4")}
    optimizer = Optimizer(checkpoint.optimizer.groups, steps)
    return replace(checkpoint, optimizer=optimizer, slots={name: checkpoint.slots[name] for name in steps})


def by_bias(checkpoint):
    (group,), steps = checkpoint.optimizer.groups, checkpoint.optimizer.steps
    weights, biases = (tuple(name for name in group.parameters if name.endswith(end)) for end in ("weight", "bias"))
    groups = (
        Group(weights, group.rule, group.schedule, Regularization(l2=0.1)),
        Group(biases, group.rule, schedules.Constant(0.1)),
    )
    return replace(checkpoint, optimizer=Optimizer(groups, steps))


RESIDUAL = graph(
    {"input": IMAGE}, {"output": "head"}, ("stem", MIX, "input"), ("relu", RELU, "stem"),
    ("block", Conv(4, 4, window((3, 3), (1, 1), ((1, 1), (1, 1))), bias=False), "relu"),
    ("bn", BatchNorm(4, unbiased=False), "block"), ("add", layers.Elementwise("add"), "bn", "relu"),
    ("pool", GlobalPool("average", keep_dims=True), "add"), ("flat", Flatten(), "pool"), ("head", Dense(4, 3), "flat"),
)  # fmt: skip
STILL = BatchNorm(4, frozen_statistics=True)
TWO_ENDS = graph(
    {"a": (3,), "b": (2,)}, {"kind": "classes", "size": "size"}, ("both", layers.Concat(), "a", "b"),
    ("trunk", Dense(5, 4), "both"), ("classes", Dense(4, 3), "trunk"), ("size", Dense(4, 2), "trunk"),
)  # fmt: skip
WEIGHTS, FIRST_LAYER = (0.5, 2.0, 1.25), ("l0.weight", "l0.bias")
EVERYTHING = tuple(MLP.tensor_specs())

NETWORKS = {
    "mlp": MLP,
    "cnn": CNN,
    "residual": RESIDUAL,
    "lstm": LSTM,
    "dense_without_bias": chain((3,), Dense(3, 4, bias=False), TANH, Dense(4, 2, bias=False)),
    "dense_on_steps": chain(STEPS, WIDEN, TANH, Dense(4, 2)),
    "dense_on_images": chain((2, 4, 3), WIDEN, TANH),
    "scalar_output": chain((3,), Dense(3, 1), Select(1, 0)),
    "unit_axes": chain((1, 1, 3), Flatten(), WIDEN, layers.Reshape((1, 1, 4))),
    "embedding": chain((), layers.Embedding(7, 3, bias=True), WIDEN, dtype="int64"),
    "embedding_of_steps": chain((4,), layers.Embedding(7, 3), Recurrent("lstm", 3, 2), dtype="int64"),
    "conv_dilated": chain(IMAGE, MIX, Conv(4, 3, window((3, 2), (2, 1), ((2, 2), (1, 1)), (1, 2)))),
    "conv_same": chain(IMAGE, MIX, Conv(4, 3, window((2, 3), (2, 2), "same"))),
    "conv_uneven": chain(IMAGE, MIX, Conv(4, 3, window((3, 2), (1, 1), ((2, 0), (0, 2))))),
    "conv_depthwise": chain(IMAGE, MIX, Conv(4, 8, window((3, 2), (1, 1), NO_PADS), groups=4)),
    "conv_grouped": chain(IMAGE, MIX, Conv(4, 6, window((3, 2), (1, 1), NO_PADS), groups=2)),
    "conv_channels_last": chain(
        (7, 6, 2), Permute((3, 1, 2)), MIX, Permute((2, 3, 1)), Flatten(), layers.ScaleShift(0.1), Dense(168, 2)
    ),
    "conv1d": chain((5, 8), MIX_LINE, TANH, Conv(4, 3, window((3,), (2,), ((1, 1),)))),
    "conv1d_causal": chain((5, 8), MIX_LINE, Conv(4, 3, window((3,), (1,), ((4, 0),), (2,)))),
    "conv1d_grouped": chain((5, 8), MIX_LINE, Conv(4, 6, window((2,), (1,), "same"), groups=2)),
    "conv3d": chain(VOLUME, MIX_VOLUME, Conv(3, 2, window((2, 3, 1), (1, 2, 1), ((0, 0), (1, 1), (0, 1)))), Flatten()),
    "transposed": chain(
        IMAGE, MIX, ConvTranspose(4, 3, window((3, 2), (2, 1), ((1, 1), (0, 1))), output_padding=(1, 0))
    ),
    "transposed_grouped": chain(IMAGE, MIX, ConvTranspose(4, 6, window((2, 3), (2, 2), NO_PADS), 2, False, (1, 0))),
    "transposed1d": chain((5, 4), MIX_LINE, ConvTranspose(4, 3, window((3,), (2,), ((1, 1),)))),
    "transposed3d": chain(
        VOLUME, MIX_VOLUME, ConvTranspose(3, 2, window((2, 3, 1), (1, 1, 2), ((0, 0),) * 3)), GlobalPool("average")
    ),
    "pool_padded": chain(IMAGE, MIX, Pool("max", window((3, 2), (2, 2), ((1, 1), (1, 1))))),
    "pool_ceiling": chain((2, 8, 7), MIX, RELU, Pool("max", window((3, 3), (2, 2), ((0, 1), (0, 0))))),
    "pool_average": chain(IMAGE, MIX, Pool("average", window((3, 2), (2, 1), "same"))),
    "pool_counting": chain(IMAGE, MIX, Pool("average", window((3, 2), (2, 1), ((1, 1), (1, 0))), count_padding=True)),
    "pool_pnorm": chain(IMAGE, MIX, Pool("pnorm", window((3, 2), (2, 1), NO_PADS))),
    "pool1d": chain(
        (5, 8), MIX_LINE, Pool("max", window((3,), (2,), ((1, 1),))), Pool("average", window((2,), (1,), ((0, 0),)))
    ),
    "pool3d": chain(VOLUME, MIX_VOLUME, Pool("max", window((2, 3, 1), (1, 2, 1), ((0, 0),) * 3)), Flatten()),
    **{
        f"global_{kind}": chain(IMAGE, MIX, GlobalPool(kind), layers.ScaleShift(0.1))
        for kind in ("max", "sum", "pnorm")
    },
    **{
        f"pool3d_{counts}": chain(VOLUME, MIX_VOLUME, Pool("average", window((2, 3, 1), (1, 2, 1), "same"), counts))
        for counts in (False, True)
    },
    "pool1d_padded": chain((5, 8), MIX_LINE, Pool("average", window((3,), (2,), ((1, 1),)))),
    "pool1d_counting": chain((5, 8), MIX_LINE, Pool("average", window((3,), (2,), "same"), True)),
    "global_over_time": chain(STEPS, WIDEN, Permute((2, 1)), GlobalPool("average")),
    "resize": chain(
        IMAGE, MIX, layers.Crop(((1, 2), (0, 1))), layers.Upsample((2, 3)), layers.ZeroPad(((1, 0), (2, 3)))
    ),
    "resize1d": chain((5, 8), MIX_LINE, layers.Crop(((1, 2),)), layers.Upsample((2,)), layers.ZeroPad(((0, 3),))),
    "resize3d": chain(
        VOLUME,
        MIX_VOLUME,
        layers.Crop(((1, 0), (0, 2), (0, 1))),
        layers.Upsample((1, 2, 3)),
        layers.ZeroPad(((0, 1), (2, 0), (1, 1))),
        Flatten(),
    ),
    "space_to_depth": chain((2, 4, 6), MIX, layers.SpaceToDepth(2)),
    "space_to_depth_by_cell": chain((2, 4, 6), MIX, layers.SpaceToDepth(2, cells_first=True)),
    "batch_norm_vector": chain((3,), Dense(3, 4, bias=False), BatchNorm(4, 1e-2, 0.3, unbiased=False, affine=False)),
    "batch_norm_steps": chain(STEPS, Dense(3, 4, bias=False), BatchNorm(4, axis=-1, unbiased=False)),
    "batch_norm_volume": chain(VOLUME, MIX_VOLUME, TANH, BatchNorm(3, unbiased=False), Flatten()),
    "l2_normalize": chain((3,), WIDEN, layers.L2Normalize()),
    "prelu": chain((3,), WIDEN, layers.PRelu(4)),
    "prelu_single": chain((3,), WIDEN, layers.PRelu(1)),
    "prelu_channels": chain(IMAGE, MIX, layers.PRelu(4)),
    "softmax_inside": chain(STEPS, WIDEN, Softmax(), Dense(4, 2)),
    "lstm_stacked": chain(STEPS, Recurrent("lstm", 3, 4, 2, True), Select(1, -1)),
    "lstm_peepholes": chain(STEPS, WIDEN, Recurrent("lstm", 4, 2, biases=1, peepholes=True)),
    "lstm_features_first": chain((3, 5), Permute((2, 1)), Recurrent("lstm", 3, 4, biases=0), Permute((2, 1))),
    "rnn": chain(STEPS, Recurrent("rnn", 3, 4, activation="relu"), Dense(4, 2), Select(1, -1)),
    "first_step": chain(STEPS, Recurrent("rnn", 3, 4, bidirectional=True), Select(1, 0)),
    "flattened_steps": chain(STEPS, Recurrent("lstm", 3, 4), Flatten(), Dense(20, 2)),
    "layer_norm": chain((3,), WIDEN, layers.LayerNorm((4,), 0.01), Dense(4, 2)),
    "layer_norm_steps": chain(STEPS, WIDEN, layers.LayerNorm((4,), bias=False), Dense(4, 2)),
    "layer_norm_plain": chain((3,), WIDEN, layers.LayerNorm((4,), affine=False)),
    "layer_norm_own": chain((3,), Dense(3, 4, bias=False), layers.LayerNorm((4,), 0.0), TANH),
    "slices": chain(STEPS, WIDEN, layers.Slice(-1, 1), layers.Slice(1, -4, -1)),
    "scale_shift": chain((3,), WIDEN, layers.ScaleShift(-0.5, 2.0)),
    **{kind: combined(layers.Elementwise(kind), count=3) for kind in ("add", "subtract", "multiply", "average", "max")},
    "concat_images": combined(layers.Concat(), IMAGE, MIX),
    "concat_volumes": combined(layers.Concat(), VOLUME, MIX_VOLUME),
    "concat_steps": combined(layers.Concat(-1), STEPS),
    "concat_widths": combined(layers.Concat(3), IMAGE, MIX),
    "square": graph(
        {"input": (3,)}, {"output": "b"}, ("a", WIDEN, "input"), ("b", layers.Elementwise("multiply"), "a", "a")
    ),
    "shared_input": graph(
        {"input": (4,)},
        {"output": "c"},
        ("a", TANH, "input"),
        ("b", Dense(4, 4), "input"),
        ("c", layers.Elementwise("add"), "a", "b"),
    ),
    "stop_gradient": chain((3,), WIDEN, layers.StopGradient(), Dense(4, 2)),
    **{
        kind: activated(kind)
        for kind in (
            "relu",
            "selu",
            "sigmoid",
            "softplus",
            "softsign",
            "swish",
            "mish",
            "gelu_tanh",
            "gelu_sigmoid",
            "mish_log2",
            "hard_swish",
            "rational_tanh",
            "rectified_tanh",
        )
    },
    "cube": chain((3,), WIDEN, TANH, Activation("cube")),
    "elu": activated("elu", 1.0),
    "leaky_relu": activated("leaky_relu", 0.2, unit_slope_at_kinks=True),
    "clip": activated("clip", -0.5, 2.0, unit_slope_at_kinks=True),
    "clip_from_zero": activated("clip", 0.0, 1.5),
    "hard_sigmoid": activated("hard_sigmoid", 1 / 6, 0.5, unit_slope_at_kinks=True),
    "scaled_swish": activated("scaled_swish", 0.7),
    "threshold": activated("threshold", 0.3, -0.5),
}

RULES = {
    "sgd": rules.Sgd(),
    "velocity": rules.Momentum(0.8, nesterov=True, buffer="velocity"),
    "update": rules.Momentum(0.8, nesterov=True, buffer="update"),
    "adam": RAW_ADAM,
    "amsgrad": rules.AmsGrad(0.8, 0.5, 1e-3, "raw"),
    "adamax": rules.AdaMax(0.8, 0.9, 1e-32, "maximum"),
    "nadam": rules.Nadam(0.8, 0.9, 1e-3, "plain"),
    "adagrad": rules.AdaGrad(1e-2, initial=0.1, rate_decay=0.1),
    "adagrad_inside": rules.AdaGrad(1e-2, epsilon_inside_root=True),
    "rmsprop": rules.RmsProp(0.8, 1e-2),
}
SCHEDULES = {
    "piecewise": schedules.Piecewise((0, 5), (0.1, 0.02)),
    "by_epoch": schedules.Exponential(0.1, 0.5, unit="epoch"),
    "exponential": schedules.Exponential(0.1, 0.5, 3.0),
    "staircase": schedules.Exponential(0.1, 0.5, 2.0, staircase=True),
    "inverse": schedules.Inverse(0.1, 0.3, 0.7),
    "polynomial": schedules.Polynomial(0.1, 0.01, 7, 2.0),
    "warm_cosine": schedules.WarmUp(0.0, 0.1, 5, schedules.Cosine(0.1, 0.01, 20)),
}
LOSSES = {
    "logits": LOGITS,
    "summed": Loss("output", "squared_error", "nothing", 0.1),
    "halved": Loss("output", "squared_error", "elements", 0.5),
    "absolute": Loss("output", "absolute_error", "elements"),
    "class_weights": Loss("output", "cross_entropy", "rows", weights=WEIGHTS),
    "hinge": Loss("output", "hinge", "rows"),
    "squared_hinge": Loss("output", "squared_hinge", "elements"),
    "cosine": Loss("output", "cosine", "rows", margin=0.0),
}

# Drawn networks that DL4J holds with no finding.
RANDOM_SEEDS = (14, 26, 33, 35, 42, 66, 83, 93, 107)

CASES = {
    **{name: Case(network) for name, network in NETWORKS.items()},
    **{f"rule_{name}": Case(MLP, rule=rule, gradient_scale=0.5) for name, rule in RULES.items()},
    **{f"schedule_{name}": Case(MLP, rule=RAW_ADAM, schedule=each) for name, each in SCHEDULES.items()},
    **{f"loss_{name}": Case(MLP, loss) for name, loss in LOSSES.items()},
    "rate_of_zero": Case(
        MLP, rule=rules.Adam(epsilon=0.05, epsilon_added_to="raw"), schedule=schedules.Piecewise((0, 5), (0.1, 0.0))
    ),
    **{f"random_{seed}": Case(network_of(seed), schedule=schedules.Constant(0.01)) for seed in RANDOM_SEEDS},
    "rule_adadelta": Case(MLP, rule=rules.AdaDelta(0.8, 1e-3), schedule=schedules.Constant(1.0)),
    "rule_pytorch_adam": Case(MLP, rule=rules.Adam(), schedule=schedules.Constant(0.01), drifts="epsilon"),
    "rule_plain_momentum": Case(
        MLP, rule=rules.Momentum(0.5), schedule=schedules.Constant(0.01), drifts="plain momentum"
    ),
    "rule_pytorch_nadam": Case(MLP, rule=rules.Nadam(), schedule=schedules.Constant(0.002), drifts="Nadam"),
    "loss_binary": Case(MLP, Loss("output", "binary_cross_entropy", "elements"), remarks="logit beyond"),
    "loss_log_softmax": Case(
        chain((3,), WIDEN, Softmax(log=True)), Loss("output", "cross_entropy", "labels", output_is="log_probabilities")
    ),
    "loss_on_steps": Case(
        chain(STEPS, Recurrent("lstm", 3, 4), Dense(4, 2)), Loss("output", "cross_entropy", "labels", class_axis=-1)
    ),
    "loss_on_images": Case(chain(IMAGE, MIX), LOGITS),
    "two_ends": Case(
        TWO_ENDS, Objective((Loss("kind", "cross_entropy", "labels"), Loss("size", "squared_error", "elements", 0.3)))
    ),
    "cnn_adam": Case(CNN, LOGITS, RAW_ADAM),
    "residual_adam": Case(RESIDUAL, LOGITS, RAW_ADAM),
    "unbiased_batch_norm": Case(chain(IMAGE, MIX, TANH, BatchNorm(4, counts_batches=True)), remarks="biased"),
    "two_biases_adamw": Case(LSTM, rule=RAW_ADAM, regularization=Regularization(decay=0.3)),
    "two_biases_l2": Case(LSTM, regularization=Regularization(l2=0.3)),
    "one_of_two_biases": Case(LSTM, rule=RAW_ADAM, frozen=("l0.bias_hh",)),
    "regularized": Case(
        MLP, regularization=Regularization(0.02, 0.1, 0.01, decay_follows_rate=False), gradient_scale=2.0
    ),
    "by_bias": Case(MLP, rule=RAW_ADAM, edit=by_bias),
    "restarted_layer": Case(MLP, rule=RAW_ADAM, regularization=Regularization(decay=0.3), edit=restarted),
    "clip_value": Case(MLP, clipping=(ClipValue(EVERYTHING, -0.05, 0.05),), gradient_scale=2.0),
    "clip_layer": Case(MLP, clipping=(ClipNorm(FIRST_LAYER, 0.05),)),
    "clip_each": Case(MLP, clipping=tuple(ClipNorm((name,), 0.05) for name in EVERYTHING)),
    "renormalize": Case(MLP, clipping=(Renormalize(FIRST_LAYER),)),
    "frozen_first": Case(MLP, rule=RAW_ADAM, frozen=("l0",)),
    "frozen_middle": Case(MLP, rule=RAW_ADAM, regularization=Regularization(decay=0.3), frozen=("l2",)),
    "frozen_last": Case(MLP, rule=RAW_ADAM, frozen=("l4",)),
    "frozen_bias": Case(MLP, rule=RAW_ADAM, frozen=("l0.bias", "l2.weight")),
    "frozen_backbone": Case(RESIDUAL, LOGITS, RAW_ADAM, frozen=("stem", "block", "bn")),
    "frozen_statistics": Case(chain(IMAGE, MIX, STILL, RELU, GlobalPool("max"), Dense(4, 2)), frozen=("l0", "l1")),
    "response_norm": Case(chain(IMAGE, layers.LocalResponseNorm(3, 0.3, 0.6, 2.0), MIX)),
    "attention": Case(attending(2, 3, 6), frozen=("l2",), remarks="doubles"),
    "attention_packed": Case(attending(2, 2, 4, packed=True), frozen=("l0", "l1")),
    "frozen_graph": Case(backbone(RELU), LOGITS, RAW_ADAM, frozen=("stem", "block", "bn")),
    "stopped_branch": Case(backbone(layers.StopGradient()), LOGITS, frozen=("bn",)),
    "frozen_lstm": Case(LSTM, frozen=("l0",)),
}
