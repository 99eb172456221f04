#!/usr/bin/env bash
# Captures a script under torchrun, on one node or several. The arguments are those of `gradcapture run`.
#
#   NPROC=8 launch/torchrun.sh capture.dir=out train.py --lr 0.1
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 NPROC=8 launch/torchrun.sh capture.dir=out train.py    # on each node
#
# NPROC         ranks on this node (2)
# NNODES        nodes (1); with more, also NODE_RANK, MASTER_ADDR and MASTER_PORT (29500)
# MAX_RESTARTS  how often torchrun may restart the job (0)
# PYTHON        the interpreter; by default the active environment's, or else this checkout's
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

if [[ ${NNODES:-1} == 1 ]]; then
  nodes=(--standalone --local-addr=127.0.0.1)
else
  require NODE_RANK MASTER_ADDR
  nodes=(--nnodes="$NNODES" --node-rank="$NODE_RANK" --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}")
fi

# After `--`, torchrun no longer takes a script's flag for an abbreviation of its own.
exec "$python" -m torch.distributed.run "${nodes[@]}" --nproc-per-node="${NPROC:-2}" \
  --max-restarts="${MAX_RESTARTS:-0}" -m -- gradcapture run "${arguments[@]}"
