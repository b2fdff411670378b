"""Concatenation of consecutive files, such as a historian's hourly exports."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.preprocessing.resampling import is_same_period
from wcnn.data.recording import Recording, normalize_name, to_seconds


def _get_time_range(recording: Recording) -> np.ndarray:
    """Return the first and the last time, in seconds."""
    assert recording.time is not None
    return to_seconds(recording.time[[0, -1]])


def _is_continuation(previous: Recording, following: Recording, max_gap_rows: int) -> bool:
    """Return whether `following` repeats the last row of `previous`, or skips up to `max_gap_rows`."""
    period = previous.period or 0
    if not is_same_period(following.period or 0, period):
        return False
    step_count = round((_get_time_range(following)[0] - _get_time_range(previous)[1]) / period)
    if step_count == 0:
        return np.array_equal(previous.values[-1], following[:1].select(previous.tags)[0], equal_nan=True)
    return 1 <= step_count <= max_gap_rows + 1


def _concatenate_chain(chain: Sequence[Recording]) -> Recording:
    """Return consecutive recordings as one. A row that ends one and starts the next is kept once."""
    first = chain[0]
    if len(chain) == 1:
        return first
    parts = [first]
    for previous, following in zip(chain, chain[1:]):
        step = _get_time_range(following)[0] - _get_time_range(previous)[1]
        parts.append(following[1:] if step < (first.period or 0) / 2 else following)
    assert first.time is not None
    return replace(
        first,
        values=np.concatenate([part.select(first.tags) for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        time=first.time.append([part.time for part in parts[1:]]),
        labelled=any(part.labelled for part in parts),
    )


def _find_chains(recordings: Sequence[Recording], indices: list[int], max_gap_rows: int) -> list[list[int]]:
    """Group `indices` into chains of consecutive recordings. Ambiguous links (twin units) are dropped."""
    time_ranges = np.array([_get_time_range(recordings[index]) for index in indices])
    starts = time_ranges[:, 0]
    successors = defaultdict(list)
    predecessor_counts = Counter[int]()
    for index, (start, end) in zip(indices, time_ranges):
        max_distance = (max_gap_rows + 2) * (recordings[index].period or 0)
        is_near = (starts > start) & (np.abs(starts - end) <= max_distance)
        for candidate in np.array(indices)[is_near].tolist():
            if _is_continuation(recordings[index], recordings[candidate], max_gap_rows):
                successors[index].append(candidate)
                predecessor_counts[candidate] += 1
    links = {
        index: successor
        for index, (successor, *others) in successors.items()
        if not others and predecessor_counts[successor] == 1
    }
    chains = [[index] for index in sorted(set(indices) - set(links.values()))]
    for chain in chains:
        while chain[-1] in links:
            chain.append(links[chain[-1]])
    return chains


def join_contiguous(
    recordings: Sequence[Recording],
    settings: DataConfig,
    get_group: Callable[[Recording], Hashable] = lambda _: None,
) -> list[Recording]:
    """Concatenate timed recordings that are consecutive and have the same tags, time zone and `get_group`.

    `settings.hold` samples may be absent between two. Without `settings.join`, nothing is concatenated.
    The input may be in any order, which is kept: a result has the position and name of its earliest part.
    """
    if not settings.join:
        return list(recordings)
    chains = []
    groups = defaultdict(list)
    for index, recording in enumerate(recordings):
        if recording.time is None or not recording.period or not len(recording):
            chains.append([index])
        else:
            zone = str(recording.time.tz) if isinstance(recording.time, pd.DatetimeIndex) else None
            groups[frozenset(map(normalize_name, recording.tags)), zone, get_group(recording)].append(index)
    for indices in groups.values():
        chains += _find_chains(recordings, indices, settings.hold)
    return [_concatenate_chain([recordings[index] for index in chain]) for chain in sorted(chains)]
