"""Metrics as tables and summary lines. FDR is the fault diagnosis rate, and FAR the false alarm rate."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from wcnn.config import NORMAL
from wcnn.data.recording import Recording, format_names
from wcnn.evaluation.metrics.classification import compute_mean, normalize_confusion
from wcnn.monitoring.alarm_log.alarm_events import Alarm
from wcnn.monitoring.alarm_log.csv_table import Row, format_deviations
from wcnn.summary import Metrics


def format_number(value: float | None, digits: int = 1) -> str:
    """Return `value` with `digits` decimals, or a dash for None."""
    return "-" if value is None else f"{value:,.{digits}f}"


def _format_delay(delay: float | None, missed_count: int, episode_count: int) -> str:
    return format_number(delay) + (f" ({missed_count}/{episode_count} missed)" if missed_count else "")


def _format_class_row(name: str, metrics: Mapping[str, Any]) -> list[str]:
    detection = _format_delay(metrics["detection_delay"], metrics["missed_detection"], metrics["episodes"])
    if metrics["alarm_at_onset"]:
        detection += f" ({metrics['alarm_at_onset']} already in alarm)"
    # The model cannot predict an untrained class, so its episodes are not shown as missed diagnoses.
    missed_diagnosis_count = metrics["missed_diagnosis"] if metrics["trained"] else 0
    return [
        name if metrics["trained"] else f"{name} (not trained)",
        format_number(metrics["window_fdr"]),
        format_number(metrics["online_fdr"]),
        detection,
        _format_delay(metrics["diagnosis_delay"], missed_diagnosis_count, metrics["episodes"]),
        format_number(metrics["comparator"]["flagged"]),
    ]


def has_diagnoses(metrics: Metrics) -> bool:
    """Return whether the metrics have diagnosis rates, which those of a detector lack."""
    return metrics["mean_window_fdr"] is not None


def _build_detection_table(metrics: Metrics) -> list[list[str]]:
    table = [["Class", "Events caught", "Mean delay min", "In alarm %", "Score > 1 %"]]
    for name, row in metrics["classes"].items():
        caught = f"{row['episodes'] - row['missed_detection']:,} of {row['episodes']:,}"
        event_cells = ["", ""] if name == NORMAL else [caught, format_number(row["detection_delay"])]
        percentages = map(format_number, (row["alarm_share"], row["comparator"]["flagged"]))
        table.append([name, *event_cells, *percentages])
    return table


def build_class_table(metrics: Metrics) -> list[list[str]]:
    """Return the per-class metrics: a header, a row for each class and, with diagnoses, a row of means."""
    if not has_diagnoses(metrics):
        return _build_detection_table(metrics)
    header = ["Class", "Window FDR %", "Online FDR %", "Detection min", "Diagnosis min", "Score > 1 %"]
    rows = [_format_class_row(name, class_metrics) for name, class_metrics in metrics["classes"].items()]
    means = [format_number(metrics["mean_window_fdr"]), format_number(metrics["mean_online_fdr"])]
    return [header, *rows, ["mean", *means, "", "", ""]]


def build_confusion_table(confusion: Mapping[str, Mapping[str, int]]) -> pd.DataFrame:
    """Return counts by true class, then by predicted class, in percent of each true class's row."""
    counts = pd.DataFrame(confusion).T
    return pd.DataFrame(100 * normalize_confusion(counts.to_numpy()), counts.index, counts.columns)


def _format_event_lines(metrics: Metrics) -> list[str]:
    """Return a line on the fault episodes that had an alarm and on their delay, if there are episodes."""
    rows = metrics["classes"].values()
    event_count, missed_count, early_count = (
        sum(row[key] for row in rows) for key in ("episodes", "missed_detection", "alarm_at_onset")
    )
    line = f"Events caught: {event_count - missed_count:,} of {event_count:,}"
    if early_count:
        line += f" ({early_count:,} already in alarm at the onset)"
    delays = [row["detection_delay"] for row in rows if row["detection_delay"] is not None]
    if delays:
        line += f"; mean delay {format_number(compute_mean(delays))} min"
        line += " (each class counts equally)" if len(delays) > 1 else ""
    return [f"{line}."] if event_count else []


def _format_detector_line(metrics: Mapping[str, Any]) -> str:
    line = f"Samples that the detector flags: {format_number(metrics['far'])}% of normal ones (FAR)"
    if metrics["detection_rate"] is not None:
        line += f", {format_number(metrics['detection_rate'])}% of faulty ones"
    return line + "."


def _format_status_lines(metrics: Metrics) -> list[str]:
    status_counts = metrics["statuses"]
    lines = []
    if drifted_count := status_counts.get("drifted"):
        tags = [f"{tag} ({count:,})" for tag, count in metrics.get("drifted_tags", {}).items()]
        lines.append(
            f"Drifted out of the training range, without an alarm: {drifted_count:,} samples "
            f"({100 * drifted_count / sum(status_counts.values()):.1f}%)"
            + (f", on {format_names(tags, 5)}" if tags else "")
            + ". Check those sensors. If the plant is healthy, `wcnn update` learns the new range."
        )
    lines.append(
        f"Not scored: {status_counts.get('warming_up', 0):,} samples warming up, "
        f"{status_counts.get('stopped', 0):,} stopped, {status_counts.get('no_data', 0):,} without data."
    )
    return lines


def format_metric_lines(metrics: Metrics) -> list[str]:
    """Return a line each on events, false alarms, calibration, the detector and unscored samples."""
    lines = [
        *_format_event_lines(metrics),
        f"False alarms: {metrics['false_alarms']} in {metrics['normal_hours']:,.1f} h of normal operation "
        f"({format_number(metrics['false_alarms_per_week'], 2)} a week); "
        f"{format_number(metrics['normal_in_alarm'], 2)}% of normal time under an alarm; "
        f"{format_number(metrics['normal_flagged'], 2)}% of normal samples read as abnormal.",
    ]
    if metrics["calibration_error"] is not None:
        lines.append(
            f"Normal recall: {format_number(metrics['normal_recall'])}%. "
            f"Calibration error: {format_number(metrics['calibration_error'])} points."
        )
    if (macro_f1 := metrics.get("macro_f1")) is not None:
        auroc = metrics.get("macro_auroc")
        lines.append(
            f"Macro F1: {macro_f1:.1f}%." + ("" if auroc is None else f" Macro AUROC: {auroc:.2f}%.")
        )
    return [*lines, _format_detector_line(metrics["comparator"]), *_format_status_lines(metrics)]


def format_report_summary(metrics: Metrics, recordings: Sequence[Recording], alarm_count: int) -> list[str]:
    """Return the lines of `format_metric_lines` or, if no recording is labeled, the alarm rate."""
    unlabeled_count = sum(not recording.labelled for recording in recordings)
    if not unlabeled_count:
        return format_metric_lines(metrics)
    if unlabeled_count < len(recordings):
        note = f"Unlabeled, and so treated as normal: {unlabeled_count:,} of {len(recordings):,} recordings."
        return [*format_metric_lines(metrics), note]
    hours = metrics["normal_hours"]
    alarms_per_week = 7 * 24 * alarm_count / hours if hours else None
    return [
        f"Alarms: {alarm_count:,} in {hours:,.1f} h ({format_number(alarms_per_week, 2)} a week); "
        f"{format_number(metrics['normal_in_alarm'], 2)}% of the time under an alarm. "
        "The data has no labels, so the alarms are not evaluated.",
        *_format_status_lines(metrics),
    ]


def build_alarm_table(rows: Sequence[Row], alarms: Sequence[Alarm]) -> list[list[str]]:
    """Return a header, and each alarm's start, end, diagnosis and strongest tag, given its row of the log."""
    columns = [column for column in ("start", "end", "diagnosis", "file") if column in rows[0]]
    table = [[*map(str.capitalize, columns), "Strongest tag"]]
    for row, alarm in zip(rows, alarms, strict=True):
        table.append([*(row[column] for column in columns), next(iter(format_deviations(alarm)), "")])
    return table
