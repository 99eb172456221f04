#!/usr/bin/env bash
# Captures a script under `accelerate launch`, on one node or several. The arguments are those of `gradcapture run`.
#
#   NPROC=8 launch/accelerate.sh capture.dir=out train.py --lr 0.1
#
# NPROC        ranks on this node (2); with fewer GPUs than that, the job runs on the CPU
# NNODES       nodes (1); with more, also NODE_RANK and MASTER_ADDR
# MASTER_PORT  (29500)
# PYTHON       the interpreter; by default the active environment's, or else this checkout's
set -euo pipefail
demo_plan=accelerate
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

nproc=${NPROC:-2} nnodes=${NNODES:-1}
options=(--num_processes $((nproc * nnodes)) --num_machines "$nnodes" --main_process_port "${MASTER_PORT:-29500}")
if ((nnodes > 1)); then
  require NODE_RANK MASTER_ADDR
  options+=(--machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR")
fi
# With --cpu, accelerate would start one process only. This pair gives real ranks, over gloo.
if ((nproc * nnodes > 1)); then
  options+=(--multi_gpu)
fi
if (($(nvidia-smi --list-gpus 2>/dev/null | wc -l) < nproc)); then
  export ACCELERATE_USE_CPU=true
fi

exec "$python" -m accelerate.commands.launch "${options[@]}" -m gradcapture run "${arguments[@]}"
