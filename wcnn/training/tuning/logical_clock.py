"""An order for the worker processes' accesses to a study that does not depend on their timing."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.sharedctypes import RawArray

POLL_INTERVAL_SECONDS = 0.01


def _is_alive(process_id: int) -> bool:
    try:
        os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    return True


class LogicalClock:
    """A logical time for each of `process_count` forked workers, in shared memory.

    Sampling and pruning read the other trials, so with real timing one seed would give different studies.
    Here a worker adds the estimated cost of an epoch to its time before it trains, and accesses the study
    only while its time is the earliest. A wrong estimate makes a worker wait. With one process nothing waits.
    """

    def __init__(self, process_count: int = 1) -> None:
        self._times = RawArray("d", process_count)
        self._process_ids = RawArray("q", [os.getpid()] * process_count)
        self._index = 0

    @contextmanager
    def register_worker(self, index: int) -> Iterator[None]:
        """Make this process the worker `index` within the block. After it, no other waits for that worker."""
        self._index = index % len(self._times)
        self._process_ids[self._index] = os.getpid()
        try:
            self.wait_until_earliest()
            yield
        finally:
            self.advance_time(math.inf)

    def advance_time(self, duration: float) -> None:
        """Let earlier workers proceed. Call `wait_until_earliest` before the next access to the study."""
        self._times[self._index] += duration

    def wait_until_earliest(self) -> None:
        """Block while a live worker has an earlier time, or the same time and a lower index."""
        own_key = (self._times[self._index], self._index)
        for index in range(len(self._times)):
            while (self._times[index], index) < own_key and _is_alive(self._process_ids[index]):
                time.sleep(POLL_INTERVAL_SECONDS)
