"""Long episodes at another level, such as unlabeled faults, found by sigma clipping.

Such episodes may fill almost half of the history, and then widen every quantile range. Sigma clipping
converges to the main level if a gap separates it from them, and otherwise to the whole distribution.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from wcnn.data.array_operations import find_true_spans

CLIP_THRESHOLD = 4.0  # standard deviations of the main level, as are the next two
MIN_DISTANCE = 8.0
MIN_LOAD_SHIFT = 3.0
MIN_EPISODE_ROWS = 20
MIN_EPISODE_FRACTION = 0.9  # of the displaced rows
MAX_EPISODE_COUNT = 4  # A level that recurs more often is an operating mode.
MAX_ITERATIONS = 50
MAX_SAMPLE_SIZE = 50_000
MAX_COMPARED_ROWS = 200


class Episodes(NamedTuple):
    """One tag's episodes, among its values.

    Attributes:
        rows: The mask of the episodes' rows.
        is_exceptional: Whether they are few, the last has ended, and the tag is seldom displaced otherwise.
            If not, they cannot be distinguished from an operating mode.
    """

    rows: np.ndarray
    is_exceptional: bool


def estimate_resolution(values: np.ndarray) -> float:
    """Return the first decile of a tag's nonzero changes, or 0 if it has none."""
    steps = np.abs(np.diff(values))
    return float(np.quantile(steps[steps > 0], 0.1)) if steps.any() else 0.0


def estimate_main_level(values: np.ndarray) -> tuple[float, float]:
    """Return the sigma-clipped mean and standard deviation, starting from the shortest half of `values`."""
    ordered = np.sort(values[:: 1 + len(values) // MAX_SAMPLE_SIZE])
    half = len(ordered) // 2
    start = int((ordered[half:] - ordered[: len(ordered) - half]).argmin())
    bounds = [start, start + half + 1]
    min_std = max(estimate_resolution(values), 1e-100)  # never 0, since it is a divisor
    for _ in range(MAX_ITERATIONS):
        kept = ordered[bounds[0] : bounds[1]]
        mean, std = float(kept.mean()), max(float(kept.std()), min_std)
        low, high = mean - CLIP_THRESHOLD * std, mean + CLIP_THRESHOLD * std
        previous, bounds = bounds, [int(ordered.searchsorted(low)), int(ordered.searchsorted(high, "right"))]
        if bounds == previous:
            break
    return mean, std


def find_episodes(values: np.ndarray) -> Episodes:
    """Return the segments in which a tag stays far from its main level."""
    mean, std = estimate_main_level(values)
    distances = np.abs(values - mean) / std
    is_displaced = distances > CLIP_THRESHOLD
    candidates = find_true_spans(is_displaced)
    rows = np.zeros(len(values), dtype=bool)
    for start, stop in candidates[np.diff(candidates)[:, 0] >= MIN_EPISODE_ROWS]:
        rows[start:stop] = np.median(distances[start:stop]) > MIN_DISTANCE
    is_isolated = rows.sum() >= MIN_EPISODE_FRACTION * is_displaced.sum()
    is_exceptional = is_isolated and len(find_true_spans(rows)) <= MAX_EPISODE_COUNT and not rows[-1]
    return Episodes(rows, bool(is_exceptional))


def count_shifted_tags(values: np.ndarray, episode_rows: np.ndarray, reference_rows: np.ndarray) -> int:
    """Return how many tags' means differ between two sets of row indices by over `MIN_LOAD_SHIFT`.

    `values` is rows x tags, with NaN for a missing value. `reference_rows` give the standard deviations.
    """
    samples = (rows[:: 1 + len(rows) // MAX_COMPARED_ROWS] for rows in (episode_rows, reference_rows))
    episode, reference = (pd.DataFrame(values[rows]) for rows in samples)
    return int(((episode.mean() - reference.mean()).abs() > MIN_LOAD_SHIFT * reference.std()).sum())
