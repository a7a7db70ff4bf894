"""Small text files, as editors and shells save them."""

import codecs
import re
from pathlib import Path

from crossckpt.core.files import map_file
from crossckpt.core.limits import MOST_TEXT_BYTES


def read_text(path: Path) -> str | None:
    """The text, with plain line ends and spaces. None for a binary file."""
    buffer = map_file(path)
    if len(buffer) > MOST_TEXT_BYTES:
        return None
    content = buffer[:]
    # PowerShell redirects output to UTF-16.
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        is_binary = re.search(r"[\x00-\x08\x0e-\x1a]", text)
        return None if is_binary else re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")
    return None
