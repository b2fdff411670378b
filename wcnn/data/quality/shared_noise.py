"""Detection of held-out rows whose noise is also in the training data, as after one simulation seed.

Second differences remove set points, trends and most of a fault, and leave the noise. Their signs agree in
half of the cells of two independent runs, and in nearly all cells of two runs that share a seed.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wcnn.data.preprocessing import alignment
from wcnn.data.recording import Recording, find_constant_spans

BLOCK_ROWS = 64
TABLES = (2, 4, 4, 4, 8, 8)  # the number of tags in each hash table
MIN_CORRELATION = 0.5  # of the signs, which Gaussian values reach at a correlation of 0.71
MIN_Z_SCORE = 10.0  # The best of 10**12 independent alignments reaches 7.
MAX_LAG = 512  # rows around a match in which a periodic signal would match again
MAX_SIDELOBE_RATIO = 0.5  # of the correlation at those lags to that of the match
MAIN_LOBE_LAGS = 2  # A second difference spans three rows.


class SharedNoise(NamedTuple):
    """The held-out rows that share their noise with training rows.

    Attributes:
        percent: Of all held-out rows.
        held_out: The name of the held-out recording with the most such rows.
        train: The name of a training recording that has the same noise.
    """

    percent: float
    held_out: str
    train: str

    def format_message(self, split_name: str) -> str:
        """Return the diagnostic message for the metrics of `split_name`, such as `test`."""
        return (
            f"{self.percent:.3g}% of the {split_name} rows share their noise with training rows "
            f"({self.held_out} with {self.train}), so the {split_name} figures are too optimistic. "
            "Simulate each run with its own seed, or keep all runs of one seed in one split."
        )


def _compute_noise_signs(columns: np.ndarray) -> np.ndarray:
    """Return the signs of the second differences as int8, with 0 for missing values and straight lines."""
    signs = np.zeros(columns.shape, dtype=np.int8)
    for tag_signs, column in zip(signs, columns):
        differences = np.diff(column, 2)
        is_noise = np.abs(differences) > 4 * np.spacing(np.abs(column[1:-1]))  # above rounding error
        tag_signs[1:-1] = np.where(is_noise, np.sign(differences), 0)
    return signs


def _compute_offsets(keys: np.ndarray, train_count: int) -> np.ndarray:
    """Return each held-out row's distance to the training row with the most similar key."""
    order = alignment.sort_rows_by_key(keys)
    is_train = order < train_count
    train_rows, rows = order[is_train], order[~is_train]
    next_indices = np.cumsum(is_train)[~is_train]
    before, after = (train_rows[np.clip(next_indices + step, 0, train_count - 1)] for step in (-1, 0))
    sources = np.where(keys[before] ^ keys[rows] < keys[after] ^ keys[rows], before, after)
    offsets = np.empty(len(rows), dtype=np.int32)
    offsets[rows - train_count] = rows - sources
    return offsets


def _is_periodic(signs: np.ndarray, rows: np.ndarray, sources: np.ndarray, source_rows: range) -> bool:
    """Return whether `rows` also match their source recording at another lag, as an oscillation does."""
    start = max(source_rows.start, sources[0] - MAX_LAG)
    stop = min(source_rows.stop, sources[-1] + 1 + MAX_LAG)
    size = 2 ** int(stop - start + len(rows)).bit_length()
    spectrum = np.fft.rfft(signs[:, start:stop], size) * np.fft.rfft(signs[:, rows], size).conj()
    correlations = np.roll(np.fft.irfft(spectrum.sum(axis=0), size), start - sources[0])
    max_sidelobe = correlations[MAIN_LOBE_LAGS + 1 : -MAIN_LOBE_LAGS].max()
    return bool(max_sidelobe > MAX_SIDELOBE_RATIO * correlations[0])


def _count_shared_rows(train: Sequence[Recording], held_out: Sequence[Recording]) -> Counter[tuple[str, str]]:
    """Count the rows with shared noise for each pair of a held-out and a training recording's names."""
    columns = alignment.stack_columns([*train, *held_out])
    signs = _compute_noise_signs(columns)
    features = [(signs[tag] > 0).view(np.uint8) for tag in alignment.select_hashed_tags(columns)]
    row_counts = Counter[tuple[str, str]]()
    if not features:
        return row_counts
    edges = np.cumsum([0, *map(len, train), *map(len, held_out)])
    train_count = edges[len(train)]
    rng = np.random.default_rng(0)
    table_keys = (alignment.compute_keys(features, bit_count=1, tag_count=count, rng=rng) for count in TABLES)
    tables = [_compute_offsets(keys, train_count) for keys in table_keys]
    for recording, first_row, end_row in zip(held_out, edges[len(train) :], edges[len(train) + 1 :]):
        votes = (table[first_row - train_count : end_row - train_count] for table in tables)
        offsets = alignment.vote_for_offsets(votes, BLOCK_ROWS)
        for start, stop in find_constant_spans(offsets):
            rows = np.arange(first_row + start * BLOCK_ROWS, min(first_row + stop * BLOCK_ROWS, end_row))
            sources = rows - offsets[start]
            index = np.searchsorted(edges, sources[len(rows) // 2], side="right") - 1
            index = np.clip(index, 0, len(train) - 1)
            is_inside = (sources >= edges[index]) & (sources < edges[index + 1])
            rows, sources = rows[is_inside], sources[is_inside]
            if len(rows) < BLOCK_ROWS:
                continue
            products = signs[:, rows] * signs[:, sources]
            count = np.count_nonzero(products)
            if products.sum() <= max(MIN_CORRELATION * count, MIN_Z_SCORE * np.sqrt(count)):
                continue
            if not _is_periodic(signs, rows[:MAX_LAG], sources[:MAX_LAG], range(*edges[index : index + 2])):
                row_counts[recording.name, train[index].name] += len(rows)
    return row_counts


def find_shared_noise(
    splits: Sequence[tuple[Sequence[Recording], Sequence[Recording]]],
) -> SharedNoise | None:
    """Return the extent to which held-out rows share their noise with training rows, or None if none do.

    `splits` are pairs of training and held-out recordings: one for a holdout, or one for each fold.
    """
    row_counts = Counter[tuple[str, str]]()
    for train, held_out in splits:
        if train and held_out:
            row_counts += _count_shared_rows(train, held_out)
    total_count = sum(len(recording) for _, held_out in splits for recording in held_out)
    if not row_counts:
        return None
    ((names, _),) = row_counts.most_common(1)
    return SharedNoise(100 * row_counts.total() / total_count, *names)
