"""The layer sections of an .ini while they are being written, and the names that nntrainer allows them."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from crossckpt.core.findings import Finding
from crossckpt.core.names import UniqueNames
from crossckpt.formats.nntrainer.ini import RESERVED
from crossckpt.formats.nntrainer.section import Dims, Note, Section, joined

_LONGEST_NAME = 40


@dataclass(frozen=True)
class Placed:
    """The section that gives a value, and the dims in which it does. The order of the elements is the core's."""

    section: str
    dims: Dims


@dataclass
class Outline:
    """`refusals` has a line for each layer that nntrainer cannot compute. `inputs` and `outputs` name sections.

    owners: for a dense layer's weight, the first section that has it.
    """

    sections: list[Section] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    owners: dict[str, str] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)
    _names: UniqueNames = field(default_factory=lambda: UniqueNames(RESERVED))

    def add(self, name: str, values: Mapping[str, object], sources: Iterable[Placed], note: Note | None = None) -> str:
        """Values of None are left out. `note.name` is kept only where the section could not take that name."""
        allowed = re.sub(r"[^-_.a-z0-9]", "_", name.lower())[:_LONGEST_NAME]
        section = Section(self._names.claim(allowed if allowed[:1].isalnum() else f"layer{allowed}"))
        section.values = {key: _text(value) for key, value in values.items() if value is not None}
        names = [source.section for source in sources]
        if names and names != [each.name for each in self.sections[-1:]]:
            section.values["input_layers"] = joined(names)
        if note:
            own = note.name or section.name
            tensors = {role: tensor for role, tensor in note.tensors.items() if tensor != f"{own}.{role}"}
            section.note = Note(None if own == section.name else own, tensors, note.one_dimensional, note.batches_ahead)
        self.read.update(names)
        self.sections.append(section)
        return section.name

    def reshaped(self, value: Placed, dims: Dims, name: str | None = None) -> Placed:
        if value.dims == dims:
            return value
        is_flat = dims[2] == math.prod(dims)
        values = {"type": "flatten"} if is_flat else {"type": "reshape", "target_shape": joined(dims, ":")}
        return Placed(self.add(name or f"{value.section}_rows", values, [value], Note(name)), dims)

    def mark_ends(self, outputs: list[str], losses: Mapping[str, str]) -> dict[str, str]:
        """Notes the outputs' names and gives them their losses. Returns keys for [Model], empty where unwanted."""
        sections = {section.name: section for section in self.sections}
        ends, has_several = [sections[name] for name in self.outputs], len(outputs) > 1
        # `label_layers` fixes the order of the labels, and can name only loss layers.
        if has_several and losses:
            ends = [self._append_loss(end, losses[output]) for end, output in zip(ends, outputs, strict=True)]
        for end, output in zip(ends, outputs, strict=True):
            if output != (end.name if has_several else "output"):
                end.note = replace(end.note, output=output)
        return {
            "loss": losses[outputs[0]].partition("_")[0] if losses and not has_several else "",
            "input_layers": joined(self.inputs) if len(self.inputs) > 1 else "",
            "label_layers": joined(end.name for end in ends) if losses and has_several else "",
        }

    def _append_loss(self, end: Section, loss_type: str) -> Section:
        """It goes last, since nntrainer gives its outputs in the order of their sections."""
        if loss_type == "mse":
            self.add(f"{end.name}_loss", {"type": loss_type, "input_layers": end.name}, [])
            return self.sections[-1]
        # A cross entropy's layer takes the place of the softmax or sigmoid.
        at = self.sections.index(end)
        end.values = {"type": loss_type, "input_layers": end.values.get("input_layers", self.sections[at - 1].name)}
        self.sections.append(self.sections.pop(at))
        return end


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return joined(value)
    return str(value).lower() if isinstance(value, bool) else str(value)
