"""The detector's slow state: each tag's baseline, and the scales of its residuals.

It is updated once in a block of rows, counted from a start, so it does not depend on the chunking.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wcnn.detectors.adaptive.holt import HoltLevel
from wcnn.detectors.adaptive.parameters import Chart, Parameters, Residual
from wcnn.serialization import stored

WARM_UP_BLOCKS = 2


class Phase(StrEnum):
    """The detector's phase since the last start. Missing values do not change it."""

    WARM_UP = "warm-up"  # The first blocks after a start: baselines and scales are initialized.
    START_UP = "start-up"  # The transient after a declared stop: baselines jump to each block's mean.
    RUNNING = "running"


class BlockScales(NamedTuple):
    """The normalization that is fixed for one block.

    Attributes:
        scales: Residuals x 1 x tags: each residual's scale over its trained one.
        inverse_sizes: One over each residual's current typical size.
        inverse_thresholds: Charts x 1 x tags.
        common_mode_weights: The weight of each tag's squared own residual in another's common-mode energy.
    """

    scales: np.ndarray
    inverse_sizes: np.ndarray
    inverse_thresholds: np.ndarray
    common_mode_weights: np.ndarray


@dataclass(init=False)
class BlockSums:
    """Sums over the rows of the open block. A residual is counted only in the rows that define it."""

    rows_left: int = stored("rows-left")
    value_sums: np.ndarray = stored("value-sums")
    residual_sums: np.ndarray = stored("residual-sums")
    residual_counts: np.ndarray = stored("residual-counts")
    peak_score: float = stored("peak-score")

    def __init__(self, row_count: int, residual_count: int, tag_count: int) -> None:
        self.rows_left = row_count
        self.value_sums = np.zeros(tag_count)
        self.residual_sums, self.residual_counts = np.zeros((2, residual_count, 1, tag_count))
        self.peak_score = 0.0

    def add_rows(
        self, values: np.ndarray, sizes: np.ndarray, is_defined: np.ndarray | None, score: float
    ) -> None:
        """Add rows with their residuals' `sizes`, any mask (residuals x 1 x tags) and peak `score`."""
        is_single = len(values) == 1
        value_sums = values[0] if is_single else np.add.reduce(values)
        self.value_sums += value_sums if is_defined is None else value_sums * is_defined[Residual.OWN, 0]
        self.residual_sums += sizes if is_single else np.add.reduce(sizes, axis=1, keepdims=True)
        self.residual_counts += float(len(values)) if is_defined is None else len(values) * is_defined
        self.peak_score = max(self.peak_score, score)
        self.rows_left -= len(values)


@dataclass(init=False)
class BaselineTracker:
    """The watched tags' baselines and scales, in training standard deviations from their training means.

    Attributes:
        block_count: Blocks since the start or the last declared stop.
        baseline: The origin of the residuals: the Holt level or, for a nonstationary tag, an EWMA.
        reference: The baseline after the last in-control block. Expected values are based on it.
        max_step: The furthest that a baseline may move toward one block's mean.
        activity: Residuals x 1 x tags: recent sizes over the trained ones.
        tripped: The tags in a trip (a plant-wide jump), with frozen baselines and lowered level thresholds.
        drifted: The tags that are outside their trained range.
    """

    phase: Phase = stored("phase")
    block_count: int = stored("block-count")
    sums: BlockSums = stored("open-block")
    holt: HoltLevel = stored("holt")
    baseline: np.ndarray = stored("tag-baselines")
    reference: np.ndarray = stored("quiet-baselines")
    max_step: np.ndarray = stored("baseline-reach")
    activity: np.ndarray = stored("error-activity")
    tripped: np.ndarray = stored("tags-in-trip")
    drifted: np.ndarray = stored("tags-drifted")

    def __init__(self, parameters: Parameters) -> None:
        tag_count = len(parameters.watched)
        self.parameters = parameters
        self.holt = HoltLevel(parameters)
        self.baseline = np.zeros(tag_count)
        self.reference = np.zeros(tag_count)
        self.max_step = np.full(tag_count, parameters.constants.trip_distance)
        self.activity = np.ones(parameters.typical_residuals.shape)
        self.drifted = np.zeros(tag_count, dtype=bool)
        self.restart(Phase.WARM_UP)

    def restart(self, phase: Phase) -> None:
        """Begin the first block of a warm-up or of a start-up."""
        self.phase = phase
        self.block_count = 0
        self.tripped = np.zeros(len(self.baseline), dtype=bool)
        self._open_block()

    @property
    def is_initialized(self) -> bool:
        """Whether enough blocks have passed for the open one to be scored."""
        return self.block_count >= WARM_UP_BLOCKS

    @property
    def is_at_first_row(self) -> bool:
        return not self.block_count and self.sums.rows_left == self.parameters.constants.first_block_rows

    def _open_block(self) -> None:
        constants = self.parameters.constants
        row_count = constants.block_rows if self.block_count else constants.first_block_rows
        self.sums = BlockSums(row_count, self.parameters.residual_count, len(self.baseline))
        vars(self).pop("block_scales", None)  # Invalidate the cached property.

    @cached_property
    def block_scales(self) -> BlockScales:
        """The open block's normalization. It is computed on first use, after any state has been restored."""
        parameters = self.parameters
        constants = parameters.constants
        # A scale follows half of a small increase in noise, and all of a large one.
        halfway = constants.min_scale + (1 - constants.min_scale) * self.activity
        increase = self.activity - 1
        full = np.where(parameters.compressed, 1 + constants.compressed_scale_gain * increase, increase)
        scales = np.maximum(full, halfway)
        inverse_thresholds = 1 / parameters.thresholds
        inverse_thresholds[Chart.LEVEL, 0, self.tripped] = 2 / constants.trip_distance
        own_sizes = parameters.typical_residuals[Residual.OWN] * np.maximum(scales[Residual.OWN], 1)
        weights = constants.energy_gain / max(len(self.baseline) - 1, 1) / np.square(own_sizes)
        return BlockScales(scales, 1 / (scales * parameters.typical_residuals), inverse_thresholds, weights)

    def close_block(self, slow_levels: np.ndarray) -> None:
        """Update the state from the full block, and open the next.

        `slow_levels`, each tag's slowest EWMA, replaces the mean of a tag that had no value.
        """
        counts = self.sums.residual_counts[Residual.OWN, 0]
        is_present = counts > 0
        mean = np.divide(self.sums.value_sums, counts, out=slow_levels.copy(), where=is_present)
        was_scored = self.is_initialized
        self.block_count += 1
        self._update_baselines(mean, slow_levels, is_present, was_scored)
        if self.sums.peak_score <= 1:
            self.reference = self.baseline
        if self.is_initialized:
            self._update_scales(was_scored)
        self.drifted = self._find_drifted_tags(mean) & self.is_initialized
        self._open_block()

    def _update_baselines(
        self, mean: np.ndarray, slow_levels: np.ndarray, is_present: np.ndarray, was_scored: bool
    ) -> None:
        parameters = self.parameters
        constants = parameters.constants
        step = mean - self.baseline
        gain = max(constants.block_rows / constants.baseline_span, 1 / self.block_count)
        if self.phase == Phase.START_UP:
            gain = 1.0
        self.phase = self._find_next_phase(step)

        is_far = np.minimum(np.abs(step), np.abs(mean - self.holt.level)) > constants.trip_distance
        is_plant_wide = np.count_nonzero(is_far) >= max(2, constants.plant_wide_fraction * len(is_far))
        self.tripped = is_far & (was_scored and is_plant_wide and self.phase == Phase.RUNNING)
        # If a baseline followed a tag that the level chart flags, its recovery would look like a fault.
        freeze_distance = constants.baseline_freeze_fraction * parameters.thresholds[Chart.LEVEL, 0]
        is_frozen = was_scored & (np.abs(slow_levels - self.holt.level) > freeze_distance)
        self.holt.update(mean, is_present & was_scored, self.sums.peak_score)
        # One outlier moves a baseline by little. A distant level that lasts is reached by doubling.
        step = np.minimum(np.maximum(step, -self.max_step), self.max_step)
        self.max_step = np.maximum(constants.trip_distance, 2 * np.abs(step))
        step[is_frozen | self.tripped] = 0
        step = parameters.impute_changes(step, is_present)
        self.baseline = np.where(parameters.baseline_adapts, self.baseline + gain * step, self.holt.level)

    def _find_next_phase(self, step: np.ndarray) -> Phase:
        constants = self.parameters.constants
        if self.phase != Phase.START_UP:
            return Phase.RUNNING if self.is_initialized else Phase.WARM_UP
        is_moving = np.abs(step[self.parameters.baseline_adapts]).max(initial=0) > 1
        is_in_control = self.block_count > WARM_UP_BLOCKS and self.sums.peak_score <= constants.start_up_score
        has_ended = (is_in_control and not is_moving) or self.block_count >= constants.max_start_up_blocks
        return Phase.RUNNING if has_ended else Phase.START_UP

    def _update_scales(self, was_scored: bool) -> None:
        parameters = self.parameters
        constants = parameters.constants
        counts = self.sums.residual_counts
        recent = self.sums.residual_sums / (np.maximum(counts, 1) * parameters.typical_residuals)
        if was_scored:
            activity = self.activity + counts / constants.scale_span * (recent - self.activity)
            activity = np.minimum(activity, np.maximum(2, constants.scale_recovery_factor * recent))
        else:
            activity = np.maximum(recent, 1)
        self.activity = np.where(parameters.scale_adapts & (counts > 0), activity, self.activity)

    def _find_drifted_tags(self, mean: np.ndarray) -> np.ndarray:
        parameters = self.parameters
        value = parameters.mean + parameters.std * mean
        watched = parameters.watched_index
        drifted = (value < parameters.low[watched]) | (value > parameters.high[watched])
        is_noisy = self.activity[Residual.OWN, 0] > parameters.constants.drift_noise_factor
        drifted |= is_noisy & ~parameters.compressed
        if parameters.is_stationary:
            drifted |= np.abs(self.holt.level) > np.maximum(parameters.level_range, 1)
        if self.sums.residual_counts[Residual.OWN].all():
            relation_residuals = parameters.relation.apply(self.baseline[None, None])[0]
            drifted |= np.abs(relation_residuals) > parameters.relation_range
        return drifted
