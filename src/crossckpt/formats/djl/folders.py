"""DJL's file names, `<prefix>-<four digits>.params`, and how it picks one from a folder."""

import re
from pathlib import Path

_NUMBERED = re.compile(r"(.+)-([0-9]{4,9})\.params", re.DOTALL)
HIGHEST_NUMBER = 9999


def split_name(path: Path) -> tuple[str, int] | None:
    """The prefix and the number."""
    match = _NUMBERED.fullmatch(path.name)
    return (match[1], int(match[2])) if match and match[2] == f"{int(match[2]):04d}" else None


def numbered_files(folder: Path) -> dict[str, dict[int, Path]]:
    """By prefix, and then by rising number."""
    try:
        found = sorted((parts, path) for path in folder.iterdir() if (parts := split_name(path)) and path.is_file())
    except (OSError, ValueError):
        return {}
    files: dict[str, dict[int, Path]] = {}
    for (prefix, number), path in found:
        files.setdefault(prefix, {})[number] = path
    return files


def newest(files: dict[int, Path]) -> Path:
    """DJL sees only numbers of four digits."""
    return files[max((number for number in files if number <= HIGHEST_NUMBER), default=max(files))]


def newest_with_prefix(path: Path) -> Path | None:
    files = numbered_files(path.parent).get(path.name)
    return newest(files) if files else None


def model_folder(folder: Path) -> Path:
    """Like DJL, step into a folder that holds nothing but one other."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def sidecar_of(params: Path) -> Path:
    return params.with_name(params.name.removesuffix(".params") + ".sidecar.safetensors")


def yaml_of(params: Path) -> Path:
    return params.with_name(params.name.removesuffix(".params") + ".yaml")
