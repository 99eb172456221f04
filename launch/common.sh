# Read by the launchers beside it. Sets `python`, and `arguments` for `gradcapture run`: the caller's, or else the demo.
# shellcheck shell=bash

has_gradcapture() {
  # Without -P, a checkout in the current folder would pass for an installation.
  "$1" -P -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("gradcapture"))' 2>/dev/null
}

require() {
  for name in "$@"; do
    if [[ -z ${!name:-} ]]; then
      echo "$(basename "$0"): set $name; the top of this script says what it means" >&2
      exit 2
    fi
  done
}

python=${PYTHON:-python}
if ! has_gradcapture "$python"; then
  root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
  python=$root/.venv/bin/python
  if ! has_gradcapture "$python"; then
    "$root/scripts/setup.sh"
  fi
fi

arguments=("$@")
only_settings=true
for argument in "$@"; do
  [[ $argument == *=* && ! -e $argument ]] || only_settings=false
done
if $only_settings; then
  arguments+=(-m gradcapture.demo --parallel "${demo_plan:-ddp}")
fi
