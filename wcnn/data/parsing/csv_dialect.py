"""Detection of a CSV file's encoding and separator, and splitting of its lines. Feeds use it too."""

import csv
import math
import re
import threading
from collections.abc import Iterable, Sequence
from statistics import mode

from wcnn.data import size_limits
from wcnn.data.parsing.date_strings import CLOCK, DATE
from wcnn.data.parsing.numbers import parse_number

SEPARATORS = "\t;|,"  # A comma comes last: it may be a decimal mark.
MAX_HEADER_LINES = 200  # The header is searched for in this many lines.
_SNIFF_LINES = 20
_SNIFF_CHARS = 1000  # of each line
_SNIFF_CELLS = 9  # of each line
_DECIMAL_COMMA_NUMBER = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")

# The encodings that a few non-ASCII characters can distinguish, each with its name in a stored `Format`.
_CODECS = {
    "utf-8": "utf-8-sig",
    "utf-8-sig": "utf-8-sig",
    "utf-16": "utf_16",
    "cp1252": "cp1252",
    "gb18030": "gb18030",
}

_FIELD_LIMIT_LOCK = threading.Lock()


def find_encoding(text: bytes) -> str | None:
    """Return the codec name for lines that are not plain ASCII, or None for binary data."""
    import chardet  # Plain ASCII never needs it, and the monitor must start fast.

    detected = chardet.detect(text, include_encodings=_CODECS, compat_names=False)
    return _CODECS.get(detected["encoding"] or "")


def is_time(cell: str) -> bool:
    """Return whether `cell` has the form of a date or a clock time."""
    return bool(DATE.match(cell) or CLOCK.match(cell))


def is_number_or_time(cell: str) -> bool:
    """Return whether `cell` is a number or a time, and so neither a column name nor a unit."""
    return any(not math.isnan(parse_number(cell, decimal)) for decimal in ".,") or is_time(cell)


def read_csv_rows(lines: Iterable[str], separator: str, skip_spaces: bool = True) -> list[list[str]]:
    """Return the unquoted cells of each row, allowing a cell as long as `size_limits.MAX_LINE_BYTES`."""
    with _FIELD_LIMIT_LOCK:  # The csv module has one limit for the process, so it is restored.
        previous_limit = csv.field_size_limit(max(csv.field_size_limit(), size_limits.MAX_LINE_BYTES))
        try:
            return list(csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces))
        finally:
            csv.field_size_limit(previous_limit)


def split_line(line: str, separator: str) -> list[str]:
    """Return the unquoted cells of one line. A space as `separator` matches any number of spaces."""
    if '"' not in line and separator != " ":
        return line.split(separator)
    return read_csv_rows([line.strip(" ")], separator)[0]


def _has_only_decimal_commas(lines: Sequence[str]) -> bool:
    """Return whether each comma is inside a space-delimited number, and some line has several of those."""
    cells = (cell for line in lines for cell in line.split() if "," in cell)
    return all(map(_DECIMAL_COMMA_NUMBER.fullmatch, cells)) and any(line.count(",") > 1 for line in lines)


def find_separator(lines: Sequence[str]) -> str:
    """Return the separator of a file's first `lines`: one of `SEPARATORS`, or a space."""
    # The last lines with digits are the least likely to be prose, and the start of each is enough.
    sample = [line[:_SNIFF_CHARS].rstrip("\n") for line in lines if re.search(r"\d", line)][-_SNIFF_LINES:]
    text = "\n".join(sample).replace("\0", "")
    candidates = [separator for separator in SEPARATORS if separator in text]
    if candidates == [","] and _has_only_decimal_commas(lines):
        return " "
    if len(candidates) == 1 and min(line.count(candidates[0]) for line in sample) > 1:
        return candidates[0]
    import clevercsv  # The import takes 0.2 s, and a file with one candidate separator does not need it.

    dialect = clevercsv.Sniffer().sniff(text, SEPARATORS)
    if dialect and dialect.delimiter:
        return dialect.delimiter
    tabular_line_count = sum(sum(map(is_number_or_time, line.split()[:_SNIFF_CELLS])) > 1 for line in sample)
    # Otherwise the file has one column. A semicolon splits neither its decimal commas nor its timestamps.
    return " " if 2 * tabular_line_count > len(sample) else ";"


def has_row_names(names: Sequence[str], rows: Sequence[Sequence[str]], separator: str) -> bool:
    """Return whether `rows` start with a cell that has no entry in the header `names`, as R writes them."""
    rows = [row for row in rows if row]
    if separator == "," or not rows:  # With a comma, an extra cell is more likely a decimal comma.
        return False
    return mode(map(len, rows)) == len(names) + 1 and all(row[-1] for row in rows)
