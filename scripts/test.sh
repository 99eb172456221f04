#!/usr/bin/env bash
# Runs the tests, after setting up .venv if needed:  test.sh [--torch VERSION] [PYTEST ARGUMENTS]
# Another torch gets an environment of its own. Paths are relative to the repository.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
if [[ ${1-} == --torch=* ]]; then
  set -- --torch "${1#*=}" "${@:2}"
fi
if [[ ${1-} == --torch ]]; then
  scripts/setup.sh "${2-}"
  venv=.venv-torch$2
  shift 2
else
  scripts/setup.sh
  venv=.venv
fi
unset PYTHON # It has chosen the interpreter. The launchers under test would take it as theirs.
# By file, because the tests in a file share their captures.
exec "$venv/bin/python" -m pytest -n 2 --dist loadfile "$@"
