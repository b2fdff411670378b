"""Diagnostic messages about a model's results on held-out data."""

from collections.abc import Sequence
from itertools import combinations, compress

import numpy as np
from scipy.stats import chi2

from wcnn.constants import CALIBRATION
from wcnn.data.recording import format_names
from wcnn.evaluation.metrics.classification import normalize_confusion
from wcnn.monitoring.inference.ensemble import EnsembleCombiner
from wcnn.summary import FalseAlarmMetrics

MIN_CONFUSION_FRACTION = 0.2
HOURS_IN_WEEK = 168
MAX_ALARM_PERCENT = 2.0  # of normal time, for each false alarm a week: a duration of over three hours


def describe_classes(confusion: np.ndarray, adjustment: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Return messages on classes that are merged into normal, often confused, or not validated."""
    messages = []
    is_predicted = adjustment.diagonal() > 0
    if merged := list(compress(classes, ~is_predicted)):
        messages.append(f"Indistinguishable from normal, so never predicted: {format_names(merged, 20)}.")
    confusion_rates = normalize_confusion(confusion)
    for first, second in combinations(np.flatnonzero(is_predicted).tolist(), 2):
        rate = max(confusion_rates[first, second], confusion_rates[second, first])
        if rate >= MIN_CONFUSION_FRACTION:
            pair = f"{classes[first]} and {classes[second]}"
            messages.append(f"Often confused on validation: {pair} ({rate:.0%} of windows).")
    if unvalidated := list(compress(classes, confusion.sum(axis=1) == 0)):
        messages.append(f"Too short to validate, so their accuracy is unknown: {format_names(unvalidated)}.")
    return messages


def describe_episodes(
    counts: np.ndarray, classes: Sequence[str], combiner: EnsembleCombiner | None
) -> list[str]:
    """Return a message on the faults with one episode, and on their `combiner.max_confidence`."""
    faults = list(compress(classes, counts == 1))
    if not faults:
        return []
    names = format_names(faults, max_count=20)
    message = f"Only one episode, split for validation, so the metrics are optimistic: {names}."
    if combiner is not None:
        message += f" Their confidence is at most {combiner.max_confidence[counts == 1].max():g}."
    return [message]


def describe_false_alarm_budget(budget: float, metrics: FalseAlarmMetrics | None, source: str) -> str:
    """Return whether `metrics`, of held-out normal data named `source`, meet `budget` false alarms a week."""
    subject = f"budget of {budget:g} false alarms a week"
    if not metrics or not metrics["normal_hours"]:
        return f"The {subject} is not verified: no normal data was held out. Evaluate on later history."
    alarm_count = metrics["false_alarms"]
    hours = metrics["normal_hours"]
    allowed_count = budget * (hours / HOURS_IN_WEEK)
    alarm_percent = metrics["normal_in_alarm"] or 0.0
    alarms = "1 false alarm" if alarm_count == 1 else f"{alarm_count} false alarms"
    details = f"{alarms}, active {alarm_percent:.1f}% of the time, in {hours:,.1f} h of {source}"
    if alarm_count > allowed_count or alarm_percent > MAX_ALARM_PERCENT * budget:
        return f"The {subject} is not met: {details}. Train on more kinds of normal operation."
    if chi2.ppf(0.95, 2 * alarm_count + 2) / 2 <= allowed_count:  # the Poisson upper confidence bound
        return f"The {subject} holds at 95% confidence: {details}."
    required_hours = CALIBRATION.verification_intervals * HOURS_IN_WEEK / budget
    remedy = f"That takes {required_hours:,.0f} h or more without one."
    return f"Too little data to show that the {subject} holds: {details}. {remedy}"
