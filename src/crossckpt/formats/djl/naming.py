"""Names for a file's tensors: DJL's key for the block, a dot, and PyTorch's word for the role."""

from collections.abc import Sequence

from crossckpt.core.names import UniqueNames
from crossckpt.formats.djl.metadata import RECURRENT_NAME
from crossckpt.formats.djl.records import BlockRecord

STATISTICS = {"runningMean": "running_mean", "runningVar": "running_var"}
_ROLES = {"gamma": "weight", "beta": "bias", "embedding": "weight", "alpha": "weight", **STATISTICS}


def role_of(local_name: str) -> str:
    if match := RECURRENT_NAME.fullmatch(local_name):
        direction, level, link, what = (part.lower() for part in match.groups())
        return f"{what}_{link.replace('2', '')}_l{int(level)}{'_reverse' * (direction == 'r')}"
    return _ROLES.get(local_name, local_name)


def block_key(position: int, block: BlockRecord) -> str:
    """Right for the children of a flat SequentialBlock. The file does not show deeper nesting."""
    return f"{position:02d}{block.kind}"


def tensor_names(blocks: Sequence[BlockRecord], full_names: Sequence[str] | None = None) -> list[str]:
    """`full_names` are DJL's own, where a sidecar has them."""
    unique, names = UniqueNames(), list[str]()
    for position, block in enumerate(blocks):
        for parameter in block.stored:
            local = parameter.name or ""
            key = full_names[len(names)].removesuffix(local).removesuffix("_") if full_names else ""
            # A block of the user's own may have both a `gamma` and a `weight`.
            role = role_of(local) if block.kind not in ("Custom", "MxSymbolBlock") else STATISTICS.get(local, local)
            names.append(unique.claim(f"{key or block_key(position, block)}.{role}"))
    return names


def is_statistic(local_name: str | None) -> bool:
    return local_name in STATISTICS or (local_name or "").endswith(("_mean", "_var"))


def end_name(word: str, position: int) -> str:
    """DJL's inputs and outputs go by position."""
    return f"{word}{position or ''}"
