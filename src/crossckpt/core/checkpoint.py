"""The Checkpoint: a whole training run, in no framework's format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from crossckpt.core.errors import Mismatch, MismatchError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network
from crossckpt.core.normalizer import Normalizer
from crossckpt.core.objective import Objective
from crossckpt.core.optimizer import Optimizer
from crossckpt.core.recipe import Progress, Recipe
from crossckpt.core.record import Count, Record, Size
from crossckpt.core.tensor import Tensor


class Origin(Record, frozen=True):
    """The framework that the run came from, and its own settings as JSON data. Never a copy of the tensors.

    departures: how training here differs from the source's. They are reported again whenever the run is read.
    arch_advice: for a source with no network, what its reader can suggest for --arch.
    has_module_names: the tensors are named as a PyTorch module names them, though the file is another framework's.
    """

    format: str
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    arch_advice: str = ""
    has_module_names: bool = False
    departures: tuple[Finding, ...] = ()


class DataPosition(Record, frozen=True):
    """Where a run stopped inside an epoch: after `rows` rows of the data with this fingerprint.

    For an iterable, `rows` counts batches. `segments` counts those done of the next batch, under truncated BPTT.
    """

    fingerprint: str
    rows: Count
    shuffled: bool
    segments: Count = 0


Weighting = Literal["mean", "fixed", "sum", "pooled", "pooled_unshifted"]


class Run(Record, frozen=True):
    """What a resumed run remembers. None means that nobody has said.

    batch_size: the rows of one batch on one of the `ranks` processes.
    accumulate: the batches of one step. The last step of an epoch takes those that are left.
    weighting: how their losses make the step's. "mean" divides each by their number; "fixed" by `accumulate`, in a
        short step too (Lightning); "sum" adds them; "pooled" gives the loss of one batch with all their rows.
        "pooled_unshifted" does so too, but the divisor of a loss that `predicts_next` also counts each row's first
        label, even in a step of one batch. The Hugging Face Trainer uses all but "fixed", depending on the model.
    classes, columns: the class names in the model's order, and the input columns, of the table last trained on.
    """

    seed: Count | None = None
    batch_size: Size | None = None
    position: DataPosition | None = None
    accumulate: Size = 1
    weighting: Weighting = "mean"
    ranks: Size = 1
    classes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint:
    """An immutable training run. Everything refers to tensors by name, never by position.

    tensors: parameters and buffers in the source's order, each tied tensor once.
    aliases: the further names of tied tensors, each mapped to its name in `tensors`.
    buffers: the tensors that are not parameters.
    frozen: the parameters that training leaves alone, whether or not an optimizer group lists them.
    slots: optimizer state, by parameter and then by slot.
    iteration, epoch: completed steps and completed passes over the data.
    recipe, progress: what crossckpt's own Trainer adds to the run, and how far that has come.
    kept: their tensors, as "<purpose>/<name>": the "start", "average" and "best" weights, what a regularizer has
        "learned" with its "slots", and the recurrent state that is "carried" to the next segment.
    findings: what reading it approximated, dropped or assumed. Only `origin.departures` is stored.
    """

    tensors: Mapping[str, Tensor] = field(repr=False)
    origin: Origin = field(repr=False)
    aliases: Mapping[str, str] = field(default_factory=dict, repr=False)
    buffers: frozenset[str] = field(default=frozenset(), repr=False)
    frozen: frozenset[str] = field(default=frozenset(), repr=False)
    network: Network | None = field(default=None, repr=False)
    objective: Objective | None = field(default=None, repr=False)
    optimizer: Optimizer | None = field(default=None, repr=False)
    slots: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict, repr=False)
    normalizer: Normalizer = field(default_factory=dict, repr=False)
    iteration: int = 0
    epoch: int = 0
    run: Run = field(default_factory=Run, repr=False)
    recipe: Recipe = field(default_factory=Recipe, repr=False)
    progress: Progress = field(default_factory=Progress, repr=False)
    kept: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    findings: tuple[Finding, ...] = ()

    def __post_init__(self) -> None:
        mismatches = [*self._network_mismatches(), *self._state_mismatches(), *self._dangling_names()]
        if mismatches:
            raise MismatchError("the network, the tensors and the training state do not fit one another", mismatches)

    @property
    def trainable(self) -> tuple[str, ...]:
        return tuple(name for name in self.tensors if name not in self.buffers and name not in self.frozen)

    def require_network(self, purpose: str) -> Network:
        if self.network is None:
            advice = self.origin.arch_advice or "Pass --arch."
            raise UsageError(f"{purpose} needs a network, and the source has only tensors. {advice}")
        return self.network

    def _network_mismatches(self) -> Iterator[Mismatch]:
        for name, spec in (self.network.tensor_specs() if self.network else {}).items():
            if name not in self.tensors:
                yield Mismatch("missing_key", name, list(spec.shape), None)
            elif self.tensors[name].shape != spec.shape:
                yield Mismatch("shape", name, list(spec.shape), list(self.tensors[name].shape))
            elif spec.is_buffer and name not in self.buffers:
                yield Mismatch("value", name, "a buffer", "a parameter")

    def _state_mismatches(self) -> Iterator[Mismatch]:
        groups = self.optimizer.group_by_parameter() if self.optimizer else {}
        if self.optimizer:
            ungrouped = (name for name in self.trainable if name not in groups)
            yield from (Mismatch("missing_key", name, "an optimizer group", None) for name in ungrouped)
        for name, slots in self.slots.items():
            for slot, tensor in slots.items():
                if name not in groups or name not in self.tensors or slot not in groups[name].rule.slots:
                    yield Mismatch("unexpected_key", f"{name}/{slot}", None, list(tensor.shape))
                elif tensor.shape != self.tensors[name].shape:
                    yield Mismatch("shape", f"{name}/{slot}", list(self.tensors[name].shape), list(tensor.shape))

    def _dangling_names(self) -> Iterator[Mismatch]:
        tensors = [*self.aliases.values(), *self.buffers, *self.frozen]
        if self.optimizer:
            tensors += [*self.optimizer.group_by_parameter(), *self.optimizer.steps]
            tensors += [name for clip in self.optimizer.clipping for name in clip.parameters]
        if self.objective:
            tensors += [name for penalty in self.objective.penalties for name in penalty.parameters]
        yield from (Mismatch("missing_key", name, "a tensor", None) for name in sorted({*tensors} - {*self.tensors}))
        if self.network:
            outputs = {each.name for each in self.network.outputs}
            unknown = {loss.output for loss in self.objective.losses} - outputs if self.objective else set()
            unknown |= set(self.normalizer) - outputs - {each.name for each in self.network.inputs}
            yield from (Mismatch("missing_key", name, "a network input or output", None) for name in sorted(unknown))
