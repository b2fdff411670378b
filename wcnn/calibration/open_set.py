"""Fitting the open-set test, which rejects unseen faults, to held-out rows that were labeled correctly."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wcnn.constants import CALIBRATION
from wcnn.monitoring.inference.model_components import CalibrationParameters
from wcnn.monitoring.inference.open_set import OpenSetStatistic


def _compute_quantiles(by_class: Sequence[np.ndarray], quantile: float) -> np.ndarray:
    """Return classes x statistics, with infinity for the first class, normal.

    A run or two can be close to a profile by chance, so no fault gets less than the median over the faults.
    One with fewer than `min_open_set_rows` rows gets their maximum.
    """
    quantiles = np.full((len(by_class), len(OpenSetStatistic)), np.inf)
    faults = [i for i in range(1, len(by_class)) if len(by_class[i]) >= CALIBRATION.min_open_set_rows]
    for fault in faults:
        quantiles[fault] = np.quantile(by_class[fault], quantile, axis=0)
    if faults:
        known = quantiles[faults]
        quantiles[1:] = np.clip(quantiles[1:], np.median(known, axis=0), known.max(axis=0))
    return quantiles


def fit_open_set(
    parameters: CalibrationParameters,
    by_class: Sequence[np.ndarray],
    has_few_episodes: bool,
    is_stationary: bool,
) -> CalibrationParameters:
    """Return `parameters` with the open-set fields, given each class's rows x `OpenSetStatistic`.

    Few episodes cannot predict the next one, so the thresholds then get a high floor. On a stationary plant,
    the bias test still rejects a distance beyond the held-out ones that is large against that from normal.
    """
    short, advantage = OpenSetStatistic.SHORT_DISTANCE, OpenSetStatistic.BIAS_ADVANTAGE
    thresholds = _compute_quantiles(by_class, CALIBRATION.open_set_quantile) + CALIBRATION.open_set_margin
    thresholds[:, advantage] = np.maximum(thresholds[:, advantage], CALIBRATION.min_bias_advantage)
    if not has_few_episodes:
        return replace(parameters, open_set_thresholds=thresholds)
    widened = np.maximum(thresholds, math.log(CALIBRATION.few_episode_min_distance))
    widened[1:, advantage] = math.log(CALIBRATION.few_episode_distance_ratio) if is_stationary else np.inf
    return replace(
        parameters,
        open_set_thresholds=widened,
        typical_distances=_compute_quantiles(by_class, 0.5)[:, short].copy(),
        min_bias_distances=thresholds[:, short].copy(),
    )
