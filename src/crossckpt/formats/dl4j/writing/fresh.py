"""Any checkpoint as a zip for DL4J's current release."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.findings import dropout_findings
from crossckpt.core.network import Network
from crossckpt.core.objective import Objective
from crossckpt.core.tensor import Array, DType, Tensor, numpy_dtype
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.parsing import Parsed, Slice, parse
from crossckpt.formats.dl4j.quirks import quirk_findings
from crossckpt.formats.dl4j.writing.configuration import configuration_of
from crossckpt.formats.dl4j.writing.contents import Contents
from crossckpt.formats.dl4j.writing.draft import Binding, Draft
from crossckpt.formats.dl4j.writing.heads import add_head, heads_of, sums_over_batch
from crossckpt.formats.dl4j.writing.lowering import lower
from crossckpt.formats.dl4j.writing.tidying import tidy
from crossckpt.formats.dl4j.writing.training import Training


def fresh_contents(checkpoint: Checkpoint, path: Path) -> Contents:
    draft = Draft(checkpoint, checkpoint.require_network("A DL4J zip"))
    outputs, loss_factor, mini_batch = _build(draft, path)
    training, dtype = Training(checkpoint, draft.notes, loss_factor), _dtype(draft)
    data_type = "DOUBLE" if dtype == "float64" else "FLOAT"
    configuration = configuration_of(draft, outputs, training, data_type, mini_batch=mini_batch)
    # The reader says where each parameter lies, so that no layout is declared twice.
    parsed = parse(configuration, f"{path}: DL4J's form of this network")
    bindings = {
        name: vertex.bindings.get(stored.key) or vertex.bindings[stored.role]
        for unit, vertex in zip(parsed.units, draft.vertices, strict=True)
        for name, stored in unit.tensors.items()
    }
    _note_tensors(draft, training, list(bindings.values()))
    _note_quirks(draft, parsed)
    return Contents(
        configuration,
        dtype,
        [_coefficient(checkpoint, each, bindings[each.name], dtype) for each in parsed.coefficients],
        [_slot(checkpoint, training, each, bindings[each.name], dtype) for each in parsed.state],
        [*draft.notes.findings, *dropout_findings(draft.network.nodes)],
    )


def _build(draft: Draft, path: Path) -> tuple[list[str], float, bool]:
    """The output vertices, the factor that DL4J's loss lacks, and whether it is averaged over the batch."""
    refused: dict[str, list[str]] = {}

    @contextlib.contextmanager
    def at(name: str) -> Iterator[None]:
        try:
            yield
        except NotHandledError as error:
            refused.setdefault(str(error), []).append(repr(name))

    heads, ends = heads_of(draft), []
    needed = {head.source for head in heads}
    for node in reversed(draft.network.nodes):
        needed.update(node.inputs if node.name in needed else ())
    for node in (node for node in draft.network.nodes if node.name in needed):
        with at(node.name):
            lower(draft, node)
    for head in heads:
        with at(head.output.name):
            ends.append(add_head(draft, head, heads))
    if unread := [repr(each.name) for each in draft.network.inputs if each.name not in needed]:
        refused["an input that nothing reads"] = unread
    optimizer = draft.checkpoint.optimizer
    if any(factor <= 0 for _, factor in ends) or (optimizer and optimizer.gradient_scale <= 0):
        refused["a scale of the loss or the gradients that is not positive"] = ["the training settings"]
    if refused:
        lines = [f"  {what}, in {', '.join(names)}" for what, names in refused.items()]
        raise UnsupportedError("\n".join([f"{path}: DL4J cannot express:", *lines]))
    factors = [factor for (_, factor), head in zip(ends, heads, strict=True) if head.loss] or [1.0]
    if not np.allclose(factors, factors[0]):
        draft.notes.approximate("loss", "DL4J cannot weigh these losses against one another as the source does")
    if not np.isclose(factors[0], 1):
        draft.notes.add(
            "interface", "loss", f"DL4J's score is {1 / factors[0]:g} times the source's; the updater makes up for it"
        )
    return tidy(draft, [name for name, _ in ends]), factors[0], not sums_over_batch(heads)


def _dtype(draft: Draft) -> DType:
    used = {draft.checkpoint.tensors[name].dtype for name in _used(draft)}
    if used & {"float16", "bfloat16"}:
        draft.notes.add("interface", "tensors", "they are widened, since DL4J keeps the updater's state in their type")
    return "float64" if "float64" in used else "float32"


def _used(draft: Draft) -> set[str]:
    return {name for vertex in draft.vertices for binding in vertex.bindings.values() for name in binding.sources}


def _note_tensors(draft: Draft, training: Training, bindings: list[Binding]) -> None:
    checkpoint, used = draft.checkpoint, _used(draft)
    moving = (each for each in bindings if each.treatment == "statistic" or training.trained(each))
    uses = Counter((name, each.rows.start if each.rows else 0) for each in moving for name in each.sources)
    for name, _ in (key for key, count in uses.items() if count > 1):
        draft.notes.approximate(name, "DL4J cannot share a tensor between layers, so each trains its own copy")
    for name in checkpoint.tensors:
        if name not in used and not name.endswith("num_batches_tracked"):
            draft.notes.add("dropped", name, "no layer uses it, so DL4J has no place for it")


def _note_quirks(draft: Draft, parsed: Parsed) -> None:
    """The reader knows where DL4J departs from its configuration. What it says of crossckpt holds for the source."""
    for each in quirk_findings(parsed.units, parsed.parameters, {}, parsed.mini_batch):
        draft.notes.approximate(each.subject, re.sub(r"\bhere\b", "in the source", each.detail))
    if _penalties(parsed.objective, parsed.network) != _penalties(draft.checkpoint.objective, draft.network):
        detail = "DL4J's score includes its own terms for regularization and weight decay; the steps are not affected"
        draft.notes.add("interface", "loss", detail)


def _penalties(objective: Objective | None, network: Network) -> Counter[tuple[str, str]]:
    """How many values each term covers."""
    specs, counts = network.tensor_specs(), Counter[tuple[str, str]]()
    for penalty in objective.penalties if objective else ():
        shapes = (specs[name].shape for name in penalty.parameters if name in specs)
        counts[penalty.measure, f"{penalty.coefficient:.6g}"] += sum(int(np.prod(shape)) for shape in shapes)
    return counts


def _coefficient(checkpoint: Checkpoint, place: Slice, binding: Binding, dtype: DType) -> Tensor:
    terms = [binding.constant] if binding.constant else [checkpoint.tensors[name] for name in binding.sources]
    return _combined(terms, 1.0, 0.0, place, binding, dtype)


def _slot(checkpoint: Checkpoint, training: Training, place: Slice, binding: Binding, dtype: DType) -> Tensor:
    updater, names = training.updater(binding), training.trained(binding)
    if updater is None or place.slot not in updater.slots or checkpoint.optimizer is None:
        return _combined([], 1.0, 0.0, place, binding, dtype)
    factor, offset = updater.slots[place.slot]
    stored = [checkpoint.slots[name][place.slot] for name in names if place.slot in checkpoint.slots.get(name, ())]
    if not stored:
        rule = next(group.rule for group in checkpoint.optimizer.groups if names[0] in group.parameters)
        offset += factor * rule.starting_values.get(place.slot, 0.0)
    return _combined(stored, factor / len(names), offset, place, binding, dtype)


def _combined(
    terms: Sequence[Tensor], factor: float, offset: float, place: Slice, binding: Binding, dtype: DType
) -> Tensor:
    """factor * sum(terms) + offset, as DL4J stores it."""

    def load() -> Array:
        kind = numpy_dtype(dtype)
        arrays = [term.numpy()[binding.rows or ...].astype(kind, copy=False) for term in terms]
        total = sum(arrays[1:], arrays[0]).reshape(place.layout.shape) if arrays else np.zeros(place.layout.shape, kind)
        return total if (factor, offset) == (1, 0) else np.asarray(total * factor + offset, kind)

    return place.layout.encode(Tensor(place.layout.shape, dtype, load))
