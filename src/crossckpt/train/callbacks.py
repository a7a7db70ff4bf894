"""What a run tells its caller on the way."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from crossckpt.train.selection import Epoch

if TYPE_CHECKING:
    from crossckpt.train.trainer import Trainer


@dataclass(frozen=True)
class Step:
    """One finished step. The counters include it; `loss` is from before its update; `lr` is the first group's.

    remaining: None where an iterable hides how many steps there are.
    terms: with regularizers, the "task" loss and each term before its multiplier.
    ended: the epoch that this step finished.
    """

    iteration: int
    epoch: int
    loss: float
    lr: float
    remaining: int | None
    terms: dict[str, float] = field(default_factory=dict)
    ended: Epoch | None = None


class Callback:
    """Override what you need. In each method the trainer is between two steps, so it can save, stop and reset."""

    def before_run(self, trainer: "Trainer") -> None: ...

    def before_epoch(self, trainer: "Trainer") -> None:
        """Not called again for an epoch that is resumed part-way."""

    def before_batch(self, trainer: "Trainer") -> None: ...

    def after_batch(self, trainer: "Trainer", step: Step) -> None: ...

    def after_epoch(self, trainer: "Trainer", epoch: Epoch) -> None: ...

    def after_run(self, trainer: "Trainer") -> None:
        """Not called if the run fails."""
