"""Removal of duplicate rows, and of spikes in training data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

import numpy as np
import pandas as pd

from wcnn.config import NORMAL, SplitConfig
from wcnn.data.array_operations import find_true_spans
from wcnn.data.precision import is_constant
from wcnn.data.preprocessing.duplicates import find_duplicate_rows
from wcnn.data.preprocessing.sensor_ranges import SPIKE_FACTOR
from wcnn.data.recording import Recording, to_seconds
from wcnn.data.row_operations import find_slices
from wcnn.data.splitting import TEST, TRAIN, get_named_split

_MAX_SAMPLED_VALUES = 5_000_000
_OUT_OF_RANGE_FACTOR = 25  # times the spike threshold


def drop_overlaps(recordings: Sequence[Recording], window_size: int) -> list[Recording]:
    """Return the segments that remain when each copy of `window_size` or more earlier rows is dropped."""
    if len(recordings) == 1:
        return list(recordings)
    segments = []
    for recording, is_duplicate in zip(recordings, find_duplicate_rows(recordings)):
        for start, stop in find_true_spans(is_duplicate):
            is_duplicate[start:stop] = stop - start >= window_size
        segments += [recording[rows] for rows in find_slices(~is_duplicate)]
    return segments


def drop_repeated_exports(recordings: Sequence[Recording]) -> list[Recording]:
    """Drop each recording that copies another, and the rows in which two exports of one history overlap.

    Runs that share only a lead-in, as simulated ones do, stay whole. A labeled copy is preferred.
    """
    times = [np.full(len(run), np.nan) if run.time is None else to_seconds(run.time) for run in recordings]
    if len(recordings) == 1 or pd.Index(np.concatenate(times)).is_unique:
        return list(recordings)
    order = sorted(range(len(recordings)), key=lambda index: not recordings[index].labelled)
    kept = list(recordings)
    seen_seconds = np.empty(0)
    seen_labels = {NORMAL}
    for index, is_copy in zip(order, find_duplicate_rows([recordings[index] for index in order])):
        recording, seconds = recordings[index], times[index]
        if is_copy.any() and seen_labels.issuperset(recording.labels[is_copy]):
            is_overlap = np.array_equal(is_copy, np.isin(seconds, seen_seconds))
            kept[index] = recording[~is_copy] if is_copy.all() or is_overlap else recording
        seen_seconds = np.append(seen_seconds, seconds)
        seen_labels.update(pd.unique(recording.labels))
    return [recording for recording in kept if len(recording)]


def _count_significant_digits(recording: Recording) -> int:
    """Return the median number of significant digits in about 16 x 16 of the values, up to float32's six."""
    sample = recording.values[:: 1 + len(recording) // 16, :16]
    texts = (np.format_float_scientific(value, 5, trim="-") for value in sample[np.isfinite(sample)])
    return median_low([sum(map(str.isdigit, text.partition("e")[0])) for text in texts] or [0])


def drop_duplicate_rows(
    recordings: Sequence[Recording], settings: SplitConfig, test: Sequence[Recording] = ()
) -> list[Recording]:
    """Keep one copy of each row, so that no row can be in two splits.

    The copy in a held-out file is preferred, then a labeled one, one with more tags, and one with more
    digits. Test runs without dates keep all rows: simulated runs that share a seed share their normal
    lead-in, and a test run needs it to measure a delay. They come last in the result, after the remaining
    segments of the other `recordings`. Every copy of a row of the separate `test` data is dropped.
    """
    splits = [get_named_split(recording, settings) or TRAIN for recording in recordings]
    priorities = [
        (split, recording.labelled, len(recording.tags), _count_significant_digits(recording))
        for split, recording in zip(splits, recordings)
    ]
    order = sorted(range(len(recordings)), key=priorities.__getitem__, reverse=True)
    masks = find_duplicate_rows([*test, *(recordings[index] for index in order)])[len(test) :]
    segments, test_runs = [], []
    for recording, split, rank in zip(recordings, splits, np.argsort(order)):
        if split == TEST and not isinstance(recording.time, pd.DatetimeIndex):
            test_runs.append(recording)
        else:
            segments += [recording[rows] for rows in find_slices(~masks[rank])]
    return segments + test_runs


def mask_spikes(
    recordings: Sequence[Recording], tags: Sequence[str], max_fill_rows: int
) -> tuple[list[Recording], Counter[str]]:
    """Return the `tags` of `recordings` with NaN for each spike in normal rows, and each tag's spike count.

    A spike lies far outside the middle 98% of normal values, and would inflate its tag's scale. An excursion
    of over `max_fill_rows` rows is a process state instead, unless it is `_OUT_OF_RANGE_FACTOR` times as far.
    """
    stride = 1 + sum(recording.values.size for recording in recordings) // _MAX_SAMPLED_VALUES
    subsamples = (recording[::stride] for recording in recordings)
    normal_rows = [subsample.select(tags)[subsample.labels == NORMAL] for subsample in subsamples]
    sample = np.vstack([np.empty((0, len(tags))), *normal_rows])
    sample[~np.isfinite(sample)] = np.nan
    low, high = pd.DataFrame(sample).quantile([0.01, 0.99]).to_numpy()
    center = (low + high) / 2
    threshold = np.where(is_constant(low, high), np.inf, SPIKE_FACTOR * (high - low))
    cleaned = []
    notes = Counter[str]()
    for recording in recordings:
        values = recording.select(tags)
        is_outlier = (values > center + threshold) | (values < center - threshold)
        is_outlier &= np.isfinite(values) & (recording.labels == NORMAL)[:, None]
        if is_outlier.any():
            values = values.copy()
        for tag in np.flatnonzero(is_outlier.any(axis=0)).tolist():
            for start, stop in find_true_spans(is_outlier[:, tag]).tolist():
                distance = abs(values[start, tag] - center[tag])
                if stop - start <= max(max_fill_rows, 1) or distance > _OUT_OF_RANGE_FACTOR * threshold[tag]:
                    values[start:stop, tag] = np.nan
                    notes[f"spikes in normal data of {tags[tag]} read as missing"] += stop - start
        cleaned.append(replace(recording, tags=list(tags), values=values))
    return cleaned, notes
