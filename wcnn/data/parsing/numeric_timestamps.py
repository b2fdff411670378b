"""The parser of numeric timestamps: elapsed time, day numbers, Unix time and compact dates."""

import math
import re
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from wcnn.data.file_format import NumericTime
from wcnn.errors import WcnnError

SECONDS_PER_DAY = 86400
_UNIT_SECONDS: dict[NumericTime, float] = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": SECONDS_PER_DAY}
_UNIT_NAMES: dict[NumericTime, str] = {
    "ms": "ms|msec|milliseconds",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "d": "d|days?",
}
# A column of elapsed time may give its unit: "Time (min)", "time_h".
ELAPSED_NAME = re.compile(
    rf"(?:elapsed[ _])?time[ _/]*[(\[]?(?:{'|'.join(_UNIT_NAMES.values())})[)\]]?", re.IGNORECASE
)


class _EpochScale(NamedTuple):
    """A unit of time since a fixed date, and the range of values that give a plausible date.

    `value_at_1970` is the number that stands for 1970-01-01.
    """

    low: float
    high: float
    unit_seconds: float
    value_at_1970: int = 0


_EPOCH_SCALES: dict[NumericTime, _EpochScale] = {
    "excel_days": _EpochScale(2.5e4, 7e4, SECONDS_PER_DAY, 25_569),
    "matlab_days": _EpochScale(7.19e5, 7.64e5, SECONDS_PER_DAY, 719_529),
    "epoch_s": _EpochScale(1e8, 1e10, 1),
    "epoch_ms": _EpochScale(1e11, 1e13, 1e-3),
    "epoch_us": _EpochScale(1e14, 1e16, 1e-6),
    "epoch_ns": _EpochScale(1e17, 5e18, 1e-9),
}
_COMPACT_FORMATS: dict[NumericTime, str] = {
    "yyyymmdd": "%Y%m%d",
    "yyyymmddhh": "%Y%m%d%H",
    "yyyymmddhhmm": "%Y%m%d%H%M",
    "yyyymmddhhmmss": "%Y%m%d%H%M%S",
}
DAY_NUMBERS: tuple[NumericTime, ...] = ("excel_days", "matlab_days")
_RECENT_DAYS = range(7_305, 29_220)  # 1990 to 2050, in days since 1970
_MIN_ELAPSED_STEP = 0.02  # As seconds, a finer step would be over 50 samples a second.


@lru_cache(maxsize=16)
def find_time_unit(name: str) -> NumericTime | None:
    """Return the unit of elapsed time with which a column's `name` ends, as in `Zeit [min]`, or None."""
    patterns = ((unit, rf"(?i)(?:^|[\W_]|time)(?:{names})\W*$") for unit, names in _UNIT_NAMES.items())
    return next((unit for unit, pattern in patterns if re.search(pattern, name)), None)


def _get_unit_seconds(name: str, kind: NumericTime | None) -> float:
    """Return the seconds in one unit of the elapsed-time column `name`."""
    return _UNIT_SECONDS[kind if kind in _UNIT_SECONDS else find_time_unit(name) or "s"]


def _parse_compact_dates(numbers: np.ndarray, kind: NumericTime) -> pd.DatetimeIndex:
    texts = [f"{number:.0f}" for number in numbers]
    return pd.to_datetime(texts, format=_COMPACT_FORMATS[kind], errors="coerce")


def _are_day_numbers(numbers: np.ndarray, name: str, kind: NumericTime, known: NumericTime | None) -> bool:
    """Return whether `numbers` in the range of the day numbers `kind` are those, and not elapsed time."""
    if re.search(r"(?i)date|datum|^days?$", name):
        return True
    span = np.ptp(numbers)
    # Elapsed time names its unit, or starts low, or has a larger range.
    if find_time_unit(name) or numbers.min() <= _EPOCH_SCALES[kind].low or span >= len(numbers) / 2:
        return False
    if known == kind:
        return True
    if known == "elapsed" or known in _UNIT_SECONDS:
        step_count = len(np.unique(numbers)) - 1
        return bool(known == "elapsed" and span < step_count * _MIN_ELAPSED_STEP)
    return bool((numbers % 1).any())


def check_elapsed_seconds(numbers: np.ndarray, name: str) -> None:
    """Raise WcnnError if `numbers` that seem to be seconds fit daily samples under day numbers as well."""
    distinct = np.unique(numbers[np.isfinite(numbers)])
    if find_time_unit(name) or len(distinct) < 2 or not 0.5 <= np.median(np.diff(distinct)) <= 1:
        return
    for kind in DAY_NUMBERS:
        if all(int(end) - _EPOCH_SCALES[kind].value_at_1970 in _RECENT_DAYS for end in distinct[[0, -1]]):
            raise WcnnError(
                f"the time {distinct[0]:.10g} in column {name} may count days or seconds. "
                f"Set data.time_unit to {kind} or s."
            )


def find_numeric_time(numbers: np.ndarray, name: str, known: NumericTime | None = None) -> NumericTime | None:
    """Return the kind of numeric time in the column `name`, by magnitude, or None if no number is finite.

    `numbers` may be a feed's first values. The `known` kind of earlier data decides where two kinds fit.
    """
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers):
        return None
    median = np.median(numbers)
    digits = f"{median:.0f}"
    for kind in _COMPACT_FORMATS:
        if len(digits) == len(kind) and digits.startswith(("19", "20")) and known not in _EPOCH_SCALES:
            valid_count = _parse_compact_dates(numbers, kind).notna().sum()
            if valid_count > 0.9 * len(numbers):
                return kind
    for kind, scale in _EPOCH_SCALES.items():
        is_in_range = scale.low < median < scale.high
        if is_in_range and (kind not in DAY_NUMBERS or _are_day_numbers(numbers, name, kind, known)):
            return kind
    return known if known in _UNIT_SECONDS and not find_time_unit(name) else "elapsed"


def _to_epoch_units(numbers: Any, kind: NumericTime) -> tuple[Any, Literal["s", "ms"]]:
    """Return one or more `numbers` as whole units since 1970 (NaN if implausible), and that unit."""
    scale = _EPOCH_SCALES[kind]
    plausible = np.where((numbers > scale.low) & (numbers < scale.high), numbers, np.nan)
    seconds = (plausible - scale.value_at_1970) * scale.unit_seconds
    # A spreadsheet exports too few decimals for milliseconds.
    return (np.rint(seconds), "s") if kind == "excel_days" else (np.rint(seconds * 1e3), "ms")


def parse_numeric_times(numbers: np.ndarray, name: str, kind: NumericTime | None) -> pd.Index:
    """Return the `numbers` of the column `name` as dates, or as seconds if `kind` is elapsed time."""
    numbers = np.where(np.isfinite(numbers), numbers, np.nan)
    if kind in _COMPACT_FORMATS:
        return _parse_compact_dates(numbers, kind)
    if kind in _EPOCH_SCALES:
        counts, unit = _to_epoch_units(numbers, kind)
        return pd.to_datetime(counts, unit=unit)
    return pd.Index(numbers * _get_unit_seconds(name, kind))


def parse_numeric_time(number: float, name: str, kind: NumericTime) -> datetime | float | None:
    """Return `parse_numeric_times` of one number without building an index, or None if it is invalid."""
    if kind == "elapsed" or kind in _UNIT_SECONDS:
        return number * _get_unit_seconds(name, kind)
    if kind in _COMPACT_FORMATS:
        (time,) = _parse_compact_dates(np.array([number]), kind)
        return None if pd.isna(time) else time.to_pydatetime()
    count, unit = _to_epoch_units(number, kind)
    return None if math.isnan(count) else np.datetime64(int(count), unit).item()
