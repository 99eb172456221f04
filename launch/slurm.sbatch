#!/usr/bin/env bash
# Captures a script on the nodes of a Slurm job. The arguments are those of `gradcapture run`.
#
#   sbatch --nodes 2 --gpus-per-node 8 launch/slurm.sbatch capture.dir=out train.py --lr 0.1
#
# It stands alone, because sbatch runs a copy of it. Submit it from the environment that has gradcapture.
# A node's one task is torchrun, so all its ranks share that task's CPUs: 16, or what sbatch --cpus-per-task says.
#
# NPROC         ranks on each node (its GPUs, or else 2)
# MASTER_PORT   (one that follows from the job's number)
# MAX_RESTARTS  how often torchrun may restart the job (0)
# PYTHON        the interpreter (python)
#
#SBATCH --job-name=gradcapture
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --open-mode=append
set -euo pipefail

if [[ -z ${SLURM_JOB_NODELIST:-} || $# == 0 ]]; then
  echo "usage: sbatch --nodes N launch/slurm.sbatch [KEY=VALUE ...] SCRIPT [ARGS ...]" >&2
  exit 2
fi

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
nnodes=${SLURM_JOB_NUM_NODES:-$SLURM_NNODES}
options=(
  --nnodes="$nnodes"
  --nproc-per-node="${NPROC:-${SLURM_GPUS_ON_NODE:-2}}"
  --master-addr="${hosts%%$'\n'*}"
  --master-port="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
  --max-restarts="${MAX_RESTARTS:-0}"
)

# One torchrun on each node. The inner shell fills in the node's number, and the arguments pass through it untouched.
# Some releases of srun do not inherit the job's --cpus-per-task.
# shellcheck disable=SC2016
exec srun --nodes="$nnodes" --ntasks-per-node=1 --kill-on-bad-exit=1 \
  ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c 'exec "$0" -m torch.distributed.run --node-rank="$SLURM_NODEID" "$@"' \
  "${PYTHON:-python}" "${options[@]}" -m -- gradcapture run "$@"
