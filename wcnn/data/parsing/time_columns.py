"""Detection of a table's timestamp columns, and joining of a timestamp that spans several columns."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.parsing import column_roles, numeric_timestamps
from wcnn.data.parsing.column_roles import TIME_NAMES, TIME_WORD, find_column, require_column
from wcnn.data.parsing.date_strings import CLOCK, DATE
from wcnn.data.parsing.labels import normalize_cells
from wcnn.data.parsing.numbers import parse_number, parse_number_column
from wcnn.data.parsing.numeric_timestamps import ELAPSED_NAME, SECONDS_PER_DAY
from wcnn.data.recording import normalize_name
from wcnn.errors import WcnnError

_MIDNIGHT = re.compile(r"[ T]00:00(:00)?$")  # A spreadsheet's date column carries this clock time.
_LOCAL_DATE = re.compile(r"\s*\d\d?\W*[^\W\d]{3,}\W*\d{2,4}\s*$|\s*\d{1,4} \d\d? \d{1,4}\s*$")
_CLOCK_AFTER_MIDNIGHT = re.compile(r"[^:]*(?<!\d)(?!00?:00(:00)?$)\d\d?:")
_DATE_OR_DIGITS = re.compile(rf"(19|20)\d\d(0\d|1[012])[0-3]\d$|{DATE.pattern}")
# Searched in this order, since MM and mm differ only in their position.
_CALENDAR_FIELDS = {
    "year": "year|yr|yy|yyyy",
    "month": "month|mo|mm",
    "day": "day|dy|dd",
    "hour": "hour|hr|hh",
    "minute": "minute|min|mn|mm",
    "second": "second|sec|ss",
}


def _matches_majority(column: pd.Series, pattern: re.Pattern[str]) -> bool:
    """Return whether most of the first non-empty cells of `column` match `pattern`."""
    cells = column.head(100).dropna().head(9)
    return 2 * sum(bool(pattern.match(str(cell))) for cell in cells) > len(cells)


def has_dates_or_clocks(column: pd.Series) -> bool:
    """Return whether the first cells of `column` are dates or clock times."""
    return _matches_majority(column, DATE) or _matches_majority(column, CLOCK)


def has_timestamps(column: pd.Series) -> bool:
    """Return whether the first cells of `column` are dates with a clock time."""
    return _matches_majority(column, DATE) and _matches_majority(column, _CLOCK_AFTER_MIDNIGHT)


def _has_numeric_dates(frame: pd.DataFrame, name: str, first_cell: object) -> bool:
    """Return whether a column has numeric dates, such as Unix time, and a time's name or even steps."""
    is_named = TIME_WORD.search(normalize_name(name))
    is_first = name == frame.columns[0]
    if not (is_named or is_first or name == "t" or parse_number(first_cell) > 1e9):  # Unix time since 2001
        return False
    numbers, _ = parse_number_column(frame[name].head(200).dropna().astype("str"), ".")
    kind = numeric_timestamps.find_numeric_time(numbers, name)
    if kind in (None, "elapsed") or (kind == "excel_days" and not is_first):
        return False
    steps = np.diff(np.unique(numbers))
    signs = np.sign(np.diff(numbers))
    # A noisy integer tag has evenly spaced values too, but revisits them and changes direction.
    is_noise = np.count_nonzero(signs) > len(steps) and not abs(signs.sum()) > 0.6 * np.abs(signs).sum()
    is_even = len(steps) >= 9 and column_roles.has_even_steps(steps, 0.25) and not is_noise
    years = pd.DatetimeIndex(numeric_timestamps.parse_numeric_times(numbers, name, kind)).year
    return bool((is_named or is_even) and 1990 <= np.median(years.fillna(0)) <= 2100)


def find_time_columns(frame: pd.DataFrame, settings: DataConfig) -> list[str]:
    """Return no column, the time column, or a date column and a clock column."""
    if settings.time == "none":
        return []
    if isinstance(settings.time, list):
        return [require_column(frame.columns, name, "time") for name in settings.time]
    texts = column_roles.list_text_columns(frame)
    dates = [name for name in texts if _matches_majority(frame[name], DATE)]
    clocks = [name for name in texts if _matches_majority(frame[name], CLOCK)]
    bare_dates = [name for name in dates if not _matches_majority(frame[name], _CLOCK_AFTER_MIDNIGHT)]
    if settings.time:
        column = require_column(frame.columns, settings.time, "time")
        pair = bare_dates[:1] + clocks[:1]
        return pair if len(pair) == 2 and column in pair else [column]
    named = find_column(frame.columns, TIME_NAMES)
    named_dates = [name for name in frame.columns if normalize_name(name) == "date" and name not in clocks]
    if clocks and not dates:
        bare_dates = named_dates + [name for name in texts if _matches_majority(frame[name], _LOCAL_DATE)]
    if bare_dates and clocks and named in (None, bare_dates[0], clocks[0]):
        return [bare_dates[0], clocks[0]]
    # A text column named time beside bare dates is their clock, in any notation.
    if bare_dates and named and (named in bare_dates[1:] or (named in texts and named not in dates)):
        return [bare_dates[0], named]
    if named is not None and (named in dates or not dates):
        return [named]
    # A constant date, such as that of the export, ranks last.
    dates.sort(key=lambda name: len(frame) > 1 and frame[name].head(200).astype("str").nunique() <= 1)
    elapsed = [name for name in frame.columns if ELAPSED_NAME.fullmatch(name)]
    if candidates := dates + clocks + named_dates + elapsed:
        return candidates[:1]
    unassigned = column_roles.list_unassigned_columns(frame.columns, settings)
    first_row = dict(zip(frame.columns, frame.iloc[0])) if len(frame) else {}
    numeric = (name for name in unassigned if _has_numeric_dates(frame, name, first_row.get(name)))
    return list(islice(numeric, 1))


def find_time_keys(sample: Mapping[Any, Any], settings: DataConfig) -> list[Any]:
    """Return `find_time_columns` of one sample, as its keys. A sample without `data.time` has none."""
    keys = {str(key).strip(): key for key in sample}
    frame = pd.DataFrame([[sample[key] for key in keys.values()]], columns=list(keys))
    try:
        return [keys[name] for name in find_time_columns(frame, settings)] if keys else []
    except WcnnError:
        return []


def get_time_cell(sample: Mapping[Any, Any], keys: Sequence[Any]) -> Any:
    """Return the cell of a sample's one time key, or its date and its clock time joined."""
    if len(keys) == 1:
        return sample[keys[0]]
    return f"{_MIDNIGHT.sub('', str(sample[keys[0]]).strip())} {sample[keys[1]]}"


def _join_date_and_clock(dates: pd.Series, clocks: pd.Series) -> pd.Series:
    return dates.astype("str").str.replace(_MIDNIGHT.pattern, "", regex=True) + " " + clocks.astype("str")


def _join_calendar_fields(frame: pd.DataFrame, names: list[str]) -> tuple[list[str], pd.Series] | None:
    """Return the year, month, day and further columns among `names`, and their times."""
    field_by_column: dict[str, str] = {}
    for field, name_pattern in _CALENDAR_FIELDS.items():
        matches = (name for name in names if re.fullmatch(f"#?({name_pattern})", normalize_name(name)))
        if (column := next((name for name in matches if name not in field_by_column), None)) is None:
            break
        field_by_column[column] = field
    if len(field_by_column) < 3:
        return None
    fields = frame[list(field_by_column)].rename(columns=field_by_column)
    fields = fields.apply(pd.to_numeric, errors="coerce")
    fields["year"] += 2000 * (fields["year"] < 100)
    return list(field_by_column), pd.to_datetime(fields.where(fields.abs() < 1e4), errors="coerce")


def _format_numeric_clock(numbers: pd.Series) -> pd.Series | None:
    """Return fractions of a day, hours, HHMM or HHMMSS as `HH:MM:SS`, or None for other numbers."""
    is_integer = not (numbers % 1).any()
    if not numbers.min() >= 0 or numbers.max() > 240_000 or not (is_integer or numbers.max() < 1):
        return None
    if not is_integer:
        return pd.to_datetime((numbers * SECONDS_PER_DAY).round(), unit="s").dt.strftime("%H:%M:%S")
    scale = 10_000 if numbers.max() <= 24 else 100 if numbers.max() <= 2400 else 1  # to HHMMSS
    digits = (numbers * scale).astype("Int64").astype("str").str.zfill(6)
    if not digits.dropna().str.fullmatch(r"\d\d[0-5]\d[0-5]\d").all():
        return None
    return digits.str.replace(r"(..)(..)(..)", r"\1:\2:\3", regex=True)


def _has_dates_without_clock(column: pd.Series) -> bool:
    cells = normalize_cells(column.head(9).dropna())
    return bool(len(cells)) and all(map(_DATE_OR_DIGITS.match, cells)) and not has_timestamps(column)


def _join_numeric_clock(frame: pd.DataFrame, names: list[str]) -> tuple[list[str], pd.Series] | None:
    """Return a date column and a numeric clock column among `names`, and their joined cells.

    The clock column has a clock's name, or else follows the dates and cycles through the day.
    """
    bare_dates = (name for name in names[:3] if _has_dates_without_clock(frame[name]))
    date = find_column(names, ["date"]) or next(bare_dates, None)
    if date is None or has_timestamps(frame[date]):
        return None
    dates = frame[date]
    named = find_column(names, ["time", "hour", "hh"])
    clock = named or next(iter(names[names.index(date) + 1 :]), None)
    if clock is None or (not named and 4 * dates.nunique() > len(frame)) or ":" in str(frame[clock].iloc[0]):
        return None
    parts = frame[clock].astype("str").str.extract(r"^\s*(?P<digits>[\d.e-]+)(?P<zone> ?(?:UTC|Z))?\s*$")
    clocks = _format_numeric_clock(pd.to_numeric(parts["digits"], errors="coerce"))
    if clocks is None or clocks.count() < 0.9 * frame[clock].count():
        return None
    rising_fraction = (clocks > clocks.shift()).mean()
    if not named and (0.1 < rising_fraction < 0.9 or clocks.str[:2].nunique() < 12):
        return None
    if pd.api.types.is_any_real_numeric_dtype(dates) and dates.max() < 1e5 and frame[clock].max() < 1:
        return [date, clock], dates + frame[clock]  # Excel's day numbers
    date_texts = pd.Series(normalize_cells(dates), index=dates.index)
    return [date, clock], _join_date_and_clock(date_texts, clocks + parts["zone"].fillna(""))


def extract_time_cells(frame: pd.DataFrame, settings: DataConfig) -> tuple[list[str], pd.Series] | None:
    """Return a table's time columns and one cell per row for `parse_times`, or None if it has no time.

    Beyond `find_time_columns`, this finds layouts that one row cannot show: dates beside a numeric clock,
    and a column for each calendar field.
    """
    unassigned = [] if settings.time else column_roles.list_unassigned_columns(frame.columns, settings)
    if joined := _join_numeric_clock(frame, unassigned):
        return joined
    joined = _join_calendar_fields(frame, unassigned)
    if joined and not find_time_columns(frame.drop(columns=joined[0]), settings):
        return joined
    names = find_time_columns(frame, settings)
    if len(names) > 1:
        return names, _join_date_and_clock(frame[names[0]], frame[names[1]])
    return (names, frame[names[0]]) if names else None
