"""Joins of series on their times: the tags of a long table, of several time columns, or of several files."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePath

import numpy as np
import pandas as pd

from wcnn.config import NORMAL, DataConfig
from wcnn.data import size_limits
from wcnn.data.file_format import Format
from wcnn.data.parsing.column_roles import select_tags
from wcnn.data.preprocessing import resampling
from wcnn.data.recording import Recording, normalize_name, to_seconds
from wcnn.errors import WcnnError


def merge_series(recording: Recording, series: Sequence[Recording], settings: DataConfig) -> Recording:
    """Return `recording` with each of `series` as a column, at the union of their times or resampled."""
    indexes = [part.time for part in series if part.time is not None]
    times = indexes[0].append(indexes[1:])
    labels = np.concatenate([part.labels for part in series])
    faults_first = np.argsort(labels == NORMAL, kind="stable")  # A fault label on any tag's row wins.
    seconds, first_at_time = np.unique(to_seconds(times)[faults_first], return_index=True)
    rows = faults_first[first_at_time]
    recording = replace(recording, time=times[rows], labels=labels[rows])

    if settings.resample:
        grid, max_age = resampling.make_grid(seconds, len(series), settings)
    else:
        grid, max_age = seconds, 0.0
        if 1.5 * max(map(len, series)) < len(grid):
            raise WcnnError("its tags have different timestamps. Set data.resample to a period such as 1min.")
    size_limits.check_size("it", len(grid), len(series))
    columns = [
        resampling.forward_fill_to_grid(to_seconds(part.time), part.values[:, 0], grid, max_age)
        for part in series
    ]
    values = np.stack(columns, axis=1, dtype=float)
    if settings.resample:
        return resampling.replace_rows(recording, grid, values)
    return replace(recording, values=values)


def _extract_series(parts: Sequence[Recording], tag: str, settings: DataConfig) -> Recording:
    """Return the sorted rows of `tag` in all `parts`. In resampling, an empty cell is no report."""
    indexes = [part.time for part in parts if part.time is not None]
    values = np.vstack([part.select([tag]) for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    series = Recording(tag, [tag], values, labels, indexes[0].append(indexes[1:]))
    return resampling.sort_by_time(series[~np.isnan(values[:, 0])] if settings.resample else series, settings)


def merge_recordings(parts: Sequence[Recording], name: str, settings: DataConfig) -> Recording:
    """Return the outer join of `parts` on their times. The parts of one tag are concatenated."""
    parts_by_tag = defaultdict(list)
    notes = Counter[str]()
    for part in parts:
        if part.time is None or _get_time_type(part) != _get_time_type(parts[0]):
            raise WcnnError(
                f"{part.name} has no times, or times of another kind than {parts[0].name}, so they cannot be "
                "merged. Set data.time, or data.timezone if only one has a UTC offset."
            )
        notes.update(part.notes)
        for tag in part.tags:
            parts_by_tag[tag].append(part)
    tags = select_tags(list(parts_by_tag), settings)
    size_limits.check_size("it", 0, len(tags))
    series = [_extract_series(parts_by_tag[tag], tag, settings) for tag in tags]
    for part in series:
        notes.update(part.notes)
    merged = replace(
        parts[0],
        name=name,
        tags=tags if any(map(len, series)) else [],
        labelled=any(part.labelled for part in parts),
        units={tag: unit for part in parts for tag, unit in part.units.items()},
        notes=notes,
        format=Format.find_common(part.format for part in parts),
    )
    return merge_series(merged, series, settings) if merged.tags else merged


def _get_time_type(recording: Recording) -> tuple[bool, object]:
    return isinstance(recording.time, pd.DatetimeIndex), getattr(recording.time, "tz", None)


def _get_file_name(recording: Recording) -> str:
    return recording.name.partition("#")[0]


def _iterate_concurrent_pairs(recordings: Sequence[Recording]) -> Iterator[tuple[Recording, Recording]]:
    """Yield neighbors by start time that are from two files, and overlap for most of the shorter one."""
    ranges = [(to_seconds(run.time[[0, -1]]), run) for run in recordings if run.time is not None and len(run)]
    ranges.sort(key=lambda item: item[0][0])
    for ((start, end), first), ((next_start, next_end), second) in pairwise(ranges):
        is_concurrent = 2 * (min(end, next_end) - next_start) > min(end - start, next_end - next_start)
        if is_concurrent and _get_file_name(first) != _get_file_name(second):
            yield first, second


def name_tags_after_files(recordings: Sequence[Recording]) -> list[Recording]:
    """Return `recordings` with tags named after their files, if concurrent files share a column name."""
    by_tag = defaultdict(list)
    for recording in recordings:
        for tag in recording.tags:
            by_tag[tag].append(recording)
    if not any(any(_iterate_concurrent_pairs(group)) for group in by_tag.values()):
        return list(recordings)
    renamed = []
    for recording in recordings:
        stem = PurePath(recording.name).stem
        names = {tag: stem if len(recording.tags) == 1 else f"{stem} {tag}" for tag in recording.tags}
        units = {names[tag]: unit for tag, unit in recording.units.items() if tag in names}
        renamed.append(replace(recording, tags=list(names.values()), units=units))
    return renamed


def _are_different_series(first: Recording, second: Recording) -> bool:
    """Return whether two recordings share no tag, or have one tag each and are not copies."""
    if set(map(normalize_name, first.tags)).isdisjoint(map(normalize_name, second.tags)):
        return True
    if len(first.tags) > 1 or len(second.tags) > 1:
        return False
    _, rows, other_rows = np.intersect1d(to_seconds(first.time), to_seconds(second.time), return_indices=True)
    return not len(rows) or not np.allclose(first.values[rows], second.values[other_rows], equal_nan=True)


def check_separate_files(recordings: Sequence[Recording]) -> None:
    """Raise WcnnError if two of the files' `recordings` may be different tags over the same dates."""
    dated = [recording for recording in recordings if isinstance(recording.time, pd.DatetimeIndex)]
    for first, second in _iterate_concurrent_pairs(dated):
        if _are_different_series(first, second):
            raise WcnnError(
                f"{first.name} and {second.name} have different series over the same period. Set data.merge "
                "to true if the files have different tags of one plant, or to false if each is a recording."
            )
