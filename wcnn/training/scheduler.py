"""Concurrent trials, folds and seeds: in processes on CPU cores, and in threads on a GPU."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from wcnn import parallel
from wcnn.config import STAGES, Config
from wcnn.signals import handle_signals
from wcnn.training.trainer.checkpoints import list_stop_signals
from wcnn.training.trainer.hardware import get_training_device
from wcnn.training.trainer.thread_pool import ThreadPool, is_concurrent

Result = TypeVar("Result")

# Each process adds memory, and each concurrent trial is sampled without the results of the others.
MAX_PROCESS_COUNT = 8
GPU_THREAD_COUNT = 4


def _is_small(config: Config) -> bool:
    """Return whether both stages are pooled CNNs, which use neither many cores nor much of a GPU."""
    stages = [getattr(config.model, name) for name in STAGES]
    return all(stage.layers.startswith("Mix") and not stage.network and not stage.module for stage in stages)


def count_workers(configs: Sequence[Config], job_count: int, requested: int | None = None) -> int:
    """Return how many of `job_count` jobs that train `configs` run at once: up to `requested`, if given.

    By default users' loggers and callbacks get one job at a time, since they may share files or objects.
    """
    trainers = [config.trainer for config in configs]
    devices = {get_training_device(trainer) for trainer in trainers}
    if (
        is_concurrent()
        or len(devices) != 1
        or any(trainer.processes > 1 or trainer.compile for trainer in trainers)
    ):
        return 1
    if not requested and any(trainer.logger or trainer.callbacks for trainer in trainers):
        return 1
    is_small = all(map(_is_small, configs))
    if uses_threads(*devices):
        return min(job_count, requested or (GPU_THREAD_COUNT if is_small else 1))
    # Autograd and CUDA do not survive a fork on a host with a GPU.
    core_count = 1 if torch.cuda.is_available() else parallel.get_worker_count()
    # A worker has one thread, so large networks would be slower if the workers left cores idle.
    uses_cores = is_small or core_count <= min(job_count, MAX_PROCESS_COUNT)
    return min(job_count, core_count, requested or (MAX_PROCESS_COUNT if uses_cores else 1))


def _raise_system_exit(signal_number: int, _frame: object) -> None:
    raise SystemExit(128 + signal_number)


def uses_threads(device: torch.device) -> bool:
    """Return whether concurrent jobs on `device` run in threads, and not in processes."""
    return device.type == "cuda"


def run_training_jobs(
    jobs: Sequence[Callable[[], Result]], worker_count: int, config: Config
) -> list[Result]:
    """Return the result of each job, with `worker_count` from `count_workers` running on the config's device.

    An exception in a job, Ctrl-C or SIGTERM stops all jobs with `SystemExit`, and is raised once they have
    ended. A job in a process must return a picklable result, and its other effects on objects are lost.
    """
    if worker_count <= 1:
        return [job() for job in jobs]
    device = get_training_device(config.trainer)
    with handle_signals(dict.fromkeys(list_stop_signals(), _raise_system_exit)):
        if uses_threads(device):
            return ThreadPool(jobs, worker_count, device).run_jobs()
        return parallel.run_jobs(jobs, worker_count)
