"""The "crossckpt" entry of a written file: all that PyTorch's state dicts have no place for."""

import hashlib
from pathlib import Path

import msgspec

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.description import Description
from crossckpt.core.errors import UnreadableError, UnsupportedError
from crossckpt.core.network import Network
from crossckpt.core.record import Record, Size
from crossckpt.formats.pytorch.renaming import renamed
from crossckpt.formats.pytorch.stored import plain

VERSION = 1


class Source(Record, frozen=True):
    """The network before it was fitted to PyTorch's modules. `names` maps state-dict keys to the source's names."""

    network: Network
    names: dict[str, str]
    aliases: dict[str, str]


class Embedded(Record, frozen=True):
    """`description` and `shapes` go by the state dict's keys, without wrapper prefixes.

    script: the digest of the script that was written beside the file.
    """

    version: Size
    description: Description
    shapes: dict[str, tuple[int, ...]]
    source: Source | None = None
    script: str | None = None


def digest(script: bytes) -> str:
    return hashlib.sha256(script).hexdigest()


def read_embedded(entry: object, path: Path) -> Embedded:
    version = entry.get("version") if isinstance(entry, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UnsupportedError(
            f'{path}: expected version {VERSION} of the "crossckpt" entry, found {version}. Upgrade crossckpt.'
        )
    try:
        return msgspec.convert(plain(entry), Embedded)
    except (ValueError, msgspec.ValidationError) as error:
        raise UnreadableError(
            f'{path}: expected a description of the run in the "crossckpt" entry, found a damaged one ({error}). '
            "Convert the source again, or delete that entry and pass --arch."
        ) from error


def restored(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """The checkpoint in the source's own terms, unless training has brought an added tensor into play."""
    added = checkpoint.tensors.keys() - source.names.keys() - checkpoint.buffers
    if any(name not in checkpoint.frozen or checkpoint.tensors[name].numpy().any() for name in added):
        return checkpoint
    return renamed(checkpoint, source.names, source.network, source.aliases)
