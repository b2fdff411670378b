"""Causal operations along the rows of an array. Each gives the same result for any chunking."""

import numpy as np


def count_consecutive_true(flags: np.ndarray, initial: np.ndarray | int = 0) -> np.ndarray:
    """Return, for each cell, the count of consecutive true cells that end at it in its column.

    `flags` is rows, or rows x columns. `initial` is each column's count before the first row.
    """
    if len(flags) == 1:
        return flags * (initial + 1)
    if not flags.any():
        return np.zeros(flags.shape, dtype=np.int64)
    row_numbers = np.arange(1, len(flags) + 1).reshape(-1, *[1] * (flags.ndim - 1))
    last_false = np.where(flags, -np.asarray(initial), row_numbers)
    return row_numbers - np.maximum.accumulate(last_false, axis=0)


def fill_forward(values: np.ndarray, lags: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """Return each cell's value from `lags` rows earlier. `initial` is the row before the first."""
    if len(values) == 1:
        return np.where(lags, initial, values)
    row_numbers = np.arange(1, len(values) + 1)[:, None]
    source_rows = np.maximum(row_numbers - lags, 0)
    return np.take_along_axis(np.vstack([initial, values]), source_rows, axis=0)


def make_sliding_windows(rows: np.ndarray, length: int, stride: int = 1) -> np.ndarray:
    """Return every `stride`-th window of `length` rows, as a view: windows x length x columns."""
    rows = np.ascontiguousarray(rows)
    window_count = (len(rows) - length) // stride + 1
    # The argument checks of NumPy's sliding_window_view take longer than scoring one sample.
    strides = (stride * rows.strides[0], *rows.strides)
    return np.ndarray((window_count, length, rows.shape[1]), rows.dtype, rows, strides=strides)


def compute_ewma(rows: np.ndarray, rate: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """Return the exponentially weighted moving average (EWMA) y_t = y_{t-1} + rate * (x_t - y_{t-1}).

    `rows` are the inputs x, a few hundred at most, since their cumulative sum is scaled by (1 - rate) ** -t.
    `rate` is below 1 and broadcasts against a row. `initial` is y before the first row.
    """
    if len(rows) == 1:
        return initial + rate * (rows - initial)
    row_numbers = np.arange(1, len(rows) + 1).reshape(-1, *[1] * initial.ndim)
    decay = (1 - rate) ** row_numbers
    averages = np.cumsum(rows * (rate / decay), axis=0)
    averages += initial
    averages *= decay
    return averages


def find_three_consecutive(flags: np.ndarray) -> int | None:
    """Return the start of the first three consecutive flags (the multi-scale paper's alarm), or None."""
    starts = np.flatnonzero(flags[:-2] & flags[1:-1] & flags[2:])
    return int(starts[0]) if len(starts) else None


def find_true_spans(flags: np.ndarray) -> np.ndarray:
    """Return spans x 2: the start and stop index of each span of consecutive true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
