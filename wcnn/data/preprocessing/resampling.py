"""Sorting by time, estimation of the sample period, and causal resampling to a regular grid."""

from dataclasses import replace

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data import size_limits
from wcnn.data.array_operations import count_consecutive_true
from wcnn.data.parsing.timestamps import is_newest_first, parse_duration
from wcnn.data.recording import Recording, to_seconds
from wcnn.errors import WcnnError

TIME_EPSILON = 1e-6  # seconds: about the precision of a Unix time in float64
PERIOD_TOLERANCE = 0.1
_MIN_REGULAR_FRACTION = 0.35  # of the steps, which must be one period long
_MIN_SAMPLE_SIZE = 10  # for a test of the distribution of the steps
_CONFLICT_ROWS = 4  # Historians write isolated conflicts. This many consecutive ones mean a wrong setting.


def is_same_period(period: float, expected: float, tolerance: float = PERIOD_TOLERANCE) -> bool:
    """Return whether `period` is within the relative `tolerance` of `expected`."""
    return abs(period - expected) <= tolerance * expected


def estimate_sample_period(seconds: np.ndarray) -> float | None:
    """Return the typical step between sorted times in seconds, or None with under two distinct times."""
    steps = np.diff(seconds)
    steps = steps[steps > 0]
    if not len(steps):
        return None
    # A logger may skip every other sample. A skipped sample can be filled, but an early one is dropped.
    short, median = np.quantile(steps, [_MIN_REGULAR_FRACTION, 0.5], method="lower")
    return round(float(short if median > 1.75 * short and len(steps) >= _MIN_SAMPLE_SIZE else median), 6)


def _is_clock_change(repeated: pd.DatetimeIndex) -> bool:
    """Return whether each time repeats once, and 80% or more of them lie in one night hour of each year."""
    main_hours = pd.Series(repeated.floor("h")).value_counts()[: repeated.year.nunique()]
    is_night = main_hours.index.hour.isin([23, 0, 1, 2, 3]).all()
    return bool(is_night and repeated.is_unique and main_hours.sum() >= 0.8 * len(repeated))


def _check_repeated_times(time: pd.Index, repeated: pd.Index, settings: DataConfig) -> None:
    """Raise an error with the likely remedy for `repeated` times, unless `data.resample` resolves them."""
    remedy = "Name the column of runs in data.run, or of tags in data.tag_column"
    if isinstance(repeated, pd.DatetimeIndex) and repeated.tz is None and _is_clock_change(repeated):
        remedy = "If daylight saving time ended, set data.timezone"
    elif time.is_monotonic_increasing:  # The timestamps are coarser than the sample period.
        if settings.resample:
            return
        remedy = "Name the column of tags in data.tag_column; or set data.resample, to keep the first row"
    raise WcnnError(
        f"{len(repeated):,} rows repeat a timestamp with different values, first {repeated[0]}. {remedy}; "
        "or set data.time to none, to read the rows in file order."
    )


def sort_by_time(recording: Recording, settings: DataConfig) -> Recording:
    """Sort a timed recording, drop rows with a repeated or unparsable time, and count both in its notes.

    `_CONFLICT_ROWS` consecutive repeated times with different values raise a WcnnError.
    """
    assert recording.time is not None
    is_untimed = recording.time.isna()
    if untimed_count := int(is_untimed.sum()):
        recording = recording[~is_untimed].with_notes({"rows with an unparsable time dropped": untimed_count})
    if is_newest_first(recording.time):
        recording = recording[::-1].with_notes({"rows sorted by time": len(recording)})
    assert recording.time is not None
    seconds = to_seconds(recording.time)
    steps = np.diff(seconds)
    if (steps > 0).all():
        return recording
    order = np.argsort(seconds, kind="stable")
    is_repeat = np.r_[False, np.diff(seconds[order]) == 0]
    repeats = recording.values[order[is_repeat]]
    originals = recording.values[order[np.roll(is_repeat, -1)]]
    is_conflict = ((repeats != originals) & ~np.isnan(repeats) & ~np.isnan(originals)).any(axis=1)
    if (count_consecutive_true(is_conflict) >= _CONFLICT_ROWS).any():
        _check_repeated_times(recording.time, recording.time[order[is_repeat][is_conflict]], settings)
    kept = recording[order[~is_repeat]]
    # A repeat without a conflict may have values that are missing from the kept row.
    kept_rows = (np.cumsum(~is_repeat) - 1)[is_repeat]
    np.fmax.at(kept.values, kept_rows[~is_conflict], repeats[~is_conflict])
    notes = {
        "rows sorted by time": int((steps < 0).sum()),
        "repeated rows dropped": int((~is_conflict).sum()),
        "rows dropped that repeat a time with other values": int(is_conflict.sum()),
    }
    return kept.with_notes(notes)


def check_regular_sampling(recording: Recording) -> None:
    """Reject a sorted recording that is irregularly sampled, as when each tag has its own clock."""
    if recording.time is None or not recording.period or len(recording) < _MIN_SAMPLE_SIZE:
        return
    steps = np.diff(to_seconds(recording.time)) / recording.period
    if np.mean(np.abs(steps - 1) <= 0.25) < _MIN_REGULAR_FRACTION or np.mean(steps <= 0.5) > 0.1:
        raise WcnnError("its samples are not evenly spaced. Set data.resample to a period such as 1min.")


def compute_max_age(settings: DataConfig, period: float) -> float:
    """Return the seconds for which a value is forward-filled when it is resampled to `period`."""
    max_age = parse_duration(settings.max_age, "data.max_age") if settings.max_age else settings.hold * period
    return max(max_age, period - 1e-3)  # just under a period, so that each value reaches a grid time


def make_grid(seconds: np.ndarray, tag_count: int, settings: DataConfig) -> tuple[np.ndarray, float]:
    """Return the multiples of `data.resample` that cover the sorted `seconds`, and a value's maximum age."""
    period = parse_duration(settings.resample or "", "data.resample")
    max_age = compute_max_age(settings, period)
    # The grid skips gaps, so that one wrong date allocates no rows. 1e-9 periods absorb rounding error.
    gaps = np.flatnonzero(np.diff(seconds) > max_age + period)
    starts = np.ceil(np.r_[seconds[0], seconds[gaps + 1]] / period - 1e-9)
    ends = np.floor(np.r_[seconds[gaps] + max_age + TIME_EPSILON, seconds[-1]] / period + 1e-9)
    size_limits.check_size("resampled, it", int((ends - starts + 1).sum()), tag_count)
    return np.concatenate([np.arange(start, end + 1) for start, end in zip(starts, ends)]) * period, max_age


def forward_fill_to_grid(
    seconds: np.ndarray, values: np.ndarray, grid: np.ndarray, max_age: float
) -> np.ndarray:
    """Return a tag's last value at or before each `grid` time, or NaN if it is over `max_age` seconds old."""
    if not len(seconds):
        return np.full(len(grid), np.nan)
    rows = np.searchsorted(seconds, grid + TIME_EPSILON) - 1
    is_recent = (rows >= 0) & (grid - seconds[rows] <= max_age + TIME_EPSILON)
    return np.where(is_recent, values[rows], np.nan)


def replace_rows(recording: Recording, grid: np.ndarray, values: np.ndarray) -> Recording:
    """Return `recording` with `values` at the seconds in `grid`. Rows that are all NaN are dropped."""
    assert recording.time is not None
    seconds = to_seconds(recording.time)
    labels = recording.labels[np.searchsorted(seconds, grid + TIME_EPSILON) - 1]
    notes = {
        "grid rows forward-filled": int((~np.isin(grid, seconds)).sum()),
        "rows between grid times": int((~np.isin(seconds, grid)).sum()),
    }
    if isinstance(recording.time, pd.DatetimeIndex):
        time = pd.to_datetime(np.rint(grid * 1e3), unit="ms", utc=True).tz_convert(recording.time.tz)
    else:
        time = pd.Index(grid)
    gridded = replace(recording, values=values, labels=labels, time=time)
    return gridded[~np.isnan(values).all(axis=1)].with_notes(notes)


def resample_recording(recording: Recording, settings: DataConfig) -> Recording:
    """Resample a sorted wide recording to `data.resample`. An empty cell is a tag that did not report."""
    if recording.time is None:
        raise WcnnError("data.resample needs timestamps, and it has none. Name the time column in data.time.")
    seconds = to_seconds(recording.time)
    grid, max_age = make_grid(seconds, len(recording.tags), settings)
    values = np.empty((len(grid), len(recording.tags)))
    for index, column in enumerate(recording.values.T):
        is_present = ~np.isnan(column)
        values[:, index] = forward_fill_to_grid(seconds[is_present], column[is_present], grid, max_age)
    return replace_rows(recording, grid, values)
