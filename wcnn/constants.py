"""The tuned constants of the detector and the decision. docs/detector.md and docs/methods.md give the maths.

A model stores the fields that are declared with `stored`, so a new default changes no saved model. The others
act only in training. Spans are those of exponentially weighted moving averages (EWMAs), in rows. Distances
are in the training standard deviations of a tag (a sensor channel). A hole is a run of missing values of one
tag. A typical residual is the mean absolute residual in training.
"""

from dataclasses import dataclass, field

import numpy as np

from wcnn.serialization import stored


def _declare_stored_array(name: str, *default: float) -> np.ndarray:
    return field(default_factory=lambda: np.array(default, dtype=float), metadata={"stored": name})


@dataclass(frozen=True)
class DetectorConstants:
    """The adaptive detector's control charts and baseline tracking.

    Attributes:
        level_spans: Spans of each tag's EWMAs, which predict its next value and give its level.
        smoothing_spans: Spans of the smoothed residual and of the common-mode energy.
        chart_spans: Spans of the charts from `Chart.NOISE` to `Chart.CROSS_TREND`.
        energy_gain: Converts a squared mean absolute residual to a Gaussian variance.
        energy_mean: The mean log energy of Gaussian residuals.
        max_log_energy: The cap on one row's log energy, so that one outlier raises no noise chart.
        max_trend_residual: The cap on one row's residual in the trend charts.
        max_common_mode_energy: The cap on one tag's contribution to the common-mode energy.
        fast_level_factor: The level chart is the minimum of the slow EWMA and this multiple of the fast one.
        max_neighbor_offset: The cap on a tag's offset where it predicts the expected values of other tags.
        max_value: The cap on standardized values.
        warm_up_rows: Rows after a start that are not scored: a short block and a full one.
        block_rows: Baselines and scales are updated once in this many rows.
        max_start_up_blocks: The maximum length of the start-up transient after a declared stop.
        start_up_score: The transient ends with the first block whose scores are below this.
        hole_noise_factor: A tag's change across a hole is treated as noise up to this many typical residuals.
        max_hole_shift: Up to this much of the remaining change is attributed to the hole's duration.
        recovery_rows_per_row: For each row of a hole, its tag is excluded from regressions this many more.
        max_recovery_rows: The cap on those.
        baseline_span: The span with which a nonstationary tag's baseline follows it.
        baseline_freeze_fraction: A baseline is frozen beyond this fraction of its tag's level threshold.
        trip_distance: A trip is a jump of this size on `plant_wide_fraction` of the tags.
        plant_wide_fraction: The fraction of the tags that must move in a trip or a change of load.
        scale_span: The span with which the residuals' scales adapt.
        min_scale: The minimum scale, as a fraction of the trained one.
        scale_recovery_factor: A scale drops at once to this multiple of the last block's residuals.
        compressed_scale_gain: The gain with which scales follow a tag whose history the historian compressed.
        drift_noise_factor: A tag has drifted when its residuals are this multiple of the trained ones.
        holt_span: The span of the Holt level, which follows drift while the plant is in control.
        max_drift_score: On a stationary plant a lower score may be the Holt level's lag, and is in control.
        in_control_blocks: Consecutive in-control blocks that precede any update of the Holt level.
        trend_damping: The factor by which the Holt trend decays in each other block.
        return_tolerance: A tag that returns to within this distance of its training mean has fully returned.
        relation_tolerance: In typical residuals. Holt levels are reset when the tags keep training's
            relations within this tolerance, and violate the Holt levels' by twice as much.
        new_load_blocks: Blocks at a new load before the Holt level moves to it.
        new_load_residual_fraction: At a new load the relations explain all but this fraction of the change.
    """

    level_spans: np.ndarray = _declare_stored_array("level-spans", 1, 1.5, 4, 12)
    smoothing_spans: np.ndarray = _declare_stored_array("smoothing-spans", 3, 4)
    chart_spans: np.ndarray = _declare_stored_array("slow-statistic-spans", 10, 10, 40, 40, 40)
    energy_gain: float = stored("energy-gain", 0.64)
    energy_mean: float = stored("gaussian-log-energy", 0.5)
    max_log_energy: float = stored("most-log-energy", 2.5)
    max_trend_residual: float = stored("most-trend-error", 1.0)
    max_common_mode_energy: float = stored("most-unrest", 2500.0)
    fast_level_factor: float = stored("quick-level-factor", 1.5)
    max_neighbor_offset: float = stored("most-pull-deviations", 3.0)
    max_value: float = stored("largest-deviation", 1e9)

    warm_up_rows: int = stored("warm-up-rows", 49)
    block_rows: int = stored("block-rows", 32)
    max_start_up_blocks: int = stored("most-restart-blocks", 8)
    start_up_score: float = stored("settled-score", 0.8)
    hole_noise_factor: float = stored("hole-noise-factor", 3.0)
    max_hole_shift: float = stored("hole-max-shift", 5.0)
    recovery_rows_per_row: int = stored("hole-recovery-rows-per-row", 3)
    max_recovery_rows: int = stored("hole-max-recovery-rows", 24)

    baseline_span: float = stored("baseline-span", 100.0)
    baseline_freeze_fraction: float = stored("baseline-hold-share", 0.5)
    trip_distance: float = stored("trip-deviations", 10.0)
    plant_wide_fraction: float = stored("share-of-tags-in-a-trip", 1 / 3)
    scale_span: float = stored("scale-span", 100.0)
    min_scale: float = stored("least-scale-share", 0.5)
    scale_recovery_factor: float = stored("scale-recovery-factor", 4.0)
    compressed_scale_gain: float = stored("compressed-scale-uptake", 1.5)
    drift_noise_factor: float = stored("drift-noise-factor", 3.0)

    holt_span: float = stored("creep-span", 300.0)
    max_drift_score: float = stored("most-creep-score", 2.0)
    in_control_blocks: int = stored("creep-pause-blocks", 8)
    trend_damping: float = stored("creep-decay", 0.95)
    return_tolerance: float = stored("return-deviations", 2.0)
    relation_tolerance: float = stored("usual-relation-errors", 1.5)
    new_load_blocks: int = stored("new-load-blocks", 16)
    new_load_residual_fraction: float = stored("new-load-residual-share", 0.25)

    @property
    def first_block_rows(self) -> int:
        """The length of the warm-up's short block."""
        return self.warm_up_rows - self.block_rows


@dataclass(frozen=True)
class GuardConstants:
    """The guard: a per-tag range check on the distance from the training mean.

    Attributes:
        threshold: The distance that the guard flags. A tag that moves by 20 from 3 below its mean reaches it.
        release_fraction: A flag stays until the distance falls to this fraction of the threshold.
        min_rows: Consecutive real values beyond the threshold that set the flag.
        jump_threshold: A stop is shown at once, also under an alarm, if most tags jump by this much with it.
        acceptance_rows: On a nonstationary plant, an excursion is accepted as drift this many values after
            the on-delay. As many values within the release threshold undo that.
    """

    threshold: float = stored("threshold", 17.0)
    release_fraction: float = stored("release-fraction", 0.5)
    min_rows: int = stored("min-rows", 10)
    jump_threshold: float = stored("jump-threshold", 2.5)
    acceptance_rows: int = stored("acceptance-rows", 20)


@dataclass(frozen=True)
class DetectorFitConstants:
    """Fitting the adaptive detector."""

    min_rows: int = 100  # Of normal history, after each run's warm-up.
    max_value_count: int = 5_000_000  # A history with more rows x tags is subsampled.
    subsample_row_range: tuple[int, int] = (1000, 100_000)  # The bounds on the rows that are kept.
    subsample_segment_rows: int = 2500  # The maximum length of each segment that is kept.
    min_copy_warm_ups: int = 5  # An update cuts no shorter segments, in warm-ups, to copy to the old loads.

    # Stationarity. A tag's slow variance is the fraction of its variance that lies in its block means.
    slow_mean_rows: int = 200  # The length of those blocks.
    min_block_valid_fraction: float = 0.75  # A block is used if a larger fraction of its values is valid.
    max_slow_variance: float = 0.4  # A tag with less is stationary.
    stationarity_rows: int = 1200  # A shorter history must have proportionally less.
    stationary_tag_fraction: float = 0.9  # A plant is stationary if this fraction of its tags is.
    long_run_rows: int = 1000  # Runs of this length are measured separately, since their loads may differ.
    adaptive_tag_factor: float = 1.5  # Above this multiple of the maximum, a tag's baseline always adapts.
    stationary_tag_factor: float = 0.5  # Below this multiple, a tag is stationary whatever the plant is.

    # Regressions.
    smooths_cross_residual: bool = True  # For the swing chart of a nonstationary plant.
    robust_iterations: int = 3  # Of the reweighted least squares that fits a tag's own predictor.
    outlier_factor: float = 3.0  # It down-weights residuals above this multiple of the mean absolute one.
    max_group_size: int = 100  # Tags in one ridge regression.
    fold_count: int = 4  # For the ridge penalty and for the out-of-fold residuals.
    ridge_penalties: tuple[float, ...] = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)  # Each tag takes its best.
    max_regression_input: float = 6.0  # The cap on standardized inputs to the covariance.
    min_residual: float = 0.02  # The floor of a typical residual, as a fraction of the tag's std within runs.
    min_compressed_residual: float = 0.05  # The same for a tag whose history was compressed.
    max_std_ratio: float = 10.0  # The cap on that std, as a multiple of the median std of the four quarters.
    leak_stds: float = 3.0  # The assumed size of a missing tag's inputs to the regressions.

    # Drift.
    drift_margin: float = 0.1  # A tag has drifted this fraction of its trained range beyond either end of it.
    drift_mean_rows: int = 150  # The length of the means that bound the drift of levels and relations.
    drift_mean_margin: float = 1.5  # The margin on the largest of those means.

    # Thresholds.
    segment_count: int = 8  # The segments whose out-of-fold peaks set the thresholds.
    min_segment_valid_fraction: float = 0.25  # A peak is used if more of its segment's values are valid.
    recurrent_fraction: float = 0.25  # An update raises a threshold that more of the segments exceed.
    short_segment_rows: int = 12  # Thresholds of the slow charts grow by this length over a segment's.
    max_inflation: float = 4.0  # The cap on the ratio of a segment's worst peak to the other segments' peaks.
    rows_per_tag: int = 25  # A stationary history with fewer for each tag of a group understates the peaks.
    level_widening_power: int = 3  # A nonstationary tag's level threshold grows as (std / noise) ** this.
    # By `Chart`: the floor of a threshold's peak, and its margin on a stationary and a nonstationary plant.
    min_peaks: tuple[float, ...] = (3.0, 3.0, 3.0, 0.4, 0.4, 0.4, 0.2, 0.2, 0.3)
    stationary_margins: tuple[float, ...] = (1.1, 1.1, 1.1, 1.2, 1.0, 2.0, 1.3, 1.3, 1.2)
    nonstationary_margins: tuple[float, ...] = (1.25, 1.75, 1.25, 1.2, 1.5, 1.05, 1.1, 1.1, 1.25)
    min_budget_growth: float = 0.5  # The floor of log(rows between false alarms) / log(a segment's rows).
    budget_powers: tuple[float, float] = (0.5, 0.75)  # Of that ratio, on a stationary plant and on any other.
    jump_tail_gain: float = 1.0  # The jump chart's inflation has the power 1 + this * log(budget / history).
    max_jump_ranges: float = 2.0  # The cap on its threshold on a nonstationary plant, in the tag's ranges.


@dataclass(frozen=True)
class DecisionConstants:
    """Stored defaults of the decision, which turns probabilities into labels. CUSUMs sum log odds."""

    min_cusum_threshold: float = 10.0  # Of each class's CUSUM.
    max_cusum_increment: float = 10.0  # The cap on one window's log odds, so one window changes no label.
    cusum_drift: float = 0.5  # Subtracted from each increment, so that weak log odds do not accumulate.
    cusum_hysteresis: float = 200.0  # While a fault is active, the other CUSUMs may fall to minus this.
    odds_smoothing: float = 1e-4  # Added to a confidence and its complement, so that the odds are finite.
    profile_spans: tuple[float, float] = (100.0, 600.0)  # Of an active fault's features in the open-set test.
    variance_floor: float = 0.05  # Added to each variance among those features, so that its log is finite.
    flag_log_odds: float = float(np.log(50))  # With few episodes, each fault's gain from a marginal flag.
    max_marginal_score: float = 1.5  # A detector flag is marginal up to this `score`.
    max_tag_count: int = 5  # Of the tags that a reading (the output for one sample) lists.
    min_contribution: float = 0.3  # A tag with a smaller fraction of the largest contribution is not named.
    warm_up_interval: int = 5  # A gap starts a warm-up only after this many windows without a gap.


@dataclass(frozen=True)
class CalibrationConstants:
    """Setting the decision's thresholds on held-out data."""

    upset_score: float = 5.0  # Normal windows near a higher `score` set no threshold.
    min_merge_fraction: float = 0.002  # A fault predicted for fewer normal windows is not merged into normal.
    max_merge_auc: float = 0.8  # Nor is one that reaches this AUC against normal in any episode.
    max_merge_energy: float = 2.0  # Nor is one with more than this multiple of the normal windows' energy.
    normal_bias_range: tuple[float, float] = (-1.0, 3.0)  # Log odds added to meet `monitor.normal_recall`.
    few_episode_bias_range: tuple[float, float] = (-1.0, 1.0)  # The same with few episodes.

    # CUSUM thresholds.
    min_tail_scale: float = 3.0  # Of the exponential tail that is fitted to a CUSUM's peaks.
    verification_intervals: int = 3  # This many budget intervals without a false alarm verify the budget.
    # With less normal data, leaving normal costs up to this fraction of a fault's median log odds per row.
    onset_cost_fraction: float = 0.45
    threshold_inflation: float = 6.0  # And the increase from normal data is added up to this many more times.
    few_episode_label_threshold: float = 20.0  # With few episodes, the threshold for `label` alone.

    # The open-set test.
    open_set_quantile: float = 0.9  # A class's threshold is this quantile of its held-out log distances,
    open_set_margin: float = 0.55  # plus this margin.
    min_open_set_rows: int = 10  # A class with fewer held-out rows gets the other classes' widest thresholds.
    min_bias_advantage: float = 0.8  # The minimum threshold on the log ratio by which a bias fits better.
    few_episode_min_distance: float = 4.0  # With few episodes, the minimum mean squared distance threshold.
    # With few episodes of a stationary plant, the threshold on the ratio of that distance to the one from
    # normal operation with a sensor bias.
    few_episode_distance_ratio: float = 0.25

    # The ensemble's weights.
    prior_weights: tuple[float, ...] = (0.2, 0.3, 0.3, 0.2)  # The cascade's fraction, then each other one's.
    prior_episodes: int = 8  # With this many episodes, the fitted fractions weigh as much as the prior.
    total_weight: float = 3.0  # The sum of the weights.

    # The effect of a missing tag on a fault. Each rate is an increase in a fraction of the windows.
    imitated_rate: float = 0.05  # Imitated: normal windows are classified as the fault.
    ambiguous_rate: float = 0.4  # Ambiguous: other faults' windows are classified as the fault.
    hidden_rate: float = 0.2  # Hidden: the fault's windows are classified as normal.
    min_hidden_recall: float = 0.5  # A fault with a lower recall, given all tags, is never marked hidden.


DETECTOR_FIT = DetectorFitConstants()
DECISION = DecisionConstants()
CALIBRATION = CalibrationConstants()
