"""Estimating the recalibration of transmitters, and applying it to a model and to earlier data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from wcnn.config import NORMAL
from wcnn.data.preprocessing.sensor_ranges import SensorRanges
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.data.recording import Recording, format_names
from wcnn.data.row_operations import compute_medians
from wcnn.detectors.adaptive import incremental_fit
from wcnn.detectors.adaptive.detector import AdaptiveDetector
from wcnn.monitoring.model import Model
from wcnn.monitoring.reading import Status
from wcnn.updating.constants import UPDATE
from wcnn.updating.row_selection import RowSelection
from wcnn.updating.update_data import UpdateData


@dataclass(frozen=True)
class Recalibration:
    """Each tag now reads `gain` times its previous value, plus `offset`."""

    gain: np.ndarray
    offset: np.ndarray

    @classmethod
    def create_identity(cls, tag_count: int) -> Self:
        """Return the recalibration that changes no tag."""
        return cls(np.ones(tag_count), np.zeros(tag_count))

    @classmethod
    def from_json(cls, by_tag: Mapping[str, Mapping[str, float]], tags: Sequence[str]) -> Self:
        """Invert `to_json`. A tag that is not listed is unchanged."""
        changes = [by_tag.get(tag, {"gain": 1.0, "offset": 0.0}) for tag in tags]
        return cls(*(np.array([change[key] for change in changes]) for key in ("gain", "offset")))

    def to_json(self, tags: Sequence[str]) -> dict[str, dict[str, float]]:
        """Return the gain and the offset of each tag that has changed."""
        changes = zip(tags, self.gain.tolist(), self.offset.tolist())
        return {tag: {"gain": gain, "offset": offset} for tag, gain, offset in changes if gain != 1 or offset}

    def format_changes(self, tags: Sequence[str]) -> str:
        """Return the changes as text."""
        texts = [
            f"{tag} by {offset:+.3g}" if gain == 1 else f"{tag} by a factor of {gain:.3g}"
            for tag, gain, offset in zip(tags, self.gain, self.offset)
            if gain != 1 or offset
        ]
        return format_names(texts, 10)

    def __bool__(self) -> bool:
        return bool((self.gain != 1).any() or self.offset.any())

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Convert values from the previous calibration to the current one."""
        return (values * self.gain + self.offset).astype(values.dtype)

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Convert values from the current calibration to the previous one."""
        return ((values - self.offset) / self.gain).astype(values.dtype)

    def compose(self, following: "Recalibration") -> "Recalibration":
        """Return this recalibration and then `following`, as one."""
        return Recalibration(self.gain * following.gain, following.apply(self.offset))


def _measure_onset_steps(model: Model, data: UpdateData, alarms: Sequence[slice]) -> np.ndarray:
    """Return alarms x tags: the change of level at each onset, or NaN where the previous level is unknown."""
    # Across a gap or before the first row, only a stationary plant's level is known.
    default_level = model.detector.nominal_values * (1 if model.detector.is_stationary else np.nan)
    is_break = np.concatenate([recording.steps() > model.window for recording in data.recordings])
    is_break[data.edges[:-1]] = True
    steps = []
    for alarm in alarms:
        before = slice(max(alarm.start - UPDATE.min_state_rows, 0), alarm.start)
        is_contiguous = not is_break[max(alarm.start - UPDATE.level_rows, 0) : alarm.start + 1].any()
        level = compute_medians(data.values[before]) if is_contiguous else default_level
        steps.append(compute_medians(data.values[alarm.start : alarm.start + UPDATE.min_state_rows]) - level)
    return np.array(steps)


def estimate_recalibration(
    model: Model, data: UpdateData, selection: RowSelection, state: NormalHistory
) -> Recalibration:
    """Find the few tags that stepped to their level in the current `state` at an accepted alarm.

    Any other shift is drift or a new load, and so is a state that `model` diagnoses as a trained fault.
    """
    rows, alarms = selection.states[-1], selection.state_changes
    readings = selection.readings[rows][selection.learned[rows]]
    is_fault = (readings["alarm"] & (readings["status"] == Status.FAULT)).mean() >= UPDATE.min_named_fraction
    if is_fault or not alarms or not isinstance(model.detector, AdaptiveDetector):
        return Recalibration.create_identity(len(model.tags))
    newest = state.slice_rows(min(len(state) // 2, len(state) - 10 * UPDATE.level_rows), len(state))
    medians = [np.median(newest.get_valid_values(tag)) for tag in range(len(model.tags))]
    level = np.where(state.is_working, medians, np.nan)
    parameters = model.detector.parameters
    watched = parameters.watched
    shifts = parameters.standardize_rows(level)
    max_count = max(1, round(parameters.constants.plant_wide_fraction * len(shifts)))
    steps = _measure_onset_steps(model, data, alarms)[:, watched] / parameters.std
    if parameters.is_stationary:
        shifts = incremental_fit.find_relation_offsets(parameters, shifts, max_count)
    else:  # Every tag drifts here, so only one outside its range is a candidate.
        shifts = np.where(((level < parameters.low) | (level > parameters.high))[watched], shifts, 0)
    tolerances = np.maximum(np.abs(shifts) / 2, UPDATE.step_tolerance * parameters.is_stationary)
    is_step = (np.abs(steps - shifts) < tolerances).any(axis=0)
    offset = np.zeros(len(model.tags))
    offset[watched] = shifts * parameters.std
    # A new span or unit multiplies the level and the noise by the same factor, which no drift does.
    noise = SensorRanges.fit(newest.runs, newest.runs).flat_tolerance
    with np.errstate(divide="ignore", invalid="ignore"):
        log_gain = np.log(level / (level - offset))
        log_noise = np.log(noise / model.ranges.flat_tolerance)
        tolerance = np.minimum(np.log(UPDATE.gain_tolerance), np.abs(log_noise) / 2)
        is_gain = (np.abs(log_gain) > np.log(UPDATE.min_gain)) & (np.abs(log_gain - log_noise) < tolerance)
    offset[watched] *= is_step & (np.count_nonzero(shifts * is_step) <= max_count)
    return Recalibration(np.exp(np.where(is_gain, log_gain, 0)), np.where(is_gain, 0, offset))


def recalibrate_model(model: Model, change: Recalibration) -> Model:
    """Return the model whose readings of recalibrated values equal `model`'s of the previous values."""
    if not change:
        return model
    assert isinstance(model.detector, AdaptiveDetector)
    bounds = {name: getattr(model.ranges, name) for name in ("low", "high", "normal_low", "normal_high")}
    bounds = {name: change.apply(values) for name, values in bounds.items()}
    mean, scale = change.apply(model.whitening.mean), model.whitening.scale * change.gain
    classifier = model.classifier
    if classifier is not None:
        tensors = {**classifier.tensors, "front.mean": mean, "front.scale": scale}
        classifier = replace(classifier, tensors=tensors)
    parameters = incremental_fit.rescale_parameters(model.detector.parameters, change.gain, change.offset)
    return replace(
        model,
        detector=AdaptiveDetector(parameters),
        guard=model.guard.rescale(change.gain, change.offset),
        ranges=replace(model.ranges, flat_tolerance=model.ranges.flat_tolerance * change.gain, **bounds),
        whitening=replace(model.whitening, mean=mean, scale=scale),
        classifier=classifier,
    )


def convert_recording(model: Model, recording: Recording, changes: Sequence[Recalibration]) -> Recording:
    """Apply the one of `changes`, or none, that brings its normal level nearest to the model's."""
    if not any(changes) or not isinstance(model.detector, AdaptiveDetector):
        return recording
    parameters = model.detector.parameters
    level = compute_medians(recording.values[recording.labels == NORMAL])

    def compute_distance(change: Recalibration) -> float:
        shifts = np.nan_to_num(parameters.standardize_rows(change.apply(level)))
        if parameters.is_stationary:
            shifts = incremental_fit.compute_relation_residuals(parameters, shifts)
        return np.square(shifts).sum()

    change = min([*changes, Recalibration.create_identity(len(model.tags))], key=compute_distance)
    return replace(recording, values=change.apply(recording.values))
