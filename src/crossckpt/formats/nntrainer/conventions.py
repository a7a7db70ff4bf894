"""What --loss and --optimizer mean for a run from nntrainer."""

from crossckpt.core.conventions import Conventions, group_template
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam, Sgd

CONVENTIONS = Conventions(
    losses={
        "mse": Loss("", "squared_error", "elements"),
        "cross-entropy": Loss("", "cross_entropy", "rows", class_axis=-1, labels_sum_to_one=True),
        "binary-cross-entropy": Loss("", "binary_cross_entropy", "elements"),
    },
    optimizers={
        "sgd": group_template(Sgd(), 1e-4),
        "adam": group_template(Adam(epsilon=1e-7, epsilon_added_to="raw"), 1e-3),
    },
    skips_short_batch=True,
)
