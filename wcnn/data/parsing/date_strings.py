"""The parser of textual timestamps, for one cell or a column.

A timestamp is split into its clock time and its date, and dateparser reads month names. No library can take
the whole cell: pandas guesses no format for `13.10.26 23:40` or `10/13/2026 11:40:00 PM`, its `mixed` mode is
25 times slower and inverts `GMT+0100`, and dateparser needs 2 ms a cell. Neither reports an ambiguous order.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute

from wcnn.data.file_format import DateOrder
from wcnn.errors import WcnnError

DATE_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy")
EPOCH = datetime(1970, 1, 1)

# DATE and CLOCK only distinguish a timestamp from a name or a number. A match may still fail to parse.
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}"
_YEAR = r"(?:\d{4}|\d\d)(?:$|[\sT,:])"
DATE = re.compile(
    rf"\s*(?:\d\d?[-./]\d\d?[-./]{_YEAR}|\d{{4}}[-./年]\d\d?[-./月]\d|\d{{8}}[T ]\d\d|(?:[a-zA-Z]{{3,9}},? )?"
    rf"(?:\d\d?(?:st|nd|rd|th)?[-./ ]?{_MONTH}\.?,?[-./ ]?{_YEAR}|{_MONTH}\.? \d\d?\w{{0,2}},? \d{{4}})"
    r"|(?:[^\d:]{0,20}+\d{1,8}+){1,3}[^\d:]{0,12}[\sT_,]\d\d?:\d\d)"
)
CLOCK = re.compile(r"\s*\d{1,2}:\d\d")

# Substitutions after which the first colon follows the hour.
_NORMALIZATIONS = {
    re.compile(r"^(\d+\D\d+\D\d+)[ _T-](\d\d?)[.-](\d\d)[.-](\d\d)"): r"\1 \2:\3:\4",
    re.compile(r"^(\d+[-./]\d+[-./]\d+) (\d\d?)$"): r"\1 \2:00",
    re.compile(r"^([^:]*\d{4}):(\d\d?:\d\d)"): r"\1 \2",
}
_MINUTES = re.compile(r"([0-5]\d)(?::(\d\d)(?:[.,:](\d+))?)?(.*)")
_WHOLE_HOUR = re.compile(
    r"(?P<before>[^:]*)(?:\b|T|_)(?P<hour>\d\d?):00 ?(?i:(?P<meridiem>[ap])\.? ?m\b\.?)?"
    r" ?(?:(?P<utc>Z\b|UTC|GMT)|(?P<abbreviation>[A-Z]{1,3}T)\b)?"
    r" ?(?:(?P<sign>[-+])(?P<hours>[01]?\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?\b)?(?P<after>.*)",
    re.ASCII,
)
_ABBREVIATED_ZONES = (  # These define the abbreviations that `data.timezone` does not.
    "America/New_York America/Chicago America/Denver America/Los_Angeles America/Anchorage Europe/London "
    "Europe/Lisbon Europe/Berlin Europe/Athens Australia/Sydney Australia/Adelaide Pacific/Auckland"
)
_HAS_DATE = re.compile(r"\d\D+\d|\d{6}")
_NUMERIC_DATE = re.compile(r"\D*(\d{1,4})(\D{1,2})(\d\d?)\D{1,2}(\d{1,4})\D?")
_MONTH_NAME_DATE = re.compile(r"(?=.{,49}$)(?=\D*\d+\D+\d).*[^\d\s.,/:-]{3}")
_LANGUAGES = "en de fr es it pt nl sv da nb fi pl cs hu ro tr ru uk el id"
_MAX_MONTH_NAME_DATES = 40_000  # Over a century of days, which bounds the time spent in dateparser.


class TimestampFields(NamedTuple):
    """The fields of a timestamp, apart from its minutes and seconds.

    Attributes:
        date: The unparsed date. It is empty for a bare clock time.
        hour: The hour on a 24-hour clock, or None if there is no clock time.
        zone: The UTC offset, if there is one.
        suffix: The unrecognized text after a clock time that has no AM or PM.
    """

    date: str
    hour: int | None = None
    zone: timezone | None = None
    suffix: str = ""


def _split_minutes(text: str) -> tuple[int, str]:
    """Parse the `text` after the first colon. Return its microseconds, and the text with those zeroed."""
    match = _MINUTES.fullmatch(text)
    if match is None:
        return 0, text
    minute, second, fraction, rest = match.groups("0")
    return 60_000_000 * int(minute) + int(second + fraction[:6].ljust(6, "0")), f"00{rest}"


@cache
def _get_abbreviated_offsets(local_zone: tzinfo | None) -> dict[str | None, timedelta | None]:
    """Return the UTC offset of each abbreviation, such as EDT. Without a `local_zone`, times stay local."""
    zones = [*map(ZoneInfo, _ABBREVIATED_ZONES.split()), local_zone] if local_zone else []
    times = (datetime(2025, month, 1, tzinfo=zone) for zone in zones for month in (1, 7))
    return {time.tzname(): time.utcoffset() for time in times}


@lru_cache(maxsize=64)
def _split_whole_hour(head: str, tail: str, local_zone: tzinfo | None) -> TimestampFields:
    """Return the fields of the timestamp `head:tail`, whose minutes `_split_minutes` has zeroed."""
    text = f"{head}:{tail}"
    match = _WHOLE_HOUR.fullmatch(text)
    if match is None:
        return TimestampFields(text.strip(" ,:_-"))
    date, hour, meridiem, utc, abbreviation, sign, offset_hours, offset_minutes, suffix = match.groups("")
    if not _HAS_DATE.search(date):  # The date follows the clock time.
        date, suffix = date + suffix, ""
    zone = None
    if utc or sign:
        offset = timedelta(hours=int(offset_hours or 0), minutes=int(offset_minutes or 0))
        zone = timezone(-offset if sign == "-" else offset)
    elif (
        abbreviation and (named_offset := _get_abbreviated_offsets(local_zone).get(abbreviation)) is not None
    ):
        zone = timezone(named_offset)
    hours = int(hour) % 12 + 12 * (meridiem in "pP") if meridiem else int(hour)
    return TimestampFields(date.strip(" ,:_-"), hours, zone, "" if meridiem else suffix.strip())


def split_timestamp(text: str, local_zone: tzinfo | None = None) -> tuple[TimestampFields, int]:
    """Return the fields of one timestamp, and its microseconds past the hour."""
    for pattern, replacement in _NORMALIZATIONS.items():
        if pattern.match(text):
            text = pattern.sub(replacement, text)
    head, _, tail = text.partition(":")
    microseconds, tail = _split_minutes(tail)
    return _split_whole_hour(head, tail, local_zone), microseconds


def _split_timestamp_column(
    texts: pd.Series, local_zone: tzinfo | None
) -> tuple[list[TimestampFields], np.ndarray, np.ndarray]:
    """Apply `split_timestamp` to a column, parsing each distinct hour and each distinct minute once.

    Returns:
        The distinct fields, each row's index into them, and each row's microseconds past the hour.
    """
    for pattern, replacement in _NORMALIZATIONS.items():
        if texts.head(9).str.match(pattern.pattern).any():
            texts = texts.str.replace(pattern.pattern, replacement, regex=True)
    # The appended colon gives every cell a second half.
    halves = pyarrow.compute.split_pattern(pyarrow.array(texts.fillna("") + ":"), ":", max_splits=1)
    head_codes, heads = pd.factorize(pyarrow.compute.list_element(halves, 0).to_pandas())
    tail_codes, tails = pd.factorize(pyarrow.compute.list_element(halves, 1).to_pandas())
    microseconds, zeroed_tails = zip(*(_split_minutes(tail[:-1]) for tail in tails.tolist()))
    zeroed_codes, distinct_tails = pd.factorize(np.array(zeroed_tails, dtype=object))
    tail_count = len(zeroed_tails)
    codes, pairs = pd.factorize(head_codes * tail_count + zeroed_codes[tail_codes])
    words = {word for tail in distinct_tails for word in re.findall("[A-Z]{3,4}", tail)}
    if local_zone is None and len(words) > 1 and len(words & set(_get_abbreviated_offsets(UTC))) > 1:
        local_zone = UTC  # Local times would skip or repeat an hour where the abbreviation changes.
    distinct_halves = zip(heads[pairs // tail_count].tolist(), distinct_tails[pairs % tail_count])
    fields = [_split_whole_hour(head, tail, local_zone) for head, tail in distinct_halves]
    return fields, codes, np.array(microseconds)[tail_codes]


def _parse_numeric_date(match: re.Match[str], order: DateOrder) -> datetime | None:
    """Return the date of a `_NUMERIC_DATE` match in `order`, or None if it is invalid."""
    numbers = match.group(1, 3, 4)
    year, month, day = (numbers[order.index(field)] for field in "ymd")
    if len(year) == 2:
        year = ("20" if year < "69" else "19") + year  # the pivot of strptime's %y
    with suppress(ValueError):
        return datetime(int(year), int(month), int(day)) if len(year) == 4 else None
    return None


@cache
def _create_date_parser(is_year_first: bool) -> Any:
    from dateparser.date import DateDataParser  # The import is slow, and only month names need it.

    order = "YMD" if is_year_first else "DMY"
    settings = {"STRICT_PARSING": True, "PARSERS": ["absolute-time"], "DATE_ORDER": order}
    return DateDataParser(languages=_LANGUAGES.split(), try_previous_locales=False, settings=settings)


@lru_cache(maxsize=64)
def parse_date(text: str, order: DateOrder | None) -> datetime | None:
    """Return the naive date in `text`, or None. `order` applies unless the year comes first in 4 digits."""
    match = _NUMERIC_DATE.fullmatch(text)
    if match and (date := _parse_numeric_date(match, "ymd" if len(match[1]) == 4 else order or "dmy")):
        return date
    with suppress(ValueError, OverflowError):
        if text[:8].isdecimal() and len(text) >= 8:
            date = datetime.fromisoformat(text)
            return date.replace(tzinfo=None) - (date.utcoffset() or timedelta())
        if days := re.fullmatch(r"(\d{1,5}) days?", text):
            return EPOCH + timedelta(days=int(days[1]))
        if _MONTH_NAME_DATE.match(text):
            date = _create_date_parser(order == "ymd" or text[:4].isdecimal()).get_date_data(text).date_obj
            return date and date.replace(tzinfo=None)
    return None


def _match_ambiguous_dates(dates: Iterable[str]) -> list[re.Match[str]]:
    """Return the matches of the `dates` that are three numbers and do not start with a four-digit year."""
    return [match for date in dates if (match := _NUMERIC_DATE.fullmatch(date)) and len(match[1]) <= 2]


def _is_daily(matches: Sequence[re.Match[str]], order: DateOrder) -> bool:
    """Return whether all dates are valid in `order`, with a median step of one day."""
    days = sorted(date.toordinal() for match in matches if (date := _parse_numeric_date(match, order)))
    return len(days) == len(matches) > 1 and median(b - a for a, b in pairwise(days)) == 1


def infer_date_order(dates: Iterable[str]) -> DateOrder | None:
    """Return the order that distinct `dates` imply, as 13/04/2026 does, or None if both or neither fit."""
    matches = _match_ambiguous_dates(dates)
    valid = ([order for order in DATE_ORDERS if _parse_numeric_date(match, order)] for match in matches)
    implied = {orders[0] for orders in valid if len(orders) == 1}
    if implied or not matches:
        return implied.pop() if len(implied) == 1 else None
    if all(match[2] == "." for match in matches):
        return "dmy"
    return next((order for order in DATE_ORDERS if _is_daily(matches, order)), None)


def resolve_date_order(dates: Sequence[str], known: DateOrder | None) -> DateOrder | None:
    """Return the order that distinct `dates` imply, else the `known` one. None if no date depends on it.

    Raises:
        WcnnError: If a date depends on the order, and neither `dates` nor `known` determines it.
    """
    matches = _match_ambiguous_dates(dates)
    if _is_daily(matches, "ymd"):
        raise WcnnError(f"the date {matches[0][0]} seems to have the year first. Set data.date_order to ymd.")
    order = infer_date_order(dates)
    ambiguous = [match[0] for match in matches if int(match[1]) != int(match[3])]
    if order or not ambiguous:
        return order
    if known is None:
        raise WcnnError(
            f"the date {ambiguous[0]} may have the day or the month first. Set data.date_order to dmy or mdy."
        )
    return known


def _check_meridiem(fields: Sequence[TimestampFields]) -> None:
    """Raise WcnnError for a 12-hour clock whose two markers are not AM and PM."""
    clocks = [entry for entry in fields if entry.hour is not None]
    markers = list(dict.fromkeys(clock.suffix for clock in clocks))
    if len(markers) == 2 and all(markers) and all(clock.hour in range(1, 13) for clock in clocks):
        raise WcnnError(
            f"its times end in {markers[0]!r} and {markers[1]!r}, which may mean AM and PM. Replace "
            "those with AM and PM, or set data.time to none, to use the row order."
        )


def _parse_distinct_dates(dates: list[str], order: DateOrder | None) -> pd.DatetimeIndex:
    """Return `parse_date` of each date. A sample is tried first, since dateparser fails slowly on prose."""
    is_parsable = any(parse_date(date, order) for date in dates[:: len(dates) // 20 + 1])
    if len(dates) > _MAX_MONTH_NAME_DATES and _MONTH_NAME_DATE.match(dates[0]):
        is_parsable = False
    return pd.DatetimeIndex([parse_date(date, order) if is_parsable else None for date in dates])


def parse_timestamp_column(
    texts: pd.Series, order: DateOrder | None, known: DateOrder | None, local_zone: tzinfo | None
) -> tuple[pd.DatetimeIndex, DateOrder | None]:
    """Parse a column of timestamps. A column of bare clock times starts on 1970-01-01.

    `texts` have no outer spaces. An `order` of None is inferred, with `known` for dates that fit both.
    A zone abbreviation is an offset if `local_zone` is set, or if it changes.
    Return the times (in UTC if any has an offset, and NaT where unparsable) and the date order used.
    """
    for dtype in (pyarrow.timestamp("us"), pyarrow.timestamp("us", "UTC")):
        with suppress(pyarrow.ArrowInvalid):  # Arrow parses a column of plain ISO 8601 ten times as fast.
            pyarrow.array(texts.head(9)).cast(dtype)  # It would try every row before it failed.
            return pd.DatetimeIndex(pyarrow.array(texts).cast(dtype).to_pandas()), order
    fields, codes, microseconds = _split_timestamp_column(texts, local_zone)
    _check_meridiem(fields)
    clocks = np.array([entry.hour or 0 for entry in fields], "m8[h]")[codes] + microseconds.astype("m8[us]")
    has_clock = np.array([entry.hour is not None for entry in fields])
    if has_clock.any() and not any(entry.date for entry in fields if entry.hour is not None):
        steps = pd.Series(clocks).where(has_clock[codes]).ffill().diff()
        # A backward step of over 12 hours crosses midnight.
        days = EPOCH + pd.to_timedelta((steps < pd.Timedelta(hours=-12)).cumsum().to_numpy(), "D")
        days = days.where(has_clock[codes])
    else:
        date_codes, dates = pd.factorize(np.array([entry.date for entry in fields], dtype=object))
        order = order or resolve_date_order(dates.tolist(), known)
        days = _parse_distinct_dates(dates.tolist(), order)[date_codes[codes]]
    times = days.as_unit("us") + clocks
    if not any(entry.zone for entry in fields):
        return times, order
    offsets = np.array([entry.zone.utcoffset(None) if entry.zone else 0 for entry in fields], "m8[us]")
    return (times - offsets[codes]).tz_localize("UTC"), order
