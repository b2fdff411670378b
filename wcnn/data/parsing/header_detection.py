"""Header detection: each of a file's first rows is scored by how well it names the columns below it.

pandas needs the header's row number, and `csv.Sniffer` tests only the first row, so neither can skip titles.
Rows are compared by their signature, a string with one type code for each cell.
"""

import re
from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import accumulate, zip_longest
from statistics import mode
from typing import NamedTuple

import numpy as np

from wcnn.data import size_limits
from wcnn.data.parsing.column_roles import TIME_NAMES
from wcnn.data.parsing.csv_dialect import has_row_names, is_number_or_time, is_time, split_line
from wcnn.data.parsing.labels import NUMERIC_BLANKS
from wcnn.data.recording import find_tags, normalize_name
from wcnn.errors import WcnnError

Row = Sequence[str]
HeaderRows = int | list[int] | None  # the type of `data.header_row`

MAX_SECTION_LINES = 2 * size_limits.MAX_TAGS  # A second table is searched for in this many lines.
_SIGNATURE_COLUMNS = 16  # Only the first columns enter a row's signature.
_SAMPLE_ROWS = 20  # This many data rows show which columns are used.
_PREAMBLE_TABLE_ROWS = 10  # A table in a preamble has fewer rows than this.
_MAX_UNIT_CHARS = 12  # the mean over a row. Longer cells are descriptions.
_UNIT = re.compile(
    r"[\[(].*[\])]|\S{0,6}[/%°]\S{0,6}|--?|(?i:deg ?\w|[km]?(barg?|pa|wh?|hz)|psi.?|rpm|ppm|units?)"
)


class Header(NamedTuple):
    """The column `names` and `units`, the indices of the header and the first sample, and skipped rows."""

    names: list[str]
    units: dict[str, str]
    row_index: int
    start: int
    notes: dict[str, int]


def _classify_cell(cell: str) -> str:
    """Return the type code of `cell`: t for a time, n for a number, x for text, or a space if it is empty."""
    if cell.replace(".", "", 1).isdecimal():
        return "n"
    if is_time(cell):
        return "t"
    return "n" if is_number_or_time(cell) else "x" if cell else " "


def _count_values(signature: str) -> int:
    """Return the number of numeric and time cells in a row signature."""
    return signature.count("n") + signature.count("t")


def _find_data_signature(signatures: list[str]) -> str:
    """Return the most common signature in the second half of the rows that have values."""
    samples = [signature for signature in signatures if _count_values(signature)]
    if not samples:
        raise WcnnError(
            "it has no rows of numbers near its start. Export a header and one row per sample, or set "
            "data.header_row or data.separator."
        )
    return mode(reversed(samples[len(samples) // 2 :]))


def _find_header_range(rows: list[Row], signatures: list[str]) -> range:
    """Return the indices of the header candidates, which stop at the first row that resembles the data.

    Numbers in a preamble are skipped: they follow a label, or form a short table that ends at a blank row.
    """
    data_signature = _find_data_signature(signatures)
    lead_column = max(data_signature.find("t"), 0)
    value_count = _count_values(data_signature)
    data_rows = [i for i, signature in enumerate(signatures) if _count_values(signature) >= value_count]
    data_rows = [i for i in data_rows if signatures[i][lead_column:][:1] == data_signature[lead_column]]
    for top in reversed(range(data_rows[0] + 1, signatures.index(data_signature))):
        is_header = not _count_values(signatures[top]) and signatures[top].count("x") >= value_count
        preceding_count = bisect(data_rows, top)
        ends_preamble = not any(rows[top - 1]) and preceding_count < _PREAMBLE_TABLE_ROWS
        if is_header and ends_preamble and rows[top] not in rows[:top]:
            return range(top, data_rows[preceding_count])
    return range(data_rows[0])


def _count_unit_cells(row: Row) -> int:
    return sum(bool(_UNIT.fullmatch(cell)) for cell in row)


def _extract_names(row: Row, samples: list[Row], separator: str) -> list[str]:
    """Return the column names in `row`, aligned with the cells of the data rows `samples`."""
    if separator == " " and row and row[0] in "#%":  # a comment marker
        row = row[1:]
    return ["", *row] if has_row_names(row, samples, separator) else list(row)


def _score_header(names: Row, used: list[int], width: int, separator: str) -> float:
    """Return a score for `names` as the header of the `used` columns among `width`. 0 means no header."""
    cells = [names[i] for i in used if i < len(names) and names[i]]
    cells = [
        cell for cell in cells if cell.isdecimal() or not is_number_or_time(cell)
    ]  # Tags may be numbered.
    if 2 * len(cells) <= len(used) or is_time(names[0]) or (separator == " " and len(names) != width):
        return 0
    distinct = set(cells)
    score = sum(0.4 if cell.isdecimal() else 1 for cell in distinct)
    score *= (len(distinct) / len(cells)) ** 2  # Groups and units repeat, and names do not.
    score /= 1 + sum(map(bool, names[width:])) / width  # a penalty for names that have no data column
    score += 1.5 * any(normalize_name(name) in TIME_NAMES for name in names)
    return score / 2 if 2 * _count_unit_cells(cells) > len(cells) else score


def _is_description_row(lower: Row, upper: Row) -> bool:
    """Return whether the `lower` row looks like the units or descriptions of the names in `upper`."""
    is_short = sum(bool(re.fullmatch(r"\D{0,8}", cell)) for cell in lower) > len(lower) / 2
    has_more_words = "".join(lower).count(" ") > "".join(upper).count(" ")
    return lower == upper or (len(lower) > 2 and (is_short or has_more_words))


def _find_header_index(rows: list[Row], candidates: range, separator: str, tags: Sequence[str]) -> int:
    """Return the index of the best header among `candidates`, or raise WcnnError if none is clear."""
    samples = rows[candidates.stop :][:_SAMPLE_ROWS]
    width = mode(len(row) for row in samples if any(row))
    # The first column is excluded: a time or an index may be unnamed, and a title fills it.
    used = sorted({i for row in samples for i, cell in enumerate(row[:width]) if cell} - {0}) or [0]
    last_blank = max((i for i in range(candidates.stop) if not any(rows[i])), default=-1)
    scores = {}
    for i in candidates:
        names = _extract_names(rows[i], samples, separator)
        tag_count = sum(index >= 0 for index in find_tags(tags, names))
        score = _score_header(names, used, width, separator)
        # Any sentence splits at spaces, so with that separator no blank row may follow the header.
        if tag_count or (score and (separator != " " or i > last_blank)):
            scores[i] = (tag_count, score, i > last_blank)
    if not scores:
        raise WcnnError(
            "it has no header that names its columns. Add one, or set data.header_row to its number, "
            "or to 0 for none. If the columns are split wrongly, set data.separator."
        )
    upper, *others = [i for i, score in scores.items() if score == max(scores.values())]
    for lower in others:
        if not _is_description_row(rows[lower], rows[upper]):
            raise WcnnError(f"row {upper + 1} or row {lower + 1} may be the header. Set data.header_row.")
    return upper


def _join_stacked_names(rows: list[list[str]]) -> list[str]:
    """Return each column's cells in `rows`, joined. Above a repeated name, an empty cell is a merged cell."""
    *upper_rows, names = map(list, zip(*zip_longest(*rows, fillvalue="")))
    is_repeated = [bool(name) and names.count(name) > 1 for name in names] if upper_rows else []
    for row in reversed(upper_rows):
        filled: Iterable[str] = accumulate(row, lambda previous, cell: cell or previous)
        prefixes = [merged if repeats else cell for cell, merged, repeats in zip(row, filled, is_repeated)]
        names = [f"{prefix} {name}".strip() for prefix, name in zip(prefixes, names)]
    return names


def is_row_caption(cell: str, column: Sequence[str]) -> bool:
    """Return whether `cell` names a row of settings or totals, given the cells of its numeric `column`.

    A caption, such as `Scale` or `Total`, occurs once. A missing-value marker is standard, or it recurs.
    """
    is_marker = normalize_name(cell) in NUMERIC_BLANKS or re.fullmatch(r"#[A-Z/0]+[!?]", cell)  # as #DIV/0!
    return _classify_cell(cell) == "x" and not is_marker and column.count(cell) == 1


def get_last_header_row(header_rows: HeaderRows) -> int:
    """Return the number of the last row that `data.header_row` names, or 0."""
    return max(header_rows) if isinstance(header_rows, list) else header_rows or 0


def find_header(cells: Sequence[Row], separator: str, header_rows: HeaderRows, tags: Sequence[str]) -> Header:
    """Return the header among `cells`, a file's first rows. Rows of titles, units and settings are skipped.

    `header_rows` has its 1-based numbers, if the user set them, or is 0 to number the columns. Otherwise the
    row that names most of a model's `tags` is the header, or without those the row with the best score.
    """
    rows: list[Row] = [[cell.replace("\n", " ").strip() for cell in row] for row in cells]
    last_row = get_last_header_row(header_rows)
    signatures = [
        "".join(map(_classify_cell, row[:_SIGNATURE_COLUMNS])) if i >= last_row else ""
        for i, row in enumerate(rows)
    ]
    candidates = _find_header_range(rows, signatures)
    body_start = candidates.stop
    if header_rows == 0:
        counts = list(map(_count_values, signatures))
        header_index = next(i for i, count in enumerate(counts) if 2 * count >= counts[body_start]) - 1
        names = [f"column_{i + 1}" for i in range(len(rows[body_start]))]
    else:
        header_index = last_row - 1 if last_row else _find_header_index(rows, candidates, separator, tags)
        numbers = sorted(header_rows) if isinstance(header_rows, list) else [header_index + 1]
        samples = rows[body_start : body_start + _SAMPLE_ROWS]
        names = _join_stacked_names([_extract_names(rows[n - 1], samples, separator) for n in numbers])
    start = body_start
    first_cells = [row[0] for row in rows[header_index + 1 :] if row and signatures[body_start][0] != "x"]
    for i in reversed(range(header_index + 1, body_start)):
        codes = [code for code, body_code in zip(signatures[i], signatures[body_start]) if body_code != "x"]
        is_numeric = codes.count("n") >= max(codes.count("x"), 1)
        if "t" in signatures[i] or (is_numeric and not is_row_caption(rows[i][0], first_cells)):
            start = i
    while start > header_index + 1 and not any(rows[start - 1]):  # An empty row may be a missing sample.
        start -= 1
    description_rows = [row for row in rows[header_index + 1 : start] if any(row)]
    short_rows = [row for row in description_rows if len("".join(row)) <= _MAX_UNIT_CHARS * len(row)]
    unit_row = max(short_rows, key=_count_unit_cells, default=[])
    units = {name: unit for name, unit in zip(names, unit_row) if _classify_cell(unit) == "x"}
    title_count = sum(map(any, rows[: header_index + (header_rows == 0)]))
    notes = {"title rows skipped": title_count, "unit or description rows": len(description_rows)}
    return Header(names, units, header_index, start, notes)


def find_table_end(lines: Sequence[str], separator: str, header: Header, is_selected: bool) -> int | None:
    """Return the index at which the table under `header` ends, if a second table follows it in `lines`.

    A table starts with a row of names whose width differs from that of the row above.

    Raises:
        WcnnError: If either may contain the samples, and the user has not selected one (`is_selected`).
    """
    widths = np.array([line.strip(f'{separator} \t\n"').count(separator) for line in lines])
    for start in (np.flatnonzero(np.diff(widths)) + 1).tolist():
        head = lines[start : start + _PREAMBLE_TABLE_ROWS + 1]
        if start <= header.start or np.count_nonzero(widths[start:][: len(head)]) <= _PREAMBLE_TABLE_ROWS:
            continue
        names, sample, first_sample = (
            [cell.strip() for cell in split_line(line, separator) if cell.strip()]
            for line in (head[0], head[-1], lines[header.start])
        )
        is_header = len(set(names)) > 1 and not any(map(is_number_or_time, names))
        is_repeated = lines[header.row_index] in head or head[0] in lines[: header.start]
        if not is_header or is_repeated or not any(map(is_number_or_time, sample)):
            continue
        if not is_selected and (any(map(is_time, sample)) or not any(map(is_time, first_sample))):
            raise WcnnError(
                f"it has several tables, with headers in rows {header.row_index + 1} and {start + 1}. "
                "Set data.header_row to the header of the samples."
            )
        return int(np.flatnonzero(widths[:start])[-1]) + 1
    return None
