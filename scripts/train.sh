#!/usr/bin/env bash
# Train on every GPU of this host, or on the CPU if it has none.
#   scripts/train.sh te-paper --set seed=1
set -euo pipefail
gpus=$(python -c 'import torch; print(max(torch.cuda.device_count(), 1))')
exec wcnn train --set trainer.devices="$gpus" "$@"
