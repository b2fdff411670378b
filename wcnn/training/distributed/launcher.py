"""The worker processes of one distributed training.

None of Lightning's launchers can start them without running the user's script again: `ddp` repeats the
command, `spawn` and `forkserver` import `__main__`, and `fork` fails once OpenMP or CUDA is in use. The
executor of joblib starts new interpreters that import only the function that they run.
"""

import logging
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from joblib.externals.loky import ProcessPoolExecutor

from wcnn.config import STAGES, Config
from wcnn.errors import WcnnError
from wcnn.networks.dynamic_import import find_class

log = logging.getLogger(__name__)

IDLE_TIMEOUT = 60  # seconds, after which the worker of a killed parent exits
_has_used_external_processes = False


@contextmanager
def _join_process_group(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` within the block, and then undo the changes that Lightning's DDP makes to a process."""
    previous = {name: os.environ.get(name) for name in (*variables, "OMP_NUM_THREADS")}
    thread_count = torch.get_num_threads()
    os.environ.update(variables)
    try:
        yield
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        torch.set_num_threads(thread_count)
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _initialize_worker(class_paths: list[str]) -> None:
    """Import the classes that the parent has imported, and log only errors."""
    logging.getLogger("wcnn").setLevel(logging.ERROR)
    for path in class_paths:
        if path.startswith("__main__."):
            raise WcnnError(f"The worker processes cannot import {path}. Move it into a module.")
        find_class(path, object, "the config")


def _run_worker(pickled_function: bytes, variables: Mapping[str, str]) -> None:
    with _join_process_group(variables):
        try:
            pickle.loads(pickled_function)()
        except Exception as error:  # The parent would report only a lost connection.
            is_unexpected = not isinstance(error, WcnnError)
            log.error("Local rank %s failed: %s", variables["LOCAL_RANK"], error, exc_info=is_unexpected)
            raise


@contextmanager
def _start_workers(
    function: Callable[[], object], config: Config, variables: Mapping[str, str]
) -> Iterator[None]:
    """Run `function` on each local rank above 0. An exception in the block kills the workers."""
    stages = [getattr(config.model, stage) for stage in STAGES]
    paths = [path for stage in stages for path in (stage.network, stage.module) if path]
    paths += [spec.class_path for spec in config.trainer.callbacks]
    # The executor would pickle in a thread, while the block changes the caches of the function's data. It
    # reports an error only to the future, so the rendezvous would block.
    pickled_function = pickle.dumps(function)
    with ExitStack() as stack:
        executors = [ProcessPoolExecutor(1, timeout=IDLE_TIMEOUT) for _ in range(1, config.trainer.devices)]
        for executor in executors:
            stack.callback(executor.shutdown, kill_workers=True)
        # A worker that cannot start must raise here, since the rendezvous would block on it.
        for future in [executor.submit(_initialize_worker, paths) for executor in executors]:
            future.result()
        futures = [
            executor.submit(_run_worker, pickled_function, {**variables, "LOCAL_RANK": str(rank)})
            for rank, executor in enumerate(executors, 1)
        ]
        yield
        for future in futures:
            future.result()


@contextmanager
def open_process_group(
    worker_function: Callable[[], object], config: Config, launch_variables: Mapping[str, str]
) -> Iterator[None]:
    """Make the Trainers within the block part of a distributed run. On one device it does nothing.

    `worker_function` must fit the same stages as the block. It runs on the other devices of this node, unless
    `launch_variables`, from `get_launch_variables`, show that a launcher has started their processes.
    """
    global _has_used_external_processes
    if config.trainer.processes == 1:
        yield
        return
    if _has_used_external_processes:
        raise WcnnError(
            "The job's other processes ended with its first training. Launch each training as its own step."
        )
    is_launched = "LOCAL_RANK" in launch_variables
    _has_used_external_processes = is_launched or config.trainer.nodes > 1
    variables = {"LOCAL_RANK": "0", "WORLD_SIZE": str(config.trainer.processes), **launch_variables}
    workers = nullcontext() if is_launched else _start_workers(worker_function, config, variables)
    with _join_process_group(variables), workers:
        yield
