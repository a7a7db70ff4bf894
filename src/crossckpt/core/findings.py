"""The fidelity report: every way in which a result is not exactly its source."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.layers import Dropout, Exported, Layer, SelfAttention
from crossckpt.core.network import Node


@dataclass(frozen=True)
class Finding:
    """One departure from the source.

    approximated: training will drift, and the detail says how.
    dropped: the target has no place for it.
    assumed: the source does not say, and the detail names the flag that does.
    interface: the target is exact, but must be fed or read differently.
    """

    kind: Literal["approximated", "dropped", "assumed", "interface"]
    subject: str
    detail: str

    @property
    def is_dropped_optimizer(self) -> bool:
        return (self.kind, self.subject) == ("dropped", "optimizer")


def require_exact(findings: Iterable[Finding]) -> None:
    """What --strict means: only `interface` findings may remain."""
    inexact = [f"  {each.kind}: {each.subject}: {each.detail}" for each in findings if each.kind != "interface"]
    if inexact:
        raise UnsupportedError("\n".join(["The result would not be exact. Drop --strict to accept this:", *inexact]))


def dropout_findings(nodes: Iterable[Node]) -> list[Finding]:
    """One finding if any of the layers drops. No framework stores its random state so that another can continue it."""
    names = [
        node.name for node in nodes if _drop_rate(node.layer) or (isinstance(node.layer, Exported) and node.layer.drops)
    ]
    detail = (
        "dropout keeps its rate but draws other masks than the source would have, so an exact replay is not possible"
    )
    return [Finding("approximated", ", ".join(names), detail)] if names else []


def _drop_rate(layer: Layer) -> float:
    return layer.rate if isinstance(layer, Dropout) else layer.dropout if isinstance(layer, SelfAttention) else 0.0
