"""What the names given to --loss and --optimizer mean. Each framework has its own formula for the same name."""

from collections.abc import Mapping
from dataclasses import dataclass

from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import (
    AdaDelta,
    AdaGrad,
    Adam,
    AdaMax,
    AmsGrad,
    Group,
    Momentum,
    Nadam,
    Regularization,
    RmsProp,
    Rule,
    Sgd,
)
from crossckpt.core.schedules import Constant


@dataclass(frozen=True)
class Conventions:
    """Templates: a loss without its output, and a group without its parameters."""

    losses: Mapping[str, Loss]
    optimizers: Mapping[str, Group]
    skips_short_batch: bool = False


def group_template(rule: Rule, rate: float, decay: float = 0.0) -> Group:
    return Group((), rule, Constant(rate), Regularization(decay=decay))


PYTORCH_CONVENTIONS = Conventions(
    losses={
        "mse": Loss("", "squared_error", "elements"),
        "mae": Loss("", "absolute_error", "elements"),
        "l1": Loss("", "absolute_error", "elements"),
        "cross-entropy": Loss("", "cross_entropy", "labels"),
        "nll": Loss("", "cross_entropy", "labels", output_is="log_probabilities"),
        "binary-cross-entropy": Loss("", "binary_cross_entropy", "elements"),
        "kl-divergence": Loss("", "kl_divergence", "rows", output_is="log_probabilities"),
        "cosine": Loss("", "cosine", "labels"),
    },
    optimizers={
        "sgd": group_template(Sgd(), 1e-3),
        "momentum": group_template(Momentum(0.9), 1e-3),
        "nesterov": group_template(Momentum(0.9, nesterov=True), 1e-3),
        "adam": group_template(Adam(), 1e-3),
        "adamw": group_template(Adam(), 1e-3, decay=1e-2),
        "amsgrad": group_template(AmsGrad(), 1e-3),
        "adamax": group_template(AdaMax(), 2e-3),
        "nadam": group_template(Nadam(), 2e-3),
        "adagrad": group_template(AdaGrad(), 1e-2),
        "adadelta": group_template(AdaDelta(), 1.0),
        "rmsprop": group_template(RmsProp(), 1e-2),
    },
)
