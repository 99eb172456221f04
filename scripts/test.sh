#!/usr/bin/env bash
# Runs the tests, after setting up .venv if needed. Arguments go to pytest, with paths relative to the repository.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
# By file, because the tests in a file share their captures.
exec .venv/bin/python -m pytest -n 2 --dist loadfile "$@"
