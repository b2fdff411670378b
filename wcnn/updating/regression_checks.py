"""Comparing the new model with the old one, and rejecting it if it misses a fault or is less sensitive.

A model names a fault if it is in alarm with that fault's label.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from wcnn.config import NORMAL
from wcnn.data.recording import Recording, format_names
from wcnn.data.row_operations import dilate_mask, find_slices
from wcnn.detectors.sensitivity import INSENSITIVE_STDS, find_smallest_steps, round_step_up
from wcnn.errors import WcnnError
from wcnn.evaluation.metrics.row_masks import find_rising_edges
from wcnn.monitoring.model import Model
from wcnn.monitoring.reading import Status
from wcnn.updating.constants import UPDATE
from wcnn.updating.detector_update import DetectorUpdate, review_rows
from wcnn.updating.retraining import find_fault_episodes
from wcnn.updating.row_selection import RowSelection
from wcnn.updating.update_data import replay_data


def _count_alarmed_periods(is_alarm: np.ndarray, periods: Sequence[slice]) -> int:
    """Return in how many of `periods` an alarm rises, or shortly before or after them."""
    is_rise = find_rising_edges(is_alarm)
    margin = UPDATE.margin_rows
    return sum(bool(is_rise[max(rows.start - margin, 0) : rows.stop + margin // 5].any()) for rows in periods)


def compute_alarm_metrics(
    readings: pd.DataFrame, labels: np.ndarray, selection: RowSelection, learned_episodes: Sequence[slice]
) -> dict[str, Any]:
    """Return one model's metrics on the new data, given the episodes that the new model was trained on."""
    is_alarm = readings["alarm"].to_numpy()
    is_named = is_alarm & (readings["label"].to_numpy() == labels)
    held_out = [rows for rows in find_fault_episodes(labels) if rows not in learned_episodes]
    return {
        "false_alarms": len(find_slices(is_alarm[selection.held_out])),
        "in_alarm": 100 * float(is_alarm[selection.held_out].mean()),
        "drifted": 100 * float((readings["status"][selection.held_out] == Status.DRIFTED).mean()),
        "caught": _count_alarmed_periods(is_alarm, held_out),
        "named": sum(bool(is_named[rows].any()) for rows in held_out),
        "learned_caught": _count_alarmed_periods(is_alarm, learned_episodes),
        "learned_named": sum(bool(is_named[rows].any()) for rows in learned_episodes),
        "harmless_raised": _count_alarmed_periods(is_alarm, selection.transients),
        "unjudged_raised": _count_alarmed_periods(is_alarm, selection.unannotated),
    }


def check_alarms(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Reject a model that misses episodes of the new data, given both models' `compute_alarm_metrics`."""
    for key, verb in [("caught", "detects"), ("named", "names")]:
        old_count, new_count = (metrics[key] + metrics[f"learned_{key}"] for metrics in (old, new))
        if new_count < UPDATE.min_detected_fraction * old_count:
            raise WcnnError(
                f"Update rejected: the new model {verb} {new_count} of this data's faults, and the old one "
                f"{old_count}. Check that no similar alarm is labeled normal."
            )
    if new["in_alarm"] > old["in_alarm"] + 100 * UPDATE.max_flagged_fraction:
        return ["The new model is in alarm for longer than the old one. Give it a longer period."]
    return []


def check_normal_rows(
    readings: pd.DataFrame, selection: RowSelection, score_threshold: float, is_retrained: bool
) -> None:
    """Reject a model whose `readings` diagnose a fault in the rows that it learned as normal."""
    was_alarm = selection.readings["alarm"]
    is_named = (readings["status"] == Status.FAULT) & (readings["alarm"] | was_alarm)
    is_unflagged = readings["score"] <= score_threshold
    is_named |= readings["alarm"] & is_unflagged & ~readings["window_label"].isin([NORMAL, None])
    max_fraction = UPDATE.min_named_fraction if is_retrained else UPDATE.max_flagged_fraction
    if is_named[selection.learned].mean() > max_fraction:
        names = readings["label"].fillna(readings["window_label"])[is_named & selection.learned].mode()
        remedy = "the networks cannot tell the two apart"
        if not is_retrained:
            remedy = "give the training data with --history, so that the networks are trained again"
        raise WcnnError(
            f"Update rejected: the networks diagnose the new normal rows as {names[0]}. If that is right, "
            f"label them so. If not, {remedy}."
        )


def _simulate_episodes(model: Model, normal: np.ndarray) -> Iterator[Recording]:
    """Yield episodes of each fault: rows of `normal`, with the levels and the noise of its class profile."""
    if model.profiles is None:
        return
    onset = model.warm_up_rows + UPDATE.level_rows
    row_count = onset + model.window + UPDATE.min_state_rows
    normal = np.pad(normal[-row_count:], [(max(row_count - len(normal), 0), 0), (0, 0)], mode="reflect")
    normal = normal - np.median(normal, axis=0) + model.detector.nominal_values
    is_fault = np.arange(row_count) >= onset
    noise = np.random.default_rng(0).standard_normal(normal.shape)
    base, *means = model.profiles.means.reshape(len(model.classes), -1, len(model.tags))
    normal_level, _, normal_log_variance, normal_log_residual_variance = base
    for name, mean in zip(model.classes[1:], means):
        for multiple in (1, 2):  # The profile of a fault with few episodes is centered halfway to normal's.
            level, _, log_variance, log_residual_variance = base + multiple * (mean - base)
            is_noisy = log_residual_variance > normal_log_residual_variance + 1
            std = np.sqrt(np.maximum(np.exp(log_variance) - np.exp(normal_log_variance), 0)) * is_noisy
            fault = (np.sinh(level) - np.sinh(normal_level) + std * noise) * is_fault[:, None]
            values = normal + model.whitening.scale * fault
            yield Recording(name, model.tags, values, np.where(is_fault, name, NORMAL))


def _extract_episodes(model: Model, update: DetectorUpdate) -> Iterator[Recording]:
    """Yield the beginnings of up to four of the history's episodes of each fault, on the old calibration."""
    episodes = [(run, rows) for run in update.history for rows in find_fault_episodes(run.labels)]
    for name in model.classes[1:]:  # Class 0 is normal.
        class_episodes = [(run, rows) for run, rows in episodes if run.labels[rows.start] == name]
        for recording, rows in class_episodes[:: 1 + (len(class_episodes) - 1) // 4]:
            start = max(rows.start - model.warm_up_rows - UPDATE.level_rows, 0)
            episode = recording[start : min(rows.stop, rows.start + model.window + UPDATE.min_state_rows)]
            yield replace(episode, name=name, values=update.change.undo(episode.values))


def _measure_episode(model: Model, episode: Recording) -> tuple[float, np.ndarray]:
    """Return the fraction of a fault's rows that are named, and its strength: its time in alarm and score."""
    readings = replay_data(model, [episode])[episode.labels == episode.name]
    is_named = readings["alarm"] & (readings["label"] == episode.name)
    return is_named.mean(), np.array([readings["alarm"].mean(), readings["score"].median()])


def check_trained_faults(
    old: Model, new: Model, update: DetectorUpdate, selection: RowSelection
) -> list[str]:
    """Replay episodes of the trained faults through both models, and reject a model that misses one.

    They are the history's or, without one, synthesized. After a recalibration they are also replayed without
    it: if the new model then scores a fault much lower, the offsets were that fault's signature.
    """
    change = update.change
    episodes, source = _extract_episodes(old, update), "the history's episodes"
    if not update.history:
        runs = review_rows(new, update.data, selection.learned | selection.held_out).runs
        episodes = _simulate_episodes(old, change.undo(max(reversed(runs), key=len)))
        source = "episodes synthesized from the class profiles"
    fractions = defaultdict(list)
    for episode in episodes:
        old_fraction, strength = _measure_episode(old, episode)
        if old_fraction < UPDATE.min_named_fraction:
            continue
        if change and (_measure_episode(new, episode)[1] < UPDATE.min_kept_fraction * strength).any():
            raise WcnnError(
                f"Update rejected: recalibrating {change.format_changes(old.tags)} would cancel "
                f"{episode.name}. If the data is that fault, label it so. If not, correct the training data "
                "and train again."
            )
        if update.history or episode.name not in fractions:  # only the smallest synthesized size
            new_fraction, _ = _measure_episode(new, replace(episode, values=change.apply(episode.values)))
            fractions[episode.name].append((old_fraction, new_fraction))
    for name, pairs in fractions.items():
        old_fraction, new_fraction = np.mean(pairs, axis=0)
        if new_fraction < UPDATE.min_kept_fraction * old_fraction:
            raise WcnnError(
                f"Update rejected: the new model names {new_fraction:.0%} of the rows of {name}, the old "
                f"one {old_fraction:.0%}. Check that no episode of it is labeled normal, and give --history."
            )
    messages = [f"Still named, in {source}: {format_names(fractions, 20)}."] if fractions else []
    if unchecked := format_names([name for name in old.classes[1:] if name not in fractions], 20):
        messages.append(f"Not checked, since the old model does not name them in {source}: {unchecked}.")
    return messages


def check_sensitivity(
    old: Model, new: Model, update: DetectorUpdate, selection: RowSelection
) -> tuple[list[dict[str, float | None]], list[str]]:
    """Return both models' smallest steps in current plant units, and a message on those that grew.

    The old model gets the rows on its own calibration. If it is never in control there, its recorded steps
    are used. A new model that has become insensitive on a tag, or less sensitive on most, is rejected.
    """
    gain = update.change.gain
    # The whitening's scale is huge for a tag that is hidden from the networks.
    stds = np.minimum(old.whitening.scale, old.ranges.normal_high - old.ranges.normal_low)
    recorded = gain * np.array([old.summary.get("smallest_steps", {}).get(tag) for tag in old.tags], float)
    is_normal = selection.learned | selection.held_out
    with_warm_ups = dilate_mask(is_normal, before=old.warm_up_rows, after=0) & ~selection.excluded
    for mask in (selection.held_out, with_warm_ups):
        rows = review_rows(new, update.data, mask)
        runs = [np.where(rows.is_working, run, np.nan) for run in rows.runs]
        new_steps = find_smallest_steps(new.detector, runs, stds * gain, new.config.monitor.on_delay)
        if new_steps is not None:
            break
    else:
        raise WcnnError(
            "Update rejected: the new model is never in control for long. Give longer recordings."
        )
    runs = [update.change.undo(run) for run in runs]
    old_steps = find_smallest_steps(old.detector, runs, stds, old.config.monitor.on_delay)
    old_steps = recorded if old_steps is None else np.where(rows.is_working, old_steps * gain, recorded)
    new_steps = np.where(rows.is_working, new_steps, recorded)

    reference = np.fmin(old_steps, recorded)  # Noisy rows can make both models equally insensitive.
    max_steps = np.maximum(INSENSITIVE_STDS * stds * gain, UPDATE.max_step_growth**2 * reference)
    is_insensitive = new_steps > max_steps
    # The recorded steps were measured with every tag working.
    reference = np.where(is_insensitive | rows.is_working.all(), reference, old_steps)
    triples = zip(old.tags, map(round_step_up, reference), map(round_step_up, new_steps))
    changes = np.array([f"{tag} from {before} to {after or 'none'}" for tag, before, after in triples])
    has_grown = new_steps > UPDATE.max_median_growth * old_steps
    if is_insensitive.any() or 2 * has_grown.sum() > np.isfinite(old_steps).sum():
        degraded = format_names(changes[is_insensitive | has_grown])
        raise WcnnError(
            f"Update rejected: the smallest step caught grew on {degraded}. "
            "List upsets and periods of failed transmitters in data.exclude, or train again."
        )
    grown = format_names(changes[new_steps > UPDATE.max_step_growth * reference], len(changes))
    by_tag = [dict(zip(old.tags, map(round_step_up, steps.tolist()))) for steps in (old_steps, new_steps)]
    return by_tag, [f"The smallest step caught grew on {grown}."] if grown else []
