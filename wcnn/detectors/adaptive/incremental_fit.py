"""Incremental updates of a fitted detector from new normal rows, without its training data."""

from dataclasses import replace

import numpy as np

from wcnn.constants import DETECTOR_FIT
from wcnn.data.precision import compute_float32_tolerance
from wcnn.data.preprocessing.sensor_ranges import SensorRanges
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.detectors.adaptive.estimator import standardize_segments
from wcnn.detectors.adaptive.out_of_fold import MaskedRows, get_valid_mask
from wcnn.detectors.adaptive.parameters import Chart, Parameters, Residual
from wcnn.detectors.adaptive.regressions import compute_drift_range, fit_regressions
from wcnn.detectors.adaptive.thresholds import fit_thresholds, replay_in_control


def rescale_parameters(parameters: Parameters, gain: np.ndarray, offset: np.ndarray) -> Parameters:
    """Return the parameters for values that are multiplied by `gain` and then shifted by `offset`."""
    watched = parameters.watched
    return replace(
        parameters,
        low=parameters.low * gain + offset,
        high=parameters.high * gain + offset,
        nominal_values=parameters.nominal_values * gain + offset,
        mean=parameters.mean * gain[watched] + offset[watched],
        std=parameters.std * gain[watched],
    )


def compute_relation_residuals(parameters: Parameters, shifts: np.ndarray) -> np.ndarray:
    """Return the relation residuals of standardized levels, in typical residuals."""
    typical = parameters.typical_residuals[Residual.RELATION]
    return parameters.relation.apply(np.atleast_2d(shifts)[None]) / typical


def find_relation_offsets(parameters: Parameters, shifts: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` offsets that restore the relations of `shifts`, by matching pursuit, or zeros.

    A change of load keeps the relations. NaN in `shifts` is a failed sensor.
    """
    is_missing = np.isnan(shifts)
    shifts = np.nan_to_num(shifts)
    effects = compute_relation_residuals(parameters, np.eye(len(shifts)))
    tolerances = parameters.relation_range / parameters.typical_residuals[Residual.RELATION, 0]
    support = np.flatnonzero(is_missing).tolist()
    for _ in range(max_count + 1):
        offsets = np.zeros(len(shifts))
        offsets[support] = np.linalg.lstsq(effects[support].T, shifts @ effects)[0]
        remaining = shifts - offsets
        residuals = remaining @ effects
        if (np.abs(residuals) <= tolerances).all():
            return offsets * ~is_missing * (np.abs(remaining) <= np.maximum(parameters.level_range, 1)).all()
        sizes = effects @ residuals / np.square(effects).sum(axis=1)
        # Of two tags that restore a relation equally well, choose the one that moved.
        has_shifted = np.abs(remaining - sizes) < np.abs(remaining) + 1
        support.append(int((sizes * (effects @ residuals) * has_shifted).argmax()))
    return np.zeros(len(shifts))


def impute_failed_tags(parameters: Parameters, history: NormalHistory) -> NormalHistory:
    """Give the failed sensors the levels that the other tags predict, so that no relation is violated."""
    is_failed = ~history.is_working[parameters.watched]
    if not is_failed.any():
        return history
    runs = [run.copy() for run in history.runs]
    for run in runs:
        residuals = parameters.relation.apply(parameters.standardize_rows(run)[None])
        run[:, parameters.watched] -= residuals * parameters.std * is_failed
    return replace(history, runs=runs)


def widen_drift_ranges(parameters: Parameters, history: NormalHistory) -> Parameters:
    """Return parameters under which no state of `history` reads `drifted`."""
    low = parameters.low.copy()
    high = parameters.high.copy()
    has_values = np.any([valid.any(axis=0) for valid in history.valid_masks], axis=0)
    for tag in np.flatnonzero(has_values).tolist():
        values = history.get_valid_values(tag)
        margin = DETECTOR_FIT.drift_margin * np.ptp(values) + compute_float32_tolerance(values).max()
        low[tag] = min(low[tag], values.min() - margin)
        high[tag] = max(high[tag], values.max() + margin)
    values = np.concatenate([segment.values for segment in standardize_segments(parameters, history)])
    residuals = parameters.relation.apply(values[None])
    new_range = compute_drift_range(residuals) if parameters.is_stationary else np.abs(residuals).max(axis=0)
    return replace(
        parameters,
        low=low,
        high=high,
        level_range=np.maximum(parameters.level_range, compute_drift_range(values)),
        relation_range=np.maximum(parameters.relation_range, new_range),
    )


def widen_levels(parameters: Parameters, history: NormalHistory) -> Parameters:
    """Return parameters that accept a nonstationary plant's levels in `history` and those of training."""
    block_rows = DETECTOR_FIT.slow_mean_rows
    blocks = [block for run in history.runs for block in np.array_split(run, 1 + len(run) // block_rows)]
    medians = np.array([np.median(block, axis=0) for block in blocks])
    levels = parameters.standardize_rows(medians)
    min_levels = levels.min(axis=0, initial=0)
    max_levels = levels.max(axis=0, initial=0)
    fraction = parameters.constants.baseline_freeze_fraction
    # A baseline freezes beyond `fraction` of its threshold. Half of that is left for the tag's drift.
    is_near = np.maximum(max_levels, -min_levels) > fraction / 2 * parameters.thresholds[Chart.LEVEL, 0]
    thresholds = parameters.thresholds.copy()
    thresholds[Chart.LEVEL, 0] += is_near * (max_levels - min_levels) / 2 / fraction
    shift = is_near * (max_levels + min_levels) / 2
    # A tag that has left its range drifts as widely about its new level as it did in training.
    median = np.median(medians, axis=0)
    is_outside = (median < parameters.low) | (median > parameters.high)
    offset = np.where(is_outside, median - parameters.nominal_values, 0)
    centers = np.array([[-shift, offset[parameters.watched] / parameters.std - shift]])
    return replace(
        parameters,
        mean=parameters.mean + parameters.std * shift,
        thresholds=thresholds,
        low=parameters.low + np.minimum(offset, 0),
        high=parameters.high + np.maximum(offset, 0),
        relation_range=parameters.relation_range + np.abs(parameters.relation.apply(centers)).max(axis=0),
    )


def raise_recurrent_thresholds(parameters: Parameters, history: NormalHistory, margin: float) -> Parameters:
    """Raise each threshold that over `recurrent_fraction` of segments exceed to `margin` times the peak."""
    segments = standardize_segments(parameters, history)
    if not segments:
        return parameters
    charts = replay_in_control([parameters], segments) * get_valid_mask(parameters, segments)
    parts = np.array_split(charts, min(DETECTOR_FIT.segment_count, charts.shape[1]), axis=1)
    rank = int(DETECTOR_FIT.recurrent_fraction * len(parts))
    peaks = np.sort([part.max(axis=1, keepdims=True) for part in parts], axis=0)[-1 - rank]
    thresholds = np.where(peaks > parameters.thresholds, margin * peaks, parameters.thresholds)
    return replace(parameters, thresholds=thresholds)


def measure_transient(
    parameters: Parameters, rows: np.ndarray, onset: int, max_ratio: float
) -> np.ndarray | None:
    """Return the peak of each chart in a transient, or None if thresholds that high would hide real faults.

    `rows` is in plant units, from well before the transient to its end. Its alarm begins at index `onset`,
    and the `first_block_rows` before that belong to it too. A peak may exceed `max_ratio` times its threshold
    only if few tags jumped, by less than a trip.
    """
    constants = parameters.constants
    onset = max(onset - constants.first_block_rows, 0)
    values = parameters.standardize_rows(rows)
    values = np.pad(values, [(constants.warm_up_rows, 0), (0, 0)], mode="reflect")
    charts = replay_in_control([parameters], [MaskedRows(values, np.ones(values.shape, dtype=bool))])
    peaks = charts[:, onset:].max(axis=1, keepdims=True)
    is_far = (peaks > max_ratio * parameters.thresholds)[:, 0]
    max_jump_count = max(1, constants.plant_wide_fraction * values.shape[1])
    has_few_jumps = np.count_nonzero(is_far[Chart.JUMP]) <= max_jump_count
    max_shift = np.abs(values[constants.warm_up_rows + onset :, is_far.any(axis=0)]).max(initial=0)
    return peaks if has_few_jumps and max_shift <= constants.trip_distance else None


def _compute_load_offsets(
    parameters: Parameters, history: NormalHistory, ranges: SensorRanges
) -> list[np.ndarray]:
    """Return the offsets from `history` to the old loads' mean and, if they were several, their far end."""
    watched = parameters.watched
    columns = [history.get_valid_values(tag) for tag in watched]
    offset = parameters.mean - np.array([column.mean() for column in columns])
    stds = np.array([column.std() for column in columns])
    has_shifted = np.abs(offset) > stds
    if not has_shifted.any():
        return []
    far_end = np.where(offset < 0, ranges.normal_low[watched], ranges.normal_high[watched])
    extent = np.abs(far_end - parameters.mean) - np.array([np.ptp(column) / 2 for column in columns])
    excess = np.median(extent[has_shifted] / np.abs(offset[has_shifted]))
    factors = [1, 1 + excess] if (excess * np.abs(offset) > stds).any() else [1]
    offsets = np.zeros((len(factors), len(parameters.nominal_values)), dtype=history.runs[0].dtype)
    offsets[:, watched] = np.outer(factors, offset)
    return list(offsets)


def add_copies_at_old_loads(
    parameters: Parameters, history: NormalHistory, ranges: SensorRanges
) -> NormalHistory:
    """Follow each segment of `history` by copies shifted to the old loads, so that they share a fold."""
    offsets = _compute_load_offsets(parameters, history, ranges)
    if not offsets:
        return history
    min_rows = DETECTOR_FIT.min_copy_warm_ups * parameters.constants.warm_up_rows
    runs, masks = [], []
    for values, valid in zip(history.runs, history.valid_masks):
        count = min(round(DETECTOR_FIT.fold_count * len(values) / len(history)), len(values) // min_rows) or 1
        for segment, mask in zip(np.array_split(values, count), np.array_split(valid, count)):
            runs += [segment, *(segment + offset for offset in offsets)]
            masks += [mask] * (1 + len(offsets))
    return replace(history, runs=runs, valid_masks=masks)


def refit_parameters(parameters: Parameters, history: NormalHistory, budget_rows: float) -> Parameters:
    """Fit the scales, regressions and thresholds again. The watched tags and their adaptation stay.

    `history` must cover every load that is to stay normal. `budget_rows` is the rows between false alarms.
    """
    columns = map(history.get_valid_values, parameters.watched)
    mean, std = np.array([(column.mean(), column.std()) for column in columns]).T.copy()
    loads = np.array([run[:, parameters.watched].mean(axis=0, dtype=float) for run in history.runs])
    # A Holt level beyond one standard deviation is retracted when its tag dips in an alarm. At a load that
    # would prolong the alarm, so every load must lie well within one.
    std = np.maximum(std, DETECTOR_FIT.drift_mean_margin * np.abs(loads - mean).max(axis=0))
    nominal_values = parameters.nominal_values.copy()
    nominal_values[parameters.watched] = mean
    initial = replace(
        parameters,
        nominal_values=nominal_values,
        mean=mean,
        std=std,
        typical_residuals=np.ones(parameters.typical_residuals.shape),
        thresholds=np.full(parameters.thresholds.shape, np.inf),
    )
    segments = standardize_segments(initial, history)
    fitted, folds = fit_regressions(initial, segments)
    thresholds = fit_thresholds(folds, segments, budget_rows)
    # These are in typical residuals, so the old ones, from a longer history and annotations, still apply.
    thresholds[: Chart.LEVEL] = np.maximum(thresholds, parameters.thresholds)[: Chart.LEVEL]
    return replace(fitted, thresholds=thresholds)
