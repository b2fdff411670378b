"""Fitting the adaptive detector to raw normal history."""

import math
from dataclasses import replace
from typing import Self

import numpy as np

from wcnn.constants import DETECTOR_FIT, DetectorConstants
from wcnn.data.precision import compute_float32_tolerance
from wcnn.data.quality import tag_types
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.detectors.adaptive.detector import AdaptiveDetector
from wcnn.detectors.adaptive.out_of_fold import MaskedRows
from wcnn.detectors.adaptive.parameters import Chart, Parameters, Regression, Residual
from wcnn.detectors.adaptive.regressions import fit_regressions
from wcnn.detectors.adaptive.thresholds import fit_thresholds
from wcnn.errors import WcnnError

SECONDS_PER_MINUTE = 60
SECONDS_PER_WEEK = 7 * 24 * 3600.0


class AdaptiveMonitor:
    """Fits the adaptive detector, and stores it in `detector_`.

    Args:
        false_alarms_per_week: The budget. A week is at least 10,080 rows, so slow data gets fewer alarms.
        period: Seconds between rows. With None, one minute is assumed.

    Example:
        >>> tracker = AdaptiveMonitor().fit([history]).detector_.create_tracker()
        >>> tracker.update(rows, missing=np.isnan(rows)).score
    """

    detector_: AdaptiveDetector

    def __init__(self, false_alarms_per_week: float = 1.0, period: float | None = None) -> None:
        self.false_alarms_per_week = false_alarms_per_week
        self.period = period

    def fit(self, X: list[np.ndarray] | NormalHistory) -> Self:
        """Fit to raw normal runs of rows x tags, in time order, or to their reviewed history."""
        history = X if isinstance(X, NormalHistory) else NormalHistory.from_raw_runs(X)
        constants = DetectorConstants()
        history = drop_short_runs(history, constants.warm_up_rows)
        parameters = _initialize_parameters(history, constants)
        segments = standardize_segments(parameters, history)
        parameters, folds = fit_regressions(parameters, segments)
        thresholds = fit_thresholds(folds, segments, self.budget_rows)
        self.detector_ = AdaptiveDetector(replace(parameters, thresholds=thresholds))
        return self

    @property
    def budget_rows(self) -> float:
        """The budget, as rows between false alarms."""
        period = min(self.period or SECONDS_PER_MINUTE, SECONDS_PER_MINUTE)
        return SECONDS_PER_WEEK / period / self.false_alarms_per_week


def drop_short_runs(history: NormalHistory, warm_up_rows: int) -> NormalHistory:
    """Return the runs that are longer than a warm-up, or raise if too few rows remain."""
    runs = [run for run in history.runs if len(run) > warm_up_rows]
    masks = [mask for mask in history.valid_masks if len(mask) > warm_up_rows]
    row_count = sum(len(run) - warm_up_rows for run in runs)
    if row_count < DETECTOR_FIT.min_rows:
        raise WcnnError(
            f"Too little normal data: {row_count} rows remain without stops and each run's first "
            f"{warm_up_rows}, and {DETECTOR_FIT.min_rows} are required. Add normal history, or name its "
            "label in data.normal."
        )
    return replace(history, runs=runs, valid_masks=masks)


def _initialize_parameters(history: NormalHistory, constants: DetectorConstants) -> Parameters:
    """Return each tag's range, scale and stationarity, with zero regressions and infinite thresholds."""
    kinds = np.array(history.kinds)
    columns = map(history.get_valid_values, range(len(kinds)))
    summaries = [(x.min(), x.max(), np.median(x), x.mean(), x.std()) for x in columns]
    low, high, median, mean, std = np.array(summaries).T.copy()
    watched = np.flatnonzero(np.isin(kinds, tag_types.MEASURED) & (high > low))
    if not len(watched):
        raise WcnnError("No tag varies in the normal training data. Export a period in which the plant ran.")

    segments = sample_segments(history, constants.warm_up_rows, len(watched))
    sample = np.concatenate([segment.values[:, watched] for segment in segments])
    order, edges = _group_tags((sample - mean[watched]) / std[watched])
    watched = watched[order]
    slow_variance = _compute_slow_variance(history)[watched]
    # A short history needs a lower slow variance to be classified as stationary.
    threshold = DETECTOR_FIT.max_slow_variance * min(1, len(history) / DETECTOR_FIT.stationarity_rows)
    always_on = slow_variance[kinds[watched] != tag_types.ON_OFF]
    quantile = np.quantile(always_on, DETECTOR_FIT.stationary_tag_fraction) if len(always_on) else np.inf
    is_stationary = bool(quantile < threshold)
    adapts = slow_variance > DETECTOR_FIT.adaptive_tag_factor * DETECTOR_FIT.max_slow_variance
    adapts |= not is_stationary
    compressed = kinds[watched] == tag_types.COMPRESSED
    margin = DETECTOR_FIT.drift_margin * (high - low) + compute_float32_tolerance(median)
    margin[kinds == tag_types.COUNTER] = np.inf
    tag_count = len(watched)
    has_smoothed_cross = DETECTOR_FIT.smooths_cross_residual and not is_stationary
    zero = Regression(edges, np.zeros((1, tag_count, max(np.diff(edges)))))
    return Parameters(
        constants=constants,
        low=low - margin,
        high=high + margin,
        nominal_values=median,
        watched=watched,
        mean=mean[watched],
        std=std[watched],
        is_stationary=is_stationary,
        baseline_adapts=adapts,
        tag_is_stationary=slow_variance < DETECTOR_FIT.stationary_tag_factor * threshold,
        scale_adapts=adapts | compressed,
        compressed=compressed,
        predictor=np.zeros((len(constants.level_spans), 1, tag_count)),
        cross=zero,
        relation=zero,
        cross_leak=zero,
        relation_leak=zero,
        typical_residuals=np.ones((Residual.SMOOTHED_CROSS + has_smoothed_cross, 1, tag_count)),
        level_range=np.full(tag_count, np.inf),
        relation_range=np.full(tag_count, np.inf),
        thresholds=np.full((len(Chart), 1, tag_count), np.inf),
    )


def sample_segments(history: NormalHistory, warm_up_rows: int, tag_count: int) -> list[MaskedRows]:
    """Return the runs or, if they exceed the row limit for `tag_count`, evenly spaced segments of them."""
    max_rows = int(np.clip(DETECTOR_FIT.max_value_count // tag_count, *DETECTOR_FIT.subsample_row_range))
    if len(history) <= max_rows:
        return list(map(MaskedRows, history.runs, history.valid_masks))
    length = min(DETECTOR_FIT.subsample_segment_rows, max_rows // 2)
    segments = [
        MaskedRows(values[start : start + length], valid[start : start + length])
        for values, valid in zip(history.runs, history.valid_masks)
        for start in range(0, len(values) - warm_up_rows, length)
    ]
    count = max(2, len(segments) * max_rows // len(history))
    return [segments[index] for index in np.unique(np.linspace(0, len(segments) - 1, count).astype(int))]


def standardize_segments(parameters: Parameters, history: NormalHistory) -> list[MaskedRows]:
    """Return the standardized watched tags of the subsampled runs that are longer than a warm-up."""
    warm_up_rows = parameters.constants.warm_up_rows
    return [
        MaskedRows(parameters.standardize_rows(values), valid[:, parameters.watched])
        for values, valid in sample_segments(history, warm_up_rows, len(parameters.watched))
        if len(values) > warm_up_rows
    ]


def _group_tags(values: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return an order of the standardized columns that groups correlated ones, and the groups' edges."""
    remaining = np.arange(values.shape[1])
    size = math.ceil(len(remaining) / math.ceil(len(remaining) / DETECTOR_FIT.max_group_size))
    order: list[int] = []
    while len(remaining):
        similarity = np.abs(values[:, remaining[0]] @ values)[remaining]
        group = np.sort(remaining[np.argsort(-similarity)[:size]])
        order += group.tolist()
        remaining = np.setdiff1d(remaining, group)
    return np.array(order), [*range(0, len(order), size), len(order)]


def _compute_slow_variance(history: NormalHistory) -> np.ndarray:
    """Return the fraction of each tag's variance within runs that lies in its block means."""
    # Long runs may each be at another load. Short ones show nonstationarity only if they are joined.
    min_rows = DETECTOR_FIT.long_run_rows
    runs = [run for run in map(MaskedRows, history.runs, history.valid_masks) if len(run.values) >= min_rows]
    if sum(len(values) for values, _ in runs) < min(4 * min_rows, len(history) / 2):
        runs = [MaskedRows(np.concatenate(history.runs), np.concatenate(history.valid_masks))]
    size = min(DETECTOR_FIT.slow_mean_rows, len(history) // 6, max(len(values) for values, _ in runs) // 2)
    between, within = np.zeros((2, len(history.kinds)))
    for values, valid in runs:
        count = len(values) // size
        if count < 2:
            continue
        blocks, masks = (array[: count * size].reshape(count, size, -1) for array in (values, valid))
        is_usable = masks.mean(axis=1) > DETECTOR_FIT.min_block_valid_fraction
        means = blocks.mean(axis=1, dtype=float)
        run_mean = (means * is_usable).sum(axis=0) / np.maximum(is_usable.sum(axis=0), 1)
        between += (np.square(means - run_mean) * is_usable).sum(axis=0)
        within += (blocks.var(axis=1, dtype=float) * is_usable).sum(axis=0)
    return np.divide(between, between + within, out=np.ones(len(between)), where=between + within > 0)
