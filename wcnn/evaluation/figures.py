"""Matplotlib figures for TensorBoard and notebooks."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
from matplotlib import dates, font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wcnn.data.recording import Recording
from wcnn.evaluation.colors import BLUE, RED, get_fault_color, get_lane_color
from wcnn.evaluation.recording_result import RecordingResult
from wcnn.evaluation.tables import build_confusion_table

_LABEL_WIDTH = 30  # characters per line


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, which matplotlib would parse as mathtext."""
    return text.replace("$", r"\$")


def _format_label(name: str) -> str:
    """Return `name` escaped, and wrapped so that a long one does not squeeze the axes."""
    return escape_mathtext(textwrap.fill(name, _LABEL_WIDTH))


@cache
def _find_fallback_fonts(code_points: frozenset[int]) -> list[str]:
    """Register system fonts that cover `code_points`, and return their family names."""
    families = []
    # Matplotlib's font cache is built once, and lacks the fonts that were installed later.
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path)):
        with suppress(RuntimeError, NotImplementedError):  # a font that matplotlib cannot use
            font = font_manager.get_font(path)
            if not code_points.isdisjoint(font.get_charmap()):
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                code_points = code_points.difference(font.get_charmap())
        if not code_points:
            break
    return families


def select_fonts(texts: Iterable[str]) -> list[str]:
    """Return the default font family, then fallbacks for the characters that it lacks, such as Chinese."""
    default_font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    code_points = frozenset(ord(character) for text in texts for character in text if not character.isspace())
    missing = code_points.difference(default_font.get_charmap())
    return [*rcParams["font.family"], *(_find_fallback_fonts(missing) if missing else [])]


def configure_time_axis(axes: Axes, times: pd.Series) -> np.ndarray:
    """Set date ticks on `axes` if `times` are dates, and return the x coordinate of each time."""
    if not pd.api.types.is_datetime64_any_dtype(times):
        return times.to_numpy(dtype=float)
    locator = dates.AutoDateLocator(minticks=3, maxticks=8)
    # The formatter's offset text is the day of the last tick, which may be the day after the data.
    formatter = dates.ConciseDateFormatter(locator, show_offset=False)
    axes.xaxis.set(major_locator=locator, major_formatter=formatter)
    days = dict.fromkeys(f"{time:%Y-%m-%d}" for time in times.iloc[[0, -1]])
    axes.set_xlabel(" to ".join(days))
    return dates.date2num(times.dt.tz_localize(None).to_numpy())


def confusion_matrix(confusion: Mapping[str, Mapping[str, int]]) -> Figure:
    """Plot a confusion matrix with a row for each true class, in percent of that class's windows.

    Args:
        confusion: Counts by true class, then by predicted class, as in `report.confusion`.
    """
    table = build_confusion_table(confusion)
    percents = table.to_numpy()
    row_count, column_count = percents.shape
    names = [*table.index, *table.columns]
    max_line_count = max(_format_label(name).count("\n") + 1 for name in names)
    cell_inches = max(0.33, 0.18 * max_line_count)
    size = np.minimum(1.5 + cell_inches * np.array([column_count, row_count]), 16)

    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.imshow(percents, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    fonts = select_fonts(names)
    axes.set_xticks(range(column_count), list(map(_format_label, table.columns)), rotation=90, family=fonts)
    axes.set_yticks(range(row_count), list(map(_format_label, table.index)), family=fonts)
    label_inches = max(label.get_window_extent().width for label in axes.get_yticklabels()) / figure.dpi
    figure.set_size_inches(size + label_inches)
    axes.set(xlabel="window label", ylabel="true class")
    for row, column in np.argwhere(percents >= 0.5):
        percent = percents[row, column]
        color = "w" if percent > 55 else "k"
        axes.text(column, row, f"{percent:.0f}", ha="center", va="center", size=8, color=color)
    return figure


def scatter(points: np.ndarray, classes: np.ndarray, names: Sequence[str], title: str) -> Figure:
    """Plot points colored by class, with the normal class (index 0) in black.

    Args:
        points: Points x 2.
        classes: Each point's class index.
        names: The name of each class index.
        title: The figure's title.
    """
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    handles, labels = [], []
    for class_index in np.unique(classes):
        x, y = points[classes == class_index].T
        color = get_fault_color(class_index - 1) if class_index else "k"
        handles += axes.plot(x, y, "o", markersize=3.5, color=color)
        labels.append(_format_label(names[class_index]))
    font = {"size": 8, "family": select_fonts(labels)}
    figure.legend(handles, labels, loc="outside right center", prop=font)
    axes.set(title=title, xticks=[], yticks=[])
    return figure


def tsne(features: np.ndarray, classes: np.ndarray, names: Sequence[str], title: str) -> Figure:
    """Plot a t-SNE embedding of the features, which shows the class separation as in the WCNN paper.

    Args:
        features: An array of any shape for each window.
        classes: Each window's class index.
        names: The name of each class index.
        title: The figure's title.
    """
    from sklearn.manifold import TSNE

    embedding = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=400, random_state=0)
    return scatter(embedding.fit_transform(features.reshape(len(features), -1)), classes, names, title)


def monitoring_chart(scores: np.ndarray, onset: int | None, title: str) -> Figure:
    """Plot a control chart of the score and its threshold, as in the multi-scale paper.

    Args:
        scores: Each sample's distance divided by the threshold.
        onset: The index of the sample at which a fault begins, if one does.
        title: The figure's title.
    """
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(scores, color=BLUE, linewidth=0.7)
    axes.axhline(1, color=RED, linestyle="--", linewidth=1)
    if onset is not None:
        axes.axvline(onset, color="k", linestyle=":", linewidth=1)
    axes.set_title(escape_mathtext(title), family=select_fonts([title]))
    axes.set(xlabel="sample", ylabel="distance / threshold")
    return figure


def timeline(
    recording: Recording, readings: pd.DataFrame, classes: Sequence[str], score_threshold: float = 1.0
) -> Figure:
    """Plot labels, diagnoses and alarms as lanes, above the detector's score. Gaps in the data stay blank.

    Args:
        recording: The samples, with their labels if they have any.
        readings: A reading for each sample.
        classes: The model's classes, normal first. Their order determines their colors.
        score_threshold: The model's `monitor.score_threshold`, which is drawn as a line.
    """
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    lane_axes, score_axes = figure.subplots(2, sharex=True, height_ratios=[1.2, 1])
    x = configure_time_axis(score_axes, readings["time"])
    step = np.median(np.diff(x)) if len(x) > 1 else 1
    gap_rows = np.flatnonzero(recording.steps() > 1)

    lanes = RecordingResult(recording, readings).build_lanes()
    handles = {}
    for index, spans_by_name in enumerate(lanes.values()):
        for name, spans in spans_by_name.items():
            # Split each span at the gaps inside it.
            inner_gaps = gap_rows[spans.ravel().searchsorted(gap_rows, side="right") % 2 == 1]
            edges = np.sort(np.r_[spans.ravel(), inner_gaps, inner_gaps]).reshape(-1, 2)
            bars = [(x[start], x[stop - 1] - x[start] + step) for start, stop in edges if stop > start]
            color = get_lane_color(name, classes)
            handles[name] = lane_axes.broken_barh(bars, (-index - 0.4, 0.8), color=color, linewidth=0.3)
    lane_axes.set_yticks(-np.arange(len(lanes)), list(lanes))
    font = {"size": 8, "family": select_fonts(handles)}
    figure.legend(handles.values(), list(map(_format_label, handles)), loc="outside right upper", prop=font)

    scores = np.insert(readings["score"].to_numpy(), gap_rows, np.nan)
    score_axes.plot(np.insert(x, gap_rows, x[gap_rows]), scores, color=BLUE, linewidth=0.6)
    score_axes.axhline(score_threshold, color=RED, linestyle="--", linewidth=1)
    score_axes.set(ylabel="score", xlim=(x[0], x[-1] + step))
    return figure
