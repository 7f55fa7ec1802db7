#!/bin/bash
# A torchrun job under rankwatch, which Prometheus finds by itself:
#
#   sbatch --nodes 4 train.sbatch train.py --your-flags
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
set -euo pipefail

if (($# == 0)); then
  echo "name the script to run: sbatch train.sbatch train.py [ARGUMENT...]" >&2
  exit 2
fi

# Prometheus reads this directory, so it must be on a file system that both can see.
export RANKWATCH_TARGETS_DIR=${RANKWATCH_TARGETS_DIR:-/shared/rankwatch/targets}
# The evidence stays with the job's log, where you can reach it once the nodes are given back.
export RANKWATCH_INCIDENT_DIR=${RANKWATCH_INCIDENT_DIR:-$SLURM_SUBMIT_DIR/incidents}

# With `stop`, a hang ends the job and frees its nodes. See docs/stopping.md for the requeue.
export RANKWATCH_ON_STUCK=${RANKWATCH_ON_STUCK:-report}

master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# rankwatch goes inside srun: each node needs its own agent. The run's name is the job id.
# Only the node knows its SLURM_NODEID, hence the inner shell.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 \
  rankwatch run -- bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" \
  --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
  --master-addr="$master" \
  --master-port="${MASTER_PORT:-29500}" \
  "$@"
