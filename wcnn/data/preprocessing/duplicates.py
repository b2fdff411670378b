"""Detection of rows that are copies of earlier rows, at any precision and with any timestamps.

Equal timestamps and `alignment` propose a source row for each row. A segment is a copy if its values equal
their sources' up to rounding, and if both change in the same direction too often for chance.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wcnn.config import NORMAL
from wcnn.data.preprocessing import alignment
from wcnn.data.preprocessing.alignment import BLOCK_ROWS, NO_OFFSET
from wcnn.data.recording import Recording, to_seconds

NO_SOURCE = -1
FLOAT32_EPSILON = 2.0**-23
LAST_DIGITS = 1e-4  # relative to a value: its digits from the fifth significant one
MAX_RELATIVE_ERROR = 0.1  # of rounding or truncation to two significant digits
MAX_MISMATCHED_ROWS = 2  # consecutive rows, such as edited ones, that a copy may contain
MIN_MATCHED_FRACTION = 0.9
# A concordant change scores 1 and is about one bit of information, of which n rows need 2 * log2(n).
MIN_SCORE = 56
MIN_BLOCK_SCORE = 4  # for an offset to be tried on the blocks around it
DISCORDANCE_PENALTY = 3
# The hash tables. Each takes few tags, so that a missing or coarsely rounded tag affects only some tables.
SIGN_TABLES = (1, 2, 4, 4)  # tags
LEVEL_TABLES = ((4, 2), (1, 4), (4, 4), (2, 8), (4, 8), (4, 16))  # tags, and bits of each value
DIGIT_TABLES = ((8, 0), (8, 1), (4, 2))  # tags, and decimals


class _Rows(NamedTuple):
    """The concatenated recordings. The last axis of each array is the rows."""

    columns: np.ndarray  # tags x rows
    seconds: np.ndarray  # NaN for a row without a time
    recording_indices: np.ndarray
    is_fault: np.ndarray


def _match_values(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether the values of each pair are equal, or one is missing or the other's rounded form."""
    matches = ~(np.abs(first - second) > 0)
    pairs = np.stack([first[~matches], second[~matches]]).astype(float)
    error = np.abs(pairs[0] - pairs[1])
    magnitude = np.abs(pairs).max(axis=0)
    tolerance = FLOAT32_EPSILON * magnitude
    # The smallest unit that explains the error: decimal rounding or truncation, and binary rounding.
    # An error of one whole unit is a difference, except in the last digits, where float32 blurs truncation.
    margin = np.where(error < LAST_DIGITS * magnitude, -tolerance, tolerance)
    decimal_unit = 10 ** np.floor(np.log10(np.maximum(error + margin, tolerance / 10)) + 1)
    binary_unit = 2 ** np.floor(np.log2(error) + 2)
    is_rounded = np.zeros(len(error), dtype=bool)
    for unit in (decimal_unit, binary_unit):
        is_rounded |= (np.abs(pairs - unit * np.rint(pairs / unit)) <= tolerance).any(axis=0)
    matches[~matches] = is_rounded & (error < np.maximum(1, MAX_RELATIVE_ERROR * magnitude))
    return matches


def _verify_sources(columns: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return `sources` with `NO_SOURCE` where a value differs, or the source lacks most values."""
    rows = np.flatnonzero(sources >= 0)
    compared_balance = np.zeros(len(rows), dtype=np.int32)  # values that the source has, minus the others
    for column in columns:
        values, source_values = column[rows], column[sources[rows]]
        compared_balance += ~np.isnan(values) * np.where(np.isnan(source_values), -1, 1)
        matches = _match_values(values, source_values)
        rows, compared_balance = rows[matches], compared_balance[matches]
    rows = rows[compared_balance >= 0]
    verified = np.full(len(sources), NO_SOURCE)
    verified[rows] = sources[rows]
    return verified


def _score_groups(
    columns: np.ndarray, rows: np.ndarray, sources: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """Return each group's count of concordant (same-sign) changes, minus a penalty for each other change.

    `rows` are ascending indices, each with its entry in `sources`, and a group of them begins at each of
    `starts`. Rounding is monotonic, so in a copy each change of a tag's coarser side is concordant.
    """
    scores = np.zeros(len(starts), dtype=np.int64)
    for column in columns:
        pairs = np.stack([column[rows], column[sources]])
        signs = np.sign(np.diff(pairs, prepend=np.float32(np.nan)))
        signs[:, starts] = 0
        signs[:, np.isnan(signs).any(axis=0)] = 0
        concordant_counts = np.add.reduceat(signs[0] * signs[1] > 0, starts, dtype=np.int64)
        change_counts = np.add.reduceat(signs != 0, starts, axis=1, dtype=np.int64).min(axis=0)
        scores += concordant_counts - DISCORDANCE_PENALTY * (change_counts - concordant_counts)
    return scores


def _match_by_time(seconds: np.ndarray) -> np.ndarray:
    """Return the latest earlier row with the same time for each row, or `NO_SOURCE`."""
    order = np.argsort(seconds, kind="stable")
    is_repeated = np.diff(seconds[order]) == 0
    sources = np.full(len(seconds), NO_SOURCE)
    sources[order[1:][is_repeated]] = order[:-1][is_repeated]
    return sources


def _compute_tables(columns: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Yield each hash table's keys: of the signs of changes, of quantile levels, and of rounded values."""
    rng = np.random.default_rng(seed)
    hashed = [columns[tag] for tag in alignment.select_hashed_tags(columns)]
    if not hashed:
        return
    signs = [(np.diff(column, append=column[-1]) > 0).view(np.uint8) for column in hashed]
    for tag_count in SIGN_TABLES:
        yield alignment.compute_keys(signs, bit_count=1, tag_count=tag_count, rng=rng)
    levels = [alignment.compute_quantile_levels(column) for column in hashed]
    for tag_count, bit_count in LEVEL_TABLES:
        features = [level >> (alignment.LEVEL_BITS - bit_count) for level in levels]
        yield alignment.compute_keys(features, bit_count, tag_count, rng)
    for tag_count, decimals in DIGIT_TABLES:
        rounded = (np.rint(np.nan_to_num(column).astype(float) * 10**decimals) for column in hashed)
        integers = (values.clip(-(2.0**62), 2.0**62).astype(np.int64) for values in rounded)  # no overflow
        digits = [values.astype(np.uint8) & 0b11 for values in integers]
        yield alignment.compute_keys(digits, bit_count=2, tag_count=tag_count, rng=rng)


def _compute_offsets(columns: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each row's distance to a verified source that is adjacent in key order, or `NO_OFFSET`."""
    order = alignment.sort_rows_by_key(keys)
    # Of each adjacent pair, the later row gets the earlier as its source. The more similar pair wins.
    later, earlier = np.maximum(order[1:], order[:-1]), np.minimum(order[1:], order[:-1])
    distances = keys[later] ^ keys[earlier]
    is_kept = later - earlier >= BLOCK_ROWS  # A smooth signal resembles its own recent past.
    is_shared = is_kept[1:] & is_kept[:-1] & (later[1:] == later[:-1])
    is_kept[1:] &= ~is_shared | (distances[1:] < distances[:-1])
    is_kept[:-1] &= ~is_shared | (distances[1:] >= distances[:-1])
    sources = np.full(len(keys), NO_SOURCE)
    sources[later[is_kept]] = earlier[is_kept]
    sources = _verify_sources(columns, sources)
    return np.where(sources >= 0, np.arange(len(keys)) - sources, NO_OFFSET).astype(np.int32)


def _match_at_offsets(columns: np.ndarray, block_offsets: np.ndarray) -> np.ndarray:
    """Return each row's verified source at its block's offset."""
    offsets = np.repeat(block_offsets, BLOCK_ROWS)[: columns.shape[1]]
    sources = np.where(offsets == NO_OFFSET, NO_SOURCE, np.arange(len(offsets)) - offsets)
    return _verify_sources(columns, sources)


def _match_by_content(columns: np.ndarray, seed: int) -> np.ndarray:
    """Return each row's verified source, by seed and extend: a block's offset is also tried around it."""
    sources = np.full(columns.shape[1], NO_SOURCE)
    tables = [_compute_offsets(columns, keys) for keys in _compute_tables(columns, seed)]
    if not tables:
        return sources
    offsets = alignment.vote_for_offsets(tables)
    voted = _match_at_offsets(columns, offsets)
    rows = np.flatnonzero(voted >= 0)
    blocks, starts = np.unique(rows // BLOCK_ROWS, return_index=True)
    seeds = blocks[_score_groups(columns, rows, voted[rows], starts) >= MIN_BLOCK_SCORE]
    if not len(seeds):
        return sources
    latest_seeds = np.searchsorted(seeds, np.arange(len(offsets)), side="right") - 1
    for step in (0, 1, -1):
        nearby_offsets = offsets[seeds[np.clip(latest_seeds + step, 0, len(seeds) - 1)]]
        is_complete = np.logical_and.reduceat(sources >= 0, np.arange(0, len(sources), BLOCK_ROWS))
        matched = _match_at_offsets(columns, np.where(is_complete, NO_OFFSET, nearby_offsets))
        sources = np.where(sources >= 0, sources, matched)
    return sources


def _mark_copies(data: _Rows, all_sources: np.ndarray) -> np.ndarray:
    """Return a mask of the segments whose verified sources are contiguous and no coincidence."""
    is_copy = np.zeros(len(all_sources), dtype=bool)
    rows = np.flatnonzero(all_sources >= 0)
    # A fault that was added to a copy, such as a sensor stuck at 50, may look like rounding.
    must_be_equal = data.is_fault[rows] & ~data.is_fault[all_sources[rows]]
    checked = rows[must_be_equal]
    differs = np.zeros(len(checked), dtype=bool)
    for column in data.columns:
        differs |= ~np.isclose(column[checked], column[all_sources[checked]], rtol=0, atol=0, equal_nan=True)
    rows = np.setdiff1d(rows, checked[differs], assume_unique=True)
    if not len(rows):
        return is_copy
    sources = all_sources[rows]
    is_break = (np.diff(rows) > MAX_MISMATCHED_ROWS + 1) | (np.abs(np.diff(sources)) > BLOCK_ROWS)
    is_break |= np.diff(data.recording_indices[rows]) != 0
    starts = np.flatnonzero(np.r_[True, is_break])
    ends = np.r_[starts[1:], len(rows)] - 1
    scores = _score_groups(data.columns, rows, sources, starts)

    # Two recordings that match over all of their common time overlap, however short or flat that is.
    is_edge = np.r_[True, np.diff(data.recording_indices) != 0, True]
    is_overlap = data.seconds[rows[starts]] == data.seconds[sources[starts]]
    is_overlap &= is_edge[rows[starts]] | is_edge[sources[starts]]
    is_overlap &= is_edge[rows[ends] + 1] | is_edge[sources[ends] + 1]

    is_accepted = scores >= np.where(is_overlap, 0, MIN_SCORE)
    is_accepted &= ends - starts + 1 >= MIN_MATCHED_FRACTION * (rows[ends] - rows[starts] + 1)
    for first, last in zip(rows[starts[is_accepted]], rows[ends[is_accepted]]):
        is_copy[first : last + 1] = True
    return is_copy


def find_duplicate_rows(recordings: Sequence[Recording]) -> list[np.ndarray]:
    """Return each recording's mask of the rows that are copies of earlier rows, in it or in an earlier one.

    `recordings` are in order of priority: the first occurrence of a row is never marked.
    """
    lengths = [len(recording) for recording in recordings]
    times = [np.full(len(run), np.nan) if run.time is None else to_seconds(run.time) for run in recordings]
    recording_indices = np.repeat(np.arange(len(recordings)), lengths)
    is_fault = np.concatenate([recording.labels != NORMAL for recording in recordings])
    data = _Rows(alignment.stack_columns(recordings), np.concatenate(times), recording_indices, is_fault)
    remaining = np.arange(sum(lengths))
    # A pass links each row to one source, so with three copies two may remain. Repeat until none is found.
    while len(remaining):
        is_copy = _mark_copies(data, _verify_sources(data.columns, _match_by_time(data.seconds)))
        is_copy |= _mark_copies(data, _match_by_content(data.columns, seed=len(remaining)))
        if not is_copy.any():
            break
        remaining = remaining[~is_copy]
        data = _Rows(*(array.compress(~is_copy, axis=-1) for array in data))
    is_duplicate = np.ones(sum(lengths), dtype=bool)
    is_duplicate[remaining] = False
    return np.split(is_duplicate, np.cumsum(lengths)[:-1])
