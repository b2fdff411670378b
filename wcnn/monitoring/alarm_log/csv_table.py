"""Parsing, merging and formatting of the alarm log's CSV table, which users also edit in a spreadsheet."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import pandas as pd

from wcnn.data.parsing.csv_dialect import SEPARATORS, read_csv_rows, split_line
from wcnn.data.recording import format_names, normalize_name
from wcnn.errors import WcnnError
from wcnn.monitoring.alarm_log.alarm_events import ID_PREFIX, Alarm, format_id, is_dated

Row = dict[str, str]
Key = tuple[str, str]  # a row's file and id

COLUMNS = ("start", "end", "diagnosis", "confidence", "tags", "verdict", "id")
_REQUIRED_COLUMNS = {"start", "end", "diagnosis"}
_MUTABLE_COLUMNS = ("end", "diagnosis", "confidence", "tags")  # updated while an alarm is active
_NAME_COLUMNS = ("file", "diagnosis", "tags")  # They contain users' names, which must be escaped.
_DEFAULT_ENCODING = "utf-8-sig"  # With a byte order mark, a spreadsheet opens and saves the file as UTF-8.
# The encodings in which spreadsheets save: Unicode, and the Windows code pages.
_CODE_PAGES = (874, 932, 949, *range(1250, 1259))
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "gb18030", "big5hkscs", *(f"cp{page}" for page in _CODE_PAGES))

# A spreadsheet that expects another separator splits a cell at these characters.
_CELL_START = r"(^|[;\t\r\n])"
_FORMULA = re.compile(_CELL_START + r"(?=\s*[-=+@'＝＋－＠])")
_ESCAPE = re.compile(_CELL_START + "'")
# Text that a spreadsheet would reformat as a number or a date, such as 007, 1-2 and 3E5.
_NUMBER_LIKE = re.compile(r"(?!(?:0|[1-9]\d{0,10})$)\.?\d[-+\d\s.,:/%eE]*")


def escape_cell(name: str) -> str:
    """Insert apostrophes, so that a spreadsheet neither evaluates `name` as a formula nor converts it."""
    return "'" + name if _NUMBER_LIKE.fullmatch(name) else _FORMULA.sub(r"\1'", name)


def unescape_cell(cell: str) -> str:
    """Remove the apostrophes that `escape_cell` inserted."""
    return _ESCAPE.sub(r"\1", cell)


def format_deviations(alarm: Alarm) -> list[str]:
    """Return each of an alarm's tags with its value and the expected one, the strongest first."""
    return [
        f"{tag}: {deviation['value']:.15g} (expected {deviation['expected']:.15g})"
        for tag, deviation in alarm.deviations.items()
    ]


def format_alarm_row(alarm: Alarm, file: str | None = None) -> Row:
    """Return a confirmed alarm's unescaped cells by column. `file` is its recording, if there are several."""
    row = {
        "start": alarm.start,
        "end": alarm.last if alarm.ended else "",
        "diagnosis": alarm.diagnosis,
        "confidence": "" if alarm.confidence is None else f"{alarm.confidence:.3f}",
        "tags": ", ".join(format_deviations(alarm)),
    }
    if file is not None:
        row["file"] = file
    return row | {"verdict": "", "id": alarm.id}


@dataclass
class AlarmTable:
    """The cells and CSV dialect of an alarm log. Users' edits, row order and extra columns are preserved."""

    header: list[str] = field(default_factory=lambda: list(COLUMNS))
    rows: list[list[str]] = field(default_factory=list)
    separator: str = ","
    encoding: str = _DEFAULT_ENCODING

    def __post_init__(self) -> None:
        self._column_indices: dict[str, int] = {}
        for index, name in enumerate(self.header):
            self._column_indices.setdefault(normalize_name(name), index)

    @classmethod
    def from_bytes(cls, content: bytes) -> "AlarmTable":
        """Parse a file's `content`. Raises WcnnError if it is not an alarm log."""
        encoding = _detect_encoding(content)
        try:
            text = content.decode(encoding, "surrogateescape").lstrip("\r\n")
            first_line = re.split(r"[\r\n]", text, maxsplit=1)[0]
            separator = max(SEPARATORS, key=lambda sep: _count_required_columns(split_line(first_line, sep)))
            header, *rows = read_csv_rows(io.StringIO(text, newline=""), separator, skip_spaces=False) or [[]]
        except (UnicodeError, csv.Error):
            raise WcnnError("it is not an alarm log in CSV. Name a new file, or save it as UTF-8.") from None
        if not header:
            return cls()
        if _count_required_columns(header) < len(_REQUIRED_COLUMNS):
            names = format_names(header)
            raise WcnnError(f"it is not an alarm log: it has the columns {names}. Name a new file.")
        return cls(header, [cells for cells in rows if any(cells)], separator, encoding)

    def copy(self) -> "AlarmTable":
        """Return a deep copy."""
        return replace(self, header=list(self.header), rows=[list(cells) for cells in self.rows])

    def get_cell(self, cells: Sequence[str], column: str) -> str:
        """Return the cell of `column` in a row, or "" if the row or the table lacks it."""
        index = self._column_indices.get(column, len(cells))
        return cells[index].strip() if index < len(cells) else ""

    def _get_name(self, cells: Sequence[str], column: str) -> str:
        return unescape_cell(self.get_cell(cells, column))

    def get_key(self, cells: Sequence[str]) -> Key:
        """Return a row's file and id, which identify it even after users sort or reformat the table."""
        alarm_id = self.get_cell(cells, "id") or ID_PREFIX + self.get_cell(cells, "start")
        return self._get_name(cells, "file"), alarm_id

    def _get_row_key(self, row: Row) -> Key:
        """Return the key that `row` has once it is in this table."""
        return self._escape_unencodable(row.get("file", "")), row["id"]

    def get_signature(self, cells: Sequence[str]) -> str:
        """Return the cells of a row that a spreadsheet does not reformat, as one string."""
        diagnosis, tags = self.get_cell(cells, "diagnosis"), self.get_cell(cells, "tags")
        return json.dumps([*self.get_key(cells), diagnosis, tags])

    def has_conflict(self, row: Row) -> bool:
        """Return whether the table has a different alarm under the id of `row`."""
        return self.resolve_ids([row])[0]["id"] != row["id"]

    def resolve_ids(self, rows: Iterable[Row]) -> list[Row]:
        """Return `rows`, with the next free id for each whose id belongs to a different alarm here.

        Row numbers and elapsed times restart in each run, so without dates the strongest tag must agree too.
        """
        # The leading separator lets `in` match a whole tag name, as ", NAME: ".
        tags_by_key = {self.get_key(cells): ", " + self._get_name(cells, "tags") for cells in self.rows}
        resolved = []
        for row in rows:
            tag = ", " + self._escape_unencodable("".join(row["tags"].partition(": ")[:2]))
            occurrences = itertools.count(2)
            while not is_dated(row["start"]) and tag not in tags_by_key.get(self._get_row_key(row), tag):
                row = row | {"id": format_id(row["start"], next(occurrences))}
            resolved.append(row)
        return resolved

    def has_user_input(self, cells: Sequence[str]) -> bool:
        """Return whether a user added the row, or filled its `verdict` or a column of their own."""
        generated = {self._column_indices.get(column) for column in (*COLUMNS, "file") if column != "verdict"}
        has_annotation = any(cell.strip() for index, cell in enumerate(cells) if index not in generated)
        return has_annotation or not self.get_cell(cells, "id")

    def find_active_alarm(self) -> Alarm | None:
        """Return the active alarm as far as its row describes it, for a log whose journal is missing."""
        for cells in reversed(self.rows):
            file, alarm_id = self.get_key(cells)
            if file or self.get_cell(cells, "end"):
                continue
            start, _, occurrence = alarm_id.removeprefix(ID_PREFIX).partition("#")
            with suppress(ValueError):
                alarm = Alarm.from_start_time(pd.Timestamp(start) if is_dated(start) else float(start))
                alarm.occurrence = int(occurrence or 1)
                alarm.votes[self._get_name(cells, "diagnosis")] = 1
                return alarm
        return None

    def merge_rows(self, rows: Iterable[Row]) -> bool:
        """Add new alarms and update active ones, but not ended ones. Return whether a cell changed."""
        cells_by_key = {self.get_key(cells): cells for cells in self.rows}
        changed = False
        for row in rows:
            cells = cells_by_key.get(self._get_row_key(row))
            if cells is None:
                cells = cells_by_key[self._get_row_key(row)] = []
                self.rows.append(cells)
                changed |= self._set_cells(cells, row, columns=row.keys())
            elif not self.get_cell(cells, "end"):
                changed |= self._set_cells(cells, row, _MUTABLE_COLUMNS)
        return changed

    def _set_cells(self, cells: list[str], row: Row, columns: Iterable[str]) -> bool:
        """Copy `columns` from `row` into `cells`, and return whether that changed them."""
        for column in columns:
            if column not in self._column_indices:
                self._add_column(column)
        cells += [""] * (len(self.header) - len(cells))
        old_cells = list(cells)
        for column in columns:
            cell = row[column]
            if column in _NAME_COLUMNS:
                cell = escape_cell(self._escape_unencodable(cell))
            elif column == "confidence" and self.separator == ";":
                cell = cell.replace(".", ",")
            cells[self._column_indices[column]] = cell
        return cells != old_cells

    def _add_column(self, column: str) -> None:
        width = max(map(len, [self.header, *self.rows]))  # Users may fill cells beyond the header.
        self.header += [""] * (width - len(self.header)) + [column]
        self._column_indices[column] = width
        for cells in self.rows:
            cells += [""] * (len(self.header) - len(cells))

    def _escape_unencodable(self, name: str) -> str:
        """Return `name` with a backslash escape for each character that the table's code page lacks.

        A code page is only a guess, so converting the file to UTF-8 could corrupt users' cells.
        """
        encoding = "utf-8" if self.encoding == "ascii" else self.encoding
        return name.encode(encoding, "backslashreplace").decode(encoding)

    def to_bytes(self) -> bytes:
        """Return the table as CSV in its encoding. An ASCII file becomes UTF-8 once a name needs that."""
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self.separator).writerows([self.header, *self.rows])
        text = buffer.getvalue()
        needs_unicode = self.encoding == "ascii" and not text.isascii()
        return text.encode(_DEFAULT_ENCODING if needs_unicode else self.encoding, "surrogateescape")


def _detect_encoding(content: bytes) -> str:
    """Detect the encoding from the non-ASCII lines, the first of which may come after years of rows."""
    if content.isascii():
        return "ascii"
    import chardet

    sample = b"\n".join(line for line in content.split(b"\n") if not line.isascii())
    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"] or "cp1252"


def _count_required_columns(header: Iterable[str]) -> int:
    return len(_REQUIRED_COLUMNS.intersection(map(normalize_name, header)))
