"""Cooperative threads, in which several Trainers share one GPU.

The threads run one at a time, and switch after each batch in a fixed order. Each queues its kernels on its
own CUDA stream, so their batches overlap on the device. No thread is interrupted elsewhere, so seeding, graph
capture and export, which use process-wide state, need no lock.
"""

import logging
import multiprocessing
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")

_current_thread = threading.local()  # Its attribute `pool` exists in the threads of a `ThreadPool`.


def is_concurrent() -> bool:
    """Return whether the caller is in a `ThreadPool` or a worker process, and so runs beside other jobs."""
    return hasattr(_current_thread, "pool") or multiprocessing.parent_process() is not None


@contextmanager
def _preserve_global_state(device: torch.device) -> Iterator[None]:
    """Restore the random generators, the warning filters and Lightning's log levels after the block."""
    with ExitStack() as stack, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
        if device.type == "cuda":  # A CUDA graph refers to the state object, so that is swapped whole.
            generator = torch.cuda.default_generators[device.index]
            stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
        yield


@contextmanager
def _use_own_stream(device: torch.device) -> Iterator[None]:
    """On a GPU, give the calling thread its own CUDA stream and generator state."""
    if device.type != "cuda":
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    generator.graphsafe_set_state(generator.clone_state())
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.default_stream(device))
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


class ThreadPool(Generic[Result]):
    """Cooperative threads. Only the first of `_queue` runs, until it calls `switch_thread` or ends."""

    def __init__(self, jobs: Sequence[Callable[[], Result]], thread_count: int, device: torch.device) -> None:
        self._pending = deque(enumerate(jobs))
        self._device = device
        self._results: dict[int, Result] = {}
        self._errors: list[BaseException] = []
        self._condition = threading.Condition()
        self._queue = deque(
            threading.Thread(target=self._run_thread, daemon=True) for _ in range(thread_count)
        )

    def _wait_until_first(self) -> None:
        with self._condition:
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._queue[0] is threading.current_thread())

    def switch_thread(self) -> None:
        """Let each other thread run until its next switch. Raise `SystemExit` if the jobs must stop."""
        with _preserve_global_state(self._device), self._condition:
            self._queue.rotate(-1)
            self._wait_until_first()
        if self._errors:
            raise SystemExit

    def _run_thread(self) -> None:
        _current_thread.pool = self
        self._wait_until_first()
        try:
            with _use_own_stream(self._device):
                while self._pending and not self._errors:
                    index, job = self._pending.popleft()
                    self._results[index] = job()
        except BaseException as error:
            self._errors.append(error)
        with self._condition:
            self._queue.popleft()
            self._condition.notify_all()

    def _wait_for_threads(self) -> None:
        with self._condition:
            while self._queue:
                self._condition.wait(timeout=1)  # Without a timeout, Windows would not deliver Ctrl-C.

    def run_jobs(self) -> list[Result]:
        """Return the jobs' results. An exception, of a job or a signal, stops each at its next batch."""
        with _preserve_global_state(self._device):
            with self._condition:  # No job runs before all threads have started.
                for thread in self._queue:
                    thread.start()
            try:
                self._wait_for_threads()
            except (KeyboardInterrupt, SystemExit) as error:
                self._errors.append(error)
                self._wait_for_threads()
        if self._errors:
            raise self._errors[0]
        return [result for _, result in sorted(self._results.items())]


def switch_thread(*_: object) -> None:
    """Let the other threads of a `ThreadPool` run. Each Trainer calls it after a batch."""
    if hasattr(_current_thread, "pool"):
        job_time = get_job_time()
        _current_thread.pool.switch_thread()
        _current_thread.suspended_seconds = time.perf_counter() - job_time


def get_job_time() -> float:
    """Return `time.perf_counter()`, less the time for which `switch_thread` has suspended this thread."""
    return time.perf_counter() - getattr(_current_thread, "suspended_seconds", 0.0)
