"""Write docs/formats.md from what `crossckpt formats` prints."""

import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs" / "formats.md"
INTRODUCTION = """\
# What each format can hold

`crossckpt formats` prints these tables. Each cell comes from asking that format's writer to plan a small sample, so a
setting that the sample lacks can still be refused. A refusal names every layer concerned and the targets that would
work. `python tools/make_formats_page.py` rewrites this page.

"""

if __name__ == "__main__":
    command = [sys.executable, "-m", "crossckpt", "formats", "--markdown"]
    PAGE.write_text(INTRODUCTION + subprocess.run(command, capture_output=True, text=True, check=True).stdout)
