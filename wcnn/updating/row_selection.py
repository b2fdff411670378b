"""Selecting the rows that an update learns as normal.

A row is normal if the user declares it so, or if the old model reads it as normal outside every excursion. An
excursion is a fault or an alarm that the user has not accepted, for as long as its tags are displaced.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from wcnn.config import NORMAL
from wcnn.data.quality.exclusion_report import review_recordings
from wcnn.data.quality.normal_history import STOP
from wcnn.data.readers.event_labeling import UNANNOTATED
from wcnn.data.recording import find_constant_spans, format_names
from wcnn.data.row_operations import compute_medians, dilate_mask, find_slices, measure_step
from wcnn.errors import WcnnError
from wcnn.monitoring.model import Model
from wcnn.monitoring.reading import Status
from wcnn.updating.constants import UPDATE
from wcnn.updating.update_data import UpdateData, replay_data


@dataclass(frozen=True)
class RowSelection:
    """Masks and slices over the rows of an `UpdateData`.

    Attributes:
        readings: The old model's output for each row.
        learned: Normal rows to learn from.
        held_out: Normal rows to compare the models on.
        excluded: The excursions, without the rows that the user declares normal.
        stopped: Rows in which the plant was stopped.
        states: The operating states that are learned, oldest first.
        state_changes: Accepted alarms that last, or after which a tag stays at another level.
        transients: The other accepted alarms, if an annotation declares them normal.
        unannotated: Alarms that the user has neither accepted nor labeled as a fault.
        accepted_alarms: Rows in alarm that the user declares normal.
    """

    readings: pd.DataFrame
    learned: np.ndarray
    held_out: np.ndarray
    excluded: np.ndarray
    stopped: np.ndarray
    states: list[slice]
    state_changes: list[slice]
    transients: list[slice]
    unannotated: list[slice]
    accepted_alarms: np.ndarray
    messages: list[str]


def _add_margins(mask: np.ndarray) -> np.ndarray:
    return dilate_mask(mask, UPDATE.margin_rows, 2 * UPDATE.margin_rows)


def _is_brief(model: Model, alarm: slice, row_count: int) -> bool:
    """Return whether an alarm is shorter than a state, and has scored rows on both sides."""
    min_start = model.detector.warm_up_rows + model.config.monitor.on_delay
    is_inside = alarm.start > min_start and alarm.stop < row_count
    return is_inside and alarm.stop - alarm.start < UPDATE.min_state_rows


def _is_transient(model: Model, values: np.ndarray, alarm: slice) -> bool:
    """Return whether an alarm was brief, and the tag that moved most returned to its previous level."""
    if not _is_brief(model, alarm, len(values)):
        return False
    onset = alarm.start - model.config.monitor.on_delay
    before = compute_medians(values[max(onset - UPDATE.level_rows, 0) : onset])
    shifts = np.abs(values[onset : alarm.stop] - before)
    peaks = shifts.max(axis=0, where=np.isfinite(shifts), initial=0)
    tag = (peaks / model.whitening.scale).argmax()
    step = measure_step(values, onset, alarm.stop, UPDATE.level_rows)
    return bool(abs(step[tag]) < UPDATE.max_remaining_shift * peaks[tag])


def _find_excursions(model: Model, data: UpdateData, readings: pd.DataFrame, mask: np.ndarray) -> np.ndarray:
    """Extend each run of `mask` over the displacements of the tags that it moved.

    A displacement begins with a tag's `drifted` row, and ends when its level crosses the training median.
    The tag that leads a lasting alarm may be ramping, so it is also traced back to where it last crossed that
    median or its level at the start of the recording.
    """
    drifted = readings["tags"][readings["status"] == Status.DRIFTED].explode()

    @cache
    def find_displacements(tag: int) -> tuple[list[slice], np.ndarray]:
        """Return the tag's displacements and, for each row, the index of its level's last crossing."""
        columns = map(pd.Series, data.split_by_recording(data.values[:, tag]))
        levels = [x.rolling(UPDATE.level_rows, 1, center=True).median().ffill().bfill() for x in columns]
        is_above = np.concatenate(levels) > model.detector.nominal_values[tag]
        is_drifted = readings.index.isin(drifted.index[drifted == model.tags[tag]])
        spans = find_constant_spans(is_above)
        is_displaced = np.concatenate([is_drifted[start:stop].cumsum() > 0 for start, stop in spans])
        is_above_start = np.concatenate([level > level[0] for level in levels])
        is_crossing = np.r_[True, np.diff(is_above) | np.diff(is_above_start)]
        crossings = np.maximum.accumulate(np.arange(len(is_crossing)) * is_crossing)
        return find_slices(dilate_mask(is_displaced, UPDATE.margin_rows, after=0)), crossings

    excursions, guard = mask.copy(), model.guard
    for rows in find_slices(mask):
        step = measure_step(data.values, rows.start, rows.stop, UPDATE.level_rows)
        has_shifted = np.abs(step) > UPDATE.step_tolerance * guard.std
        leading_tags = [model.tags.index(name) for name in readings["tags"][rows].str[0].mode()[:1]]
        # On a nonstationary plant the guard's alarm is brief, although its tag stays far away.
        level = compute_medians(data.values[rows.stop - 1 :][: UPDATE.level_rows])
        is_lasting = guard.compute_distances(level[None])[0] > guard.release_threshold
        is_lasting |= not _is_brief(model, rows, len(mask)) or (has_shifted & model.detector.is_stationary)
        for tag in {*np.flatnonzero(has_shifted).tolist(), *leading_tags}:
            displacements, crossings = find_displacements(tag)
            onset = crossings[rows.start] if tag in leading_tags and is_lasting[tag] else rows.start
            excursions[onset : rows.start] = True
            for span in displacements:
                is_adjacent = span.start <= rows.stop + UPDATE.margin_rows and span.stop >= onset
                is_new = span.start + UPDATE.margin_rows >= rows.start
                excursions[span] |= is_adjacent and (has_shifted[tag] or is_lasting[tag] or is_new)
    return excursions


def _find_accepted_rows(
    model: Model, data: UpdateData, readings: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that the user declares normal, and the subset that is annotated as normal."""
    is_alarm = readings["alarm"].to_numpy()
    is_annotated = np.zeros(len(readings), dtype=bool)
    for annotation in data.annotations:
        is_annotated[annotation.rows] |= annotation.label == NORMAL
    # An assumption does not overrule the diagnosis of a trained fault.
    is_named = is_alarm & (readings["status"] == Status.FAULT).to_numpy()
    for rows in find_slices(is_alarm):
        is_annotated[rows] = _add_margins(is_annotated[rows])  # The logged alarm may differ a little.
        is_named[rows] |= is_named[rows].mean() >= UPDATE.min_named_fraction
    # A label column is independent of alarms, so a logged alarm without an annotation overrules it.
    is_labeled = data.is_labeled_normal & ~_find_excursions(model, data, readings, data.labels == UNANNOTATED)
    is_declared = is_labeled | (data.assume_normal & ~is_named)
    return (is_annotated | is_declared) & (data.labels == NORMAL), is_annotated & (data.labels == NORMAL)


def _find_stops(model: Model, data: UpdateData, is_normal: np.ndarray) -> np.ndarray:
    """Return the undeclared stops among the normal rows. Learning one would make the detector insensitive."""
    stopped = np.zeros(len(is_normal), dtype=bool)
    row_masks = data.split_by_recording(is_normal)
    report = review_recordings(data.recordings, model.tags, model.config.data, model.window, row_masks)
    stop_masks = data.split_by_recording(stopped)  # views of it
    for period in report.periods:
        stop_masks[period.recording_index][period.rows] |= period.kind == STOP
    return stopped


def _describe_alarms(data: UpdateData, readings: pd.DataFrame, alarms: list[slice]) -> str:
    longest = max(alarms, key=lambda rows: rows.stop - rows.start)
    alarm = readings[longest]
    names = alarm["label"][alarm["status"] == Status.FAULT].mode().tolist()
    cause = names[0] if names else format_names(alarm["tags"].explode().dropna().unique(), 3) or "logged"
    time = data.format_row(longest.start)
    return f"Alarms without a verdict are not learned: {len(alarms):,}, the longest at {time} ({cause})."


def _require_rows(data: UpdateData, row_count: int, required_count: int, messages: list[str]) -> None:
    """Raise if `row_count` is too low. `messages` describes any unannotated alarms."""
    if row_count >= required_count:
        return
    remedy = "Give a longer period of normal operation."
    if messages:
        remedy = f"{messages[0]} Give each a verdict (normal or a fault's name) with --alarms (data.events). "
        if data.assume_normal:
            remedy += "--assume-normal does not overrule the diagnosis of a trained fault."
        else:
            remedy += "If all unlabeled rows are normal, pass --assume-normal (assume_normal=True)."
    total = len(data.labels)
    raise WcnnError(f"Update rejected: only {row_count:,} of {total:,} rows can be learned. {remedy}")


def select_rows(model: Model, data: UpdateData) -> RowSelection:
    """Replay `data` through the old model, and select its normal rows.

    It raises a WcnnError if more rows belong to unannotated alarms than are normal, or too few are normal.
    """
    readings = replay_data(model, data.recordings)
    is_alarm, status = readings["alarm"].to_numpy(), readings["status"].to_numpy()
    is_accepted, is_annotated = _find_accepted_rows(model, data, readings)
    is_abnormal = (is_alarm & ~is_accepted) | (data.labels != NORMAL)
    is_unannotated = is_abnormal & np.isin(data.labels, [NORMAL, UNANNOTATED])
    for rows in find_slices(is_abnormal):  # A labeled fault explains an alarm that outlasts it briefly.
        min_rows = min(rows.stop - rows.start, UPDATE.min_state_rows)
        is_unannotated[rows] &= is_unannotated[rows].sum() >= min_rows
    unannotated = find_slices(is_unannotated)
    messages = [_describe_alarms(data, readings, unannotated)] if unannotated else []
    unresolved = _find_excursions(model, data, readings, is_unannotated)
    excursions = unresolved | _find_excursions(model, data, readings, is_abnormal & ~is_unannotated)
    # Without an alarm, `unknown` is a flag too brief to raise one.
    is_normal = np.isin(status, [Status.NORMAL, Status.DRIFTED, Status.UNKNOWN]) & ~_add_margins(excursions)
    is_normal |= is_annotated | (is_accepted & ~_add_margins(is_abnormal))
    is_normal &= ~np.isin(status, [Status.NO_DATA, Status.STOPPED])
    required_count = max((unresolved & ~is_accepted).sum(), UPDATE.min_state_rows)
    _require_rows(data, is_normal.sum(), required_count, messages)
    stopped = _find_stops(model, data, is_normal)
    is_normal &= ~_add_margins(stopped)

    alarms = [rows for rows in find_slices(is_alarm) if is_normal[rows].any()]
    accepted_alarms = is_alarm & is_normal
    state_changes = [rows for rows in alarms if not _is_transient(model, data.values, rows)]
    transients = [rows for rows in alarms if rows not in state_changes and is_annotated[rows].all()]
    # A state change at which a tag steps is a boundary between operating states.
    is_transient, is_boundary = np.zeros((2, len(readings)), dtype=bool)
    for rows in alarms:
        is_transient[rows] = rows not in state_changes
    for row in (row for rows in state_changes for row in (rows.start, rows.stop)):
        step = measure_step(data.values, row, row, UPDATE.min_state_rows)
        has_stepped = (np.abs(step) > model.guard.std).any()
        is_boundary[row : row + 1] = row > model.detector.warm_up_rows and has_stepped
    is_transient = dilate_mask(is_transient, UPDATE.margin_rows, UPDATE.margin_rows)
    if is_transient[is_normal].sum() < UPDATE.recurrent_fraction * is_normal.sum():
        is_normal &= ~is_transient
    is_normal &= ~dilate_mask(is_boundary, UPDATE.margin_rows // 2, UPDATE.margin_rows // 2)

    segments = [slice(*span) for span in find_constant_spans(is_boundary.cumsum())]
    _require_rows(data, max(is_normal[rows].sum() for rows in segments), UPDATE.min_state_rows, messages)
    for rows in segments:
        is_normal[rows] &= is_normal[rows].sum() >= UPDATE.min_state_rows
    states = [rows for rows in segments if is_normal[rows].any()]
    held_out_count = int(min(UPDATE.held_out_fraction * is_normal.sum(), is_normal[states[-1]].sum() / 2))
    held_out = is_normal & (is_normal.cumsum() > is_normal.sum() - held_out_count)
    if stopped.any():
        messages.append(f"Stops are not learned ({stopped.sum():,} rows). Declare them in data.stopped.")
    if states[-1].stop < len(readings):
        messages.append(f"The change at {data.format_row(states[-1].stop)} is too recent to learn.")
    return RowSelection(
        readings=readings,
        learned=is_normal & ~held_out,
        held_out=held_out,
        excluded=excursions & ~is_accepted,
        stopped=stopped | (status == Status.STOPPED),
        states=states,
        state_changes=state_changes,
        transients=transients,
        unannotated=unannotated,
        accepted_alarms=accepted_alarms,
        messages=messages,
    )
