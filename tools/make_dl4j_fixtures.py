"""Remake fixtures/dl4j with real DL4J: the cases named on the command line, or all of them."""

from __future__ import annotations

import argparse
import shutil
import tempfile
import zipfile
from pathlib import Path

import dl4j_oracle

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "dl4j"


def _contents(folder: Path) -> dict[tuple[str, str], bytes]:
    """The entries of a case's archives. DL4J dates them, so equal models still differ as files."""
    contents = {}
    for path in folder.glob("*"):
        with zipfile.ZipFile(path) as archive:
            contents.update({(path.name, entry): archive.read(entry) for entry in archive.namelist()})
    return contents


def remake(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        dl4j_oracle.build(names, Path(scratch))
        for name in names:
            made, kept = Path(scratch, name), FIXTURES / name
            if _contents(made) != _contents(kept):
                shutil.rmtree(kept, ignore_errors=True)
                shutil.copytree(made, kept)
                print(f"wrote {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    try:
        remake(parser.parse_args().cases or dl4j_oracle.case_names())
    except dl4j_oracle.OracleError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
