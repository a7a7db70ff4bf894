"""What --loss and --optimizer mean for a DJL run: its own formulas and defaults, on its PyTorch engine."""

from crossckpt.core.conventions import Conventions, group_template
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam, Momentum, Sgd

_ADAM = Adam(epsilon_added_to="raw")
_ABSOLUTE = Loss("", "absolute_error", "elements")

CONVENTIONS = Conventions(
    losses={
        "l2": Loss("", "squared_error", "elements", 0.5),
        "mse": Loss("", "squared_error", "elements"),
        "l1": _ABSOLUTE,
        "mae": _ABSOLUTE,
        "cross-entropy": Loss("", "cross_entropy", "labels", class_axis=-1),
        "nll": Loss("", "cross_entropy", "labels", output_is="log_probabilities", class_axis=-1),
        "binary-cross-entropy": Loss("", "binary_cross_entropy", "elements"),
    },
    optimizers={
        "sgd": group_template(Sgd(), 1e-3),
        "momentum": group_template(Momentum(0.9, buffer="update"), 1e-3),
        "adam": group_template(_ADAM, 1e-3),
        "adamw": group_template(_ADAM, 1e-3, decay=1e-2),
    },
)
