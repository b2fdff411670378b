"""The interface between a plant simulator and the code that writes its runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from wcnn.config import NORMAL


@dataclass(frozen=True)
class Plant:
    """A simulator at one operating point, and the layout of its runs.

    Attributes:
        name: Part of the cache key of the plant's runs.
        version: Also part of the cache key. Increment it whenever the runs change.
        tags: The name of each column.
        period: Seconds between samples.
        onset: The index of the first faulty sample.
        fault_prefix: A fault's class name is this prefix and its number.
        fault_count: Faults are numbered from 1 to this.
        default_faults: The faults in the benchmark.
        simulate: Takes the fault number, the load and a random generator. Returns samples x tags.
    """

    name: str
    version: int
    tags: Sequence[str]
    period: int
    onset: int
    fault_prefix: str
    fault_count: int
    default_faults: Sequence[int]
    simulate: Callable[[int, float, np.random.Generator], np.ndarray]

    def get_class_name(self, fault: int) -> str:
        """Return the label of a fault's rows. Fault 0 is normal operation."""
        return f"{self.fault_prefix}{fault}" if fault else NORMAL
