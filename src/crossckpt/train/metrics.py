"""The --metrics file: one JSON line for each step."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from crossckpt.core.errors import MachineError, UsageError
from crossckpt.core.files import first_bytes
from crossckpt.train.trainer import Step

_LINE_START = b'{"iteration"'


@contextlib.contextmanager
def metrics_log(path: Path | None, *, restart: bool) -> Iterator[Callable[[Step], None]]:
    """Continues an earlier log unless `restart`. The file is not touched before the first step has succeeded."""
    if path and (path.is_dir() or first_bytes(path, len(_LINE_START)) not in (b"", _LINE_START)):
        raise UsageError(f"{path}: expected a new file or an earlier metrics file, found another. Choose another name.")
    with contextlib.ExitStack() as stack:
        stream = None

        def record(step: Step) -> None:
            nonlocal stream
            if path is None:
                return
            line = json.dumps({"iteration": step.iteration, "epoch": step.epoch, "loss": step.loss, "lr": step.lr})
            try:
                if stream is None:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    stream = stack.enter_context(path.open("wb" if restart else "ab", buffering=0))
                stream.write(line.encode() + b"\n")
            except OSError as error:
                raise MachineError(
                    f"{path}: cannot write the metrics ({error.strerror}). Choose another place."
                ) from error

        yield record
