"""`Explanation`, the result of `Model.explain`, and its plot."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wcnn.evaluation.colors import BLUE, GREEN, RED
from wcnn.evaluation.figures import configure_time_axis, escape_mathtext, select_fonts

_TOP_TAG_COUNT = 3  # The tags that `repr` lists, and whose values the plot shows.
_MIN_LABELED_ATTRIBUTION = 0.02  # A heatmap cell with a smaller magnitude shows no number.


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The attributions of one window's prediction, in units of probability. A positive one supports `label`.

    Attributes:
        label: The class that is explained.
        probability: Its calibrated probability on the window.
        baseline_probability: Its mean probability on the baselines, which are normal windows.
        values: The attributions as bands x times x tags, in the order of `bands`, of `times` and of the
            model's tags. They sum to `probability - baseline_probability - residual`.
        window: The window's values in plant units, times x tags, with imputed values for failed sensors.
        normal: Each tag's `mean` and `std` in the baselines.
    """

    label: str
    probability: float
    baseline_probability: float
    values: np.ndarray
    window: pd.DataFrame
    normal: pd.DataFrame

    def __repr__(self) -> str:
        top_tags = ", ".join(f"{tag} {value:+.2f}" for tag, value in self.tags.head(_TOP_TAG_COUNT).items())
        return f"Explanation({self._format_title()}: {top_tags})"

    @property
    def residual(self) -> float:
        """The integration error: the change in probability that the attributions do not account for."""
        return self.probability - self.baseline_probability - float(self.values.sum())

    @property
    def tags(self) -> pd.Series:
        """Each tag's attribution, the largest first."""
        totals = pd.Series(self.values.sum(axis=(0, 1)), self.window.columns.rename("tag"), name="part")
        return totals.sort_values(ascending=False, kind="stable")

    @property
    def times(self) -> pd.Series:
        """Each row's attribution, the oldest first."""
        return pd.Series(self.values.sum(axis=(0, 2)), self.window.index, name="part")

    @property
    def bands(self) -> pd.Series:
        """Each wavelet band's attribution, the lowest frequency first: at level 3, `A3`, `D3`, `D2`, `D1`."""
        level = len(self.values) - 1
        names = [f"A{level}", *(f"D{depth}" for depth in range(level, 0, -1))]
        return pd.Series(self.values.sum(axis=(1, 2)), pd.Index(names, name="band"), name="part")

    def table(self) -> pd.DataFrame:
        """Return every attribution in long format, with the columns `band`, `time`, `tag` and `part`."""
        axes = [self.bands.index, self.window.index, self.window.columns]
        index = pd.MultiIndex.from_product(axes, names=["band", "time", "tag"])
        return pd.Series(self.values.ravel(), index, name="part").reset_index()

    def plot(self, tags: int = 8) -> Figure:
        """Plot the largest attributions by tag, band and time, and the values of the first three tags.

        Args:
            tags: The number of tags to show.

        Returns:
            A matplotlib figure. Positive attributions are red, and negative ones blue.
        """
        top_tags = self.tags.abs().nlargest(max(tags, 1)).index
        tag_totals = self.tags[self.tags.index.isin(top_tags)]
        with rc_context({"font.family": select_fonts([self.label, *tag_totals.index])}):
            return self._build_figure(tag_totals)

    def _build_figure(self, tag_totals: pd.Series) -> Figure:
        attributions = self.values[..., self.window.columns.get_indexer(tag_totals.index)]
        trend_tags = list(tag_totals.index[:_TOP_TAG_COUNT])

        heights = [1 + 0.3 * len(tag_totals), *[0.8] * len(trend_tags)]
        figure = Figure(figsize=(11, 1.4 + sum(heights)), layout="constrained")
        grid = figure.add_gridspec(len(heights), 3, height_ratios=heights, width_ratios=[2, 1.8, 5])
        tag_axes = figure.add_subplot(grid[0, 0])
        band_axes = figure.add_subplot(grid[0, 1], sharey=tag_axes)
        time_axes = figure.add_subplot(grid[0, 2], sharey=tag_axes)
        _plot_tag_totals(tag_axes, tag_totals)
        _plot_bands(band_axes, attributions.sum(axis=1).T, list(self.bands.index))
        x = configure_time_axis(time_axes, self.window.index.to_series())
        _plot_heatmap(time_axes, x, attributions.sum(axis=0).T)
        figure.colorbar(time_axes.collections[0], ax=time_axes, pad=0.01)
        time_axes.set(title="By time", xlabel="")  # The figure's title has the date.
        for row, tag in enumerate(trend_tags, 1):
            axes = figure.add_subplot(grid[row, 2], sharex=time_axes)
            _plot_trend(axes, x, self.window[tag], self.normal[tag])
            axes.tick_params(labelbottom=row == len(trend_tags))
        title = f"{self._format_title()}, from {self.baseline_probability:.2f} on normal windows"
        figure.suptitle(escape_mathtext(title))
        return figure

    def _format_title(self) -> str:
        return f"{self.label} at {self.window.index[-1]}, probability {self.probability:.2f}"


def _plot_tag_totals(axes: Axes, totals: pd.Series) -> None:
    y = np.arange(len(totals))
    axes.barh(y, totals, color=[RED if total > 0 else BLUE for total in totals])
    axes.axvline(0, color="k", linewidth=0.6)
    axes.set_yticks(y, [escape_mathtext(tag) for tag in totals.index])
    axes.set(title="By tag", xlabel="attribution (probability)", ylim=(len(totals) - 0.5, -0.5))


def _plot_heatmap(axes: Axes, x: np.ndarray, attributions: np.ndarray) -> None:
    """Plot `attributions`, which are tags x `len(x)`, on a color scale that is symmetric around 0."""
    vmax = max(np.abs(attributions).max(), 1e-3)  # The floor keeps negligible attributions pale.
    axes.pcolormesh(x, np.arange(len(attributions)), attributions, cmap="RdBu_r", vmin=-vmax, vmax=vmax)
    axes.tick_params(labelleft=False, left=False)


def _plot_bands(axes: Axes, attributions: np.ndarray, band_names: list[str]) -> None:
    _plot_heatmap(axes, np.arange(len(band_names)), attributions)
    for (row, column), value in np.ndenumerate(attributions):
        if abs(value) >= _MIN_LABELED_ATTRIBUTION:
            color = "w" if abs(value) > 0.6 * np.abs(attributions).max() else "k"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", size=8, color=color)
    axes.set_xticks(range(len(band_names)), band_names)
    axes.set(title="By band", xlabel="low to high frequency")


def _plot_trend(axes: Axes, x: np.ndarray, values: pd.Series, normal: pd.Series) -> None:
    """Plot a tag's values over a band of its normal mean ± 2 std."""
    axes.axhspan(normal["mean"] - 2 * normal["std"], normal["mean"] + 2 * normal["std"], color=GREEN)
    axes.plot(x, values, color=BLUE, linewidth=1)
    axes.set_title(escape_mathtext(str(values.name)), loc="left", size=9, pad=2)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.tick_params(labelsize=8)
