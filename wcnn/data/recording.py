"""`Recording`, the samples of one file or run, and helpers for matching and listing names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from wcnn.data.file_format import Format
from wcnn.errors import WcnnError


def normalize_name(name: object) -> str:
    """Return the form in which tags, columns and classes are compared: without case or outer spaces."""
    normalized = unicodedata.normalize("NFKC", str(name))
    return normalized.strip().strip("\0").casefold()


def make_natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key that orders embedded numbers by value: idv2 before idv10."""
    parts = re.split(r"(\d+)", name)
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in parts]


def format_names(names: Iterable[object], max_count: int = 6) -> str:
    """Return the first `max_count` names joined by commas, and a count of the rest."""
    names = list(names)
    shown = ", ".join(map(str, names[:max_count]))
    return f"{shown} and {len(names) - max_count} more" if len(names) > max_count else shown


def find_tags(tags: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return each tag's index in `names`, or -1. An exact match precedes a match by `normalize_name`."""
    by_name = {tag: i for i, tag in enumerate(names)}
    by_key = {normalize_name(tag): i for i, tag in enumerate(names)}
    return [by_name[tag] if tag in by_name else by_key.get(normalize_name(tag), -1) for tag in tags]


def require_tags(tags: Sequence[str], names: Sequence[str], source: str) -> list[int]:
    """Return `find_tags`, or raise a WcnnError that names `source` and the tags that are not in `names`."""
    indices = find_tags(tags, names)
    missing_tags = [tag for tag, index in zip(tags, indices) if index < 0]
    if missing_tags:
        raise WcnnError(
            f"{source} has no column for {format_names(missing_tags)} (it has {format_names(names)}). "
            "Add or rename the column; an empty one counts as a failed sensor."
        )
    return indices


def find_constant_spans(values: np.ndarray) -> list[tuple[int, int]]:
    """Return the (start, stop) of each span of equal values in a one-dimensional array."""
    if len(values) == 1:
        return [(0, 1)]
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    edges = [0, *changes.tolist(), len(values)]
    return [(start, stop) for start, stop in zip(edges, edges[1:]) if stop > start]


def to_seconds(time: pd.Index) -> np.ndarray:
    """Return dates as seconds since 1970, elapsed seconds unchanged, and NaN for a missing time."""
    if isinstance(time, pd.DatetimeIndex):
        since_1970 = time - pd.Timestamp(0, tz=time.tz)
        return np.asarray(since_1970 / pd.Timedelta(seconds=1), dtype=float)
    return np.asarray(time, dtype=float)


class WarningNote(str):
    """A key of `Recording.notes` that is logged as a warning: it reports an omitted column, file or rows."""


@dataclass
class Recording:
    """The samples of one file or run, in time order.

    Attributes:
        name: The name of the file or run.
        tags: The name of each column of `values`. A tag is one sensor channel.
        values: Rows x tags, float64. NaN marks a missing value, and infinity one that is out of range.
        labels: Each row's class name.
        time: Each row's date or elapsed seconds, if the data has timestamps.
        period: The sample period, in seconds.
        labelled: Whether the labels came from the data. If not, all rows are labeled normal.
        units: The unit of each tag that has one.
        notes: Counts of the rows, columns and cells that reading dropped, forward-filled or changed.
        format: The source's encoding, decimal mark and timestamp notation, where they were detected.
        is_test: Whether a published dataset reserves it for testing, so that it is never trained on.
    """

    name: str
    tags: list[str]
    values: np.ndarray
    labels: np.ndarray
    time: pd.Index | None = None
    period: float | None = None
    labelled: bool = False
    units: dict[str, str] = field(default_factory=dict)
    notes: Counter[str] = field(default_factory=Counter)
    format: Format = field(default_factory=Format)
    is_test: bool = False

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> "Recording":
        time = None if self.time is None else self.time[rows]
        return replace(self, values=self.values[rows], labels=self.labels[rows], time=time)

    def with_notes(self, counts: Mapping[str, int]) -> "Recording":
        """Return a copy with `counts` added to its notes. This recording is not modified.

        Args:
            counts: The amount to add to each note.

        Returns:
            A recording of the same rows, with separate notes.
        """
        notes = self.notes.copy()
        notes.update(counts)
        return replace(self, notes=notes)

    def select(self, tags: Sequence[str]) -> np.ndarray:
        """Return the values of some tags.

        Args:
            tags: The tags, which are matched by name.

        Returns:
            Rows x tags. The column of an absent tag is NaN.
        """
        if list(tags) == self.tags:
            return self.values
        indices = np.array(find_tags(tags, self.tags), dtype=int)
        values = self.values[:, indices]
        values[:, indices < 0] = np.nan
        return values

    def steps(self) -> np.ndarray:
        """Return each row's distance from the previous row in sample periods: 1 unless there is a gap."""
        steps = np.ones(len(self), dtype=np.int64)
        if self.time is not None and self.period:
            periods = np.diff(to_seconds(self.time)) / self.period
            steps[1:] = np.maximum(np.rint(periods), 1)
        return steps

    def to_frame(self) -> pd.DataFrame:
        """Return the recording as a DataFrame, which every function that takes data accepts."""
        frame = pd.DataFrame(self.values, columns=self.tags)
        if self.time is not None:
            frame.insert(0, "time", self.time)
        if self.labelled:
            frame["label"] = self.labels
        return frame


def list_unique_tags(recordings: Sequence[Recording]) -> list[str]:
    """Return each tag in its first spelling. Tags of one file that differ only in case stay distinct."""
    tags: dict[str, str] = {}
    for recording in recordings:
        counts = Counter(map(normalize_name, recording.tags))
        for tag in recording.tags:
            key = normalize_name(tag)
            tags.setdefault(tag if counts[key] > 1 else key, tag)
    return list(dict.fromkeys(tags.values()))
