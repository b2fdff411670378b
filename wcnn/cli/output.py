"""Printing of results to standard output. Users' names are never parsed as Rich markup."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from wcnn.data.precision import round_for_display
from wcnn.evaluation.tables import build_class_table, format_metric_lines, format_number
from wcnn.summary import ClassifierMetrics, ExcludedPeriod, Metrics

_MAX_PRINTED_PERIODS = 10
_MAX_PRINTED_STEPS = 12
_UNWRAPPED_WIDTH = 10_000  # in characters


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print `rows`, the first of which is the header. None is a dash. Lines wrap only in a terminal."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, heading in enumerate(rows[0]):
        table.add_column(Text(str(heading)), justify="right" if index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    Console(width=None if Console().is_terminal else _UNWRAPPED_WIDTH).print(table)


def print_metrics(metrics: Metrics) -> None:
    """Print the summary lines and the table of per-class metrics."""
    print(*format_metric_lines(metrics), "", sep="\n")
    print_table(build_class_table(metrics))
    print()


def print_ensemble_metrics(metrics_by_name: Mapping[str, ClassifierMetrics]) -> None:
    """Print each ensemble classifier's mean fault diagnosis rate (FDR) and weight, if there are any."""
    if metrics_by_name:
        rows = [["Classifier, unsmoothed", "Mean FDR", "Weight %"]]
        for name, metrics in metrics_by_name.items():
            rows.append([name, format_number(metrics["fdr"]), format_number(100 * metrics["share"])])
        print_table(rows)
        print()


def _print_file_summary(file: Mapping[str, Any]) -> None:
    period = f", one every {file['period_seconds']:g} s" if file["period_seconds"] else ""
    time_range = f", from {file['start']} to {file['end']}" if file["start"] else ", no times"
    print(f"\n{file['name']}: {file['rows']:,} rows{period}{time_range}")
    print(f"  gaps: {file['gaps']:,} ({file['rows_absent']:,} rows absent or empty)")
    print("  labels:", ", ".join(f"{name} {row_count:,}" for name, row_count in file["labels"].items()))
    for note, count in file["notes"].items():
        print(f"  {note}: {count:,}")


def print_inspection(summary: Mapping[str, Any]) -> None:
    """Print the result of `wcnn.inspect`: a table of the tags, a summary per file, and the warnings."""
    rows = [["Tag", "Unit", "Min", "Max", "Missing %", "Frozen %", "Kind"]]
    for tag in summary["tags"]:
        percentages = [format_number(100 * tag[key]) for key in ("missing", "frozen")]
        extremes = [tag["min"], tag["max"]]
        if None not in extremes:
            extremes = [f"{value:.15g}" for value in map(round_for_display, extremes, extremes[::-1])]
        rows.append([tag["tag"], tag["unit"], *extremes, *percentages, tag["kind"]])
    print_table(rows)
    for file in summary["files"]:
        _print_file_summary(file)
    print_excluded_periods(summary["set_aside"])
    if summary["findings"]:
        print("", *summary["findings"], sep="\n")
    for warning in summary["warnings"]:
        print(f"\nWarning: {warning}")


def print_excluded_periods(periods: Sequence[ExcludedPeriod]) -> None:
    """Print the longest of the periods that are excluded from training, if there are any."""
    if not periods:
        return
    rows: list[list[object]] = [["Set aside", "Tag", "File", "From", "To", "Rows"]]
    for period in sorted(periods, key=lambda period: -period["rows"])[:_MAX_PRINTED_PERIODS]:
        tag = period["tag"] or "all"
        rows.append([period["kind"], tag, period["file"], period["start"], period["end"], period["rows"]])
    print()
    print_table(rows)
    if len(periods) > _MAX_PRINTED_PERIODS:
        print("These are the longest. `wcnn inspect --report FILE.html` shows them all.")


def print_smallest_steps(
    steps: Mapping[str, float | None], units: Mapping[str, str], stds: Mapping[str, float]
) -> None:
    """Print the smallest step that alarms, in plant units, for the least sensitive tags by `stds`."""
    ranked = sorted(steps, key=lambda tag: -(steps[tag] or math.inf) / stds[tag])
    rows = [["Tag", "Smallest step caught"]]
    for tag in ranked[:_MAX_PRINTED_STEPS]:
        rows.append([tag, "none" if steps[tag] is None else f"{steps[tag]:g} {units.get(tag, '')}".rstrip()])
    print()
    print_table(rows)
    if len(steps) > _MAX_PRINTED_STEPS:
        print(f"These are the least sensitive of {len(steps):,} tags. model.json has all, in smallest_steps.")


def _format_trial_cell(value: object) -> object:
    if not isinstance(value, float):
        return value
    if math.isnan(value):
        return None
    return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def print_trials(trials: Sequence[Mapping[str, Any]]) -> None:
    """Print a search's trials, which all have the same keys."""
    header = [key.removeprefix("model.") for key in trials[0]]
    print_table([header, *(list(map(_format_trial_cell, trial.values())) for trial in trials)])
