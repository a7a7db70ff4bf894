"""What --loss and --optimizer mean for a DL4J run: DL4J's own formulas and defaults."""

from crossckpt.core.conventions import Conventions, group_template
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam, Momentum, Sgd

_CROSS_ENTROPY = Loss("", "cross_entropy", "rows", probability_floor=1e-10, labels_sum_to_one=True)

CONVENTIONS = Conventions(
    losses={
        "mse": Loss("", "squared_error", "elements"),
        "l2": Loss("", "squared_error", "rows"),
        "mae": Loss("", "absolute_error", "elements"),
        "l1": Loss("", "absolute_error", "rows"),
        "cross-entropy": _CROSS_ENTROPY,
        "nll": _CROSS_ENTROPY,
        "binary-cross-entropy": Loss("", "binary_cross_entropy", "rows", probability_floor=1e-5),
    },
    optimizers={
        "sgd": group_template(Sgd(), 1e-3),
        "momentum": group_template(Momentum(0.9, buffer="velocity"), 0.1),
        "nesterov": group_template(Momentum(0.9, nesterov=True, buffer="velocity"), 0.1),
        "adam": group_template(Adam(epsilon_added_to="raw"), 1e-3),
        "adamw": group_template(Adam(epsilon_added_to="raw"), 1e-3, decay=1e-2),
    },
)
