#!/usr/bin/env bash
# Runs the tests, after setting up .venv if needed:  test.sh [--fast] [--torch VERSION] [PYTEST ARGUMENTS]
# --fast skips the tests that start a process. Another torch gets an environment of its own.
# Paths are relative to the repository.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
torch=()
# By file, because the tests in a file share their captures. tests/conftest.py chooses the order of the files.
arguments=(-n 2 --dist loadfile --no-loadscope-reorder)
while (($#)); do
  case $1 in
    --torch=*) torch=("${1#*=}") ;;
    --torch)
      torch=("${2-}")
      if (($# > 1)); then shift; fi
      ;;
    *) arguments+=("$1") ;;
  esac
  shift
done
scripts/setup.sh ${torch[@]+"${torch[@]}"}
unset PYTHON # It has chosen the interpreter. The launchers under test would take it as theirs.
exec ".venv${torch[0]+-torch${torch[0]}}/bin/python" -m pytest "${arguments[@]}"
