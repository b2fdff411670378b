"""Independent jobs on several CPU cores, in forked processes.

A forked process shares the imports and the data of its parent, so it starts in milliseconds, and only its
result is pickled. It must use one thread, since OpenMP's and ONNX Runtime's thread pools do not survive a
fork, and it cannot use CUDA. Where forking is unsafe, as on macOS and Windows, jobs run in the caller.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

from threadpoolctl import threadpool_limits

from wcnn.errors import WcnnError

Item = TypeVar("Item")
Result = TypeVar("Result")

BACKGROUND_NICENESS = 5  # Several background jobs then leave a core to the block that they run beside.

_is_worker = False


def get_core_count() -> int:
    """Return `OMP_NUM_THREADS`, or else the number of CPUs that the process may use."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit() and int(requested):
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_worker_count() -> int:
    """Return the number of jobs that can run at once. It is 1 where no process can be forked."""
    is_nested = _is_worker or multiprocessing.current_process().daemon
    # Outside the main thread, as in a web server, a child could inherit the locks of concurrent threads.
    can_fork = (
        sys.platform == "linux" and not is_nested and threading.current_thread() is threading.main_thread()
    )
    return get_core_count() if can_fork else 1


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_worker(job: Callable[[], Any], connection: Connection) -> None:
    global _is_worker
    _is_worker = True
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C with SIGTERM to its workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    try:
        # Unlike `Connection.send`, this copies torch's tensors, which would be shared until the exit.
        message = pickle.dumps((job(), None))
    except BaseException as error:
        if not isinstance(error, WcnnError):
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        message = pickle.dumps((None, error))
    with suppress(BrokenPipeError):
        connection.send_bytes(message)


class _Worker(Generic[Result]):
    """A forked process that runs `job`. Leaving the context terminates it and waits for its exit."""

    def __init__(self, job: Callable[[], Result]) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=_run_worker, args=(job, writer))
        with writer:
            self._process.start()

    def receive_result(self) -> Result:
        """Wait for the job, and return its result or raise its exception."""
        try:
            result, error = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            self._process.join()
            raise WcnnError(
                f"A worker process ended with code {self._process.exitcode}. If memory ran out, lower "
                "OMP_NUM_THREADS, which limits the number of workers."
            ) from None
        if error is not None:
            raise error
        return result

    def terminate(self) -> None:
        """Send SIGTERM, without waiting for the exit."""
        self._process.terminate()

    def __enter__(self) -> "_Worker[Result]":
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()
        with self.connection, suppress(EOFError, OSError):
            self.connection.recv_bytes()  # A worker that handles SIGTERM would block on a full pipe.
        self._process.join()


@contextmanager
def start_job(job: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Run `job` beside the block, and yield a function that waits for its result.

    With one core, that function's first call runs the job. Leaving the block ends an unfinished job.
    """
    if get_worker_count() == 1:
        yield cache(job)
        return

    def run_at_low_priority() -> Result:
        os.nice(BACKGROUND_NICENESS)
        return job()

    with _Worker(run_at_low_priority) as worker:
        yield cache(worker.receive_result)


def run_jobs(jobs: Sequence[Callable[[], Result]], worker_count: int | None = None) -> list[Result]:
    """Return the result of each job. They start in order, `worker_count` at a time: by default one per core.

    After an exception, of a job or here, each running job gets SIGTERM, and is waited for.
    """
    worker_count = min(worker_count or get_worker_count(), get_worker_count(), len(jobs))
    if worker_count <= 1:
        return [job() for job in jobs]
    results: dict[int, Result] = {}
    running: dict[Any, tuple[int, _Worker[Result]]] = {}

    def terminate_workers() -> None:  # all at once, since each may take seconds to save a checkpoint
        for _, worker in running.values():
            worker.terminate()

    with ExitStack() as stack, ExitStack() as first_stack:
        first_stack.callback(terminate_workers)
        while len(results) < len(jobs):
            index = len(results) + len(running)
            if index < len(jobs) and len(running) < worker_count:
                worker = stack.enter_context(_Worker(jobs[index]))
                running[worker.connection] = (index, worker)
            else:
                index, worker = running.pop(wait(list(running))[0])
                results[index] = worker.receive_result()
    return [results[index] for index in range(len(jobs))]


def map_in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function` of each item, for many short calls: each core gets every n-th item."""
    count = max(1, min(get_worker_count(), len(items)))
    parts: list[list[Result]] = run_jobs(
        [partial(list, map(function, items[i::count])) for i in range(count)]
    )
    return [parts[index % count][index // count] for index in range(len(items))]
