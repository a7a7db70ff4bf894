"""A Checkpoint to a zip that DL4J's ModelSerializer restores with its updater."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from crossckpt.core.atomic import FileOutput
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UsageError
from crossckpt.core.exchange import WritePlan
from crossckpt.core.findings import Finding
from crossckpt.core.tensor import item_size
from crossckpt.formats.dl4j.archive import COEFFICIENTS, CONFIGURATION, NORMALIZER, UPDATER_STATE
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing.arrays import element_pieces, normalizer_bytes, vector_header
from crossckpt.formats.dl4j.writing.contents import Contents
from crossckpt.formats.dl4j.writing.fresh import fresh_contents
from crossckpt.formats.dl4j.writing.java import in_loading_order
from crossckpt.formats.dl4j.writing.kept import kept_contents
from crossckpt.formats.dl4j.writing.zip_stream import Entry, write_zip

_LARGEST_JAVA_ARRAY = 2**31 - 1
_CURRENT_RELEASE = ("m2.1", "1.0.0-m2.1")


def plan(checkpoint: Checkpoint, path: Path, release: str | None) -> WritePlan:
    if release and release.lower() not in _CURRENT_RELEASE:
        raise UsageError(f"--to dl4j@{release}: a zip is written in its source's dialect, or for M2.1. Pass --to dl4j.")
    contents = (None if release else kept_contents(checkpoint, path)) or fresh_contents(checkpoint, path)
    findings, normalizer = list(contents.findings), b""
    if checkpoint.normalizer:
        try:
            network, like = checkpoint.require_network("A DL4J zip"), contents.headers.get(COEFFICIENTS, b"")
            normalizer = normalizer_bytes(checkpoint.normalizer, network, like)
        except NotHandledError as error:
            findings.append(Finding("dropped", "normalizer", f"{error}, so scale the data before DL4J sees it"))
    for entry in _entries(contents, normalizer):
        if entry.size > _LARGEST_JAVA_ARRAY:
            detail = "it is over 2 GB, which ModelSerializer cannot restore; read the entry with Nd4j.read"
            findings.append(Finding("interface", entry.name, detail))
    return WritePlan(
        tuple(findings), FileOutput(path, lambda stream: write_zip(stream, _entries(contents, normalizer)))
    )


def _entries(contents: Contents, normalizer: bytes) -> Iterator[Entry]:
    # ASCII, because Java decodes it in the platform's charset.
    text = json.dumps(in_loading_order(contents.configuration), indent=1, ensure_ascii=True).encode()
    yield Entry(CONFIGURATION, len(text), [text])
    if not contents.coefficients:
        yield from (Entry(COEFFICIENTS, 0, []), Entry("noParams.marker", 0, []))
    for name, tensors in [(COEFFICIENTS, contents.coefficients), (UPDATER_STATE, contents.state)]:
        if count := sum(tensor.size for tensor in tensors):
            header = vector_header(count, contents.dtype, contents.headers.get(name, b""))
            pieces = itertools.chain([memoryview(header)], element_pieces(tensors, contents.dtype))
            yield Entry(name, len(header) + count * item_size(contents.dtype), pieces)
    if normalizer:
        yield Entry(NORMALIZER, len(normalizer), [normalizer])
