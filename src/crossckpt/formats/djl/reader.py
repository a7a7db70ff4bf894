from pathlib import Path

from crossckpt.core.files import first_bytes


def recognizes(path: Path) -> bool:
    return path.is_file() and first_bytes(path, 4) == b"DJL@"
