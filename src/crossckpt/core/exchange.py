"""What a format is given and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from crossckpt.core.atomic import FileOutput, FolderOutput
from crossckpt.core.checkpoint import Checkpoint, Weighting
from crossckpt.core.findings import Finding
from crossckpt.core.layers import TensorSpec
from crossckpt.core.network import Network
from crossckpt.core.objective import Objective


@dataclass(frozen=True)
class Architecture:
    """A network from --arch, with what its source knows about the tensors.

    tensors: every tensor that a fitting file holds, used by a layer or not, in the order of the source's parameters.
    has_names: those names are the author's. Made-up ones are never matched, and give way to the file's.
    objective: the model's own loss, for a file that names none.
    weighting: what the Hugging Face Trainer does with that loss, if the model is one of transformers.
    """

    network: Network
    tensors: Mapping[str, TensorSpec]
    aliases: Mapping[str, str] = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    findings: tuple[Finding, ...] = ()
    has_names: bool = True
    objective: Objective | None = None
    weighting: Weighting | None = None


@dataclass(frozen=True)
class Renames:
    """--rename's rules, from old to new. They apply at once, so two names can swap, and the longest match wins."""

    rules: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, name: str) -> str:
        old = max((old for old in self.rules if self.covers(old, name)), key=len, default=None)
        return name if old is None else self.rules[old] + name[len(old) :]

    @staticmethod
    def covers(old: str, name: str) -> bool:
        """A prefix never ends inside a word: `fc` covers `fc.weight`, but not `fc2.weight`."""
        return name.startswith(old) and not (old[-1:].isalnum() and name[len(old) :][:1].isalnum())


@dataclass(frozen=True)
class Hints:
    """What the user says about a source. A reader takes what it needs to decode the file; the rest is applied after.

    arch: --arch as typed. architecture: what it resolved to, unless only the reader can make sense of it.
    release: what follows the @ in --from.
    renames: applied after the read. `architecture` already goes by the new names.
    select, optimizer_file, param_order, schedule: the flags of those names, which only PyTorch's files need.
    """

    arch: str | None = None
    architecture: Architecture | None = None
    input_shape: tuple[int, ...] | None = None
    optimizer: str | None = None
    release: str | None = None
    renames: Renames = field(default_factory=Renames)
    select: tuple[str, ...] = ()
    optimizer_file: Path | None = None
    param_order: tuple[str, ...] | None = None
    schedule: str | None = None


@dataclass(frozen=True)
class WritePlan:
    """Files to write, worked out but not yet written, so that a refusal comes before the disk is touched."""

    findings: tuple[Finding, ...]
    output: FileOutput | FolderOutput


class Reader(Protocol):
    """A format's `reader` module."""

    def recognizes(self, path: Path) -> bool:
        """Whether the content is this format's, sound or damaged. Cheap, and imports nothing heavy."""

    def read(self, path: Path, hints: Hints) -> Checkpoint: ...


class Writer(Protocol):
    """A format's `writer` module."""

    def plan(self, checkpoint: Checkpoint, path: Path, release: str | None) -> WritePlan:
        """Raises UnsupportedError, naming every layer concerned, for what the format cannot express."""
