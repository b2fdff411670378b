"""`scripts/search.sh` divides the GPUs and cores among its workers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def run_launcher(gpu_count, **variables):
    """Run the launcher with stubs for Python and wcnn. Return the workers' variables, sorted."""
    record = 'echo "${CUDA_VISIBLE_DEVICES-unset} ${PYTORCH_CUDA_ALLOC_CONF-all} $OMP_NUM_THREADS" >>calls'
    for name, command in {"python": f"echo {gpu_count} 4", "wcnn": record}.items():
        Path(name).write_text(f"#!/bin/sh\n{command}\n")
        Path(name).chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"} | variables
    subprocess.run(["bash", ROOT / "scripts" / "search.sh", "te"], env=environment, check=True)
    *calls, _ = Path("calls").read_text().replace("per_process_memory_fraction:", "").splitlines()
    return sorted(calls)


@pytest.mark.skipif(not shutil.which("bash"), reason="the launcher needs bash")
@pytest.mark.parametrize(
    ("gpu_count", "variables", "expected"),
    [
        (0, {"CUDA_VISIBLE_DEVICES": ""}, [" all 1"] * 4),
        (0, {"CUDA_VISIBLE_DEVICES": "-1", "WORKERS": "2"}, ["-1 all 2"] * 2),
        (2, {}, ["0 all 2", "1 all 2"]),
        (1, {"WORKERS_PER_GPU": "3"}, ["0 0.300 1"] * 3),
        (2, {"CUDA_VISIBLE_DEVICES": "5,7", "WORKERS": "3"}, ["5 0.450 1", "5 0.450 1", "7 all 1"]),
        (1, {"WORKERS": "2", "PYTORCH_CUDA_ALLOC_CONF": "mine:1"}, ["0 0.450,mine:1 2"] * 2),
    ],
)
def test_launcher_distributes_visible_gpus(gpu_count, variables, expected):
    assert run_launcher(gpu_count, **variables) == expected
