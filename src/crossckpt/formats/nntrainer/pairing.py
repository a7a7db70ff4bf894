"""Which .ini belongs to which .bin. Read with another, a .bin gives wrong numbers, so nothing is guessed."""

from collections.abc import Iterable
from pathlib import Path

import xxhash

from crossckpt.core.atomic import is_half_replaced
from crossckpt.core.errors import CrossckptError, UnreadableError, UsageError
from crossckpt.formats.nntrainer import ini as ini_files
from crossckpt.formats.nntrainer.ini import Ini


def is_ini(path: Path) -> bool:
    return path.suffix.lower() == ".ini"


def ini_beside(path: Path) -> Path | None:
    """The .ini of the same name, or else the only one in the folder whose `save_path` is this file."""
    if path.with_suffix(".ini").is_file():
        return path.with_suffix(".ini")
    naming = [each for each in _beside(path, ".ini") if _saves_to(each, path)]
    return naming[0] if len(naming) == 1 else None


def no_ini_error(path: Path) -> UsageError:
    others = ", ".join(each.name for each in _beside(path, ".ini")[:4])
    return UsageError(
        f"{path}: an nntrainer .bin is bare numbers, and only its .ini says what they are. Expected "
        f"{path.with_suffix('.ini').name} beside it, found {f'only {others}' if others else 'no .ini'}. "
        "Name the .ini that it was saved with: --arch FILE.ini."
    )


def bin_of(path: Path, ini: Ini) -> Path:
    """The file that `save_path` names, or the .bin of the same name. If both exist, they must be one."""
    candidates = [path.parent / ini.model.values.get("save_path", ""), path.with_suffix(".bin")]
    found = list({each.resolve(): each for each in candidates if each.is_file()}.values())
    if len(found) != 1:
        others = ", ".join(each.name for each in _beside(path, ".bin")[:4])
        names = " and ".join(each.name for each in found) or (f"only {others}" if others else "no .bin")
        raise UsageError(
            f"{path}: expected one .bin that has its name or that its `save_path` names, found {names}. "
            f"Give the .bin as the source, with --arch {path}."
        )
    return found[0]


def checksum(weights: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for part in weights:
        digest.update(part)
    return digest.hexdigest()


def require_finished(path: Path, ini: Ini) -> None:
    """A stamp cannot tell the .bin of an earlier, longer run from a device's later save."""
    if is_half_replaced(path):
        raise UnreadableError(
            f"{path}: {ini.title} is stale: a write was stopped after it had replaced the .ini and before the .bin. "
            "Run that command again, or convert again. To read this .bin, name its own .ini with --arch."
        )


def require_belonging(path: Path, ini: Ini, iteration: int, weights: memoryview) -> None:
    """A device rewrites the .bin, but only to a later iteration. An earlier one, or other weights, is another run's."""
    stamp = ini.model.note.stamp
    if stamp is None or not ini.model.flag("continue_train") or iteration > stamp.iteration:
        return
    if checksum([weights]) != stamp.weights:
        raise UnreadableError(
            f"{path}: expected the weights that {ini.title} was written with, at iteration {stamp.iteration}, or a "
            f"later save, found other weights at iteration {iteration}. The .bin is damaged or is another run's: "
            f"convert again. If the two do belong together, pass --arch {ini.title}."
        )


def _beside(path: Path, suffix: str) -> list[Path]:
    return sorted(each for each in path.parent.iterdir() if each.suffix.lower() == suffix and each.is_file())


def _saves_to(ini_path: Path, path: Path) -> bool:
    try:
        save_path = ini_files.load_alone(ini_path).model.values.get("save_path")
    except CrossckptError:
        return False
    return save_path is not None and (ini_path.parent / save_path).resolve() == path.resolve()
