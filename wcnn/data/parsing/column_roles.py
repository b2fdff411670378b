"""Column roles: the columns that settings or default names select, and row counters, which are not tags.

A tag is a sensor channel. A wide table has a column per tag, and a long table a row per value.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.recording import format_names, normalize_name, require_tags
from wcnn.errors import WcnnError

TIME_NAMES = ("time", "timestamp", "datetime", "date time", "date_time", "date/time", "time stamp", "ts")
LONG_TAG_NAMES = ("tag", "tagname", "tag name", "tag_name", "name", "point", "item", "variable", "sensor")
LONG_VALUE_NAMES = ("value", "val", "reading", "ip_trend_value")
LONG_QUALITY_NAMES = ("quality", "status", "qual", "q")
LONG_UNIT_NAMES = ("unit", "units", "uom")
TIME_WORD = re.compile(
    r"(?<![a-z])((unix|date)?(time)?stamp|(unix|date)?time|date(num)?|epoch|unix|utc|tout)(?![a-z])"
)
_INDEX_NAME = re.compile(r"(row |sample |record )?(index|id|no|nr|number|#|row|sample|record|step|cycle)\.?")


def find_column(columns: Sequence[str], names: Sequence[str]) -> str | None:
    """Return the column that matches the earliest of `names`, ignoring case, or None."""
    by_key = {normalize_name(column): column for column in reversed(list(columns))}
    return next((by_key[normalize_name(name)] for name in names if normalize_name(name) in by_key), None)


def require_column(columns: Sequence[str], name: str, key: str) -> str:
    """Return the column `name`, or raise a WcnnError that names the setting `data.<key>`."""
    column = find_column(columns, [name])
    if column is None:
        raise WcnnError(f"it has no column {name} (only {format_names(columns)}). Correct data.{key}.")
    return column


def find_configured_column(columns: Sequence[str], key: str, settings: DataConfig) -> str | None:
    """Return the column that `data.<key>` names, if set. Only data for a trained model may lack it."""
    name = getattr(settings, key)
    if not name:
        return None
    return require_column(columns, name, key) if settings.tags is None else find_column(columns, [name])


def find_long_columns(columns: Sequence[str], settings: DataConfig) -> tuple[str | None, str | None]:
    """Return a long table's tag column and value column, by the settings or else by the default names."""
    tag = find_configured_column(columns, "tag_column", settings) or find_column(columns, LONG_TAG_NAMES)
    value = find_configured_column(columns, "value_column", settings)
    return tag, value or find_column(columns, LONG_VALUE_NAMES)


def list_unassigned_columns(columns: Sequence[str], settings: DataConfig) -> list[str]:
    """Return the `columns` that are not in `data.tags`, `data.label` or `data.ignore`."""
    assigned = set(map(normalize_name, (*(settings.tags or ()), *settings.label, *settings.ignore)))
    return [name for name in columns if normalize_name(name) not in assigned]


def list_text_columns(frame: pd.DataFrame) -> list[str]:
    """Return the names of the columns whose dtype is not numeric."""
    return [name for name, dtype in frame.dtypes.items() if not pd.api.types.is_numeric_dtype(dtype)]


def select_tags(names: list[str], settings: DataConfig) -> list[str]:
    """Return the `names` in `data.tags`, or else all but those in `data.ignore` and `data.label`."""
    if settings.tags is None:
        return list_unassigned_columns(names, settings)
    return [names[index] for index in require_tags(settings.tags, names, "it")]


def name_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with unnamed columns named. A repeated `Status` is prefixed with its left neighbor."""
    names = [name or f"Unnamed: {i}" for i, name in enumerate(frame.columns)]
    is_repeated = pd.Index(names).duplicated(keep=False)
    for i in np.flatnonzero(is_repeated[1:] > is_repeated[:-1]) + 1:
        if normalize_name(names[i]) in LONG_QUALITY_NAMES:
            names[i] = f"{names[i - 1]} {names[i]}"
    return frame.set_axis(names, axis=1)


def deduplicate_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `name_columns` of `frame` without duplicate columns, which must be equal."""
    frame = name_columns(frame)
    names = list(frame.columns)
    is_duplicate = frame.columns.duplicated()
    for i in np.flatnonzero(is_duplicate):
        if not frame.iloc[:, i].equals(frame.iloc[:, names.index(names[i])]):
            raise WcnnError(
                f"two columns are named {names[i]} and they differ. Set data.header_row to the row that "
                "names the columns, to several rows such as [1, 2], or to 0 to number the columns."
            )
    return frame.loc[:, ~is_duplicate] if is_duplicate.any() else frame


def has_even_steps(steps: np.ndarray, tolerance: float) -> bool:
    """Return whether over 90% of `steps` are within the fraction `tolerance` of a nonzero median."""
    median = np.median(steps)
    return bool(median and (np.abs(steps - median) <= tolerance * abs(median)).mean() > 0.9)


def is_counter(name: str, values: np.ndarray, is_leading: bool) -> bool:
    """Return whether a column only numbers the rows or repeats the time.

    An index saved by pandas does. Any other counter is nearly monotonic, and is named like an index or a
    time, or has integer values and even steps. Either of the last two suffices if `is_leading`, which means
    that the column is the first or precedes the time column.
    """
    key = normalize_name(name).replace("_", " ")
    is_named = bool(_INDEX_NAME.fullmatch(key) or TIME_WORD.search(key))
    is_saved_index = name.startswith("Unnamed: 0")
    if not (is_leading or is_named or is_saved_index) and (np.modf(values[:20])[0] > 0).any():
        return False  # A fast path: fractional values show that it is a sensor.
    finite = values[np.isfinite(values)]
    if len(finite) < 3:
        return False
    is_integer = not (finite % 1).any()
    if is_integer and (is_saved_index or (key == "index" and pd.Index(finite).is_unique)):
        return True
    steps = np.diff(finite)
    monotonic_fraction = max((steps > 0).mean(), (steps < 0).mean())
    if is_named or len(finite) < 20:
        return is_named and bool(monotonic_fraction > 0.9)
    if monotonic_fraction > 0.95:
        is_even = has_even_steps(steps, 0.25 if is_leading else 0.02)
        if (is_integer or is_even) if is_leading else (is_integer and is_even):
            return True
    # A counter that restarts a few times still has unit steps and a wide range.
    return bool((np.abs(steps) == 1).mean() > 0.95 and np.ptp(finite) > len(finite) / 4)
