"""Fitting each tag's autoregressive predictor, its regressions on other tags, and its residuals' scales."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wcnn.constants import DETECTOR_FIT
from wcnn.detectors.adaptive.out_of_fold import MaskedRows, get_valid_mask, replay_segments
from wcnn.detectors.adaptive.parameters import Parameters, Regression, Residual
from wcnn.detectors.adaptive.statistics import FAST_LEVEL


def fit_regressions(
    initial: Parameters, segments: Sequence[MaskedRows]
) -> tuple[Parameters, list[Parameters]]:
    """Fit all but the thresholds. Return the parameters from all rows, and those without each fold."""
    valid = get_valid_mask(initial, segments)
    stack = replay_segments(
        [initial], segments, lambda charts: np.concatenate([charts.before, charts.after[[0, FAST_LEVEL]]])
    )
    before = stack[:-2]  # The EWMAs before each row.
    value, level = stack[-2:]
    predictors = [
        _fit_predictor(before[:, rows, tag].T, value[rows, tag]) for tag, rows in enumerate(valid.T)
    ]
    predictor = np.array(predictors).T[:, None]
    own = (value - (predictor * before).sum(axis=0)) * valid
    inputs = np.concatenate([own[None], before[:FAST_LEVEL]]) if initial.is_stationary else own[None]

    edges = initial.cross.edges
    # A compressed tag predicts no other, since its residuals have another scale when it is read live.
    crosses = _fit_groups(inputs, valid, edges, is_excluded=initial.compressed)
    relations = _fit_groups(level[None], valid, edges, is_excluded=np.zeros_like(initial.compressed))
    *folds, fitted = (
        replace(initial, predictor=predictor, cross=cross, relation=relation)
        for cross, relation in zip(crosses, relations)
    )

    typical = _compute_typical_residuals(folds, segments, valid)
    fitted = replace(
        fitted,
        typical_residuals=typical,
        cross_leak=_compute_leak(fitted.cross, inputs, typical[Residual.CROSS, 0]),
        relation_leak=_compute_leak(fitted.relation, level[None], typical[Residual.RELATION, 0]),
        level_range=compute_drift_range(np.concatenate([segment.values for segment in segments])),
        relation_range=_fit_relation_range(fitted, segments, typical[Residual.RELATION, 0]),
    )
    return fitted, [replace(fold, typical_residuals=typical) for fold in folds]


def _fit_predictor(inputs: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the coefficients of iteratively reweighted least squares, which down-weights outliers."""
    inputs = inputs.astype(float)
    weights = np.ones(len(target))
    for _ in range(DETECTOR_FIT.robust_iterations):
        weighted = inputs.T * weights
        solution = np.linalg.solve(weighted @ inputs + 1e-6 * np.eye(inputs.shape[1]), weighted @ target)
        residuals = np.abs(target - inputs @ solution)
        cutoff = DETECTOR_FIT.outlier_factor * residuals.sum() / max(len(residuals), 1) + 1e-12
        weights = 1 / np.maximum(1, residuals / cutoff) ** 2
    return solution


def _fit_groups(
    inputs: np.ndarray, valid: np.ndarray, edges: list[int], is_excluded: np.ndarray
) -> list[Regression]:
    """Return maps from `inputs` to each tag's first input's residual: without each fold, then on all rows.

    A column of the inverse covariance, over its diagonal entry, is such a map, so one inverse serves a group.
    Each tag takes its best ridge penalty out of fold: with few rows, it relies on itself alone. The tags
    in the mask `is_excluded` predict no other.
    """
    fold_count, cap = DETECTOR_FIT.fold_count, DETECTOR_FIT.max_regression_input
    input_count, row_count, _ = inputs.shape
    weights = np.zeros((fold_count + 1, input_count, edges[-1], max(np.diff(edges))))
    for start, stop in zip(edges, edges[1:]):
        group, size = slice(start, stop), stop - start
        columns = np.concatenate(inputs[..., group], axis=1, dtype=float)
        scale = columns.std(axis=0) + 1e-9
        folds = np.array_split(columns / scale, fold_count)
        moments = [clipped.T @ clipped / row_count for clipped in (fold.clip(-cap, cap) for fold in folds)]
        total = sum(moments)
        covariances = np.array([*(total - moment for moment in moments), total])
        covariances += np.diag(1e6 * np.tile(is_excluded[group], input_count))  # zeroes their weights
        ridges = np.multiply.outer(DETECTOR_FIT.ridge_penalties, np.eye(len(scale)))
        inverses = np.linalg.inv(covariances[:, None] + ridges)[..., :size]
        candidates = inverses / np.diagonal(inverses, axis1=2, axis2=3)[:, :, None]

        losses = np.zeros((len(ridges), size))
        for fold, maps, mask in zip(folds, candidates, np.array_split(valid[:, group], fold_count)):
            losses += (np.abs(fold @ maps) * mask).sum(axis=1)
        best = np.take_along_axis(candidates, losses.argmin(axis=0)[None, None, None], axis=1)[:, 0]
        weights[..., group, :size] = (best / scale[:, None] * scale[:size]).reshape(len(best), -1, size, size)
    return [Regression(edges, fold.copy()) for fold in weights]


def _compute_typical_residuals(
    folds: Sequence[Parameters], segments: Sequence[MaskedRows], valid: np.ndarray
) -> np.ndarray:
    """Return residuals x 1 x tags: the mean absolute value of each out of fold, with a floor."""
    sizes = replay_segments(folds, segments, lambda charts: charts.residual_sizes)
    typical = (sizes * valid).sum(axis=1, keepdims=True, dtype=float) / np.maximum(valid.sum(axis=0), 1)
    # The floor uses the std within runs, or runs at distant levels would make the tag insensitive.
    runs = [segment.values for segment in segments]
    std = np.sqrt(np.average([run.var(axis=0) for run in runs], axis=0, weights=[len(run) for run in runs]))
    # One change of level within a run must not raise it either.
    quarter_stds = [quarter.std(axis=0) for quarter in np.array_split(np.concatenate(runs), 4)]
    std = np.minimum(std, DETECTOR_FIT.max_std_ratio * np.median(quarter_stds, axis=0))
    fraction = np.where(folds[0].compressed, DETECTOR_FIT.min_compressed_residual, DETECTOR_FIT.min_residual)
    return np.maximum(typical, fraction * np.maximum(std, 1e-3))


def _fit_relation_range(
    fitted: Parameters, segments: Sequence[MaskedRows], typical: np.ndarray
) -> np.ndarray:
    """Return a bound on the baselines' relation residuals. A stationary plant's baselines are long means."""
    residuals = np.concatenate([fitted.relation.apply(segment.values[None]) for segment in segments])
    if not fitted.is_stationary:
        return np.maximum(np.abs(residuals).max(axis=0), fitted.constants.drift_noise_factor * typical)
    return np.maximum(compute_drift_range(residuals), DETECTOR_FIT.drift_mean_margin * typical)


def compute_drift_range(values: np.ndarray) -> np.ndarray:
    """Return each column's largest absolute block mean, times `drift_mean_margin`."""
    blocks = np.array_split(values, 1 + len(values) // DETECTOR_FIT.drift_mean_rows)
    return DETECTOR_FIT.drift_mean_margin * np.abs([block.mean(axis=0) for block in blocks]).max(axis=0)


def _compute_leak(regression: Regression, inputs: np.ndarray, typical: np.ndarray) -> Regression:
    """Return a map from the missing tags to the errors that their absence can cause, in typical residuals."""
    sizes = DETECTOR_FIT.leak_stds * inputs.std(axis=1)[..., None]
    weights = (np.abs(regression.weights) * sizes).sum(axis=0, keepdims=True)
    for start, stop in zip(regression.edges, regression.edges[1:]):
        weights[:, start:stop, : stop - start] /= typical[start:stop]
    return Regression(regression.edges, weights)
