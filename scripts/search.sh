#!/usr/bin/env bash
# Start search workers for each GPU of this host or, if it has none, one for each core. They share one study.
#   scripts/search.sh te --trials 100
#   WORKERS_PER_GPU=4 scripts/search.sh te --trials 100
# WORKERS overrides their number.
# For several hosts, run it on each with the same --storage postgresql://user@host/database
set -euo pipefail
read -r gpus cores < <(python -c 'import joblib, torch; print(torch.cuda.device_count(), joblib.cpu_count())')
per_gpu=${WORKERS_PER_GPU:-1}
if [[ ! "$per_gpu ${WORKERS:-1}" =~ ^[1-9][0-9]*\ [1-9][0-9]*$ ]]; then
  echo "Error: WORKERS and WORKERS_PER_GPU must be whole numbers above 0." >&2
  exit 2
fi
workers=${WORKERS:-$((gpus > 0 ? gpus * per_gpu : cores))}
IFS=', ' read -ra visible <<<"${CUDA_VISIBLE_DEVICES:-}"
export OMP_NUM_THREADS=$((cores > workers ? cores / workers : 1))

# Assign a GPU to worker $1. Workers on one GPU get equal fractions of its memory, so that an out-of-memory
# trial does not affect the others. 10% is reserved for CUDA's allocations outside PyTorch's allocator.
assign_gpu() {
  local gpu=$(($1 % gpus))
  local gpu_workers=$(((workers - gpu + gpus - 1) / gpus))
  export CUDA_VISIBLE_DEVICES=${visible[gpu]:-$gpu}
  if ((gpu_workers > 1)); then
    local existing=${PYTORCH_CUDA_ALLOC_CONF:-${PYTORCH_ALLOC_CONF:-}}
    printf -v limit 'per_process_memory_fraction:0.%03d' $((900 / gpu_workers))
    export PYTORCH_CUDA_ALLOC_CONF=$limit${existing:+,$existing}
  fi
}

# Stopped workers requeue their trials, so wait for them.
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
for ((worker = 0; worker < workers; worker++)); do
  (
    if ((gpus > 0)); then
      assign_gpu "$worker"
    fi
    exec wcnn search "$@" >/dev/null
  ) &
done
wait
# This runs any trial that a killed worker left, prints the table and writes the best config.
exec wcnn search "$@"
