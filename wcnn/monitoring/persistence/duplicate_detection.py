"""Distinguishes a feed that resends samples after a restart from one whose clock was set back."""

import math
from dataclasses import dataclass

import numpy as np

from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.pipeline import Pipeline
from wcnn.monitoring.reading import Result
from wcnn.serialization import stored

_STRIDES = 4 ** np.arange(13)  # The last level spans 500 years of one-minute samples.
_SLOT_COUNT = 16
_TAG_COUNT = 4  # in a fingerprint
_INDEX, _TIME, _VALUES = 0, 1, slice(2, None)


@dataclass(init=False)
class DuplicateDetector:
    """Keeps fingerprints of accepted samples: of all recent ones, and of exponentially fewer older ones.

    Attributes:
        columns: The indices of the tags whose values are kept: those that are constant for the fewest rows.
        fingerprints: Levels x slots x (index, time, values). Level k is a ring buffer of each 4**k-th sample.
    """

    columns: np.ndarray = stored("columns")
    fingerprints: np.ndarray = stored("marks")
    sample_count: int = stored("count")

    def __init__(self, model: ModelComponents) -> None:
        self.columns = np.argsort(model.ranges.max_flat_rows[:-1], kind="stable")[:_TAG_COUNT]
        self._tolerance = (model.period or 0) / 100  # seconds within which two times are equal
        self._last_time = math.inf
        self._unmatched_count = 0  # old samples in time order since the last one that reached a fingerprint
        self.reset()

    def reset(self) -> None:
        """Discard all fingerprints."""
        self.fingerprints = np.full((len(_STRIDES), _SLOT_COUNT, 2 + len(self.columns)), np.nan)
        self.sample_count = 0

    def process_sample(self, pipeline: Pipeline, values: np.ndarray, seconds: np.ndarray) -> list[Result]:
        """Pass one row to `pipeline`, and tell it whether an old time is a duplicate or a clock reset."""
        (time,) = seconds.tolist()
        grid = pipeline.features.grid
        last_time = grid.last_accepted_time
        if last_time is not None and time <= last_time:
            is_duplicate = self._is_duplicate(time, values[0])
            if is_duplicate is not None:
                grid.is_resumed = is_duplicate
        results = pipeline.process_samples(values, seconds)
        if grid.last_accepted_time != last_time:
            if last_time is not None and time < last_time:
                self.reset()
            self._add_fingerprint(time, values[0])
        return results

    def _add_fingerprint(self, seconds: float, values: np.ndarray) -> None:
        levels = np.flatnonzero(self.sample_count % _STRIDES == 0)
        slots = self.sample_count // _STRIDES[levels] % _SLOT_COUNT
        self.fingerprints[levels, slots] = [self.sample_count, seconds, *values[self.columns]]
        self.sample_count += 1

    def _is_duplicate(self, seconds: float, values: np.ndarray) -> bool | None:
        """Return whether the next sample with an old time was accepted before, or None if that is unknown."""
        fingerprints = self.fingerprints.reshape(-1, self.fingerprints.shape[-1])
        times = fingerprints[:, _TIME]
        is_passed = (times > self._last_time + self._tolerance) & (times <= seconds + self._tolerance)
        if seconds < self._last_time or is_passed.any():
            self._unmatched_count = 0
        self._unmatched_count += seconds > self._last_time
        self._last_time = seconds

        matches = fingerprints[np.abs(times - seconds) <= self._tolerance]
        if len(matches):
            old, new = matches[0, _VALUES], values[self.columns]
            # A state file of format 2 has values that were rounded to float32.
            is_equal = (old == new) | (old == new.astype(np.float32)) | np.isnan(old + new)
            return bool(2 * is_equal.sum() > len(is_equal))
        next_indices = fingerprints[times > seconds, _INDEX]
        if not len(next_indices):
            return None
        # If more samples arrive between two fingerprints than were accepted there, not all are duplicates.
        capacity = next_indices.min() - fingerprints[times < seconds, _INDEX].max(initial=0)
        return False if is_passed.any() or self._unmatched_count > capacity else None
