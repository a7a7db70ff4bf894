"""The regularizers of a run: their multipliers, what their graphs are fed, and the terms of the user's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from crossckpt.core import recipe
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import DivergedError, MismatchError, UnsupportedError, UsageError
from crossckpt.core.tensor import Array
from crossckpt.engine import Batch, Engine
from crossckpt.graph import keys
from crossckpt.graph.regularizers import learned_key
from crossckpt.graph.regularizers.places import loss_of
from crossckpt.train import draws, pairs, user_terms
from crossckpt.train.adversary import adversarial_inputs
from crossckpt.train.columns import DOMAIN_KEY
from crossckpt.train.labels import Labels
from crossckpt.train.ranks import Ranks
from crossckpt.train.recipes import Functions


@dataclass
class _Prepared:
    """A batch with all that its graph is fed, and what the user's functions gave."""

    batch: dict[str, Array]
    terms: dict[str, float] = field(default_factory=dict)
    gradients: list[tuple[str, Array]] = field(default_factory=list)


class Regularizers:
    """`checkpoint` is the engine's. `progress` counts the steps and epochs since each regularizer was added."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine, outputs: Sequence[Labels], functions: Functions) -> None:
        assert checkpoint.network and checkpoint.objective
        self._start, self._network, self._objective = checkpoint, checkpoint.network, checkpoint.objective
        self._engine, self._functions, self._labels = engine, functions, {each.loss.output: each for each in outputs}
        self._records = checkpoint.recipe.regularizers
        self._own = [each for each in self._records if isinstance(each, recipe.UserTerms)]
        self._own_layers = tuple(dict.fromkeys(layer for each in self._own for layer in each.layers))
        self._weight_names = [name for name in checkpoint.tensors if not name.startswith(keys.kept(""))]
        stored = checkpoint.progress.regularizers
        self._progress = {each.title: stored.get(each.title, recipe.TermProgress()) for each in self._records}
        # Only a call tells which terms a user's function has.
        self.need_probe = bool(self._own) or any(each.ratios is None for each in self._progress.values())
        for record in self._records:
            if self._objective.segment_length and isinstance(record, recipe.Dial | recipe.Miro):
                raise UnsupportedError(f"Regularizer {record.title!r} does not combine with truncated BPTT.")

    @property
    def ratios(self) -> dict[str, float]:
        return {name: ratio for each in self._progress.values() for name, ratio in (each.ratios or {}).items()}

    def progress(self, snapshot: Checkpoint) -> dict[str, recipe.TermProgress]:
        assert snapshot.optimizer
        progress = dict(self._progress)
        for each in self._records:
            if isinstance(each, recipe.Miro):
                steps = snapshot.optimizer.steps.get(keys.kept(learned_key(each.title, each.layers[0])), 0)
                progress[each.title] = replace(progress[each.title], learned_steps=steps)
        return progress

    def advance(self, *, steps: int = 0, epochs: int = 0) -> None:
        for title, each in self._progress.items():
            self._progress[title] = replace(each, steps=each.steps + steps, epochs=each.epochs + epochs)

    def factors(self) -> dict[str, float]:
        """What each term is multiplied by in the coming step."""
        factors = {}
        for record in self._records:
            progress, multipliers = self._progress[record.title], getattr(record, "multipliers", {})
            for name, ratio in (progress.ratios or {}).items():
                factor = multipliers.get(name.removeprefix(f"{record.title}."), record.multiplier)
                factors[name] = factor * _warmth(record.warmup, progress) / (abs(ratio) if record.scale_by_ratio else 1)
        return factors

    def probe(self, batches: Sequence[Batch], draw: tuple[int, int], epoch: int, ranks: Ranks) -> None:
        """Finds each term's ratio to the task loss, unless the run has it already. Changes nothing else."""
        task, sums = 0.0, dict[str, float]()
        for batch in batches:
            prepared = self._prepared(batch, draw, epoch, {})
            readings = self._engine.read(prepared.batch, (), draw, with_terms=True)
            task += sum(
                float(readings[keys.loss(output)]) for output, each in self._labels.items() if each.divisor(batch)
            )
            for name, value in (prepared.terms | self._built_in(readings)).items():
                sums[name] = sums.get(name, 0.0) + value
        ranks.require_same({"terms": list(sums)})
        task, *totals = ranks.add_up(np.array([task, *sums.values()])).tolist()
        if not math.isfinite(task + sum(totals)):
            raise DivergedError(f"the task loss is {task}, and the terms are {dict(zip(sums, totals, strict=True))}")
        found = {name: total / task if task else 0.0 for name, total in zip(sums, totals, strict=True)}
        progress = {each.title: self._with_ratios(each, found) for each in self._records}
        self._progress, self.need_probe = progress, False

    def prepare(self, batch: Batch) -> None:
        """Builds the step's graph for this shape, if that needs no call to a user's function."""
        if not self._own and not any(isinstance(each, recipe.Dial) for each in self._records):
            self._engine.prepare(self._prepared(batch, (0, 0), 0, {}).batch)

    def compute_gradients(
        self, batch: Batch, draw: tuple[int, int], epoch: int, weight: float
    ) -> tuple[float, dict[str, float]]:
        """The task loss and each term. In the gradients, the terms count `weight` times their factors."""
        factors = {name: factor * weight for name, factor in self.factors().items()}
        prepared = self._prepared(batch, draw, epoch, factors)
        if new := prepared.terms.keys() - factors.keys():
            raise UsageError(f"Term {min(new)!r} was not there in the first step. Return a zero until it is needed.")
        loss = self._engine.compute_gradients(prepared.batch, *draw)
        for name, addition in prepared.gradients:
            if (gradient := self._engine.gradient_of(name)) is not None:
                gradient += addition
            elif name in self._start.trainable:
                raise UnsupportedError(
                    f"A regularizer uses {name!r}, which no loss reaches. Add its layer to `layers`."
                )
        terms = prepared.terms | self._built_in(self._engine.readings())
        return loss, {name: terms.get(name, 0.0) for name in factors}

    def _built_in(self, readings: Batch) -> dict[str, float]:
        return {
            each.title: float(readings[key]) for each in self._records if (key := keys.term(each.title)) in readings
        }

    def _with_ratios(self, record: recipe.Regularizer, found: Mapping[str, float]) -> recipe.TermProgress:
        progress, title = self._progress[record.title], record.title
        names = [name for name in found if name == title or name.startswith(f"{title}.")]
        ratios = {name: (progress.ratios or {}).get(name, found[name]) for name in names}
        if unknown := [each for each in getattr(record, "multipliers", {}) if f"{title}.{each}" not in ratios]:
            raise UsageError(f"Regularizer {title!r} has a multiplier for {unknown[0]!r}, but its terms are {names}.")
        if record.scale_by_ratio and not all(ratios.values()):
            raise UsageError(f"Regularizer {title!r} is 0 before training, so it has no ratio. Drop `scale_by_ratio`.")
        return replace(progress, ratios=ratios)

    def _prepared(self, batch: Batch, draw: tuple[int, int], epoch: int, factors: Mapping[str, float]) -> _Prepared:
        prepared = _Prepared(dict(batch))
        for record in self._records:
            if not isinstance(record, recipe.UserTerms):
                given = self._given(record, batch, draw)
                prepared.batch |= {keys.given(record.title, what): array for what, array in given.items()}
                prepared.batch[keys.factor(record.title)] = np.array(factors.get(record.title, 0.0))
        if self._own:
            self._add_own_terms(prepared, batch, draw, epoch, factors)
        return prepared

    def _given(self, record: recipe.BuiltIn, batch: Batch, draw: tuple[int, int]) -> dict[str, Array]:
        rows, domains = len(batch[self._network.inputs[0].name]), batch.get(keys.DOMAIN)
        if isinstance(record, recipe.Coral | recipe.Mmd):
            if domains is None:
                raise MismatchError(f"Regularizer {record.title!r} needs an array {DOMAIN_KEY!r} in the data. Add one.")
            groups = pairs.groups_of(domains)
            if isinstance(record, recipe.Mmd):
                return {"pairs": pairs.discrepancy(rows, groups)}
            return {"pairs": pairs.covariance_distance(rows, groups), "centering": pairs.centering(rows, groups)}
        if isinstance(record, recipe.CausalIrl):
            split = int(draws.uniform(1, draw[0], record.title, draw[1])[0] * rows)
            return {"pairs": pairs.discrepancy(rows, np.split(np.arange(rows), [split]) * (1 < split < rows - 1))}
        if isinstance(record, recipe.Irm | recipe.Dial):
            labels = self._labels[loss_of(self._objective, record.output).output]
            if isinstance(record, recipe.Dial):
                return adversarial_inputs(record, self._engine, self._network, labels, batch, draw)
            groups = [np.arange(rows)] if domains is None else pairs.groups_of(domains)
            return {"pairs": pairs.even_with_odd(rows, groups), "labels": labels.dense(batch)}
        return {}

    def _add_own_terms(
        self, prepared: _Prepared, batch: Batch, draw: tuple[int, int], epoch: int, factors: Mapping[str, float]
    ) -> None:
        readings = self._engine.read(batch, self._own_layers, draw) if self._own_layers else {}
        slopes = {layer: np.zeros_like(readings[keys.layer(layer)]) for layer in self._own_layers}
        for record in self._own:
            if record.title not in self._functions:
                raise UsageError(
                    f"The run has a regularizer {record.title!r} of your own, whose code is never stored. Pass it "
                    "again in the Trainer's `recipe`, or go on without it by --regularize none."
                )
            seen = user_terms.Seen(
                inputs={each.name: batch[each.name] for each in self._network.inputs},
                labels={output: batch[output] for output in self._labels},
                domains=batch.get(keys.DOMAIN),
                activations={layer: readings[keys.layer(layer)] for layer in record.layers},
                weights=dict.fromkeys(self._weight_names),
                iteration=draw[1],
                epoch=epoch,
            )
            outcome = user_terms.evaluate(
                self._functions[record.title], record.title, factors, seen, self._engine.tensor
            )
            prepared.terms |= outcome.terms
            prepared.gradients += outcome.gradients.items()
            for layer, slope in outcome.slopes.items():
                slopes[layer] += slope
        prepared.batch |= {keys.slope(layer): slope for layer, slope in slopes.items()}


def _warmth(warmup: recipe.Warmup | None, progress: recipe.TermProgress) -> float:
    if warmup is None:
        return 1.0
    done = ((progress.epochs if warmup.unit == "epoch" else progress.steps) + 1) / warmup.length
    return min(1.0, done) if warmup.shape == "linear" else 2 / (1 + math.exp(-10 * done)) - 1
