"""Parses a feed's values in arrival order, inferring the decimal mark from earlier samples only."""

import logging
import math
from collections.abc import Iterable, Sequence
from itertools import filterfalse, repeat
from typing import Any

import numpy as np

from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.parsing import numbers
from wcnn.data.parsing.numbers import DECIMAL_ROWS, parse_number, parse_numbers
from wcnn.data.parsing.tag_values import get_state_numbers, wrap_angles
from wcnn.data.recording import find_tags, normalize_name
from wcnn.errors import WcnnError

log = logging.getLogger(__name__)


class NumberParser:
    """Parses one feed's values. As in a file, the first `DECIMAL_ROWS` rows fix the decimal mark.

    `stored_format` resolves a comma that the samples leave ambiguous.
    """

    def __init__(self, tags: Sequence[str], settings: DataConfig, stored_format: Format) -> None:
        self._centers = dict(zip(find_tags(list(settings.angles), tags), settings.angles.values()))
        self._states = {is_analog: get_state_numbers(settings, is_analog) for is_analog in (False, True)}
        self._analog_columns: set[int] = set()
        self._plain_columns: set[int] = set()  # analog, and without state words or angles
        self._decimal = settings.decimal
        self._sentinels = settings.sentinels
        self._stored_decimal = stored_format.decimal
        self._vote = numbers.DecimalMarkVote()
        self._voting_row_count = 0
        self._has_warned = False

    def parse(self, rows: Sequence[Sequence[Any]], first_columns: Iterable[int] = repeat(0)) -> np.ndarray:
        """Return the next `rows` as an array, with NaN for text and infinity for out-of-range values.

        `first_columns` has, for each row, the index of its first cell's tag.
        """
        parsed = [self._parse_row(row) for row in rows]
        values = numbers.mark_out_of_range(np.array(parsed, dtype=float), self._sentinels)
        for row, (cells, first) in enumerate(zip(rows, first_columns)):
            for column in filterfalse(self._plain_columns.__contains__, range(first, first + len(cells))):
                index = column - first
                values[row, index] = self._convert_value(column, cells[index], values.item(row, index))
        return values

    def _convert_value(self, column: int, cell: Any, value: float) -> float:
        """Return the number of a state word, or a wrapped angle, and record whether the tag is analog."""
        if math.isnan(value) and isinstance(cell, str):
            value = self._states[column in self._analog_columns].get(normalize_name(cell), math.nan)
        elif math.isfinite(value) and value not in (0, 1):
            self._analog_columns.add(column)
            if column not in self._centers and not self._states[True]:
                self._plain_columns.add(column)
        return wrap_angles(value, self._centers[column]) if column in self._centers else value

    def _parse_row(self, cells: Sequence[Any]) -> Sequence[float]:
        """Return one row's numbers. Until the decimal mark is fixed, use the one with the most votes."""
        if self._decimal:
            return parse_numbers(cells, self._decimal)
        if set(map(type, cells)) == {float}:
            return cells
        texts = [cell for cell in cells if isinstance(cell, str) and ("." in cell or "," in cell)]
        if not texts:
            return parse_numbers(cells, ".")
        self._vote.add_cells(texts)
        self._voting_row_count += 1
        try:
            mark = self._vote.get_mark(self._stored_decimal)
        except WcnnError as error:
            if not self._has_warned:
                log.warning("Cells with a comma are read as NaN until the decimal mark is known: %s", error)
                self._has_warned = True
            return parse_numbers([None if "," in str(cell) else cell for cell in cells], ".")
        if self._voting_row_count >= DECIMAL_ROWS:
            has_point = any("." in text and not math.isnan(parse_number(text)) for text in texts)
            self._decimal = mark or ("." if has_point else None)
        return parse_numbers(cells, mark or ".")
