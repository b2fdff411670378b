"""The rank of a process under each launcher."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import wcnn
from wcnn.config import TrainerConfig
from wcnn.training.distributed.environment import get_launch_variables

ROOT = Path(__file__).parents[3]
MASTER = {"MASTER_ADDR": "host", "MASTER_PORT": "1234"}
SBATCH = {"SLURM_JOB_ID": "70042", "SLURM_NNODES": "2", "SLURM_NTASKS": "2"}
SRUN = SBATCH | {
    "SLURM_STEP_NODELIST": "gpu[03-04]",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "2",
}
SLURM_NODE = {"MASTER_ADDR": "gpu03", "MASTER_PORT": "15042", "NODE_RANK": "1"}


@pytest.mark.parametrize(
    ("variables", "devices", "nodes", "expected"),
    [
        (SRUN | {"NODE_RANK": "1"}, 1, 1, {}),
        (MASTER | {"NODE_RANK": "1"}, 4, 2, MASTER | {"NODE_RANK": "1"}),
        (
            MASTER | {"GROUP_RANK": "1", "LOCAL_RANK": "3"},
            4,
            2,
            MASTER | {"NODE_RANK": "1", "LOCAL_RANK": "3"},
        ),
        (MASTER | SBATCH, 2, 1, MASTER | {"NODE_RANK": "0"}),
        (SRUN, 4, 2, SLURM_NODE | {"LOCAL_RANK": "2"}),
        (SRUN | {"SLURM_JOB_NAME": "interactive"}, 4, 2, SLURM_NODE | {"LOCAL_RANK": "2"}),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "2"}, 4, 2, SLURM_NODE),
    ],
    ids=["one device", "manual", "torchrun", "sbatch", "srun", "srun interactive", "srun by node"],
)
def test_each_launcher_determines_rank(monkeypatch, variables, devices, nodes, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert get_launch_variables(TrainerConfig(devices=devices, nodes=nodes)) == expected


@pytest.mark.parametrize(
    ("variables", "devices", "nodes", "message"),
    [
        (SRUN | {"SLURM_STEP_NUM_TASKS": "6"}, 4, 2, "6 tasks"),
        (SRUN, 8, 1, "on 2 nodes"),
        (MASTER | {"LOCAL_RANK": "0", "WORLD_SIZE": "3"}, 2, 1, "WORLD_SIZE is 3"),
        (MASTER | {"NODE_RANK": "2"}, 1, 2, "NODE_RANK is 2"),
        (SBATCH, 1, 2, "MASTER_PORT is not set"),
    ],
)
def test_inconsistent_launch_is_rejected(monkeypatch, variables, devices, nodes, message):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(wcnn.WcnnError, match=message):
        get_launch_variables(TrainerConfig(devices=devices, nodes=nodes))


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize(("status", "is_requeued"), [(0, False), (2, False), (143, False), (138, True)])
def test_slurm_script_requeues_only_after_sigusr1(status, is_requeued):
    mocks = f'srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}; source "$0"'
    environment = os.environ | SBATCH | {"SLURM_NTASKS_PER_NODE": "4"}
    result = subprocess.run(
        ["bash", "-c", mocks, ROOT / "scripts" / "train.slurm"], env=environment, capture_output=True
    )
    assert (result.returncode, result.stdout) == (status, b"requeue 70042\n" * is_requeued)
