"""Parses a feed's CSV lines as samples, using earlier lines only."""

from collections.abc import Sequence
from typing import Any

from wcnn.config import DataConfig
from wcnn.data.parsing.csv_dialect import SEPARATORS, has_row_names, is_number_or_time, split_line
from wcnn.data.recording import find_tags, require_tags
from wcnn.data.size_limits import MAX_LINE_BYTES
from wcnn.data.streaming.long_reader import find_long_keys
from wcnn.data.streaming.wide_reader import infer_schema


class CsvParser:
    """Parses CSV lines under the latest header. A header is recognized by the model's tags that it names."""

    def __init__(self, tags: Sequence[str], settings: DataConfig) -> None:
        self.header: list[str] = []  # empty until a header has arrived
        self._tags = tags
        self._settings = settings
        self._separator = settings.separator or ","
        self._separators = (settings.separator or "") + SEPARATORS + " "
        self._is_long = False
        self._has_data = False
        self._has_matching_row = False  # whether a line has had as many cells as the header
        self._is_timed: bool | None = None  # None until a row shows whether a column is the timestamp
        self._pending_empty_rows = 0  # the empty rows before that

    def parse(self, line: str) -> list[dict[str, Any]]:
        """Return the samples of `line`: none for a header or a title. Raise ValueError if it is malformed."""
        if not line.strip(self._separators):
            return self._parse_empty_row(line)
        cells = split_line(line, self._separator)
        if not self.header or not any(map(is_number_or_time, cells[:3])):
            if self._update_header(line):
                return []
            if not self.header and self._settings.header_row == 0:
                cells = self._assign_default_header(line)
            if not (self._has_data or (self.header and any(map(is_number_or_time, cells)))):
                return []  # a title or the units
        self._has_data = True
        sample = self._create_sample(cells)
        if self._is_timed is not None:
            return [sample]
        self._is_timed = bool(infer_schema(sample, self._tags, self._settings).time_keys)
        empty_row_count = 0 if self._is_timed else self._pending_empty_rows
        self._pending_empty_rows = 0
        return [{} for _ in range(empty_row_count)] + [sample]

    def _count_tags(self, names: Sequence[str]) -> int:
        return sum(index >= 0 for index in find_tags(self._tags, names))

    def _update_header(self, line: str) -> bool:
        """Make `line` the header if it is one, and return whether it is."""
        splits = {char: [cell.strip() for cell in split_line(line, char)] for char in self._separators}
        if self._is_long or not self.header:
            for separator, names in splits.items():
                if separator in self._separators[:-1] and find_long_keys(names, self._tags, self._settings):
                    self.header, self._separator = names, separator
                    self._is_long = self._is_timed = True
                    return True
        counts = {separator: self._count_tags(names) for separator, names in splits.items()}
        if counts[" "] < len(self._tags) and self._settings.separator != " ":  # A title may mention a tag.
            del counts[" "]
        separator = max(counts, key=counts.__getitem__)
        if self._is_long or not counts[separator]:
            return False
        names = splits[separator]
        if not self._has_data:  # Later, a tag that a new header lacks is a missing value.
            require_tags(self._tags, names, "The header")
        if names != self.header:
            schema = infer_schema(dict.fromkeys(names, ""), self._tags, self._settings)
            self._is_timed = None if schema.unknown_keys and not schema.time_keys else bool(schema.time_keys)
            self._has_matching_row = False
        self.header, self._separator = names, separator
        return True

    def _assign_default_header(self, line: str) -> list[str]:
        """Return the cells of a first sample without a header, and name its columns as in a file."""
        for separator in self._separators:
            cells = split_line(line, separator)
            names = [f"column_{number}" for number in range(1, len(cells) + 1)]
            is_sample = 2 * sum(map(is_number_or_time, cells)) > len(cells)
            if is_sample and self._count_tags(names) == len(self._tags):
                self.header, self._separator = names, separator
                return cells
        return []

    def _parse_empty_row(self, line: str) -> list[dict[str, Any]]:
        """Return an empty sample in an untimed feed, where only its row marks a missing sample."""
        if not self.header or self._separator not in line.strip(" ") or self._is_timed:
            return []
        if self._is_timed is None:
            self._pending_empty_rows = min(self._pending_empty_rows + 1, MAX_LINE_BYTES)
            return []
        return [{}]

    def _create_sample(self, cells: list[str]) -> dict[str, Any]:
        width = len(self.header)
        if len(cells) == width:
            self._has_matching_row = True
        elif not self._has_matching_row and has_row_names(self.header, [cells], self._separator):
            cells = cells[1:]
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(f"it has {len(cells)} cells and the header {width}")
        return dict(zip(self.header, cells))
