#!/bin/sh
# Installs everything into .venv and runs the tests. Arguments go to pytest; PYTHON picks the interpreter.
set -eu
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --editable ".[test,lint]"
# One process for each core, with one thread each. A file's tests stay together, since they share JVM runs.
OMP_NUM_THREADS=1 exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
