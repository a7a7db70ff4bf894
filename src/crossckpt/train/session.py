"""The whole state of a run between two steps. Loading a checkpoint replaces it as one."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint, Run
from crossckpt.core.errors import DivergedError
from crossckpt.core.findings import Finding
from crossckpt.core.tensor import Tensor
from crossckpt.engine import Batch, Device
from crossckpt.train.dataset import Fitter
from crossckpt.train.draws import seed_of_part
from crossckpt.train.evaluation import Evaluation, HeldOut, evaluate
from crossckpt.train.feeds import Block, Work
from crossckpt.train.ranks import Ranks
from crossckpt.train.recipes import Functions
from crossckpt.train.segments import Cutter
from crossckpt.train.selection import Average, Epoch, Judge
from crossckpt.train.stepper import Stepper


class Session:
    def __init__(self, start: Checkpoint, device: Device, ranks: Ranks, functions: Functions) -> None:
        from crossckpt.graph.inference import precision_findings  # Imports onnx.

        assert start.network and start.objective
        self.start, self.functions, self._ranks = start, functions, ranks
        self.iteration, self.epoch = start.iteration, start.epoch
        self.findings: dict[Finding, None] = dict.fromkeys([*start.findings, *precision_findings(start, "training")])
        self.fitter = Fitter(start, self.report)
        self.cutter = Cutter(start.network, start.objective) if start.objective.segment_length else None
        self.stepper = Stepper(start, device, ranks, functions)
        engine, recipe = self.stepper.engine, start.recipe
        self._average = Average(start, engine) if recipe.average else None
        self._judge = Judge(start, engine, ranks) if recipe.keep_best or recipe.patience else None
        if start.kept:
            self._report_unused()
        self._classifies = any(each.classifies for each in self.stepper.outputs)

    @property
    def needs_probe(self) -> bool:
        return bool(self.stepper.regularizers and self.stepper.regularizers.need_probe)

    @property
    def best_epoch(self) -> int | None:
        best = self._judge.progress.best if self._judge else None
        return best.epoch if best else None

    def report(self, findings: Iterable[Finding]) -> None:
        self.findings |= dict.fromkeys(findings)

    def snapshot(self, run: Run, *, copies: bool = True) -> Checkpoint:
        """Without `copies`, it is good only until the next step."""
        present = self.stepper.snapshot(copies=copies)
        kept, progress = dict(present.kept), present.progress
        if self._average and self._average.count:
            kept |= {
                f"average/{name}": Tensor.of(value.copy() if copies else value)
                for name, value in self._average.values.items()
            }
            progress = replace(progress, averaged=self._average.count)
        if self._judge:
            kept |= {f"best/{name}": tensor for name, tensor in self._judge.weights.items()}
            progress = self._judge.stored(progress)
        present = dataclasses.replace(present, kept=kept, progress=progress, findings=tuple(self.findings))
        run = self.fitter.remembered_in(run)
        return dataclasses.replace(present, run=run, iteration=self.iteration, epoch=self.epoch)

    def require_judgeable(self, validation: HeldOut | None) -> None:
        if self._judge:
            self._judge.monitor(validation, self._classifies)

    def probe(self, batches: list[Batch], run: Run) -> None:
        assert self.stepper.regularizers
        draw = seed_of_part(run.seed or 0, self._ranks.rank), self.iteration
        self.stepper.engine.carried = ()
        try:
            self.stepper.regularizers.probe(batches, draw, self.epoch, self._ranks)
        except DivergedError as error:
            raise self._stopped_by(error) from None

    def take(self, work: Work, run: Run) -> float:
        try:
            loss = self.stepper.take(work, run, self.iteration, self.epoch)
        except DivergedError as error:
            raise self._stopped_by(error) from None
        return self._counted(loss)

    def take_block(self, block: Block, run: Run) -> Iterator[float]:
        return map(self._counted, self.stepper.take_block(block, run, self.iteration, self.epoch))

    def end_epoch(self, validation: HeldOut | None) -> Epoch | None:
        """None if there is nothing to report."""
        self.epoch += 1
        if self.stepper.regularizers:
            self.stepper.regularizers.advance(epochs=1)
        if self._average:
            self._average.after_epoch()
        if validation is None and self._judge is None:
            return None
        with self._evaluated_weights():
            evaluation = evaluate(self.stepper.engine, self.stepper.outputs, validation) if validation else None
            if self._judge is None:
                return Epoch(self.epoch, evaluation, is_best=False, stops=False)
            monitor, data = (
                self._judge.monitor(validation, self._classifies),
                validation.fingerprint if validation else "",
            )
            epoch, findings = self._judge.judge(monitor, evaluation, data, self.epoch, self.iteration)
        self.report(findings)
        return epoch

    def evaluate(self, data: HeldOut) -> Evaluation:
        with self._evaluated_weights():
            return evaluate(self.stepper.engine, self.stepper.outputs, data)

    def _counted(self, loss: float) -> float:
        self.iteration += 1
        if self._average:
            self._average.after_step()
        if self._judge:
            self._judge.after_step(loss)
        return loss

    def _report_unused(self) -> None:
        """An edit, a renaming or another recipe can leave kept tensors without a place."""
        used, before = self.snapshot(self.start.run).kept, self.start.kept
        lost = {key.split("/")[0] for key, each in before.items() if key not in used or used[key].shape != each.shape}
        detail = "they no longer fit the network or the recipe; any that it needs start from the present weights"
        self.report(Finding("dropped", f"kept {purpose} tensors", detail) for purpose in sorted(lost))

    def _evaluated_weights(self) -> contextlib.AbstractContextManager[None]:
        return self._average.in_place() if self._average else contextlib.nullcontext()

    def _stopped_by(self, error: DivergedError) -> DivergedError:
        return DivergedError(
            f"Training stopped in step {self.iteration + 1}, which changed nothing: {error}. "
            "Check the data for NaN, or lower --lr."
        )
