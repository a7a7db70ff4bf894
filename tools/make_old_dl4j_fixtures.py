"""Remake fixtures/dl4j_old with old releases of DL4J: those named on the command line, or all of them."""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import dl4j_oracle
import numpy as np

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "dl4j_old"
CASES = {
    "0.5.0": ["cnn_rmsprop", "mlp_squares"],
    "0.7.1": ["cnn_adam", "mlp_squares"],
    "0.8.0": ["cnn_batchnorm", "graph_adam", "lstm_truncated", "mlp_adagrad", "mlp_scheduled"],
    "0.9.1": ["cnn_adam", "cnn_batchnorm", "frozen", "graph_adam", "lstm_truncated", "mlp_scheduled", "mlp_squares"],
    "1.0.0-alpha": ["cnn_batchnorm", "frozen", "lstm_truncated"],
    "1.0.0-beta2": ["cnn_batchnorm", "depthwise", "frozen"],
    "1.0.0-beta3": ["cnn_adam"],
    "1.0.0-beta7": ["conv1d"],
    "1.0.0-M1.1": ["conv1d", "mlp_adabelief"],
}


def remake(release: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = dl4j_oracle.PROJECT / "old" / "OldRun.java"
        dl4j_oracle.run_source(source, scratch, *CASES[release], classpath=dl4j_oracle.classpath_of(release))
        for made in Path(scratch).iterdir():
            pieces: dict[str, list[np.ndarray]] = {}
            for line in (made / "arrays.txt").read_text().splitlines():
                name, shape, values = line.split()
                pieces.setdefault(name, []).append(np.float32(json.loads(values)).reshape(json.loads(shape)))
            (made / "arrays.txt").unlink()
            np.savez_compressed(made / "recorded.npz", **{name: np.concatenate(each) for name, each in pieces.items()})
            shutil.copytree(made, FIXTURES / f"{release.removeprefix('1.0.0-')}_{made.name}", dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*")
    try:
        for release in parser.parse_args().releases or CASES:
            remake(release)
    except dl4j_oracle.OracleError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
