"""Holdout splits and cross-validation folds: by episode where there are enough, else by time with a gap.

Both assign a split or a fold to each row, class by class, and then cut the recordings where that changes.
An episode is one occurrence of a fault, with the normal rows around it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from wcnn.config import NORMAL, Config, SplitConfig
from wcnn.data.recording import Recording, find_constant_spans

Splits = dict[str, list[Recording]]  # by each name in `SPLITS`

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
NO_FOLD = -1  # Such rows are trained on in every fold.
MIN_UNCUT_EPISODES = 5  # of a class, for a holdout to assign episodes without cutting them
MIN_HOLDOUT_EPISODES = 10  # of every fault, for a holdout to have two for validation and two for testing


class _Episode(NamedTuple):
    """A segment with at most one fault: its labels, and a view of its rows' split or fold assignments."""

    labels: np.ndarray
    assignments: np.ndarray


def _group_episodes(recordings: Iterable[tuple[Recording, np.ndarray]]) -> list[tuple[str, list[_Episode]]]:
    """Return each class with its episodes, sorted by name. Recordings are cut midway between their faults.

    Each recording is paired with the array that receives the split or the fold of its rows.
    """
    by_class = defaultdict(list)
    for recording, assignments in recordings:
        labels = recording.labels
        faults = [(start, stop) for start, stop in find_constant_spans(labels) if labels[start] != NORMAL]
        midpoints = [(stop + next_start) // 2 for (_, stop), (next_start, _) in zip(faults, faults[1:])]
        edges = [0, *midpoints, len(labels)]
        names = [labels[start] for start, _ in faults] or [NORMAL]
        for name, start, stop in zip(names, edges, edges[1:]):
            by_class[name].append(_Episode(labels[start:stop], assignments[start:stop]))
    return sorted(by_class.items())


def _assign_by_time(episode: _Episode, assign_rows: Callable[[int], np.ndarray]) -> None:
    """Assign the rows of each span of one label to `assign_rows(row_count)`."""
    for start, stop in find_constant_spans(episode.labels):
        # The normal rows before a fault are reversed, so that the last of them stay with its onset.
        precedes_fault = episode.labels[start] == NORMAL and stop < len(episode.labels)
        episode.assignments[start:stop] = assign_rows(stop - start)[:: -1 if precedes_fault else 1]


def _compute_row_splits(fractions: Mapping[int, float], window_size: int, row_count: int) -> np.ndarray:
    """Return the split of each of some consecutive rows. Later splits are omitted if the rows are too few."""
    min_rows = 2 * window_size + 20  # A held-out part needs its gap and some complete windows.
    splits = list(fractions)[: max(1, row_count // min_rows)]
    total = sum(fractions[split] for split in splits)
    later_sizes = [max(min_rows, int(row_count * fractions[split] / total)) for split in splits[1:]]
    return np.repeat(splits, [row_count - sum(later_sizes), *later_sizes])


def _compute_row_folds(fold_count: int, window_size: int, row_count: int) -> np.ndarray:
    """Return the fold of each of some consecutive rows. Later folds are omitted if the rows are too few."""
    # Each block has 20 rows more than a window, and each cut between blocks drops a window.
    block_count = min(fold_count, (row_count + window_size) // (2 * window_size + 20))
    if block_count < 2:
        return np.full(row_count, NO_FOLD)
    return np.arange(row_count) * block_count // row_count


def _split_recordings(
    recordings: Sequence[Recording], splits: Sequence[np.ndarray], window_size: int, held_out_gap: int
) -> Splits:
    """Return the segments of each split, given the split of each row.

    A gap of `window_size` rows is dropped at each cut, `held_out_gap` of them from the later one of `SPLITS`.
    """
    segments: Splits = {name: [] for name in SPLITS}
    gaps = {True: held_out_gap, False: window_size - held_out_gap}
    for recording, row_splits in zip(recordings, splits):
        for start, stop in find_constant_spans(row_splits):
            split = row_splits[start]
            if start > 0:
                start += gaps[split > row_splits[start - 1]]
            if stop < len(recording):
                stop -= gaps[split > row_splits[stop]]
            if stop > start:
                segments[SPLITS[split]].append(recording[start:stop])
    return segments


def get_named_split(recording: Recording, settings: SplitConfig) -> int | None:
    """Return the split that the patterns in `settings`, or else `is_test`, give a recording, or None."""
    if any(fnmatch(recording.name, pattern) for pattern in settings.test_files):
        return TEST
    if any(fnmatch(recording.name, pattern) for pattern in settings.validation_files):
        return VALIDATION
    return TEST if recording.is_test else None


def _assign_splits(
    recordings: Sequence[Recording], settings: SplitConfig, window_size: int, has_validation: bool = True
) -> list[np.ndarray]:
    """Return the split of each row of each recording. `split_holdout` explains `has_validation`."""
    named = [get_named_split(recording, settings) for recording in recordings]
    assignments = [np.full(len(recording), split or TRAIN) for recording, split in zip(recordings, named)]
    fractions = {VALIDATION: settings.validation, TEST: settings.test}
    fractions = {split: fraction for split, fraction in fractions.items() if fraction and split not in named}
    held_out = {split: fraction for split, fraction in fractions.items() if has_validation or split == TEST}
    if not held_out:
        return assignments
    rng = np.random.default_rng(settings.seed)
    unnamed = [pair for pair, split in zip(zip(recordings, assignments), named) if split is None]
    for name, episodes in _group_episodes(unnamed):
        # The longest episode is always trained on.
        _, *others = sorted(episodes, key=lambda episode: -np.count_nonzero(episode.labels == name))
        others = [others[index] for index in rng.permutation(len(others))]
        if len(episodes) >= MIN_UNCUT_EPISODES:
            counts = [max(1, round(fraction * len(episodes))) for fraction in fractions.values()]
            for episode, split in zip(others, np.repeat(list(fractions), counts)):
                episode.assignments[:] = split if split in held_out else TRAIN
        elif others and name != NORMAL:
            # Validation and test share one episode, so that both see one that training did not.
            episode = others[-1 if has_validation else 0]
            _assign_by_time(episode, partial(_compute_row_splits, held_out, window_size))
        else:
            by_time = {TRAIN: 1 - sum(held_out.values()), **held_out}
            for episode in episodes:
                _assign_by_time(episode, partial(_compute_row_splits, by_time, window_size))
    return assignments


def _assign_folds(
    recordings: Sequence[Recording], settings: SplitConfig, window_size: int
) -> list[np.ndarray]:
    """Return the fold that holds out each row of each recording. Episodes are assigned round-robin."""
    assignments = [np.full(len(recording), NO_FOLD) for recording in recordings]
    rng = np.random.default_rng(settings.seed)
    folds = cycle(range(settings.folds))
    for name, episodes in _group_episodes(zip(recordings, assignments)):
        for index in rng.permutation(len(episodes)):
            if len(episodes) >= (settings.folds if name == NORMAL else 2):
                episodes[index].assignments[:] = next(folds)
            else:
                _assign_by_time(episodes[index], partial(_compute_row_folds, settings.folds, window_size))
    normal_spans = [
        row_folds[start:stop]
        for recording, row_folds in zip(recordings, assignments)
        for start, stop in find_constant_spans(recording.labels)
        if recording.labels[start] == NORMAL and stop - start >= window_size
    ]
    # A fold needs normal rows on both sides. If they are too few for that so far, each span is an episode.
    if len({fold for span in normal_spans for fold in np.unique(span)} - {NO_FOLD}) < 2:
        for span, fold in zip(normal_spans, folds):
            span[:] = fold
    return assignments


def split_holdout(
    recordings: Sequence[Recording], settings: SplitConfig, window_size: int, has_validation: bool = True
) -> Splits:
    """Return the recordings and their segments, divided among `SPLITS`.

    A cut within a recording drops `window_size` held-out rows, so that no window spans two splits.

    Without `has_validation`, only test data is held out. It avoids the validation episodes of the full
    holdout, on which a search selects its winner, unless a fault has just two episodes.
    """
    splits = _assign_splits(recordings, settings, window_size, has_validation)
    return _split_recordings(recordings, splits, window_size, held_out_gap=window_size)


def split_folds(recordings: Sequence[Recording], settings: SplitConfig, window_size: int) -> list[Splits]:
    """Return a training and a validation split for each of `settings.folds` folds.

    A fault's only episode is cut by time. A cut within a recording drops half a window from each side.
    """
    assignments = _assign_folds(recordings, settings, window_size)
    folds = []
    for fold in range(settings.folds):
        splits = [np.where(row_folds == fold, VALIDATION, TRAIN) for row_folds in assignments]
        folds.append(_split_recordings(recordings, splits, window_size, held_out_gap=window_size // 2))
    return folds


def find_learnable_rows(
    recordings: Sequence[Recording], settings: SplitConfig, window_size: int
) -> list[np.ndarray]:
    """Return a mask for each recording of the rows that `split_holdout` does not assign to the test split."""
    return [splits != TEST for splits in _assign_splits(recordings, settings, window_size)]


def count_episodes(recordings: Sequence[Recording], min_rows: int = 1) -> Counter[str]:
    """Return the number of each fault's episodes. Those under `min_rows` rows add 0 to their key."""
    counts = Counter[str]()
    for recording in recordings:
        for start, stop in find_constant_spans(recording.labels):
            if recording.labels[start] != NORMAL:
                counts[recording.labels[start]] += int(stop - start >= min_rows)
    return counts


def is_default_model(config: Config) -> bool:
    """Return whether `split.cross_validate: auto` applies to the config's model."""
    return config.model.routing == "soft" and config.model.rival is None


def should_cross_validate(recordings: Sequence[Recording], config: Config) -> bool:
    """Return whether to use folds instead of a validation split.

    Under `split.cross_validate: auto` the result is true for the default model, if some fault has few
    episodes and the user has not specified the validation data.
    """
    settings = config.split
    named = [get_named_split(recording, settings) for recording in recordings]
    learnable = [recording for recording, split in zip(recordings, named) if split != TEST]
    episode_counts = count_episodes(learnable, config.model.window)
    if not config.model.cnn or not episode_counts:
        return False
    if settings.cross_validate != "auto":
        return settings.cross_validate
    default = SplitConfig()
    has_fractions = settings.validation != default.validation or settings.test not in (0, default.test)
    has_few_episodes = min(episode_counts.values()) < MIN_HOLDOUT_EPISODES
    return is_default_model(config) and has_few_episodes and not has_fractions and VALIDATION not in named
