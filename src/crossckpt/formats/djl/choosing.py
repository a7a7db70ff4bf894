"""Picks the file that a path stands for, and points past a file that cannot be read."""

from difflib import SequenceMatcher
from pathlib import Path

from crossckpt.core.errors import CrossckptError, UnreadableError, UsageError
from crossckpt.core.files import first_bytes
from crossckpt.formats.djl.folders import model_folder, newest, numbered_files, split_name
from crossckpt.formats.djl.parser import MAGIC, ParamsFile, StubError, parse

_LARGEST_STUB = 1 << 17


def choose_file(path: Path) -> Path:
    """In a folder with several prefixes DJL takes the model's name, for which the folder's own has to stand."""
    if not path.is_dir():
        return path
    folder = model_folder(path)
    latest = {prefix: newest(files) for prefix, files in numbered_files(folder).items()}
    if not latest:
        raise UnreadableError(f"{path}: expected a file named like model-0000.params, found none. Check the path.")
    if len(latest) == 1 or folder.resolve().name in latest:
        return latest.get(folder.resolve().name) or next(iter(latest.values()))
    for file in latest.values():
        if file.stat().st_size < _LARGEST_STUB:
            try:
                parse(file)
            except StubError:
                return file
            except CrossckptError:
                continue
    example = folder / next(iter(latest))
    raise UsageError(
        f"{path}: expected one model, found {', '.join(latest)}. Name a file or a prefix, as in {example}."
    )


def parse_or_point_back(path: Path) -> ParamsFile:
    try:
        return parse(path)
    except UnreadableError as error:
        if good := _last_good_file(path):
            raise UnreadableError(f"{error} The last good file in that folder is {good}.") from None
        if isinstance(error, StubError):
            raise UnreadableError(f"{error} That folder has no good file: restore one from a backup.") from None
        raise


def _last_good_file(bad: Path) -> Path | None:
    """The highest number under the same prefix, or else under the most similar one."""
    own = (split_name(bad) or (bad.stem, 0))[0]
    files = numbered_files(bad.parent)
    for prefix in sorted(files, key=lambda each: (each != own, -SequenceMatcher(None, each, own).ratio())):
        for file in reversed(files[prefix].values()):
            try:
                if first_bytes(file, len(MAGIC)) == MAGIC and parse(file):
                    return file
            except CrossckptError:
                continue
    return None
