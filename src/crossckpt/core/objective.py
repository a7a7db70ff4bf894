"""What training minimizes, and what the source prints as the loss."""

from typing import Literal

from crossckpt.core.record import Fraction, Record, Size

LossKind = Literal[
    "squared_error",
    "absolute_error",
    "cross_entropy",
    "binary_cross_entropy",
    "hinge",
    "squared_hinge",
    "kl_divergence",
    "cosine",
]


class Loss(Record, frozen=True):
    """The loss on one network output: scale * (sum of the terms of all elements) / divisor.

    kind: "hinge" is max(0, margin - y * output), for labels of -1 and 1; "kl_divergence" is y * log(y / p); "cosine" is
        margin - the cosine between y and the output, once along each class axis.
    divide_by: "elements" of the output, "rows" of the batch, "labels" (elements over classes), "label_weights" (the sum
        of the labels' class weights, as in PyTorch), or "nothing". Only "rows" counts masked or ignored labels.
    output_is: what a cross entropy or KL is given. Where the network ends in the matching softmax or sigmoid, the loss
        is computed from the values before it.
    class_axis: the axis of the classes, and of `weights`.
    weights: a factor for each class or output column.
    probability_floor: probabilities are held within [floor, 1 - floor] before the logarithm. With a final softmax that
        changes only the reported value; otherwise the held value also enters the gradient. KL holds y and p at or above
        it, in the reported value alone.
    labels_sum_to_one: the gradient after a softmax is taken as p - y, whatever the labels of a row sum to.
    ignore_index: a class index that marks a label as absent.
    label_smoothing: this share of each label is spread evenly over the classes.
    predicts_next: each position of the labels' last axis is scored against the next one's class index, as in a causal
        language model.
    """

    output: str
    kind: LossKind
    divide_by: Literal["elements", "rows", "labels", "label_weights", "nothing"]
    scale: float = 1.0
    output_is: Literal["logits", "probabilities", "log_probabilities"] = "logits"
    class_axis: int = 1
    weights: tuple[float, ...] | None = None
    probability_floor: Fraction = 0.0
    labels_sum_to_one: bool = False
    margin: float = 1.0
    ignore_index: int | None = None
    label_smoothing: Fraction = 0.0
    predicts_next: bool = False


class Penalty(Record, frozen=True):
    """A term that the source adds to the loss it prints: coefficient * measure(w) for each parameter.

    It has no gradient. `Regularization` moves the weights, since frameworks do not always apply what they print.
    """

    parameters: tuple[str, ...]
    measure: Literal["sum_abs", "sum_squares", "l2_norm"]
    coefficient: float
    divided_by_rows: bool = False


class Objective(Record, frozen=True):
    """The sum of the losses is minimized. The reported loss is that sum plus the penalties.

    segment_length: truncated backpropagation through time. A batch is cut into pieces of this many time steps, each a
        step of its own, and the recurrent state passes from one to the next without a gradient.
    """

    losses: tuple[Loss, ...]
    penalties: tuple[Penalty, ...] = ()
    segment_length: Size | None = None

    def __post_init__(self) -> None:
        if not self.losses or len({loss.output for loss in self.losses}) != len(self.losses):
            raise ValueError("an objective needs a loss, and at most one for each output")
