"""What crossckpt's own Trainer adds to a run: regularizers, a moving average, and the choice of the best weights.

Only a bundle stores this. The formulas are in docs/regularizers.md.
"""

from typing import Annotated, Literal

import msgspec

from crossckpt.core.record import Count, Record, Size

NonNegative = Annotated[float, msgspec.Meta(ge=0)]


class Warmup(Record, frozen=True):
    """With t the epochs or batches done since the regularizer was added, and s = (t + 1) / length, its multiplier is
    scaled by min(1, s) ("linear") or by 2 / (1 + exp(-10 s)) - 1 ("sigmoid").
    """

    length: Size
    unit: Literal["epoch", "batch"] = "epoch"
    shape: Literal["linear", "sigmoid"] = "linear"


class BaseRegularizer(Record, frozen=True, kw_only=True, tag_field="type"):
    """Adds multiplier * term to the task loss.

    name: what the term is reported as; the type by default.
    scale_by_ratio: the multiplier is divided by the term's ratio to the task loss, as probed before its first step.
    """

    multiplier: float = 0.1
    warmup: Warmup | None = None
    scale_by_ratio: bool = False
    name: str = ""

    @property
    def title(self) -> str:
        return self.name or str(self.__struct_config__.tag)


class Coral(BaseRegularizer, frozen=True, tag="coral"):
    """The mean over pairs of domains of |C_a - C_b|^2 / (4 d^2), for the covariances of a layer's d features."""

    layer: str | None = None


class Mmd(BaseRegularizer, frozen=True, tag="mmd"):
    """The sum over pairs of domains of the maximum mean discrepancy of a layer's features, with 7 Gaussian kernels."""

    layer: str | None = None


class CausalIrl(BaseRegularizer, frozen=True, tag="causalirl"):
    """The maximum mean discrepancy between the two parts of the batch, split at a random row."""

    layer: str | None = None
    multiplier: float = 1.0


class Irm(BaseRegularizer, frozen=True, tag="irm"):
    """For each domain, the product over its even and odd rows of the cross entropy's slope in the logits' scale."""

    output: str | None = None


class Miro(BaseRegularizer, frozen=True, tag="miro"):
    """0.5 * the sum over layers of mean((h - h_start)^2 / v + log v), with a learned variance v for each channel."""

    layers: tuple[str, ...] = ()


class Dial(BaseRegularizer, frozen=True, tag="dial"):
    """The cross entropy on adversarial inputs, found within `radius` of the real ones and within [low, high]."""

    steps: Count = 3
    step_size: NonNegative = 0.003
    radius: NonNegative = 0.031
    noise: NonNegative = 0.001
    low: float | None = 0.0
    high: float | None = 1.0
    output: str | None = None


class Distance(BaseRegularizer, frozen=True, tag="distance"):
    """The sum of (w - w_start)^2 over the named parameters, or else over all that train."""

    parameters: tuple[str, ...] = ()


class UserTerms(BaseRegularizer, frozen=True, kw_only=True, tag="user"):
    """The settings of a user's own regularizer. Its code is never stored, so the user passes it again to resume.

    multipliers: for single terms, in place of `multiplier`.
    """

    layers: tuple[str, ...] = ()
    multipliers: dict[str, float] = msgspec.field(default_factory=dict)


BuiltIn = Coral | Mmd | CausalIrl | Irm | Miro | Dial | Distance
Regularizer = BuiltIn | UserTerms


class MovingAverage(Record, frozen=True):
    """Of weights and buffers: their plain mean over the ends of epochs, or with `decay` an exponential one over steps.

    overwrite: at the end of each epoch the average replaces the live weights.
    """

    decay: Annotated[float, msgspec.Meta(ge=0, lt=1)] | None = None
    overwrite: bool = False


Monitor = Literal["accuracy", "loss", "training_loss"]


class Recipe(Record, frozen=True, kw_only=True):
    """ratio_batches: how many batches the terms' ratios to the task loss are probed on.

    monitor: what decides the best epoch. By default the validation accuracy, or where there is none the loss.
    patience: stop after this many epochs in a row without a new best, but not before `min_epochs` were judged.
    """

    regularizers: tuple[Regularizer, ...] = ()
    ratio_batches: Size = 1
    average: MovingAverage | None = None
    keep_best: bool = False
    monitor: Monitor | None = None
    patience: Size | None = None
    min_epochs: Count = 0

    def __post_init__(self) -> None:
        titles = [each.title for each in self.regularizers]
        if repeated := [title for title in titles if titles.count(title) > 1]:
            raise ValueError(f"two regularizers are called {repeated[0]!r}; give one another `name`")


class TermProgress(Record, frozen=True):
    """One regularizer's steps and epochs so far, and its terms' ratios to the task loss once they are probed.

    learned_steps: the optimizer's step count for the parameters that the regularizer has of its own.
    """

    steps: Count = 0
    epochs: Count = 0
    learned_steps: Count = 0
    ratios: dict[str, float] | None = None


class Best(Record, frozen=True):
    """The best epoch so far. `data` is the fingerprint of what it was judged on."""

    monitor: Monitor
    score: float
    epoch: Count
    iteration: Count
    data: str = ""


class Progress(Record, frozen=True, kw_only=True):
    """How far a recipe has come.

    averaged: how many sets of weights are in the moving average.
    judged, stale: the epochs that were judged, and those among them since the best.
    epoch_loss, epoch_steps: the sum and count of this epoch's losses, where the training loss is monitored.
    """

    regularizers: dict[str, TermProgress] = msgspec.field(default_factory=dict)
    averaged: Count = 0
    best: Best | None = None
    judged: Count = 0
    stale: Count = 0
    epoch_loss: float = 0.0
    epoch_steps: Count = 0
