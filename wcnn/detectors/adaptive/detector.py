"""Scoring rows with the adaptive detector, and attributing the scores to tags."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from wcnn.detectors.adaptive.baseline_tracking import Phase
from wcnn.detectors.adaptive.parameters import Chart, Parameters, Residual
from wcnn.detectors.adaptive.statistics import FAST_LEVEL, ChartValues, ControlCharts, TagState
from wcnn.detectors.base import Detector, Explanation, Scores, Tracker
from wcnn.serialization import stored


@dataclass(frozen=True)
class AdaptiveDetector(Detector):
    """The score is the largest ratio of any tag's control chart to its threshold."""

    kind: ClassVar[str] = "adaptive"
    meets_budget: ClassVar[bool] = True

    parameters: Parameters = stored("learned")

    @property
    def warm_up_rows(self) -> int:
        return self.parameters.constants.warm_up_rows

    @property
    def nominal_values(self) -> np.ndarray:
        return self.parameters.nominal_values

    @property
    def is_stationary(self) -> bool:
        return self.parameters.is_stationary

    def create_tracker(self) -> "AdaptiveTracker":
        return AdaptiveTracker(self.parameters)


class _ScoredRows(NamedTuple):
    """Rows of one block, with the slow state under which they were scored."""

    charts: ChartValues
    scores: np.ndarray
    tag_states: np.ndarray | None  # None if all are active
    reference: np.ndarray
    scales: np.ndarray
    drifted: np.ndarray
    phase: Phase


@dataclass(init=False)
class AdaptiveTracker(Tracker):
    """Standardizes the watched tags, and passes them to the control charts block by block."""

    charts: ControlCharts = stored("tag-statistics")

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.charts = ControlCharts(parameters)
        self._watches_all_tags = len(parameters.watched) == len(parameters.nominal_values)

    def update(self, rows: np.ndarray, missing: np.ndarray) -> Scores:
        parameters = self.parameters
        max_value = parameters.constants.max_value
        values = (rows[:, parameters.watched_index] - parameters.mean) / parameters.std
        values = np.minimum(np.maximum(values, -max_value), max_value)
        watched_missing = missing[:, parameters.watched] if np.count_nonzero(missing) else None
        parts = [
            self._score_rows(values[part], None if watched_missing is None else watched_missing[part.start])
            for part in self.charts.split_rows(len(rows), watched_missing)
        ]
        scores = parts[0].scores if len(parts) == 1 else np.concatenate([part.scores for part in parts])
        starting_up = None
        if parts[0].phase == Phase.START_UP:
            lengths = [len(part.scores) for part in parts]
            starting_up = np.repeat([part.phase == Phase.START_UP for part in parts], lengths)
        drifted = self._find_drifted_values(rows, missing, parts)
        return Scores(scores, partial(_explain_scores, parameters, parts), drifted, starting_up)

    def _score_rows(self, values: np.ndarray, missing: np.ndarray | None) -> _ScoredRows:
        baselines = self.charts.baselines
        # These are read first, because the rows may close the block.
        slow_state = (baselines.reference, baselines.block_scales.scales, baselines.drifted, baselines.phase)
        charts, scores = self.charts.update(values, missing)
        tag_states = None if self.charts.is_all_active else self.charts.tag_states
        return _ScoredRows(charts, scores, tag_states, *slow_state)

    def _find_drifted_values(
        self, rows: np.ndarray, missing: np.ndarray, parts: list[_ScoredRows]
    ) -> np.ndarray | None:
        """Return a rows x tags mask, or None if empty. Block means are tested for the watched tags."""
        parameters = self.parameters
        if self._watches_all_tags and not any(np.count_nonzero(part.drifted) for part in parts):
            return None
        drifted = (rows < parameters.low) | (rows > parameters.high)
        stop = 0
        for part in parts:
            start, stop = stop, stop + len(part.scores)
            drifted[start:stop, parameters.watched_index] = part.drifted
        drifted &= ~missing
        return drifted if np.count_nonzero(drifted) else None

    def correct_recent_rows(self, corrections: np.ndarray) -> None:
        """Do nothing: this detector uses no imputed value."""

    def begin_start_up(self) -> None:
        self.charts.begin_start_up()


def _explain_scores(parameters: Parameters, parts: list[_ScoredRows]) -> Explanation:
    shape = (sum(len(part.scores) for part in parts), len(parameters.nominal_values))
    contributions, expected = np.zeros(shape), np.empty(shape)
    expected[:] = parameters.nominal_values
    stop = 0
    for part in parts:
        start, stop = stop, stop + len(part.scores)
        contributions[start:stop, parameters.watched_index] = _compute_contributions(part)
        expected[start:stop, parameters.watched_index] = _predict_levels(parameters, part)
    return Explanation(contributions, expected)


def _compute_contributions(part: _ScoredRows) -> np.ndarray:
    """Return sqrt(max ratio * max(jump ratio, level ratio)) for each tag.

    A failed transmitter also violates its neighbors' relations, but only its own univariate charts.
    """
    ratios = part.charts.ratios
    jump = ratios[Chart.JUMP] * np.maximum(part.scales[Residual.SMOOTHED], 1)
    return np.sqrt(part.charts.tag_scores * np.maximum(jump, ratios[Chart.LEVEL]))


def _predict_levels(parameters: Parameters, part: _ScoredRows) -> np.ndarray:
    """Return each tag's level as the relation regression predicts it from the other tags, in plant units."""
    max_offset = parameters.constants.max_neighbor_offset
    offsets = part.charts.after[FAST_LEVEL : FAST_LEVEL + 1] + (part.charts.baseline - part.reference)
    offsets = np.minimum(np.maximum(offsets, -max_offset), max_offset)
    if part.tag_states is not None:
        offsets *= part.tag_states != TagState.MISSING
    from_others = offsets[0] - parameters.relation.apply(offsets)
    return parameters.mean + parameters.std * (part.reference + from_others)
