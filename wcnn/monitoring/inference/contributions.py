"""Ranking the tags that a reading lists, with their measured and expected values."""

import numpy as np

from wcnn.data.precision import FLOAT32_DIGITS, round_significant
from wcnn.monitoring.inference.feature_pipeline import Batch
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.reading import Deviations


def rank_alarm_tags(model: ModelComponents, batch: Batch) -> list[Deviations]:
    """Return, for each sample, the tags that contribute most to an alarm, the largest first."""
    rule = model.contribution_rule
    contributions, expected = rule.explain_windows(model, batch.scores, batch.features, batch.starts)
    if not batch.is_complete:
        contributions = np.where(batch.failed, 0, contributions)
    if batch.guard_ratios is not None:  # The guard ranks the tags of the samples that only it flags.
        threshold = max(model.config.monitor.score_threshold, 1)
        is_undetected = (batch.scores.score <= threshold) | (batch.status is not None)
        by_guard = (is_undetected & np.logical_or.reduce(batch.guard_ratios, axis=1))[:, None]
        contributions = np.where(by_guard, batch.guard_ratios, contributions)
        expected = np.where(by_guard, model.guard.mean, expected)
    return _select_top_tags(model, batch, contributions, expected)


def rank_drifted_tags(model: ModelComponents, batch: Batch) -> list[Deviations]:
    """Return, for each sample, the tags that have drifted, the most distant first."""
    if batch.scores.drifted is None:
        return [{}] * len(batch.starts)
    values = batch.rows[batch.starts + (model.window - 1)]
    expected = np.broadcast_to(model.detector.nominal_values, values.shape)
    distances = np.abs(values - expected) / model.whitening.scale
    # These lie in [1, 2) for drifted tags, so that `min_fraction` excludes none of them.
    contributions = batch.scores.drifted * (2 - 1 / (1 + distances))
    return _select_top_tags(model, batch, contributions, expected)


def _round_for_display(model: ModelComponents, values: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """Round to 7 significant digits, or to more where integers or 0.1 standard deviations need them."""
    if model.input_dtype == "float32":
        return round_significant(values, FLOAT32_DIGITS)
    return round_significant(values, FLOAT32_DIGITS, min_scale=model.whitening.display_scale[tags])


def _select_top_tags(
    model: ModelComponents, batch: Batch, contributions: np.ndarray, expected: np.ndarray
) -> list[Deviations]:
    """Return each sample's deviations for the tags that `model.contribution_rule` selects."""
    rule = model.contribution_rule
    order = (-contributions).argsort(axis=1)[:, : rule.max_count]
    largest = contributions[np.arange(len(contributions))[:, None], order]
    samples, ranks = (largest > rule.min_fraction * largest[:, :1]).nonzero()
    tags = order[samples, ranks]
    values = batch.rows[model.window - 1 :][batch.starts[samples], tags]
    numbers = _round_for_display(model, np.array([values, expected[samples, tags]]), tags)
    names = model.tags
    deviations: list[Deviations] = [{} for _ in range(len(contributions))]
    for sample, tag, value, normal in zip(samples.tolist(), tags.tolist(), *numbers.tolist()):
        deviations[sample][names[tag]] = {"value": value, "expected": normal}
    return deviations
