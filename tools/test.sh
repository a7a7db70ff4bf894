#!/bin/sh
# Installs everything into .venv and runs the tests. Arguments go to pytest; PYTHON picks the interpreter.
set -eu
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --editable ".[test,lint]"
exec .venv/bin/python -m pytest "$@"
