"""The dataset (`Corpus`) of a training run: recordings that are read, split, cleaned and segmented once."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from wcnn.config import NORMAL, NORMAL_INDEX, Config
from wcnn.config.presets import load_config
from wcnn.data.file_format import Format
from wcnn.data.parsing.labels import list_class_names
from wcnn.data.preprocessing.cleaning import drop_duplicate_rows, mask_spikes
from wcnn.data.preprocessing.concatenation import join_contiguous
from wcnn.data.preprocessing.resampling import is_same_period
from wcnn.data.preprocessing.segments import Segment, split_into_segments
from wcnn.data.quality.tag_selection import select_usable_tags
from wcnn.data.readers.reader import Data, log_notes, read
from wcnn.data.recording import Recording, find_constant_spans, format_names
from wcnn.data.splitting import (
    TEST,
    Splits,
    find_learnable_rows,
    get_named_split,
    should_cross_validate,
    split_folds,
    split_holdout,
)
from wcnn.errors import WcnnError
from wcnn.filesystem import resolve_data_path
from wcnn.plants.simulation import get_or_simulate_runs

log = logging.getLogger(__name__)

UNTRAINED = -1  # the index of a class without a training window, as `pd.Index.get_indexer` gives it
MIN_NORMAL_WINDOWS = 21  # overlapping windows in one normal span, in the training and the validation split


@dataclass
class Corpus:
    """The dataset of one training run, split into training, validation and test data.

    Attributes:
        tags: The column names of every segment.
        classes: The class names. Class 0 is normal.
        period: Seconds between rows, or None without timestamps.
        units: The unit of each tag that has one.
        recordings: By split: `train`, `validation` and `test`.
        segments: By split: the recordings' contiguous parts that are at least one window long.
        format: The date and number format that the files have in common.
        whole: The recordings before they were split.
        learnable: For each of those, a mask of the rows that are not test data.
        config: The config that the dataset was loaded with.
        folds: For cross-validation: the training split, divided in several ways into training and validation.
            The dataset itself then has no validation split.
    """

    tags: list[str]
    classes: list[str]
    period: float | None
    units: dict[str, str]
    recordings: dict[str, list[Recording]]
    segments: dict[str, list[Segment]]
    format: Format
    whole: list[Recording]
    learnable: list[np.ndarray]
    config: Config
    folds: list["Corpus"] = field(default_factory=list)

    def normal(self, split: str) -> list[np.ndarray]:
        """Return rows x tags for each contiguous span of normal operation in `split`."""
        return [
            segment.values[start:stop]
            for segment in self.segments[split]
            for start, stop in find_constant_spans(segment.classes)
            if segment.classes[start] == NORMAL_INDEX
        ]

    def digest(self, splits: Sequence[str] = ("train", "validation")) -> str:
        """Return a hash of the data of `splits`. It uses float32, as stored studies did."""
        digest = hashlib.sha1(repr((self.tags, self.classes)).encode(), usedforsecurity=False)
        for segment in (segment for split in splits for segment in self.segments[split]):
            digest.update(np.ascontiguousarray(segment.values, dtype=np.float32).data)
            digest.update(np.ascontiguousarray(segment.classes).data)
        return digest.hexdigest()


def _get_common_period(recordings: Sequence[Recording]) -> float | None:
    """Return the recordings' sample period, or None without timestamps. Unequal periods raise WcnnError."""
    timestamped = [recording for recording in recordings if recording.period and len(recording) > 2]
    if not timestamped:
        return None
    longest = max(timestamped, key=len)
    for recording in timestamped:
        if not is_same_period(recording.period or 0, longest.period or 0):
            raise WcnnError(
                f"{longest.name} has a sample every {longest.period:g} s and {recording.name} every "
                f"{recording.period:g} s. Set data.resample to give them one period."
            )
    return longest.period


def _build_segments(
    recordings: Sequence[Recording], tags: list[str], class_names: list[str], config: Config
) -> tuple[list[Segment], Counter[str]]:
    """Return the segments that are at least one window long, and counts of the rows changed or dropped."""
    window_size = config.model.window
    kept = []
    notes = Counter[str]()
    for recording in recordings:
        segments, segment_notes = split_into_segments(
            recording, tags, class_names, window_size, config.data.hold, config.data.stopped
        )
        notes.update(segment_notes)
        for segment in segments:
            if len(segment) >= window_size:
                kept.append(segment)
            else:
                notes["rows in segments shorter than a window"] += len(segment)
    return kept, notes


def _list_trainable_classes(train: Sequence[Segment], class_names: list[str], config: Config) -> list[str]:
    """Return the normal class and, with `model.cnn`, each fault in which a training window ends."""
    indices = {NORMAL_INDEX}
    if config.model.cnn:
        for segment in train:
            indices.update(np.unique(segment.classes[config.model.window - 1 :]).tolist())
    return [class_names[index] for index in sorted(indices)]


def _warn_untrained_class(name: str, train: Sequence[Recording], tags: list[str]) -> None:
    """Warn that the fault `name` cannot be learned, naming the tags that are missing in its rows."""
    message = f"No training window ends in {name}, so the model cannot classify it."
    masks = [np.isfinite(run[run.labels == name].select(tags)) for run in train if name in run.labels]
    missing_tags = np.array(tags)[np.vstack(masks).mean(axis=0) < 0.5] if masks else []
    if len(missing_tags):
        message += f" Its rows lack {format_names(missing_tags)}: add that, or list it in data.ignore."
    log.warning("%s", message)


def _count_normal_windows(dataset: Corpus, split: str) -> int:
    """Return the window count of the longest normal span in `split`, which is below 1 if none fits."""
    return max(map(len, dataset.normal(split)), default=0) - dataset.config.model.window + 1


def _check_normal_data(dataset: Corpus, recordings: Sequence[Recording], window_size: int) -> None:
    if min(_count_normal_windows(dataset, split) for split in ("train", "validation")) < MIN_NORMAL_WINDOWS:
        row_count = sum(int((recording.labels == NORMAL).sum()) for recording in recordings)
        raise WcnnError(
            f"Too little normal data: {row_count:,} rows are normal, and training and validation each need "
            f"a contiguous span ({4 * window_size + 40} rows in one recording suffice). Add normal history, "
            "or name the label that means normal in data.normal."
        )


def _warn_unmatched_patterns(config: Config, names: Sequence[str]) -> None:
    """Warn of each file pattern that the user set and that matches none of the recording `names`."""
    for key in sorted({"data.classes", "split.validation_files", "split.test_files"} & config.chosen()):
        candidates = [*names, *(name.partition("#")[0] for name in names if key == "data.classes")]
        for pattern in config.flat()[key]:
            if not any(fnmatch(name, pattern) for name in candidates):
                log.warning("%s: %s matches none of %s. Correct it.", key, pattern, format_names(names))


def _read_recordings(config: Config, data: Data | None) -> list[Recording]:
    """Read `data`, or else the config's data source, and log the notes of reading."""
    settings = config.data
    if data is None:
        path = resolve_data_path(settings.path, settings.simulate)
        data = path or get_or_simulate_runs(settings.simulate or "")
    recordings = read(data, settings)
    log_notes(recordings)
    _warn_unmatched_patterns(config, [recording.name for recording in recordings])
    if settings.label != ["label"] and not any(recording.labelled for recording in recordings):
        raise WcnnError(f"No recording has a column {settings.label[0]}. Correct data.label.")
    return recordings


def segment_recordings(
    recordings: Sequence[Recording], tags: list[str], class_names: list[str], config: Config
) -> list[Segment]:
    """Return the segments of at least one window. A label that is not in `class_names` is `UNTRAINED`."""
    return _build_segments(recordings, tags, class_names, config)[0]


def _log_preparation_notes(notes: Counter[str]) -> None:
    for note, count in (+notes).items():
        log.info("Preparing: %s (%s)", note, f"{count:,}")


def _build_dataset(
    unsplit: list[Recording], learnable: list[np.ndarray], splits: Splits, config: Config
) -> Corpus:
    """Select the tags, remove spikes from `splits` in place, and cut the splits into segments."""
    period = _get_common_period(unsplit)
    class_names = list_class_names(unsplit)
    if all(recording.is_test for recording in unsplit):
        raise WcnnError("Rieth's testing runs are never trained on. Add the *_Training files to the data.")
    if not splits["train"]:
        raise WcnnError("The training split is empty. Narrow split.test_files or split.validation_files.")
    tags = select_usable_tags(splits["train"], config.data)
    notes = Counter[str]()
    for name in ("train", "validation"):
        splits[name], spike_notes = mask_spikes(splits[name], tags, config.data.hold)
        notes.update(spike_notes)
    segments = {}
    for name, recordings in splits.items():
        segments[name], segment_notes = _build_segments(recordings, tags, class_names, config)
        notes.update(segment_notes)
    _log_preparation_notes(notes)

    trained = _list_trainable_classes(segments["train"], class_names, config)
    for name in class_names:
        if config.model.cnn and name not in trained:
            _warn_untrained_class(name, splits["train"], tags)
    trained_indices = pd.Index(trained).get_indexer(class_names)  # `UNTRAINED` for the other classes
    for segment in chain.from_iterable(segments.values()):
        segment.classes = trained_indices[segment.classes]
    units = {tag: unit for recording in unsplit for tag, unit in recording.units.items() if tag in tags}
    file_format = Format.find_common(recording.format for recording in unsplit)
    return Corpus(tags, trained, period, units, splits, segments, file_format, unsplit, learnable, config)


def _build_folds(dataset: Corpus) -> list[Corpus]:
    """Return the folds with training and validation data, by descending longest normal validation span."""
    config = dataset.config
    folds = []
    for splits in split_folds(dataset.recordings["train"], config.split, config.model.window):
        segments = {
            name: segment_recordings(recordings, dataset.tags, dataset.classes, config)
            for name, recordings in splits.items()
        }
        fold = replace(dataset, recordings=splits, segments=segments)
        if segments["validation"] and _count_normal_windows(fold, "train") >= MIN_NORMAL_WINDOWS:
            folds.append(fold)
    return sorted(folds, key=lambda fold: -_count_normal_windows(fold, "validation"))


def _build_dataset_with_folds(recordings: list[Recording], config: Config) -> Corpus:
    """Return a dataset with folds, whose training split is all but the recordings named as test data."""
    splits: Splits = {"train": [], "validation": [], "test": []}
    learnable = []
    for recording in recordings:
        is_test = get_named_split(recording, config.split) == TEST
        splits["test" if is_test else "train"].append(recording)
        learnable.append(np.full(len(recording), not is_test))
    dataset = _build_dataset(recordings, learnable, splits, config)
    return replace(dataset, folds=_build_folds(dataset)) if len(dataset.classes) > 1 else dataset


def load_corpus(
    config: str | Path | Config, data: Data | None = None, *, folds: bool = False, test: Data | None = None
) -> Corpus:
    """Read data and split it, before any statistic is computed from it.

    Args:
        config: A preset's name, a YAML file or a `Config`. Its `data`, `split` and window apply.
        data: A file, a directory, a DataFrame or a list of those. By default, the config's data source.
        folds: Whether to follow `split.cross_validate`, as `wcnn.train` does. If not, the dataset always has
            a validation split.
        test: Separate test data. Duplicates of its rows are dropped from `data`.

    Returns:
        The dataset. Data that is too short for folds gets a validation split.
    """
    config = config if isinstance(config, Config) else load_config(config)
    window_size = config.model.window
    recordings = _read_recordings(config, data)
    _get_common_period(recordings)  # Reject a file at another period, even if all its rows are duplicates.
    distinct = drop_duplicate_rows(recordings, config.split, [] if test is None else read(test, config.data))
    if not distinct:
        raise WcnnError("Every row of the training data is also in the test data. Give separate test data.")
    dropped_count = sum(map(len, recordings)) - sum(map(len, distinct))
    source = "other rows" if test is None else "other rows or of the test data"
    notes = Counter({f"rows dropped as copies of {source}": dropped_count})
    joined = join_contiguous(distinct, config.data, partial(get_named_split, settings=config.split))
    notes["recordings joined to the one before"] = len(distinct) - len(joined)
    _log_preparation_notes(notes)
    if folds and should_cross_validate(joined, config):
        dataset = _build_dataset_with_folds(joined, config)
        if dataset.folds and _count_normal_windows(dataset.folds[0], "validation") > 0:
            return dataset
    learnable = find_learnable_rows(joined, config.split, window_size)
    dataset = _build_dataset(joined, learnable, split_holdout(joined, config.split, window_size), config)
    # The default detector needs no validation split, and checks its row count itself.
    if len(dataset.classes) > 1 or config.monitor.detector == "comparator":
        _check_normal_data(dataset, recordings, window_size)
    return dataset
