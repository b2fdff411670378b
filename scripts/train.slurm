#!/usr/bin/env bash
# Two nodes with four GPUs each: sbatch scripts/train.slurm te-paper
# Submit it from a directory that all nodes share. Five minutes before the time limit, the training saves a
# checkpoint and the job is requeued. It then resumes, as it does after preemption.
#SBATCH --job-name=wcnn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export WCNN_CACHE=${WCNN_CACHE:-$PWD/.wcnn-cache}
status=0
srun wcnn train --set trainer.nodes="$SLURM_NNODES" --set trainer.devices="$SLURM_NTASKS_PER_NODE" "$@" ||
  status=$?
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
