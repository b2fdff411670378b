"""`Comparison`: the metrics of several models over seeds, as tables of mean and standard deviation."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from wcnn import filesystem
from wcnn.errors import WcnnError
from wcnn.evaluation.comparison_columns import (
    DEFAULT_KEYS,
    SHARED_NOISE_KEY,
    Columns,
    Direction,
    flatten_metrics,
    resolve_columns,
)
from wcnn.monitoring.alarm_log.csv_table import escape_cell

TABLE_SUFFIXES = (".csv", ".md", ".tex")
MODEL_DIRECTORY_KEY = "model_directory"
TEXT_MARK = "* {}"
_MIN_MEAN_WITHOUT_DECIMALS = 1000
# The inline syntax of CommonMark and of GitHub's tables, strikethrough and math.
_MARKDOWN_SYNTAX = re.compile(r"[\\|*_~`<\[$]|&(?=#?\w+;)")
# LaTeX reads `[` or `*` at the start of a row as an argument of the preceding `\\` or rule.
_LATEX_AMBIGUOUS_ROW_START = re.compile(r"^(?=\s*[\[*])", re.MULTILINE)


def _select_digits(mean: float, digits: int) -> int:
    return 0 if abs(mean) >= _MIN_MEAN_WITHOUT_DECIMALS else digits


def _format_mean_and_std(values: pd.Series, digits: int) -> str:
    """Return `mean ± std` over seeds, and the number of seeds that have a value if some have none."""
    present = values.dropna()
    if present.empty:
        return "-"
    digits = _select_digits(present.mean(), digits)
    text = f"{present.mean():,.{digits}f}"
    if len(present) > 1:
        text += f" ± {present.std():,.{digits}f}"
    if len(present) < len(values):
        text += f" ({len(present)} of {len(values)} seeds)"
    return text


def _find_best(means: pd.Series, direction: Direction, digits: int) -> pd.Series:
    """Return a mask of the means that print as the best one does. It is all False with under two means."""
    if direction is None or means.count() < 2:
        return pd.Series(False, means.index)
    printed = means.map(lambda mean: round(mean, _select_digits(mean, digits)))
    return printed == printed.agg(direction)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(str(text).split()))


@dataclass(repr=False)
class Comparison:
    """The result of `wcnn.compare`.

    The methods take `columns`: a list of metrics' keys, such as `macro_f1` or `classes.leak.window_fdr`, or a
    mapping from each heading to a key or to a function of the metrics. The default is the main metrics or,
    after a custom trial, every number that it returned. If test rows share their noise with training rows,
    every table has an extra column with their percentage.

    The text, Markdown and LaTeX tables mark each column's best mean, and all that print the same. To give a
    function or a trial's own key a direction, map its heading to `(metric, "max")` or `(metric, "min")`.
    `(metric, None)` marks nothing.

    Attributes:
        runs: For each model, the metrics of each seed: those of `evaluate`, and `seed`, `weights` (the
            parameter count), `training_seconds`, `hard`, `model_directory` (for `wcnn.load`), `log_directory`
            (with the settings and versions), `test_data_digest` for data outside the test split and, if there
            is shared noise, `shared_noise_percent`.
        input_files: The files that were read, which `save` does not replace.
    """

    runs: dict[str, list[dict[str, Any]]]
    input_files: Sequence[Path] = ()

    def __repr__(self) -> str:
        return self.table(mark=TEXT_MARK).to_string(index_names=False)

    def _get_default_columns(self) -> Columns:
        first_run = next(iter(self.runs.values()))[0]
        if "classes" in first_run and "training_seconds" in first_run:
            return DEFAULT_KEYS
        keys = [key for key, value in first_run.items() if isinstance(value, int | float)]
        return {key: key for key in keys if key not in ("seed", SHARED_NOISE_KEY)}

    def _compute_columns(self, columns: Columns | None) -> tuple[pd.DataFrame, dict[str, Direction]]:
        """Return the result of `to_frame`, and each heading's direction."""
        runs = {(name, run["seed"]): run for name, model_runs in self.runs.items() for run in model_runs}
        flat_runs = list(map(flatten_metrics, runs.values()))
        keys = {key for run in flat_runs for key, value in run.items() if isinstance(value, Real | None)}
        resolved = resolve_columns(columns or self._get_default_columns(), keys)
        if any(SHARED_NOISE_KEY in run for run in runs.values()):
            resolved |= resolve_columns([SHARED_NOISE_KEY], keys)
        rows = [
            [metric(run) if callable(metric) else flat_run.get(metric) for metric, _ in resolved.values()]
            for run, flat_run in zip(runs.values(), flat_runs)
        ]
        index = pd.MultiIndex.from_tuples(runs, names=["Model", "Seed"])
        frame = pd.DataFrame(rows, index=index, columns=list(resolved), dtype=float)
        return frame, {heading: column.direction for heading, column in resolved.items()}

    def to_frame(self, columns: Columns | None = None) -> pd.DataFrame:
        """Return the metrics, with a row for each model and seed. One that a run lacks is NaN."""
        return self._compute_columns(columns)[0]

    def table(self, columns: Columns | None = None, digits: int = 2, mark: str = "{}") -> pd.DataFrame:
        """Return a row for each model, of strings such as `98.20 ± 0.03` (mean ± sample std).

        `mark` is the format string of each column's best cells, such as `"* {}"`.
        """
        frame, directions = self._compute_columns(columns)
        models = frame.groupby("Model", sort=False)
        is_best = models.mean().apply(lambda means: _find_best(means, directions[means.name], digits))
        cells = models.agg(_format_mean_and_std, digits)
        return cells.mask(is_best, cells.map(mark.format))

    def to_csv(self, columns: Columns | None = None) -> str:
        """Return CSV with a row for each model: each metric's mean, standard deviation and seed count."""
        statistics = self.to_frame(columns).groupby("Model", sort=False).agg(["mean", "std", "count"])
        statistics.columns = [f"{heading} ({statistic})" for heading, statistic in statistics.columns]
        statistics.index = statistics.index.map(escape_cell)
        return statistics.to_csv(lineterminator="\n")

    def to_markdown(self, columns: Columns | None = None, digits: int = 2) -> str:
        """Return `table` in Markdown, with the best cells in bold."""
        table = self.table(columns, digits, "**{}**").rename(_escape_markdown).reset_index()
        header = list(map(_escape_markdown, table.columns))
        rows = [header, ["---"] * len(header), *table.to_numpy().tolist()]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)

    def to_latex(self, columns: Columns | None = None, digits: int = 2) -> str:
        """Return `table` as a LaTeX tabular, with the best cells in bold. It needs the booktabs package."""
        table = self.table(columns, digits, r"\textbf{{{}}}").reset_index()
        style = table.style.hide().format(escape="latex", subset="Model").format_index(escape="latex", axis=1)
        latex = style.to_latex(hrules=True, column_format="l" + "r" * (table.shape[1] - 1))
        return _LATEX_AMBIGUOUS_ROW_START.sub("{}", latex).replace("±", r"$\pm$")

    def save(self, file: str | Path, columns: Columns | None = None) -> Path:
        """Write the table as CSV, Markdown or LaTeX, by the suffix .csv, .md or .tex, and return its path."""
        path = Path(file).expanduser()
        check_table_suffix(path)
        filesystem.check_outputs([path], self.input_files)
        formatters: dict[str, Callable[[Columns | None], str]]
        formatters = {".csv": self.to_csv, ".md": self.to_markdown, ".tex": self.to_latex}
        filesystem.write_atomically(path, formatters[path.suffix.lower()](columns))
        return path


def check_table_suffix(path: Path) -> None:
    """Raise WcnnError unless the suffix of `path` is one of `TABLE_SUFFIXES`."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise WcnnError(f"{path} has an unsupported suffix for a table. Use .csv, .md or .tex.")
