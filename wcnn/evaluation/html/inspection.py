"""The page of `wcnn inspect --report`: each tag's trend, with the periods that training would exclude."""

from collections import defaultdict

import numpy as np

from wcnn.config import NORMAL
from wcnn.data.array_operations import find_true_spans
from wcnn.data.preprocessing.shutdown_rule import StopRule
from wcnn.data.quality.inspection import Inspection
from wcnn.evaluation.colors import get_exclusion_color
from wcnn.evaluation.html import chart_data
from wcnn.evaluation.html.chart_data import Json
from wcnn.evaluation.html.templates import render_page

# These bound the size of the page, however much data there is.
_MAX_POINTS = 1_500_000
_MAX_TRENDS = 5000
_MAX_LISTED_PERIODS = 2000


def _build_highlights(inspection: Inspection, recording_index: int) -> dict[str | None, list[Json]]:
    """Return a `defaultdict` of a recording's excluded row spans by tag. Those under None apply to all."""
    recording = inspection.recordings[recording_index]
    stop_rule = StopRule(inspection.settings.stopped, inspection.tags)
    is_stopped = stop_rule.find_stopped_rows(recording.select(inspection.tags))
    excluded: dict[tuple[str | None, str], list[list[int]]] = defaultdict(list)
    excluded[None, "labelled fault"] = find_true_spans(recording.labels != NORMAL).tolist()
    excluded[None, "declared stop"] = find_true_spans(is_stopped).tolist()
    for period in inspection.review.periods if inspection.review else []:
        if period.recording_index == recording_index:
            excluded[period.tag, period.kind].append([period.rows.start, period.rows.stop])
    highlights = defaultdict(list)
    for (tag, kind), spans in excluded.items():
        if spans:
            color = get_exclusion_color(kind)
            highlights[tag].append(chart_data.encode_spans(kind, color, np.array(sorted(spans))))
    return highlights


def _build_chart(inspection: Inspection, recording_index: int, point_fraction: float) -> Json:
    """Return a recording's chart, with about `point_fraction` of its rows. Highlighted tags come first."""
    recording = inspection.recordings[recording_index]
    highlights = _build_highlights(inspection, recording_index)
    trends = []
    for tag in sorted(inspection.tags, key=lambda tag: tag not in highlights):
        title = chart_data.format_tag_title(tag, recording.units.get(tag))
        values = recording.select([tag])[:, 0]
        panel = chart_data.encode_trend(title, values, int(point_fraction * len(recording)))
        trends.append(panel | {"highlights": highlights[tag]})
    axis = chart_data.encode_time_axis(recording)
    return {"name": recording.name, "axis": axis, "highlights": highlights[None], "trends": trends}


def render_inspection(inspection: Inspection) -> str:
    """Return the HTML. Recordings with excluded periods come first, and the last ones may be omitted."""
    review = inspection.review
    affected_indices = {period.recording_index for period in review.periods} if review else set()
    indices = sorted(range(len(inspection.recordings)), key=lambda index: index not in affected_indices)
    plotted_indices = indices[: max(_MAX_TRENDS // len(inspection.tags), 1)]
    value_count = len(inspection.tags) * sum(len(inspection.recordings[index]) for index in plotted_indices)
    charts = [_build_chart(inspection, index, _MAX_POINTS / value_count) for index in plotted_indices]
    periods = review.list_periods() if review else []
    return render_page(
        "inspection",
        messages=review.format_diagnostics() if review else ["No row is normal with the plant running."],
        periods=periods[:_MAX_LISTED_PERIODS],
        omitted_period_count=max(len(periods) - _MAX_LISTED_PERIODS, 0),
        omitted_file_count=len(indices) - len(charts),
        data={"charts": charts},
    )
