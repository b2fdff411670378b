"""Downsampling and encoding of chart data. assets/recordings.js decodes it, and downsamples for each zoom."""

import base64
import math
import zlib
from typing import Any

import numpy as np
import pandas as pd

from wcnn.data.recording import Recording

Json = dict[str, Any]

_MIN_TREND_POINTS = 200  # per trend, even if a page then exceeds its point budget


def _encode_array(array: np.ndarray, dtype: str) -> str:
    """Return `array` as base64 of zlib. Byte shuffling (all first bytes first) improves the compression."""
    numbers = np.ascontiguousarray(array, dtype=dtype).ravel()
    shuffled = numbers.view(np.uint8).reshape(-1, numbers.itemsize).T
    return base64.b64encode(zlib.compress(shuffled.tobytes(), level=3)).decode()


def _encode_deltas(integers: np.ndarray) -> str:
    """Encode increasing integers as their differences, which are mostly equal."""
    return _encode_array(np.diff(np.ravel(integers), prepend=0), "<f8")


def select_min_max_rows(values: np.ndarray, point_count: int) -> np.ndarray:
    """Return about `point_count` sorted indices of `values`, which may have NaN, without losing a spike.

    They are both ends, and the minimum and maximum of each of equal-width bins.
    """
    if len(values) <= point_count:
        return np.arange(len(values))
    bin_width = math.ceil(2 * len(values) / point_count)
    bins = np.pad(values, (0, -len(values) % bin_width), constant_values=np.nan).reshape(-1, bin_width)
    is_missing = np.isnan(bins)
    starts = np.arange(0, len(values), bin_width)
    min_indices = starts + np.where(is_missing, np.inf, bins).argmin(axis=1)
    max_indices = starts + np.where(is_missing, -np.inf, bins).argmax(axis=1)
    return np.unique(np.r_[0, min_indices, max_indices, len(values) - 1])


def encode_trend(
    title: str, values: np.ndarray, point_count: int, extra_rows: np.ndarray | None = None
) -> Json:
    """Encode a line plot of one value per row, keeping about `point_count` rows and all `extra_rows`."""
    values = np.where(np.isfinite(values), values, np.nan)
    rows = select_min_max_rows(values, max(point_count, _MIN_TREND_POINTS))
    if extra_rows is not None:
        rows = np.union1d(rows, extra_rows)
    values = values[rows]
    is_double = _needs_float64(values[~np.isnan(values)])
    encoded = _encode_array(values, "<f8" if is_double else "<f4")
    return {"title": title, "rows": _encode_deltas(rows), "values": encoded, "isDouble": is_double}


def _needs_float64(values: np.ndarray) -> bool:
    """Return whether float32, which halves a page's size, would merge over 1% of the consecutive changes."""
    float32_change_count = np.count_nonzero(np.diff(values.astype(np.float32)))
    return bool(float32_change_count < 0.99 * np.count_nonzero(np.diff(values)))


def encode_spans(name: str, color: str, spans: np.ndarray) -> Json:
    """Encode row ranges to fill with `color`. `spans` is sorted, and has the start and stop of each."""
    return {"name": name, "color": color, "spans": _encode_deltas(spans)}


def encode_time_axis(recording: Recording) -> Json:
    """Encode a recording's times in milliseconds on the local clock. Without times, a row is one second."""
    time = recording.time
    period_ms = 1000 * (recording.period or 0)
    if time is None:
        title, period_ms = "row", 1000
        milliseconds = 1000 * np.arange(len(recording))
    elif isinstance(time, pd.DatetimeIndex):
        title = str(time.tz or "")
        milliseconds = time.tz_localize(None).as_unit("ms").asi8
    else:
        title = "elapsed seconds"
        milliseconds = np.rint(1000 * time.to_numpy(dtype=float))
    is_dated = isinstance(time, pd.DatetimeIndex)
    return {"title": title, "isDated": is_dated, "period": period_ms, "times": _encode_deltas(milliseconds)}


def format_tag_title(tag: str, unit: str | None) -> str:
    """Return a tag's name, with its unit if it has one."""
    return f"{tag} ({unit})" if unit else tag
