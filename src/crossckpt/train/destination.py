"""Where a run is saved. Steps that were taken are not given up lightly."""

import contextlib
from pathlib import Path

from crossckpt.core.errors import CrossckptError
from crossckpt.saving import SaveResult, plan_save
from crossckpt.train.trainer import Trainer


class Destination:
    def __init__(self, trainer: Trainer, path: Path, target_format: str | None, force: bool) -> None:
        """Raises for a destination that would be refused, before it has cost any training."""
        if trainer.rank == 0:
            plan_save(trainer.checkpoint, path, target_format)[1].output.check(force=force)
        self._trainer, self._path, self._target_format, self._force = trainer, path, target_format, force
        self._saved: tuple[int, SaveResult] | None = None

    def save(self) -> SaveResult:
        """Write the present state, unless it is there already."""
        if self._saved is None or self._saved[0] != self._trainer.iteration:
            force = self._force or self._saved is not None
            result = self._trainer.save(self._path, target_format=self._target_format, force=force)
            self._saved = self._trainer.iteration, result
        return self._saved[1]

    def rescue(self) -> str:
        """After a failure, keep the last good state here or else in a bundle beside it. Says what became of it."""
        iteration = self._trainer.iteration
        if self._trainer.rank:
            return "Only rank 0 saves."
        with contextlib.suppress(CrossckptError):
            self.save()
            return f"{self._path} holds the last good state, at iteration {iteration}."
        spare = self._path.parent / f"{self._path.name[:64]}.rescued-{iteration}.crossckpt"
        with contextlib.suppress(CrossckptError):
            self._trainer.save(spare)
            return f"{spare} holds the last good state."
        return f"The state at iteration {iteration} could not be saved."
