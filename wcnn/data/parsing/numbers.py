"""The parser of numbers: decimal commas, digit grouping, historian text and sentinels."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from wcnn.data.file_format import DecimalMark
from wcnn.errors import WcnnError

MAX_MAGNITUDE = 1e20  # No instrument reads this; historians write such values for "bad".
DECIMAL_ROWS = 50  # The decimal mark is inferred from this many rows.

_GROUPED = {
    ".": re.compile(r"[-+]?\d{1,3}(\d?(,\d\d)*|([,' \xa0\u202f’]\d{3})*)[,' \xa0\u202f’]\d{3}(\.\d*)?"),
    ",": re.compile(r"[-+]?\d{1,3}([.' \xa0\u202f’]\d{3})+(,\d*)?"),
}
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # The mark may also group thousands.
_DECIMAL = re.compile(r"[-+]?[\d.,' \xa0\u202f’]*?([.,])\d+([eE][-+]?\d+)?")
_ASCII_SIGNS = str.maketrans("−–－＋．", "---+.")
_NEGATIVE = re.compile(r"\((\d[^()]*)\)|(\d[^-]*)-")  # accounting and SAP notation
_BOOLEANS = {"true": "1", "false": "0"}


def _normalize_number(text: str) -> str:
    """Return `text` without Excel's leading apostrophe or a unit suffix, and with a leading ASCII sign."""
    text = text.strip().lstrip("'")
    text = text if text.isascii() else text.translate(_ASCII_SIGNS)
    text = text.removesuffix("%").removesuffix("°C").removesuffix("°F").rstrip()
    if text[1:2] == " " and text[0] in "+-":  # Some loggers pad between the sign and the digits.
        text = text[0] + text[1:].lstrip()
    negative = _NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def parse_number(cell: Any, decimal: str = ".") -> float:
    """Return the value of `cell` under the `decimal` mark, or NaN if it is not a number."""
    if isinstance(cell, str):
        if decimal == "." or "." not in cell:  # Beside a decimal comma, a point may group thousands.
            try:
                return float(cell.replace(decimal, "."))
            except ValueError:
                pass
        cell = _normalize_number(cell)
        if _GROUPED[decimal].fullmatch(cell):
            cell = re.sub(rf"[^-+\d{decimal}]", "", cell)
        cell = _BOOLEANS.get(cell.lower(), cell).replace(decimal, ".")
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def parse_numbers(cells: Sequence[Any], decimal: str) -> list[float]:
    """Return `parse_number` of each cell, with a fast path for cells that are all plain numbers."""
    try:
        if decimal == ".":
            return list(map(float, cells))
        if "." not in "".join(cells):
            return [float(cell.replace(",", ".")) for cell in cells]
    except (TypeError, ValueError, OverflowError):
        pass
    return [parse_number(cell, decimal) for cell in cells]


def parse_number_column(column: pd.Series, decimal: str) -> tuple[np.ndarray, int]:
    """Return `parse_number` of each cell, and the count of non-empty cells that are not numbers."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=float, na_value=np.nan), 0
    if pd.api.types.is_timedelta64_dtype(column):
        return column.dt.total_seconds().to_numpy(), 0
    codes, cells = pd.factorize(column)
    values = np.append(parse_numbers(cells.to_numpy(object).tolist(), decimal), np.nan)[codes]  # Empty is -1.
    return values, int((np.isnan(values) & (codes >= 0)).sum())


class DecimalMarkVote:
    """Infers the decimal mark by majority, from the cells that allow only one."""

    def __init__(self, cells: Iterable[object] = ()) -> None:
        self._votes = Counter[str]()
        self._ambiguous_comma: str | None = None
        self.add_cells(cells)

    def add_cells(self, cells: Iterable[object]) -> None:
        """Count the votes of the text `cells`."""
        for text in (_normalize_number(cell) for cell in cells if isinstance(cell, str)):
            if match := _DECIMAL.fullmatch(text):
                if not _AMBIGUOUS.fullmatch(text):
                    self._votes[match[1]] += text.count(match[1]) == 1
                elif match[1] == ",":
                    self._ambiguous_comma = text

    def get_mark(self, known: DecimalMark | None) -> DecimalMark | None:
        """Return the mark with the most votes, or None if no cell depends on it.

        Without votes, the `known` mark of earlier data decides `1,250`, and WcnnError is raised if that is
        None. It does not decide `87.123`, which is far likelier a decimal where no decimal comma occurs.
        """
        if self._votes.total():
            return "," if self._votes[","] > self._votes["."] else "."
        if self._ambiguous_comma and known is None:
            raise WcnnError(
                f"the comma in {self._ambiguous_comma} may be a decimal mark or group thousands. "
                "Set data.decimal to , or ."
            )
        return known if self._ambiguous_comma else None


def mark_out_of_range(values: np.ndarray, sentinels: Sequence[float]) -> np.ndarray:
    """Return a float64 copy, with infinity for `sentinels` and for magnitudes from `MAX_MAGNITUDE`."""
    magnitudes = np.abs(values)
    if not np.count_nonzero(magnitudes >= min([MAX_MAGNITUDE, *map(abs, sentinels)])):
        return values.astype(float)
    is_out_of_range = magnitudes >= MAX_MAGNITUDE
    for sentinel in sentinels:
        is_out_of_range |= values == sentinel
    return np.where(is_out_of_range, np.inf, values).astype(float, copy=False)
