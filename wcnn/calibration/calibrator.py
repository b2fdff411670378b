"""Fitting a model's thresholds on held-out recordings. A holdout is one fold of a cross-validation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from wcnn.calibration import diagnostics
from wcnn.calibration.cusum_thresholds import add_safety_margin, fit_cusum_thresholds
from wcnn.calibration.ensemble_weights import evaluate_classifiers, fit_combiner
from wcnn.calibration.held_out_predictions import Fold, HeldOutPredictions
from wcnn.calibration.open_set import fit_open_set
from wcnn.calibration.prior_adjustment import add_normal_bias, merge_into_normal
from wcnn.config import NORMAL_INDEX, MonitorConfig
from wcnn.constants import CALIBRATION
from wcnn.evaluation.metrics.accumulator import SECONDS_PER_WEEK
from wcnn.evaluation.metrics.classification import compute_mean_fdr, count_confusion
from wcnn.monitoring.inference.confidence import Confidence
from wcnn.monitoring.inference.cusum import CusumRule
from wcnn.monitoring.inference.diagnosis import compute_adjusted_log_probabilities
from wcnn.monitoring.inference.ensemble import stack_predictions
from wcnn.monitoring.inference.model_components import CalibrationParameters, ModelComponents
from wcnn.monitoring.inference.open_set import OpenSetStatistic
from wcnn.summary import ClassifierMetrics


class CalibrationResult(NamedTuple):
    """The result of `calibrate_model`.

    Attributes:
        parameters: For `dataclasses.replace(model, calibration=...)`.
        messages: Diagnostic messages for the user.
        validation_fdr: The mean fault diagnosis rate (recall) of windows, or None without a classifier.
        ensemble_metrics: Those of the cascade and of each ensemble classifier. Empty without an ensemble.
    """

    parameters: CalibrationParameters
    messages: list[str]
    validation_fdr: float | None
    ensemble_metrics: dict[str, ClassifierMetrics]


def create_uncalibrated_parameters(class_count: int) -> CalibrationParameters:
    """Return parameters that leave the networks' predictions unchanged."""
    return CalibrationParameters(
        adjustment=np.eye(class_count),
        label_cusum=CusumRule.create_uncalibrated(class_count),
        flag_cusum=None,
        open_set_thresholds=np.full((class_count, len(OpenSetStatistic)), np.inf),
        confidence=Confidence(np.zeros(5)),
    )


def compute_false_alarm_budget(settings: MonitorConfig, has_cascade: bool) -> float:
    """Return `false_alarms_per_week` for the classifier or the detector: half of it, if both raise alarms."""
    return settings.false_alarms_per_week / (2 if has_cascade and settings.unknown else 1)


def calibrate_model(folds: Sequence[Fold], episode_counts: np.ndarray | None = None) -> CalibrationResult:
    """Return the calibration of a model that is trained like those of `folds`. No argument is changed.

    Args:
        folds: Their models have the same settings, classes and detector.
        episode_counts: Only if faults have few episodes (contiguous occurrences): each class's count. A new
            episode then fits its class so poorly that the CUSUM can take hundreds of rows to reach the
            budget's threshold. So a low threshold labels a fault, and only its alarm needs the budget's.

    Raises:
        WcnnError: If the recordings contain no normal operation.
    """
    model = folds[0].model
    settings = model.config.monitor
    class_count = len(model.classes)
    parameters = create_uncalibrated_parameters(class_count)
    if model.classifier is None and model.detector.meets_budget:
        return CalibrationResult(parameters, messages=[], validation_fdr=None, ensemble_metrics={})
    held_out = HeldOutPredictions(folds)
    period = model.period or 60  # Data without times is assumed to have one sample a minute.
    normal_weeks = held_out.is_normal.sum() * period / SECONDS_PER_WEEK
    allowed_alarms = normal_weeks * compute_false_alarm_budget(settings, model.classifier is not None)
    if not model.detector.meets_budget:
        rule = CusumRule.create_uncalibrated(class_count=2)
        flags = rule.convert_flags(held_out.scores[held_out.is_normal] > 1)
        rule = fit_cusum_thresholds(
            rule, flags, allowed_alarms, model.window, min_tail_scale=2 * rule.max_increment
        )
        parameters = replace(parameters, flag_cusum=rule)
    if model.classifier is None:
        return CalibrationResult(parameters, messages=[], validation_fdr=None, ensemble_metrics={})

    # Each parameter depends on those before it, so they are fitted in the order in which they are applied.
    has_few_episodes = episode_counts is not None
    is_used = held_out.is_used
    targets = held_out.targets[is_used]
    probabilities = held_out.probabilities[is_used]
    episode_ids = held_out.episode_ids[is_used]
    is_normal = targets == NORMAL_INDEX
    if episode_counts is not None:  # The folds cut a fault's only episode into blocks. Give them one id.
        episode_ids = np.where(episode_counts[targets] == 1, -targets, episode_ids)
    if model.config.model.routing == "soft" and settings.normal_recall:
        bounds = CALIBRATION.few_episode_bias_range if has_few_episodes else CALIBRATION.normal_bias_range
        merged = merge_into_normal(probabilities, targets, episode_ids, held_out.energies[is_used])
        adjustment = add_normal_bias(merged, probabilities[is_normal], settings.normal_recall, bounds)
        parameters = replace(parameters, adjustment=adjustment)
    log_probabilities = compute_adjusted_log_probabilities(probabilities, parameters.adjustment)
    validation_fdr = compute_mean_fdr(count_confusion(targets, log_probabilities.argmax(axis=1), class_count))

    metrics = {}
    if episode_counts is not None and model.ensemble is not None:
        ensemble_outputs = held_out.ensemble_outputs[is_used]
        predictions = stack_predictions(probabilities, ensemble_outputs)
        combiner = fit_combiner(predictions, targets, episode_counts)
        metrics = evaluate_classifiers(combiner.weights, predictions, targets)
        combined = combiner.combine_predictions(probabilities, ensemble_outputs)
        if settings.normal_recall:
            merged = merge_into_normal(combined, targets, episode_ids, held_out.energies[is_used])
            combiner = replace(combiner, adjustment=merged)
        parameters = replace(parameters, combiner=combiner)
        log_probabilities = compute_adjusted_log_probabilities(combined, combiner.adjustment)
        log_probabilities = combiner.apply_flag_bias(log_probabilities, held_out.scores[is_used])

    if settings.evidence:
        rule = replace(parameters.label_cusum, onset_rows=model.window)
        rule = fit_cusum_thresholds(rule, log_probabilities[is_normal], allowed_alarms, model.window)
        total_budget = normal_weeks * settings.false_alarms_per_week
        rule = add_safety_margin(rule, log_probabilities, targets, total_budget)
        parameters = replace(parameters, label_cusum=rule)
        if has_few_episodes:
            thresholds = np.full(class_count, CALIBRATION.few_episode_label_threshold)
            label_cusum = CusumRule(thresholds, np.zeros(class_count), onset_rows=model.window)
            parameters = replace(parameters, label_cusum=label_cusum, alarm_cusum=rule)
    parameters = _fit_confidence_and_open_set(model, held_out, parameters, has_few_episodes)

    confusion = count_confusion(targets, log_probabilities.argmax(axis=1), class_count)
    adjustment = parameters.adjustment if parameters.combiner is None else parameters.combiner.adjustment
    messages = diagnostics.describe_classes(confusion, adjustment, model.classes)
    if episode_counts is not None:
        messages += diagnostics.describe_episodes(episode_counts, model.classes, parameters.combiner)
    return CalibrationResult(parameters, messages, validation_fdr, metrics)


def _fit_confidence_and_open_set(
    model: ModelComponents,
    held_out: HeldOutPredictions,
    parameters: CalibrationParameters,
    has_few_episodes: bool,
) -> CalibrationParameters:
    """Compute the held-out labels with `parameters`, and return it with the fields fitted to those labels."""
    labels, features, statistics = [], [], []
    for diagnosis, labeled in held_out.iterate_diagnoses(parameters):
        assert labeled.probabilities is not None
        result = diagnosis.update_labels(labeled.batch, labeled.probabilities)
        labels.append(result.labels)
        features.append(result.confidence_features)
        statistics.append(diagnosis.update_open_set(labeled.batch, result.labels))
    is_correct = np.concatenate(labels) == held_out.targets
    parameters = replace(parameters, confidence=_fit_confidence(np.vstack(features), is_correct))
    if not model.config.monitor.unknown:
        return parameters
    stacked = np.vstack(statistics)
    by_class = [stacked[is_correct & (held_out.targets == label)] for label in range(len(model.classes))]
    return fit_open_set(parameters, by_class, has_few_episodes, model.detector.is_stationary)


def _fit_confidence(features: np.ndarray, is_correct: np.ndarray) -> Confidence:
    """Return a logistic regression of whether each label is correct on its `features`."""
    # A prior that keeps the fit finite on separable data: a correct and a wrong label, for normal and for a
    # fault, with log odds of 9 and -9. The columns are those of `Confidence.compute_features`.
    prior_features = np.array([[9, 0, 0, 0, 1], [-9, 0, 0, 0, 1], [9, 9, 1, 1, 1], [-9, -9, 0, 1, 1]])
    targets = np.r_[is_correct, [True, False, True, False]]
    # Overlapping windows are nearly identical, so each has a small weight against the prior.
    weights = np.r_[np.full(len(is_correct), 0.1), np.ones(len(prior_features))]
    regression = LogisticRegression(fit_intercept=False, max_iter=1000)
    regression.fit(np.vstack([features, prior_features]), targets, sample_weight=weights)
    return Confidence(regression.coef_[0])
