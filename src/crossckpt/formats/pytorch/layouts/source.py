"""What every layout is opened into: the dict that a training script might have saved, and what the layout adds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from crossckpt.core.checkpoint import Run
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch.dialect import Home
from crossckpt.formats.pytorch.named_schedules import NamedSchedule


@dataclass(frozen=True)
class Source:
    """is_sorted: the order of the weights says nothing about the model's.

    scopes: for an optimizer's key, what the names of its parameters start with.
    frozen: the keys of weights that the layout is known never to train.
    rule: what --optimizer would say. splits_by_decay: the optimizer has a group that decays, and then one of the rest.
    home: what it takes to write this layout again.
    """

    saved: Any
    is_sorted: bool = False
    scopes: Mapping[str, str] = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    rule: str | None = None
    splits_by_decay: bool = False
    schedule: NamedSchedule | None = None
    clip_norm: float | None = None
    run: Run = field(default_factory=Run)
    home: Home | None = None
    findings: tuple[Finding, ...] = ()
