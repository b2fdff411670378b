"""The rank of this process in a distributed run, from the launcher's environment variables."""

import os

from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

from wcnn.config import TrainerConfig
from wcnn.errors import WcnnError


def _count_srun_tasks() -> int:
    """Return the number of tasks of this Slurm step, or 1 if srun is not the launcher of this process.

    `SLURMEnvironment.detect` reads `SLURM_NTASKS`, which a batch script also has without srun, and it ignores
    jobs named `interactive` or `bash`.
    """
    return 1 if "LOCAL_RANK" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def _translate_slurm_variables(settings: TrainerConfig) -> dict[str, str]:
    """Return torchrun's variables for an srun task.

    `SLURMEnvironment` rejects `srun --ntasks`, and cannot run one task for each node.
    """
    task_count = _count_srun_tasks()
    node_count = int(os.environ.get("SLURM_STEP_NUM_NODES", settings.nodes))
    if task_count not in (settings.processes, settings.nodes) or node_count != settings.nodes:
        raise WcnnError(
            f"srun started {task_count} tasks on {node_count} nodes, but trainer.devices x trainer.nodes is "
            f"{settings.devices} x {settings.nodes}. Start one task for each device, or one for each node."
        )
    first_host = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
    job_port = 15000 + int(os.environ["SLURM_JOB_ID"]) % 10000  # as in `SLURMEnvironment`
    variables = {
        "NODE_RANK": os.environ["SLURM_NODEID"],
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", first_host),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(job_port)),
    }
    if task_count == settings.processes:
        variables["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    return variables


def get_launch_variables(settings: TrainerConfig) -> dict[str, str]:
    """Return the environment variables from which `LightningEnvironment` reads the rank of this process.

    They are `NODE_RANK`, `MASTER_ADDR` and `MASTER_PORT`, and `LOCAL_RANK` if a launcher has started every
    process of this node. There are none on one device, which ignores any launcher. It raises `WcnnError` if
    `settings` and the environment disagree, since a process would block forever.
    """
    if settings.processes == 1:
        return {}
    if _count_srun_tasks() > 1:
        return _translate_slurm_variables(settings)
    environment = LightningEnvironment()
    is_launched = environment.creates_processes_externally
    world_size = int(os.environ.get("WORLD_SIZE", settings.processes))
    if is_launched and world_size != settings.processes:
        raise WcnnError(
            f"WORLD_SIZE is {world_size}, but trainer.devices x trainer.nodes is {settings.devices} x "
            f"{settings.nodes}. Start one process for each device."
        )
    if (is_launched or settings.nodes > 1) and "MASTER_PORT" not in os.environ:
        raise WcnnError(
            "MASTER_PORT is not set. Set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node, or start the "
            "processes with srun or torchrun."
        )
    node_rank = environment.node_rank()
    if not 0 <= node_rank < settings.nodes:
        raise WcnnError(f"NODE_RANK is {node_rank}, but trainer.nodes is {settings.nodes}. Correct one.")
    variables = {
        "NODE_RANK": str(node_rank),
        "MASTER_ADDR": environment.main_address,
        "MASTER_PORT": str(environment.main_port),
    }
    if is_launched:
        variables["LOCAL_RANK"] = str(environment.local_rank())
    return variables


def is_global_zero(launch_variables: dict[str, str]) -> bool:
    """Return whether `launch_variables` are those of the process that logs, calibrates and saves."""
    return all(int(launch_variables.get(name, 0)) == 0 for name in ("NODE_RANK", "LOCAL_RANK"))


def create_cluster_environment(settings: TrainerConfig) -> ClusterEnvironment:
    """Return the Trainer's environment, without Lightning's requeueing, whose checkpoint has no stage."""
    if settings.processes > 1 and _count_srun_tasks() > 1:
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment()
