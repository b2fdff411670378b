"""Masks and medians over all rows of a series. They are not causal, so no reading may depend on them."""

import numpy as np
import pandas as pd

from wcnn.data.array_operations import find_true_spans


def find_slices(mask: np.ndarray) -> list[slice]:
    """Return a slice for each span of true values."""
    return [slice(*span) for span in find_true_spans(mask).tolist()]


def dilate_mask(mask: np.ndarray, before: int, after: int) -> np.ndarray:
    """Return `mask` with each true span extended by `before` and `after` rows."""
    dilated = mask.copy()
    for rows in find_slices(mask):
        dilated[max(rows.start - before, 0) : rows.stop + after] = True
    return dilated


def compute_medians(values: np.ndarray) -> np.ndarray:
    """Return each column's median over its finite values, or NaN if it has none."""
    return pd.DataFrame(values, dtype=float).where(np.isfinite(values)).median().to_numpy()


def measure_step(values: np.ndarray, start: int, stop: int, length: int) -> np.ndarray:
    """Return each column's median over `length` rows from `stop`, minus that over those before `start`."""
    before = values[max(start - length, 0) : start]
    return compute_medians(values[stop : stop + length]) - compute_medians(before)
