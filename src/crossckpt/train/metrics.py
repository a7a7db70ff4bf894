"""The --metrics file: one JSON line for each step."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from crossckpt.core.errors import MachineError, UsageError
from crossckpt.core.files import first_bytes
from crossckpt.train.trainer import Step

_LINE_START = b'{"iteration"'


@contextlib.contextmanager
def metrics_log(path: Path | None, *, rewind: bool) -> Iterator[Callable[[Step], None]]:
    """Continues an earlier log; `rewind` first drops its lines from the first new step on.

    The file is not touched before that step has succeeded.
    """
    if path and (path.is_dir() or first_bytes(path, len(_LINE_START)) not in (b"", _LINE_START)):
        raise UsageError(f"{path}: expected a new file or an earlier metrics file, found another. Choose another name.")
    with contextlib.ExitStack() as stack:
        stream = None

        def record(step: Step) -> None:
            nonlocal stream
            if path is None:
                return
            line = json.dumps(_entry(step))
            try:
                if stream is None:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    stream = stack.enter_context(path.open("ab", buffering=0))
                    if rewind:
                        stream.truncate(_length_before(path, step.iteration))
                stream.write(line.encode() + b"\n")
            except OSError as error:
                raise MachineError(
                    f"{path}: cannot write the metrics ({error.strerror}). Choose another place."
                ) from error

        yield record


def _entry(step: Step) -> dict[str, object]:
    entry: dict[str, object] = {"iteration": step.iteration, "epoch": step.epoch, "loss": step.loss, "lr": step.lr}
    if step.terms:
        entry["terms"] = step.terms
    if step.ended and step.ended.validation:
        # msgspec writes a loss that is not finite as null, which JSON can hold.
        entry["validation"] = json.loads(msgspec.json.encode(step.ended.validation))
    return entry


def _length_before(path: Path, iteration: int) -> int:
    length = 0
    with path.open("rb") as lines:
        for line in lines:
            logged = re.match(re.escape(_LINE_START) + rb": (\d+),.*\n", line)
            if logged is None or int(logged[1]) >= iteration:
                break
            length += len(line)
    return length
