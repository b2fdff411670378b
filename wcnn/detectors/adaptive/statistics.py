"""The detector's fast state: from standardized rows to each tag's residuals and control charts."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from wcnn.detectors.adaptive.baseline_tracking import BaselineTracker, BlockScales, Phase
from wcnn.detectors.adaptive.ewma import EwmaBank
from wcnn.detectors.adaptive.parameters import Chart, Parameters, Residual
from wcnn.serialization import stored

FAST_LEVEL = 2  # Indices into `level_spans`. The first span is 1, so that EWMA is the value itself.
SLOW_LEVEL = 3

# NumPy converts a Python float or an enum's member in every call, but not a 0-d array, a slice or an int.
_ZERO, _ONE = np.array(0.0), np.array(1.0)
_OWN, _OWN_AND_CROSS = int(Residual.OWN), slice(int(Residual.SMOOTHED))
_DISCOUNTED_CHARTS = slice(int(Chart.LONE_JUMP), int(Chart.LEVEL))
_SLOW_CHARTS = slice(int(Chart.NOISE), int(Chart.LEVEL))
_ENERGY_CHARTS = slice(int(Chart.NOISE), int(Chart.TREND))
_TREND_CHARTS = slice(int(Chart.TREND), int(Chart.LEVEL))


class TagState(IntEnum):
    """Which residuals of a tag are defined. A hole (a run of missing values) freezes the tag's EWMAs."""

    ACTIVE = 0  # All.
    RECOVERING = 1  # Those given its own past. Its EWMAs still lag, so it is excluded from the regressions.
    MISSING = 2  # None.


# Residuals x 1 x 1: the last state in which each residual is defined.
_LAST_DEFINED_STATE = np.full((len(Residual), 1, 1), TagState.ACTIVE)
_LAST_DEFINED_STATE[[Residual.OWN, Residual.SMOOTHED]] = TagState.RECOVERING


class ChartValues(NamedTuple):
    """The intermediate results for some rows. From `before` to `ratios` they are stacks x rows x tags.

    Attributes:
        baseline: Each tag's baseline.
        before: The EWMAs of `level_spans` before each row, minus the baseline.
        after: The same after each row.
        residual_sizes: Absolute residuals, by `Residual`.
        ratios: Each statistic over its threshold, by `Chart`.
        tag_scores: Rows x tags: the largest of those ratios.
    """

    baseline: np.ndarray
    before: np.ndarray
    after: np.ndarray
    residual_sizes: np.ndarray
    ratios: np.ndarray
    tag_scores: np.ndarray


@dataclass(init=False)
class ControlCharts:
    """Computes the charts of the watched tags, and updates their baselines.

    Attributes:
        tag_states: Each tag's `TagState`.
        recovery_rows: The rows that each tag must still be present for to become active. They grow in a hole.
    """

    baselines: BaselineTracker = stored("slow-state")
    levels: EwmaBank = stored("tag-levels")
    smoothed: EwmaBank = stored("smoothed-errors")
    slow_charts: EwmaBank = stored("slow-statistics")
    tag_states: np.ndarray = stored("tag-states")
    recovery_rows: np.ndarray = stored("recovery-rows")

    def __init__(self, parameters: Parameters) -> None:
        tag_count = len(parameters.watched)
        constants = parameters.constants
        self.parameters = parameters
        self.baselines = BaselineTracker(parameters)
        self.levels = EwmaBank(constants.level_spans, tag_count)
        spans = constants.smoothing_spans
        if parameters.swing_residual == Residual.SMOOTHED_CROSS:
            spans = np.append(spans, spans[0])
        self.smoothed = EwmaBank(spans, tag_count)
        self.slow_charts = EwmaBank(constants.chart_spans, tag_count)
        self.tag_states = np.full(tag_count, TagState.ACTIVE)
        self.recovery_rows = np.zeros(tag_count, dtype=np.int64)
        self.is_all_active = False  # It is unknown until a state may have been restored.
        self._energy_gain = np.array(constants.energy_gain)
        self._energy_mean = np.array(constants.energy_mean)
        self._max_log_energy = np.array(constants.max_log_energy)
        self._max_trend_residual = np.array(constants.max_trend_residual)
        self._fast_level_factor = np.array(constants.fast_level_factor)
        self._max_common_mode_term = np.array(constants.max_common_mode_energy / max(tag_count - 1, 1))

    def begin_start_up(self) -> None:
        """Initialize the state again from the next row, which follows a declared stop."""
        self.slow_charts.latest = np.zeros_like(self.slow_charts.latest)
        self.baselines.restart(Phase.START_UP)

    def split_rows(self, row_count: int, missing: np.ndarray | None = None) -> Iterator[slice]:
        """Yield slices of the next rows that lie in one block, with one state of each tag.

        Pass each slice to `update` before taking the next. `missing` is rows x tags, or None for none.
        """
        changes = () if missing is None else np.flatnonzero(np.diff(missing, axis=0).any(axis=1)) + 1
        start = 0
        for end in [*changes, row_count]:
            while start < end:
                length = self.baselines.sums.rows_left
                if not self.is_all_active and np.count_nonzero(self.recovery_rows):
                    is_recovering = self.recovery_rows > 0
                    if missing is not None:
                        is_recovering &= ~missing[start]
                    length = self.recovery_rows.min(where=is_recovering, initial=length)
                stop = int(min(start + length, end))
                yield slice(start, stop)
                start = stop

    def update(self, values: np.ndarray, missing: np.ndarray | None = None) -> tuple[ChartValues, np.ndarray]:
        """Return the charts and the scores of one slice of `split_rows`.

        `values` is rows x tags, standardized. `missing` marks the tags without a real value, if any.
        """
        baselines = self.baselines
        block = baselines.block_scales
        is_defined = self._update_tag_states(values, missing)
        is_present = None if is_defined is None else is_defined[Residual.OWN]
        if baselines.is_at_first_row:
            self._initialize_levels(values[0])

        levels = self.levels.update_shared(values, is_present)
        offsets = levels - baselines.baseline
        before = offsets[:, :-1]
        after = offsets[:, 1:]
        residuals, divisor = self._compute_residuals(before, after, block, is_defined)
        sizes = np.abs(residuals)
        if baselines.is_initialized:
            normalized = sizes * block.inverse_sizes
            ratios = self._compute_charts(residuals, normalized, divisor, levels, is_defined)
            ratios *= block.inverse_thresholds
        else:
            ratios = np.zeros((len(Chart), *values.shape))
        tag_scores = np.maximum.reduce(ratios)
        scores = np.maximum.reduce(tag_scores, axis=1)
        chart_values = ChartValues(baselines.baseline, before, after, sizes, ratios, tag_scores)

        baselines.sums.add_rows(values, sizes, is_defined, max(scores.tolist()))
        if not baselines.sums.rows_left:
            baselines.close_block(levels[SLOW_LEVEL, -1])
        return chart_values, scores

    def _initialize_levels(self, first_row: np.ndarray) -> None:
        is_present = self.tag_states != TagState.MISSING
        self.levels.latest = np.where(is_present, first_row, self.levels.latest)
        adapts = is_present & self.parameters.baseline_adapts
        self.baselines.baseline = np.where(adapts, first_row, self.baselines.baseline)

    def _update_tag_states(self, values: np.ndarray, missing: np.ndarray | None) -> np.ndarray | None:
        """Return which residuals are defined in these rows (residuals x 1 x tags), or None if all are."""
        if missing is None:
            self.is_all_active = self.is_all_active or not np.count_nonzero(self.tag_states)
            if self.is_all_active:
                return None
            missing = np.zeros(len(self.tag_states), dtype=bool)
        self.is_all_active = False
        has_returned = (self.tag_states == TagState.MISSING) & ~missing
        if np.count_nonzero(has_returned):
            self._bridge_hole(values[0], has_returned)
        present_states = np.where(self.recovery_rows > 0, TagState.RECOVERING, TagState.ACTIVE)
        self.tag_states = np.where(missing, TagState.MISSING, present_states)
        constants = self.parameters.constants
        change = len(values) * np.where(missing, constants.recovery_rows_per_row, -1)
        self.recovery_rows = np.clip(self.recovery_rows + change, 0, constants.max_recovery_rows)
        return self.tag_states <= _LAST_DEFINED_STATE[: self.parameters.residual_count]

    def _bridge_hole(self, row: np.ndarray, has_returned: np.ndarray) -> None:
        """Shift returning tags' EWMAs by the change that is plausible for the duration of their hole.

        Any larger change remains in the residual, and is scored like a step.
        """
        parameters = self.parameters
        constants = parameters.constants
        baselines = self.baselines
        prediction = np.add.reduce(parameters.predictor * (self.levels.latest - baselines.baseline))[0]
        change = row - baselines.baseline - prediction
        noise = constants.hole_noise_factor * parameters.typical_residuals[Residual.OWN, 0]
        shift = np.copysign(np.clip(np.abs(change) - noise, 0, constants.max_hole_shift), change)
        self.levels.latest = self.levels.latest + shift * has_returned

    def _compute_residuals(
        self, before: np.ndarray, after: np.ndarray, block: BlockScales, is_defined: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the residuals by `Residual` and, on a nonstationary plant, the common-mode divisor."""
        parameters = self.parameters
        own = after[:1] - np.add.reduce(parameters.predictor * before)
        # Other tags' past levels predict a stationary plant. On any other that relation does not last.
        cross_inputs = np.concatenate([own, before[:FAST_LEVEL]]) if parameters.is_stationary else own
        relation_inputs = after[FAST_LEVEL : FAST_LEVEL + 1]
        if is_defined is None:
            is_present = None
            cross = parameters.cross.apply(cross_inputs)
            relation = parameters.relation.apply(relation_inputs)
        else:
            is_present, is_active = is_defined[Residual.OWN], is_defined[Residual.CROSS]
            own = own * is_present
            excluded = 1.0 - is_active[None]
            cross = parameters.cross.apply(cross_inputs * is_active)
            cross /= 1 + parameters.cross_leak.apply(excluded)
            relation = parameters.relation.apply(relation_inputs * is_active)
            relation /= 1 + parameters.relation_leak.apply(excluded)
        energy = own if parameters.is_stationary else self._compute_common_mode_energy(own, block)
        cross = cross[None] if is_defined is None else cross[None] * is_active
        inputs = np.concatenate([own, energy, cross][: len(self.smoothed.spans)])
        smoothed = self.smoothed.update(inputs, is_present)
        residuals = np.concatenate([own, cross, smoothed[:1], relation[None], smoothed[2:]])
        if is_defined is not None:
            residuals *= is_defined
        return residuals, None if parameters.is_stationary else np.sqrt(np.maximum(smoothed[1], _ONE))

    def _compute_common_mode_energy(self, own: np.ndarray, block: BlockScales) -> np.ndarray:
        """Return, for each tag, the mean squared normalized residual of all other tags."""
        terms = np.minimum(own * own * block.common_mode_weights, self._max_common_mode_term)
        return np.add.reduce(terms, axis=2, keepdims=True) - terms

    def _compute_charts(
        self,
        residuals: np.ndarray,
        sizes: np.ndarray,
        divisor: np.ndarray | None,
        levels: np.ndarray,
        is_defined: np.ndarray | None,
    ) -> np.ndarray:
        """Return the statistics by `Chart`, from the residuals and their normalized `sizes`.

        Each chart's input is transformed in place, since a single row's cost is the count of NumPy calls.
        """
        sources = self.parameters.chart_residuals
        charts = sizes.take(sources, axis=0)
        if divisor is not None:
            discounted = charts[_DISCOUNTED_CHARTS]
            discounted /= divisor
        energies, trends, slow = charts[_ENERGY_CHARTS], charts[_TREND_CHARTS], charts[_SLOW_CHARTS]
        np.log1p(energies * energies * self._energy_gain, energies)
        np.minimum(energies, self._max_log_energy, out=energies)
        energies -= self._energy_mean
        np.copysign(np.minimum(trends, self._max_trend_residual), residuals[_OWN_AND_CROSS], trends)
        if is_defined is None:
            averages = self.slow_charts.update(slow, is_defined=None)
        else:  # A recovering tag's cross charts decay, or recurring holes would keep them high for long.
            averages = self.slow_charts.update(slow * is_defined[sources[_SLOW_CHARTS]], is_defined[_OWN])
        np.maximum(averages[: len(energies)], _ZERO, out=energies)
        np.abs(averages[len(energies) :], trends)
        # The fast EWMA ends the alarm soon after a large fault ends.
        distances = np.abs(levels[FAST_LEVEL:, 1:] - self.baselines.holt.level)
        np.minimum(distances[0] * self._fast_level_factor, distances[1], out=charts[-1])
        return charts if is_defined is None else charts * is_defined[_OWN]
