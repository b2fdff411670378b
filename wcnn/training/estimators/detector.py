"""Fitting a model's detector, and measuring its sensitivity and false alarms on held-out normal rows."""

from collections.abc import Sequence

import numpy as np

from wcnn.calibration import compute_false_alarm_budget
from wcnn.constants import GuardConstants
from wcnn.data.quality import tag_types
from wcnn.data.quality.episodes import find_episodes
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.data.recording import format_names
from wcnn.detectors.adaptive.estimator import AdaptiveMonitor
from wcnn.detectors.base import Detector
from wcnn.detectors.sensitivity import INSENSITIVE_STDS, STEP_ROWS, find_smallest_steps, round_step_up
from wcnn.errors import WcnnError
from wcnn.evaluation.metrics.row_masks import find_rising_edges
from wcnn.monitoring.inference.alarm_delay import AlarmDelay
from wcnn.summary import FalseAlarmMetrics, Summary
from wcnn.training.datamodules import PlantDataModule

HELD_OUT_FRACTION = 0.3  # The newest part of the history, which the trial detector is not fitted on.
_BLOCK_SIZE = 4096  # rows


def fit_default_detector(data: PlantDataModule, has_cascade: bool) -> tuple[Detector, Summary]:
    """Return the default detector, fitted on all normal rows outside the test split, and its summary.

    A trial detector, fitted in the same way on the older rows only, is evaluated on the newest ones.
    """
    history = data.review.history
    estimator = AdaptiveMonitor(
        compute_false_alarm_budget(data.config.monitor, has_cascade), data.corpus.period
    )
    detector = estimator.fit(history).detector_
    split_index = int((1 - HELD_OUT_FRACTION) * len(history))
    held_out = history.slice_rows(split_index - detector.warm_up_rows, len(history))
    try:
        trial_detector = estimator.fit(history.slice_rows(0, split_index)).detector_
    except WcnnError:  # The history is too short to hold rows out.
        return detector, evaluate_sensitivity(data, detector, history.runs)
    summary = evaluate_sensitivity(data, detector, held_out.runs, trial_detector)
    summary["trial"] = _measure_false_alarms(data, trial_detector, held_out)
    behavior = "nonstationary: thresholds follow each tag, and a lasting change may come to read as drifted"
    if detector.parameters.is_stationary:
        behavior = "stationary: a lasting fault keeps its alarm"
    summary["findings"].insert(0, f"The plant was {behavior}.")
    return detector, summary


def _measure_false_alarms(
    data: PlantDataModule, detector: Detector, history: NormalHistory
) -> FalseAlarmMetrics:
    """Return the detector's false alarm metrics on a normal history, as `wcnn.evaluate` defines them."""
    alarm = AlarmDelay(data.config.monitor.on_delay, data.config.monitor.off_delay)
    alarm_states = []
    for run in history.runs:
        tracker = detector.create_tracker()
        blocks = [run[start : start + _BLOCK_SIZE].astype(float) for start in range(0, len(run), _BLOCK_SIZE)]
        scores = np.concatenate([tracker.update(rows, np.zeros(rows.shape, bool)).score for rows in blocks])
        alarm_states += [alarm.update(flag) for flag in (scores[detector.warm_up_rows :] > 1).tolist()]
    is_active = np.array(alarm_states, dtype=bool)
    row_seconds = data.corpus.period or 60  # Without timestamps, a row is one minute.
    return {
        "false_alarms": int(find_rising_edges(is_active).sum()),
        "normal_hours": len(is_active) * row_seconds / 3600,
        "normal_in_alarm": 100 * float(is_active.sum()) / max(len(is_active), 1),
    }


def _report_learned_episodes(history: NormalHistory, tags: Sequence[str], steps: np.ndarray) -> list[str]:
    """Return a message for the tags that lost sensitivity because abnormal episodes were learned as normal.

    Such a tag's guard threshold, or its smallest detected step in `steps`, exceeds `INSENSITIVE_STDS`
    standard deviations of its values outside the episodes.
    """
    thresholds = {}
    for index in np.flatnonzero(np.isin(history.kinds, (tag_types.ANALOG, tag_types.COMPRESSED))).tolist():
        values = history.get_valid_values(index)
        is_episode = find_episodes(values).rows
        if is_episode.any() and (std := values[~is_episode].std()):
            step = steps[index] if np.isfinite(steps[index]) else 0.0
            thresholds[tags[index]] = max(GuardConstants().threshold * values.std(), step) / std
    ranked = sorted(thresholds.items(), key=lambda item: -item[1])
    names = [f"{tag} ({threshold:,.0f})" for tag, threshold in ranked if threshold > INSENSITIVE_STDS]
    if not names:
        return []
    return [
        "Periods at another level were learned as normal, so a fault may need this many standard deviations "
        f"to alarm: {format_names(names, max_count=30)}. If they were faults, list them in data.exclude."
    ]


def evaluate_sensitivity(
    data: PlantDataModule, detector: Detector, held_out: Sequence[np.ndarray], trial: Detector | None = None
) -> Summary:
    """Return summary entries on each tag's smallest step that alarms when added to the runs `held_out`.

    With a `trial` detector, the larger of the two detectors' steps is reported.
    """
    history = data.review.history
    tags = data.corpus.tags
    stds = history.compute_stds()
    on_delay = data.config.monitor.on_delay
    steps = find_smallest_steps(detector, held_out, stds, on_delay)
    if steps is None:  # The held-out runs are too short, or never in control.
        steps = find_smallest_steps(detector, history.runs, stds, on_delay)
    if steps is None:
        message = "The detector's sensitivity is unknown: no normal run is in control for long enough."
        return {"smallest_steps": dict.fromkeys(tags), "blindness": None, "findings": [message]}
    is_measured = np.isin(history.kinds, tag_types.MEASURED)
    is_mostly_insensitive = (steps > INSENSITIVE_STDS * stds)[is_measured].mean() > 0.5
    trial_steps = None if trial is None else find_smallest_steps(trial, held_out, stds, on_delay)
    if trial_steps is not None:
        steps = np.where(np.isfinite(trial_steps), np.maximum(steps, trial_steps), steps)

    messages = []
    rejection_reason = None
    insensitive_tags = np.array(tags)[is_measured & (steps > INSENSITIVE_STDS * stds)]
    if len(insensitive_tags):
        names = format_names(insensitive_tags, max_count=10)
        reason = f"a step of {INSENSITIVE_STDS} standard deviations raises no alarm on {names}"
        messages.append(
            f"The smallest step caught is over {INSENSITIVE_STDS} standard deviations on {names}. "
            "If that step is too large in plant units, the detector is insensitive there."
        )
        rejection_reason = reason if is_mostly_insensitive else None
    messages += _report_learned_episodes(history, tags, steps)
    is_detected = np.isfinite(steps) & (steps > 0)
    if is_detected.any():
        step = np.median(steps[is_detected] / stds[is_detected])
        messages.append(
            f"On the median tag, a step of {step:.2g} standard deviations alarms within {STEP_ROWS} samples."
        )
    smallest_steps = {tag: round_step_up(step) for tag, step in zip(tags, steps.tolist())}
    return {"smallest_steps": smallest_steps, "blindness": rejection_reason, "findings": messages}
