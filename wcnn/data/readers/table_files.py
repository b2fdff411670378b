"""Readers of CSV, Excel and Parquet files. Each returns a `Table` of uninterpreted cells."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_hashable

from wcnn.config import DataConfig
from wcnn.data import size_limits
from wcnn.data.file_format import DecimalMark, Format
from wcnn.data.parsing.csv_dialect import MAX_HEADER_LINES, find_encoding, find_separator, read_csv_rows
from wcnn.data.parsing.header_detection import (
    MAX_SECTION_LINES,
    HeaderRows,
    find_header,
    find_table_end,
    get_last_header_row,
)
from wcnn.data.parsing.numbers import DECIMAL_ROWS, DecimalMarkVote
from wcnn.data.recording import WarningNote, format_names, normalize_name
from wcnn.errors import WcnnError

_ENCODING_LINES = 50  # The encoding is detected from this many non-ASCII lines.
_SECTION_CHARS = 500  # of each line, in the search for a second table
_SECTION_COLUMNS = 16  # of each row of a sheet, in that search
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SECOND_TABLE_NOTE = WarningNote("further tables below the samples, not read")
_PARQUET_SUFFIXES = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".lvm", *_PARQUET_SUFFIXES, *_WORKBOOK_SUFFIXES)


@dataclass
class Table:
    """A file's cells under their column names, before times, labels and tags are identified.

    Attributes:
        units: The unit of each column that has one.
        format: The encoding and the decimal mark, where they were detected.
        notes: Counts of the rows and sheets that were skipped.
    """

    frame: pd.DataFrame
    units: dict[str, str] = field(default_factory=dict)
    format: Format = field(default_factory=Format)
    notes: Counter[str] = field(default_factory=Counter)


def from_frame(frame: pd.DataFrame) -> Table:
    """Return `frame` as a table of scalars with string names. A time or named index becomes a column."""
    index = frame.index
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex) or any(index.names):
        if index.nlevels == 1 and index.name is None:
            index = index.rename("time")
        if set(index.names).isdisjoint(frame.columns):
            frame = frame.set_axis(index).reset_index()
    names = [str(name).strip() for name in frame.columns]
    frame = frame.reset_index(drop=True).set_axis(names, axis=1)
    for i, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.PeriodDtype):
            frame.isetitem(i, frame.iloc[:, i].dt.to_timestamp())
        elif dtype.kind == "O" and not all(map(is_hashable, frame.iloc[:, i].dropna().head(100))):
            frame.isetitem(i, frame.iloc[:, i].map(str, na_action="ignore"))  # lists, arrays or structs
    return Table(frame)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Reject a file over the size limit, and convert library exceptions in the block to WcnnError."""
    is_workbook = path.suffix.lower() in _WORKBOOK_SUFFIXES
    limit = size_limits.MAX_WORKBOOK_BYTES if is_workbook else size_limits.MAX_FILE_BYTES
    if path.stat().st_size > limit:
        raise WcnnError(f"it is larger than the limit of {limit / 2**30:g} GiB. Split it into several files.")
    try:
        yield
    except (WcnnError, ModuleNotFoundError):
        raise
    except UnicodeError as error:
        raise WcnnError(f"it is not all in one encoding ({error}). Set data.encoding.") from error
    except Exception as error:  # Each library has its own exceptions.
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise WcnnError(f"it cannot be read ({reason}). Export it again.") from error


def detect_file_encoding(path: Path, settings: DataConfig) -> str | None:
    """Return a text file's encoding, or None for plain ASCII."""
    if settings.encoding:
        return settings.encoding
    with path.open("rb") as file:
        block_size = size_limits.MAX_LINE_BYTES  # Each block is extended to the end of its last line.
        blocks = iter(lambda: file.read(block_size) + file.readline(block_size), b"")
        lines = (line for block in blocks if not block.isascii() for line in block.splitlines(True))
        non_ascii_text = b"".join(islice((line for line in lines if not line.isascii()), _ENCODING_LINES))
    encoding = find_encoding(non_ascii_text) if non_ascii_text else None
    if non_ascii_text and encoding is None:
        raise WcnnError("it is not a text table. Save it as CSV; if it is one, set data.encoding.")
    return encoding


def _check_quotes(frame: pd.DataFrame, separator: str, column_count: int) -> None:
    """Raise WcnnError if an unclosed quote has merged several rows into one cell."""
    separator_count = min(max(column_count - 2, 1), 8)
    merged_row_pattern = rf"\n(?:[^\n]*?{re.escape(separator)}){{{separator_count}}}"
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        cells = frame[name].astype("str")
        is_merged = cells[cells.str.contains("\n", regex=False)].str.contains(merged_row_pattern)
        if is_merged.any():
            row = is_merged.idxmax() + 1
            raise WcnnError(f'a quote (") in data row {row} is not closed on its line. Remove it.')


def _read_csv(
    read_frame: Callable[..., pd.DataFrame], names: list[str], width: int, **options: Any
) -> tuple[pd.DataFrame, int]:
    """Return the rows with no more cells than `names`, and the count of others. Row 1 has `width` cells."""
    options["names"] = range(max(len(names) + 1, width))  # A separator may end each row.
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        try:
            frame, skipped_count = read_frame(**options), 0
        except pd.errors.ParserError:
            # With `usecols`, pandas keeps the rows that have too many cells, which gives their count.
            frame = read_frame(on_bad_lines="skip", **options)
            skipped_count = len(read_frame(**options | {"names": [0], "usecols": [0]})) - len(frame)
    is_too_long = frame.iloc[:, len(names) :].notna().any(axis=1)
    dropped_count = int(is_too_long.sum()) + skipped_count
    if 2 * dropped_count > len(frame) + skipped_count:
        raise WcnnError(f"most rows have more cells than the header's {len(names)}. Name every column.")
    _check_quotes(frame, options["sep"].replace(r"\s+", " "), len(names))
    frame = frame.iloc[:, : len(names)].set_axis(names, axis=1)
    return frame[~is_too_long].reset_index(drop=True) if dropped_count else frame, dropped_count


def _read_text(path: Path, settings: DataConfig, known: Format, header_rows: HeaderRows) -> Table:
    """Detect a text file's encoding, separator, header and decimal mark, and read it."""
    encoding = detect_file_encoding(path, settings)
    with path.open(encoding=encoding or "utf-8") as file:
        read_line = partial(file.readline, size_limits.MAX_LINE_BYTES)
        lines = list(islice(iter(read_line, ""), MAX_HEADER_LINES + get_last_header_row(header_rows)))
        later_lines = islice(iter(read_line, ""), MAX_SECTION_LINES)
        line_starts = [line[:_SECTION_CHARS] for line in chain(lines, later_lines)]
        has_cr_newlines = file.newlines not in (None, "\n", "\r\n")
    if max(map(len, lines), default=0) >= size_limits.MAX_LINE_BYTES:
        raise WcnnError(
            f"a line is longer than the limit of {size_limits.MAX_LINE_BYTES:,} bytes. Export it as CSV."
        )
    if lines and 3 * lines[0].count("\0") > len(lines[0]):
        raise WcnnError(
            "it is not a text table. Save it as CSV; if it is UTF-16, set data.encoding to utf-16-le."
        )
    separator = settings.separator or find_separator(lines)
    padding = " \t\n" if separator == " " else " \n"
    stripped = (line.strip(padding) + "\n" for line in lines)
    rows = read_csv_rows(stripped, separator)
    estimated_row_count = path.stat().st_size * len(lines) // max(sum(map(len, lines)), 1)
    size_limits.check_columns(estimated_row_count, max(map(len, rows), default=0))
    header = find_header(rows, separator, header_rows, settings.tags or ())
    end = find_table_end(line_starts, separator, header, is_selected=header_rows is not None)

    samples = [row for row in rows[header.start :] if row][:DECIMAL_ROWS]
    vote = DecimalMarkVote(cell for row in samples for cell in row)
    default_mark: DecimalMark | None = "." if separator == "," else None
    decimal = settings.decimal or vote.get_mark(known.decimal or default_mark) or default_mark
    label_keys = {normalize_name(name) for name in settings.label}

    def read_frame(**options: Any) -> pd.DataFrame:
        # pandas reads a path on several threads, but miscounts the lines to skip after a bare CR.
        with path.open(encoding=encoding or "utf-8") as file:
            return pd.read_csv(file if has_cr_newlines else path, encoding=file.encoding, **options)

    frame, dropped_count = _read_csv(
        read_frame,
        header.names,
        len(samples[0]),
        skiprows=header.start if end is None else lambda row: not header.start <= row < end,
        sep=r"\s+" if separator == " " else separator,
        decimal=decimal or ".",
        dtype={i: "str" for i, name in enumerate(header.names) if normalize_name(name) in label_keys},
        index_col=False,
        skipinitialspace=any(f"{separator} " in line for line in lines),
        keep_default_na=False,  # A label may be "None" or "NA".
        na_values=[""],
    )
    notes = Counter(header.notes | {"rows with too many cells dropped": dropped_count})
    notes[_SECOND_TABLE_NOTE] = int(end is not None)
    if encoding and not settings.encoding and not encoding.startswith("utf"):
        notes[f"text read as {encoding}; if names look wrong, set data.encoding"] = 1
    return Table(frame, header.units, Format(decimal=decimal, encoding=encoding), notes)


def _to_text_rows(cells: pd.DataFrame) -> list[list[str]]:
    return cells.fillna("").astype("str").to_numpy().tolist()


def _read_workbook(path: Path, settings: DataConfig, header_rows: HeaderRows) -> Table:
    """Read the sheet that `data.sheet` names, or else the largest one."""
    with pd.ExcelFile(path, engine="calamine") as book:
        if settings.sheet and settings.sheet not in book.sheet_names:
            raise WcnnError(f"it has only the sheets {format_names(book.sheet_names)}. Correct data.sheet.")
        sheet_names = [settings.sheet] if settings.sheet else None
        sheets = pd.read_excel(
            book, sheet_names, header=None, dtype=object, keep_default_na=False, na_values=[""]
        )
    non_empty = {name: sheet for name, sheet in sheets.items() if len(sheet)}
    largest = max(non_empty.values(), key=lambda sheet: sheet.size, default=pd.DataFrame())
    if sum(2 * sheet.size > largest.size for sheet in non_empty.values()) > 1:
        raise WcnnError(f"it has several sheets of data ({format_names(non_empty)}). Name one in data.sheet.")
    head = largest.head(MAX_HEADER_LINES + get_last_header_row(header_rows))
    header = find_header(_to_text_rows(head), ",", header_rows, settings.tags or ())
    section_rows = _to_text_rows(largest.iloc[: len(head) + MAX_SECTION_LINES, :_SECTION_COLUMNS])
    lines = ["\t".join(row).replace("\n", " ") for row in section_rows]
    end = find_table_end(lines, "\t", header, is_selected=header_rows is not None)
    frame = largest.iloc[header.start : end].reset_index(drop=True).infer_objects()
    notes = Counter(header.notes | {"smaller sheets skipped": len(non_empty) - 1})
    notes[_SECOND_TABLE_NOTE] = int(end is not None)
    return Table(frame.set_axis(header.names, axis=1), header.units, notes=notes)


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet  # Slow to import, and the monitor must start fast.

    # pandas.read_parquet would load Arrow's whole dataset library, which costs the monitor 30 MiB.
    with parquet.ParquetFile(path) as file:
        size_limits.check_columns(file.metadata.num_rows, file.metadata.num_columns)
        return from_frame(file.read(use_threads=False).to_pandas(use_threads=False))


def read_table(
    path: Path, settings: DataConfig, known: Format | None = None, header_rows: HeaderRows = None
) -> Table:
    """Read a CSV, TSV, Excel or Parquet file, according to its extension.

    The `known` format of earlier data decides what the file leaves ambiguous. `header_rows` is separate
    from `settings` because `data.header_row` does not apply to an event file.
    """
    with wrap_read_errors(path):
        if path.suffix.lower() in _PARQUET_SUFFIXES:
            return _read_parquet(path)
        if path.suffix.lower() in _WORKBOOK_SUFFIXES:
            return _read_workbook(path, settings, header_rows)
        return _read_text(path, settings, known or Format(), header_rows)
