"""The HTML evaluation report: the table of alarms, a timeline for each recording, and the metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from wcnn.data.recording import Recording
from wcnn.evaluation import colors, tables
from wcnn.evaluation.html import chart_data
from wcnn.evaluation.html.chart_data import Json
from wcnn.evaluation.html.templates import render_page
from wcnn.evaluation.recording_result import RecordingResult
from wcnn.monitoring.alarm_log.csv_table import format_alarm_row
from wcnn.monitoring.model import Model
from wcnn.summary import Metrics

# These bound the size of the page, however much data there is.
_MAX_SCORE_POINTS = 1_100_000  # two years of minutes
_MAX_TREND_POINTS = 500_000
_MAX_DETAIL_POINTS = 500_000  # for full resolution around each alarm's start and end
_MAX_DETAIL_WINDOWS = 6  # the radius of that, in window lengths

_MIN_SCORE = 0.01  # The axis is logarithmic.


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.3g} s"


def _iterate_alarm_rows(results: Sequence[RecordingResult]) -> Iterator[dict[str, Any]]:
    """Yield the alarm log's rows, each with its duration, its true labels and its location in the charts."""
    for index, result in enumerate(results):
        recording = result.recording
        for alarm, (start, stop) in zip(result.alarms, result.alarm_spans.tolist()):
            seconds = alarm.last_seconds - alarm.start_seconds + (recording.period or 1)
            labels = pd.unique(recording.labels[start:stop]) if recording.labelled else []
            location = {"recording": index, "start": start, "stop": stop, "tags": list(alarm.deviations)}
            yield format_alarm_row(alarm, recording.name) | {
                "alarm": alarm,
                "seconds": seconds,
                "duration": f"{stop - start:,} rows" if recording.time is None else _format_duration(seconds),
                "labels": ", ".join(labels),
                "location": location,
            }


def _encode_lanes(model: Model, result: RecordingResult) -> Iterator[Json]:
    for title, spans_by_name in result.build_lanes().items():
        highlights = [
            chart_data.encode_spans(name, colors.get_lane_color(name, model.classes), spans)
            for name, spans in spans_by_name.items()
        ]
        yield {"title": title, "highlights": highlights}


def _encode_scores(scores: np.ndarray, threshold: float, point_count: int) -> Json:
    """Encode the scores, rounded up to a 9-bit mantissa. Full precision would double the page's size."""
    mantissas, exponents = np.frexp(np.maximum(scores, _MIN_SCORE))
    rounded = np.ldexp(np.ceil(mantissas * 2**9) / 2**9, exponents)
    title = f"score (above {threshold:g} is not normal)"
    return chart_data.encode_trend(title, rounded, point_count) | {"threshold": threshold}


def _encode_tag(model: Model, result: RecordingResult, tag: str, point_count: int, radius: int) -> Json:
    """Encode a tag's trend and normal range, keeping every row within `radius` of its alarms' edges."""
    recording = result.recording
    edges = result.alarm_spans[[tag in alarm.deviations for alarm in result.alarms]]
    detail_rows = np.clip(edges.reshape(-1, 1) + np.arange(-radius, radius), 0, len(recording) - 1).ravel()
    title = chart_data.format_tag_title(tag, recording.units.get(tag) or model.units.get(tag))
    panel = chart_data.encode_trend(title, recording.select([tag])[:, 0], point_count, detail_rows)
    index = model.tags.index(tag)
    normal_range = [float(model.ranges.normal_low[index]), float(model.ranges.normal_high[index])]
    return panel | {"tag": tag, "normalRange": normal_range if np.isfinite(normal_range).all() else None}


def _iterate_charts(model: Model, results: Sequence[RecordingResult]) -> Iterator[Json]:
    """Yield each recording's chart: its lanes, its score, and the trends of the tags in its alarms."""
    tag_counts = [Counter(tag for alarm in result.alarms for tag in alarm.deviations) for result in results]
    row_counts = np.array([len(result.recording) for result in results])
    score_fraction = _MAX_SCORE_POINTS / row_counts.sum()
    trend_fraction = _MAX_TREND_POINTS / max(row_counts @ [len(counts) for counts in tag_counts], 1)
    edge_count = 2 * sum(counts.total() for counts in tag_counts)
    radius = min(_MAX_DETAIL_WINDOWS * model.window, _MAX_DETAIL_POINTS // max(2 * edge_count, 1))
    for result, counts, row_count in zip(results, tag_counts, row_counts):
        point_count = int(trend_fraction * row_count)
        tags = [tag for tag, _ in counts.most_common()]
        yield {
            "axis": chart_data.encode_time_axis(result.recording),
            "lanes": list(_encode_lanes(model, result)),
            "score": _encode_scores(
                result.readings["score"].to_numpy(),
                model.config.monitor.score_threshold,
                int(score_fraction * row_count),
            ),
            "trends": [_encode_tag(model, result, tag, point_count, radius) for tag in tags],
        }


def _format_date_range(recordings: Sequence[Recording]) -> str:
    """Return the first and last time of the recordings, or "" unless they all have dates."""
    times = [recording.time for recording in recordings if isinstance(recording.time, pd.DatetimeIndex)]
    if len(times) < len(recordings):
        return ""
    first = min(time[0].tz_localize(None) for time in times)
    last = max(time[-1].tz_localize(None) for time in times)
    return f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M}"


def render_report(model: Model, results: Sequence[RecordingResult], metrics: Metrics, title: str) -> str:
    """Return the report's HTML. An empty `title` is replaced by the date range."""
    recordings = [result.recording for result in results]
    alarm_rows = list(_iterate_alarm_rows(results))
    date_range = _format_date_range(recordings)
    return render_page(
        "report",
        title=title or date_range,
        date_range=date_range,
        model=model,
        recordings=recordings,
        is_labeled=any(recording.labelled for recording in recordings),
        alarms=alarm_rows,
        summary_lines=tables.format_report_summary(metrics, recordings, len(alarm_rows)),
        table=tables.build_class_table(metrics),
        has_diagnoses=tables.has_diagnoses(metrics),
        confusion=tables.build_confusion_table(metrics["confusion"]),
        data={
            "charts": list(_iterate_charts(model, results)),
            "alarms": [row["location"] for row in alarm_rows],
            "marginRows": model.window,
        },
    )
