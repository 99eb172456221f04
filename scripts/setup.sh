#!/usr/bin/env bash
# Makes .venv, with the pinned torch and this checkout installed in it. Quick when there is nothing to do.
# `setup.sh VERSION` makes .venv-torchVERSION, with that torch. PYTHON chooses the interpreter for a new environment.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
if [[ $# -gt 1 || ($# == 1 && ! $1 =~ ^[0-9]+\.[0-9][0-9a-z.+]*$) ]]; then
  echo "'$*' is not a torch version; give one such as 2.9.1" >&2
  exit 2
fi
venv=$root/.venv${1:+-torch$1}
torch=torch==${1:-2.13.0}

# The stamp is written last, so an install that was cut short runs again. So does one for a moved or changed project.
stamp=$venv/.installed
wanted="$torch $root $(cat "$root/pyproject.toml" "$root/scripts/frameworks.txt" | cksum)"
if [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && "$venv/bin/python" -c '' 2>/dev/null; then
  exit 0
fi

# Other tools make environments without pip. Add it, and keep what is there.
[[ -e $venv/bin/pip ]] || "$venv/bin/python" -m ensurepip --default-pip >/dev/null 2>&1 || true

# If pip's script still does not work here, the environment is missing, broken or moved.
if ! "$venv/bin/pip" --version 2>/dev/null | grep -qF "$venv/"; then
  python=
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11; do
    if [[ $(command -v "$candidate") != "$venv"/* ]] &&
      "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      python=$candidate
      break
    fi
  done
  if [[ -z $python ]]; then
    echo "gradcapture needs Python 3.11 or newer. Install it, or name it: PYTHON=/path/to/python $0" >&2
    exit 2
  fi
  echo "Creating $venv" >&2
  "$python" -m venv --clear "$venv"
fi

echo "Installing $torch and gradcapture. The first time, this takes a few minutes." >&2
install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
# torch goes first and alone: the package accepts any release from 2.9, so pip would pick the newest.
"${install[@]}" "$torch" >&2
"${install[@]}" --editable "${root}[dev]" >&2
# The frameworks are pinned for the pinned torch. With another, their tests skip.
if [[ $# == 0 ]]; then
  # DeepSpeed comes as source, and its build imports the installed torch. It compiles nothing here.
  "${install[@]}" "setuptools>=70.1" py-cpuinfo >&2
  DS_BUILD_OPS=0 DS_ACCELERATOR=cpu "${install[@]}" --no-deps --no-build-isolation \
    --requirement "$root/scripts/frameworks.txt" >&2
fi
echo "$wanted" >"$stamp"
