"""Candidate alignments between segments of rows, by locality-sensitive hashing.

Each hash table gives every row a Z-order key of a few values (cells) at and after it. Rows that are adjacent
in key order are similar, and each such pair votes for its row offset. The cost is one sort for each table.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from wcnn.data.recording import Recording, normalize_name

BLOCK_ROWS = 16  # consecutive rows that vote for one offset
NO_OFFSET = 0
KEY_BITS = 64
MAX_CELLS_PER_KEY = 40
MAX_HASHED_TAGS = 16
MAX_SAMPLED_ROWS = 20_000  # from which quantiles are estimated
QUANTILE_KNOTS = 65
LEVEL_BITS = 16  # of a quantile level


def stack_columns(recordings: Sequence[Recording]) -> np.ndarray:
    """Return all rows as one float32 array of tags x rows, with NaN for absent and non-finite values."""
    tags = list({normalize_name(tag): tag for recording in recordings for tag in recording.tags}.values())
    columns = np.empty((len(tags), sum(map(len, recordings))), dtype=np.float32)
    start = 0
    for recording in recordings:
        columns[:, start : start + len(recording)] = recording.select(tags).T
        start += len(recording)
    for column in columns:  # one at a time, to avoid a mask of the whole array
        column[np.isinf(column)] = np.nan
    return columns


def select_hashed_tags(columns: np.ndarray) -> np.ndarray:
    """Return the indices of up to `MAX_HASHED_TAGS` tags that change most often, among the most complete."""
    change_counts = np.array([np.count_nonzero(np.abs(np.diff(column)) > 0) for column in columns])
    missing_counts = np.array([np.count_nonzero(np.isnan(column)) for column in columns])
    tags = np.flatnonzero(change_counts)
    if len(tags):
        tags = tags[missing_counts[tags] <= np.median(missing_counts[tags]) + 0.01 * columns.shape[1]]
    return tags[np.argsort(-change_counts[tags], kind="stable")][:MAX_HASHED_TAGS]


def compute_quantile_levels(column: np.ndarray) -> np.ndarray:
    """Return each value's approximate quantile as a uint16. A missing value gets the lowest."""
    present = column[~np.isnan(column)]
    sample = np.sort(present[:: 1 + len(present) // MAX_SAMPLED_ROWS])
    knots = np.unique(sample[np.linspace(0, len(sample) - 1, QUANTILE_KNOTS).astype(int)])
    levels = np.interp(column, knots, np.linspace(0, 2**LEVEL_BITS - 1, len(knots)))
    return np.nan_to_num(levels).astype(np.uint16)


def compute_keys(
    features: Sequence[np.ndarray], bit_count: int, tag_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return one hash table's uint64 key for each row, from up to `tag_count` tags that `rng` draws.

    `features` has, for each tag, an integer of `bit_count` bits for each row. A key interleaves those tags'
    features in the row and the next rows, the most significant bits of all cells first.
    """
    tags = rng.permutation(len(features))[:tag_count]
    cell_count = min(KEY_BITS // bit_count, MAX_CELLS_PER_KEY)
    levels = np.arange(2**bit_count, dtype=np.uint64)
    interleaved = np.zeros_like(levels)
    for bit in range(bit_count):
        interleaved |= (levels >> bit & 1) << (KEY_BITS - (bit_count - bit - 1) * cell_count - 1)
    keys = np.zeros(len(features[0]), dtype=np.uint64)
    for first_cell, tag in enumerate(tags):
        bits = interleaved[features[tag]]
        for lag, cell in enumerate(range(first_cell, cell_count, len(tags))):
            keys[: max(0, len(keys) - lag)] |= bits[lag:] >> cell
    return keys


def sort_rows_by_key(keys: np.ndarray) -> np.ndarray:
    """Return the row indices in key order. The index replaces a key's lowest bits and so breaks ties."""
    index_mask = np.uint64(2 ** len(keys).bit_length() - 1)
    packed = keys & ~index_mask | np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    return (packed & index_mask).astype(np.int64)


def vote_for_offsets(tables: Iterable[np.ndarray], block_rows: int = BLOCK_ROWS) -> np.ndarray:
    """Return the most frequent offset in each block of rows, or `NO_OFFSET` where no row has one.

    Each of the hash `tables` has every row's distance to a similar earlier row, or `NO_OFFSET`.
    """
    padded = (np.pad(offsets, (0, -len(offsets) % block_rows)) for offsets in tables)
    votes = np.hstack([offsets.reshape(-1, block_rows) for offsets in padded])
    votes.sort(axis=1)
    indices = np.arange(votes.shape[1], dtype=np.int16)
    is_first = np.pad(votes[:, 1:] != votes[:, :-1], ((0, 0), (1, 0)))
    counts = (indices + 1 - np.maximum.accumulate(is_first * indices, axis=1)) * (votes != NO_OFFSET)
    return votes[np.arange(len(votes)), counts.argmax(axis=1)]
