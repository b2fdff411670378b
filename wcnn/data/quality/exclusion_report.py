"""Review of recordings: `NormalHistory` cleans their normal rows, and each exclusion is located in a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wcnn.config import NORMAL, DataConfig
from wcnn.data.preprocessing.segments import align_to_grid, fill_missing
from wcnn.data.preprocessing.shutdown_rule import StopRule, propose_stop_rule
from wcnn.data.preprocessing.time_grid import GAP
from wcnn.data.quality import tag_types
from wcnn.data.quality.angles import describe_angles
from wcnn.data.quality.normal_history import STOP, NormalHistory
from wcnn.data.recording import Recording, format_names
from wcnn.data.row_operations import find_slices
from wcnn.errors import WcnnError
from wcnn.summary import ExcludedPeriod

_MAX_SAMPLED_ROWS = 100_000
_KIND_MESSAGES = {
    tag_types.COUNTER: "Counting up, as totalizers do, and so not watched",
    tag_types.CONSTANT: "Constant, so a change reads as drifted and raises no alarm",
    tag_types.STEPWISE: "Changing only in rare steps, so a new value reads as drifted and raises no alarm",
    tag_types.STANDBY: "Mostly idle, so a new value reads as drifted and raises no alarm",
    tag_types.COMPRESSED: "Compressed by the historian, so their thresholds adapt to live noise",
    tag_types.ON_OFF: "Switching on and off, so their thresholds are wide",
}


class ExcludedRows(NamedTuple):
    """A `normal_history.Exclusion` as rows of a recording. `tag` is a name, or None for all tags."""

    kind: str
    tag: str | None
    recording_index: int
    rows: slice

    @property
    def row_count(self) -> int:
        """The number of excluded rows."""
        return self.rows.stop - self.rows.start


class _Run(NamedTuple):
    values: np.ndarray
    recording_index: int
    sample_indices: np.ndarray  # each row's index in the recording; a gap has that of the row before it


@dataclass(frozen=True)
class ExclusionReport:
    """The cleaned normal history of some recordings, and the periods that were excluded from it.

    Attributes:
        proposed_stop_rule: A value for `data.stopped`, if none is set and one tag identifies the stops.
        angle_message: A proposal for `data.angles`, if some tags seem to be undeclared angles.
    """

    recordings: Sequence[Recording]
    tags: Sequence[str]
    history: NormalHistory
    periods: list[ExcludedRows]
    proposed_stop_rule: str | None
    angle_message: str | None

    def list_periods(self) -> list[ExcludedPeriod]:
        """Return the periods as JSON values, which start and end at times or else at row indices."""
        records = []
        for period in self.periods:
            recording = self.recordings[period.recording_index]
            bounds = [period.rows.start, period.rows.stop - 1]
            start, end = bounds if recording.time is None else map(str, recording.time[bounds])
            kind, tag, row_count = period.kind, period.tag, period.row_count
            records.append(
                ExcludedPeriod(kind=kind, tag=tag, file=recording.name, start=start, end=end, rows=row_count)
            )
        return records

    def format_diagnostics(self) -> list[str]:
        """Return a diagnostic message for each kind of exclusion, and each kind of specially treated tag."""
        messages = []
        for kind in dict.fromkeys(period.kind for period in self.periods):
            periods = [period for period in self.periods if period.kind == kind]
            names = dict.fromkeys(period.tag for period in periods if period.tag)
            subject = _format_count(len(periods), "period")
            if names:
                subject += f" of {format_names(names, 10)}"
            row_count = sum(period.row_count for period in periods)
            messages.append(f"Set aside ({kind}): {subject}, {_format_count(row_count, 'row')}.")
        if rule := self.proposed_stop_rule:
            messages.append(f'Each stop will raise an alarm. For planned stops, set data.stopped="{rule}".')
        if self.angle_message:
            messages.append(self.angle_message)
        for kind, message in _KIND_MESSAGES.items():
            if tags := [tag for tag, tag_kind in zip(self.tags, self.history.kinds) if tag_kind == kind]:
                messages.append(f"{message}: {format_names(tags, 10)}.")
        return messages


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def review_recordings(
    recordings: Sequence[Recording],
    tags: Sequence[str],
    settings: DataConfig,
    window_size: int,
    row_masks: Sequence[np.ndarray] | None = None,
) -> ExclusionReport:
    """Clean the `tags` of the normal rows of sorted `recordings` that do not match `data.stopped`.

    `row_masks` restricts each recording to some of its rows.
    """
    stop_rule = StopRule(settings.stopped, tags)
    runs = []
    for index, recording in enumerate(recordings):
        is_allowed = np.ones(len(recording), dtype=bool) if row_masks is None else row_masks[index]
        if not is_allowed.any():
            continue
        grid_rows = align_to_grid(recording, tags, window_size, settings.hold)
        values = fill_missing(grid_rows.values, settings.hold)
        samples = np.maximum.accumulate(grid_rows.sample_indices)
        is_usable = (is_allowed & (recording.labels == NORMAL))[samples] & (samples != GAP)
        is_usable &= ~np.isnan(values).all(axis=1) & ~stop_rule.find_stopped_rows(grid_rows.values)
        runs += [_Run(values[rows], index, samples[rows]) for rows in find_slices(is_usable)]
    if not runs:
        raise WcnnError(
            "Too little normal data: no row is normal with the plant running. Add normal history, "
            "or check data.normal and data.stopped."
        )
    history = NormalHistory.from_raw_runs([run.values for run in runs])
    periods, stops = [], []
    for kind, tag, run_index, start, stop in history.exclusions:
        run = runs[run_index]
        rows = slice(int(run.sample_indices[start]), int(run.sample_indices[stop - 1]) + 1)
        periods.append(ExcludedRows(kind, None if tag is None else tags[tag], run.recording_index, rows))
        if kind == STOP:
            stops.append(run.values[start:stop])
    periods.sort(key=lambda period: (period.recording_index, period.rows.start))
    rule = None
    if stops and history.runs and not settings.stopped:
        stride = 1 + len(history) // _MAX_SAMPLED_ROWS
        running = np.concatenate([values[::stride] for values in history.runs])
        rule = propose_stop_rule(np.concatenate(stops), running, tags)
    angle_message = describe_angles([run.values for run in runs], tags, settings)
    return ExclusionReport(recordings, tags, history, periods, rule, angle_message)
