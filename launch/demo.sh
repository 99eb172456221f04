#!/usr/bin/env bash
# Captures the built-in demo on 2 ranks, after setting up .venv if needed, and says what to look at next.
# Arguments are more settings: launch/demo.sh parallel=fsdp
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/gradcapture" launch capture.tensors=true 'capture.wrt=[*.attn.*]' "$@"
