"""Cleaning of raw normal history: classification of its tags, and exclusion of stops and outliers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from wcnn.data.array_operations import find_true_spans
from wcnn.data.precision import round_significant
from wcnn.data.quality import outliers, tag_types
from wcnn.data.quality.episodes import MAX_SAMPLE_SIZE, count_shifted_tags, find_episodes
from wcnn.data.row_operations import dilate_mask

STOP = "stop"
DROPOUT = "dropout"
UPSET = "upset"
OLD_RANGE = "old range"
STUCK = "stuck"

STOP_TAG_FRACTION = 1 / 3  # of the measured tags, which are outliers in a stop
MIN_IDLE_FRACTION = 0.25  # of the rows
LOAD_RUN_FRACTION = 0.9  # of a run's rows, which are at another level if the run is at another load
MIN_UPSET_RECURRENCE = 0.75  # Upsets in this fraction of the partitions may be normal variation.
STOP_MARGIN_ROWS = 5  # excluded on each side of a stop

_Bounds = list[tuple[int, int]]  # each run's start and stop among the concatenated rows


class Exclusion(NamedTuple):
    """The excluded rows `start` to `stop` of run `run`. `tag` is a column index, or None for all tags."""

    kind: str
    tag: int | None
    run: int
    start: int
    stop: int


class _TagMasks(NamedTuple):
    """Masks over one tag's rows. See `outliers.Excursions`."""

    is_stuck: np.ndarray
    is_old_range: np.ndarray
    is_outlier: np.ndarray
    is_stop_candidate: np.ndarray
    is_idle: np.ndarray  # a stop candidate that is stuck or near zero
    is_episode: np.ndarray
    is_on_off_tag: bool


@dataclass(frozen=True)
class NormalHistory:
    """Cleaned normal operation to train on.

    Attributes:
        runs: Contiguous rows x tags without stops. Invalid values are interpolated.
        valid_masks: For each run, the values that were measured and are not excluded.
        kinds: Each tag's kind, from `tag_types`.
        exclusions: The segments of the raw runs that were excluded.
    """

    runs: list[np.ndarray]
    valid_masks: list[np.ndarray]
    kinds: list[str]
    exclusions: list[Exclusion]

    @classmethod
    def from_raw_runs(cls, runs: Sequence[np.ndarray]) -> "NormalHistory":
        """Clean `runs` of normal rows x tags, at one period and in time order. NaN is a missing value."""
        values = np.concatenate(runs, dtype=float)
        is_valid = np.isfinite(values)
        is_idle = _find_idle_rows(values, is_valid)
        is_valid[is_idle] = False
        columns = (column[mask] for column, mask in zip(values.T, is_valid.T))
        kinds = [tag_types.infer_kind(round_significant(column)) for column in columns]
        measured = [tag for tag, kind in enumerate(kinds) if kind in tag_types.MEASURED]
        tag_masks = {tag: _compute_tag_masks(values[:, tag], is_valid[:, tag]) for tag in measured}
        run_bounds = list(pairwise(np.cumsum([0, *map(len, runs)])))
        is_stopped = _find_stopped_rows(tag_masks.values(), is_idle, run_bounds)
        # Excluding recurrent upsets (outliers of any tag) would underestimate the plant's normal variation.
        is_upset = np.any([masks.is_outlier for masks in tag_masks.values()], axis=0) & ~is_stopped
        is_recurrent = outliers.compute_recurrence(is_upset) >= MIN_UPSET_RECURRENCE
        keep_upsets = is_recurrent and is_upset.mean() > outliers.MODE_FRACTION

        exclusions = _list_exclusions(STOP, None, is_stopped, run_bounds)
        for tag, masks in tag_masks.items():
            is_running = is_valid[:, tag] & ~is_stopped
            if masks.is_on_off_tag and outliers.find_excursions(values[is_running, tag]).is_on_off_tag:
                kinds[tag] = tag_types.ON_OFF  # It is also off while the plant is running.
            masks_by_kind = {STUCK: masks.is_stuck, OLD_RANGE: masks.is_old_range}
            if not keep_upsets:
                is_outlier = masks.is_outlier
                if kinds[tag] != tag_types.ON_OFF and masks.is_episode.any():
                    is_outlier = is_outlier | _drop_load_changes(masks, values, is_running, len(measured))
                masks_by_kind[DROPOUT] = is_outlier & (values[:, tag] == 0)
                masks_by_kind[UPSET] = is_outlier & (values[:, tag] != 0)
            for kind, mask in masks_by_kind.items():
                exclusions += _list_exclusions(kind, tag, mask & ~is_stopped, run_bounds)
                is_valid[:, tag] &= ~mask
        is_valid[is_stopped] = False
        _interpolate_invalid(values, is_valid)

        kept = [
            slice(*span)
            for start, stop in run_bounds
            for span in start + find_true_spans(~is_stopped[start:stop])
        ]
        return cls([values[rows] for rows in kept], [is_valid[rows] for rows in kept], kinds, exclusions)

    @classmethod
    def join(cls, histories: Sequence["NormalHistory"]) -> "NormalHistory":
        """Return several histories as one, with the tag kinds of the last."""
        runs = [run for history in histories for run in history.runs]
        masks = [mask for history in histories for mask in history.valid_masks]
        return cls(runs, masks, histories[-1].kinds, exclusions=[])

    @property
    def is_working(self) -> np.ndarray:
        """The mask of the tags that are valid in over a quarter of the rows."""
        return np.sum([mask.sum(axis=0) for mask in self.valid_masks], axis=0) > len(self) / 4

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def slice_rows(self, start: int, stop: int) -> "NormalHistory":
        """Return the rows from `start` to `stop`, counted across all runs."""
        runs, masks = [], []
        for values, mask in zip(self.runs, self.valid_masks):
            rows = slice(max(start, 0), max(stop, 0))
            if len(values[rows]):
                runs.append(values[rows])
                masks.append(mask[rows])
            start -= len(values)
            stop -= len(values)
        return NormalHistory(runs, masks, self.kinds, exclusions=[])

    def get_valid_values(self, tag: int) -> np.ndarray:
        """Return a tag's valid values, or all of them if none is valid."""
        values = np.concatenate([run[:, tag] for run in self.runs])
        is_valid = np.concatenate([mask[:, tag] for mask in self.valid_masks])
        return values[is_valid] if is_valid.any() else values

    def compute_stds(self) -> np.ndarray:
        """Return each tag's std, capped at five times the smallest std of a quarter of its values.

        The cap keeps one level shift from making every fault seem small.
        """
        stds = []
        for values in map(self.get_valid_values, range(len(self.kinds))):
            min_std = min(quarter.std() for quarter in np.array_split(values, min(4, len(values))))
            stds.append(min(values.std(), 5 * min_std) or values.std())
        return np.array(stds)


def _compute_tag_masks(column: np.ndarray, is_valid: np.ndarray) -> _TagMasks:
    """Find a tag's stuck rows, then its old range among the rest, then its excursions and episodes."""
    is_stuck, is_old_range, is_outlier, is_candidate, is_off, is_episode = np.zeros((6, len(column)), bool)
    rows = np.flatnonzero(is_valid)
    values = round_significant(column)
    is_stuck[rows] = outliers.find_stuck_rows(values[rows])
    if is_stuck.any():
        distances, _ = outliers.compute_core_distances(values[rows])
        is_candidate[rows] = is_stuck[rows] & (distances > outliers.OUTLIER_DISTANCE)
    rows = rows[~is_stuck[rows]]
    old_rows, rows = np.split(rows, [outliers.find_range_change(values[rows])])
    is_old_range[old_rows] = True
    is_outlier[rows], is_candidate[rows], is_off[rows], is_on_off = outliers.find_excursions(values[rows])
    episodes = find_episodes(values[rows])
    is_episode[rows] = episodes.rows & episodes.is_exceptional
    is_idle = is_candidate & (is_stuck | is_off)
    return _TagMasks(is_stuck, is_old_range, is_outlier, is_candidate, is_idle, is_episode, is_on_off)


def _drop_load_changes(
    masks: _TagMasks, values: np.ndarray, is_running: np.ndarray, tag_count: int
) -> np.ndarray:
    """Return the mask of a tag's episodes, except those in which as many tags shift as in a stop."""
    is_fault = masks.is_episode.copy()
    rows = np.flatnonzero(is_running)
    reference_rows = rows[~masks.is_episode[rows]]
    for start, stop in find_true_spans(masks.is_episode[rows]):
        if count_shifted_tags(values, rows[start:stop], reference_rows) >= _compute_stop_quorum(tag_count):
            is_fault[rows[start:stop]] = False
    return is_fault


def _compute_stop_quorum(tag_count: int) -> float:
    """Return how many of `tag_count` tags must deviate together in a stop."""
    return max(2, STOP_TAG_FRACTION * tag_count)


def _find_idle_rows(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return the mask of stops that are too frequent to be detected as outliers.

    In those rows many tags are at zero, among the bimodal tags that are either at zero or far from it.
    """
    votes = np.zeros(len(values), dtype=int)
    varying_count = 0
    for column, mask in zip(values.T, is_valid.T):
        magnitudes = np.abs(column)
        sample = magnitudes[mask][:: 1 + len(column) // MAX_SAMPLE_SIZE]
        if not len(sample) or not np.ptp(sample):
            continue
        varying_count += 1
        running_level = np.quantile(sample, 0.95)
        zero_fraction = np.mean(sample < 0.05 * running_level)
        intermediate_fraction = np.mean(sample < 0.3 * running_level) - zero_fraction
        if zero_fraction > MIN_IDLE_FRACTION and intermediate_fraction < zero_fraction / 4:
            votes += magnitudes < 0.05 * running_level
    is_idle = votes >= _compute_stop_quorum(varying_count)
    return is_idle & (MIN_IDLE_FRACTION < is_idle.mean() < 0.95)


def _find_stopped_rows(
    tag_masks: Collection[_TagMasks], is_idle: np.ndarray, run_bounds: _Bounds
) -> np.ndarray:
    """Return the mask of the idle rows and of those with a quorum of stop candidates, plus a margin."""
    zeros = np.zeros(len(is_idle), dtype=int)
    quorum = _compute_stop_quorum(len(tag_masks))
    is_candidate = sum((masks.is_stop_candidate for masks in tag_masks), zeros) >= quorum
    idle_counts = sum((masks.is_idle for masks in tag_masks), zeros)
    for start, stop in run_bounds:
        # An entire run at another level, whose tags vary and are far from zero, is another load.
        if is_candidate[start:stop].mean() > LOAD_RUN_FRACTION:
            is_candidate[start:stop] &= np.median(idle_counts[start:stop]) >= quorum
    return dilate_mask(is_idle | is_candidate, STOP_MARGIN_ROWS, STOP_MARGIN_ROWS)


def _list_exclusions(kind: str, tag: int | None, mask: np.ndarray, run_bounds: _Bounds) -> list[Exclusion]:
    if not mask.any():
        return []
    return [
        Exclusion(kind, tag, run, *span)
        for run, (start, stop) in enumerate(run_bounds)
        for span in find_true_spans(mask[start:stop]).tolist()
    ]


def _interpolate_invalid(values: np.ndarray, is_valid: np.ndarray) -> None:
    """Interpolate the invalid values in place. This is not causal, so only training may use it."""
    for tag in np.flatnonzero(~is_valid.all(axis=0)):
        valid, invalid = np.flatnonzero(is_valid[:, tag]), np.flatnonzero(~is_valid[:, tag])
        values[invalid, tag] = np.interp(invalid, valid, values[valid, tag]) if len(valid) else 0
