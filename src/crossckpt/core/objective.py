"""What training minimizes, and what the source prints as the loss."""

from typing import Literal

from crossckpt.core.record import Fraction, Record

LossKind = Literal["squared_error", "absolute_error", "cross_entropy", "binary_cross_entropy"]


class Loss(Record, frozen=True):
    """The loss on one network output: scale * (sum of the terms of all elements) / divisor.

    divide_by: "elements" of the output, "rows" of the batch, "labels" (elements over classes), or "nothing".
    output_is: what a cross entropy is given. Where the network ends in the matching softmax or sigmoid, the loss is
        computed from the values before it.
    class_axis: the axis of the classes, and of `weights`.
    weights: a factor for each class or output column. They leave the divisor alone.
    probability_floor: probabilities are held within [floor, 1 - floor] before the logarithm. With a final softmax that
        changes only the reported value; otherwise the held value also enters the gradient.
    labels_sum_to_one: the gradient after a softmax is taken as p - y, whatever the labels of a row sum to.
    """

    output: str
    kind: LossKind
    divide_by: Literal["elements", "rows", "labels", "nothing"]
    scale: float = 1.0
    output_is: Literal["logits", "probabilities", "log_probabilities"] = "logits"
    class_axis: int = 1
    weights: tuple[float, ...] | None = None
    probability_floor: Fraction = 0.0
    labels_sum_to_one: bool = False


class Penalty(Record, frozen=True):
    """A term that the source adds to the loss it prints: coefficient * measure(w) for each parameter.

    It has no gradient. `Regularization` moves the weights, since frameworks do not always apply what they print.
    """

    parameters: tuple[str, ...]
    measure: Literal["sum_abs", "sum_squares", "l2_norm"]
    coefficient: float


class Objective(Record, frozen=True):
    """The sum of the losses is minimized. The reported loss is that sum plus the penalties."""

    losses: tuple[Loss, ...]
    penalties: tuple[Penalty, ...] = ()

    def __post_init__(self) -> None:
        if not self.losses or len({loss.output for loss in self.losses}) != len(self.losses):
            raise ValueError("an objective needs a loss, and at most one for each output")
