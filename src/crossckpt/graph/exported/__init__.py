"""Lowers an exported graph by inlining it: as it is for inference, and rewritten for training."""

from typing import TYPE_CHECKING

from crossckpt.core.layers.exported import Exported, FurtherOutput

if TYPE_CHECKING:
    from crossckpt.graph.layers.site import Site


def exported(layer: Exported, site: "Site") -> str:
    # These use the other layers' lowerings, whose table lists this function.
    from crossckpt.graph.exported import inlining, rewriting

    graph = site.graph
    first, *others = (rewriting if site.training else inlining).lower(layer, site)
    value = graph.op("Identity", first)
    for index, other in enumerate(others, start=1):
        graph.graph.node.add(op_type="Identity", input=[other], output=[_further(value, index)])
    return value


def further_output(layer: FurtherOutput, site: "Site") -> str:
    return _further(site.x, layer.index)


def _further(first: str, index: int) -> str:
    return f"{first}#{index}"
