"""Runs from no framework in particular, one for each thing that the DL4J writer has to express."""

from dataclasses import dataclass, field, replace

import numpy as np

from crossckpt.core import layers, schedules
from crossckpt.core import optimizer as rules
from crossckpt.core.layers import (
    BatchNorm,
    Dense,
    GlobalPool,
    Recurrent,
    Softmax,
)  # fmt: skip
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import ClipNorm, ClipValue, Group, Optimizer, Regularization, Renormalize
from tests.builders import chain, checkpoint_of
from tests.formats.dl4j.writing.networks import (
    CNN,
    IMAGE,
    LSTM,
    MIX,
    MLP,
    NETWORKS,
    RELU,
    RESIDUAL,
    STEPS,
    STILL,
    TANH,
    TWO_ENDS,
    WIDEN,
    attending,
    backbone,
)
from tests.matrix.drawing import network_of

ROWS, BATCH = 24, 4
NESTEROV, RAW_ADAM = rules.Momentum(0.8, nesterov=True), rules.Adam(0.8, 0.9, 1e-3, "raw")
MSE, LOGITS = Loss("output", "squared_error", "elements"), Loss("output", "cross_entropy", "labels")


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


WEIGHTS, FIRST_LAYER = (0.5, 2.0, 1.25), ("l0.weight", "l0.bias")
EVERYTHING = tuple(MLP.tensor_specs())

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
