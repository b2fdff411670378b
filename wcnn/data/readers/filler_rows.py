"""Removal of a table's rows that are not samples: repeated headers, empty rows and a footer."""

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.parsing import column_roles
from wcnn.data.parsing.csv_dialect import is_number_or_time
from wcnn.data.parsing.header_detection import is_row_caption
from wcnn.data.parsing.time_columns import find_time_columns
from wcnn.errors import WcnnError

_MAX_FOOTER_ROWS = 10
_CAPTION_ROWS = 50  # A footer's caption occurs once in this many last rows.


def _find_repeated_headers(frame: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows that repeat the header. A different header raises WcnnError."""
    text_indices = np.flatnonzero([not pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes])
    if 2 * len(text_indices) <= frame.shape[1]:  # A header among the rows leaves most columns as text.
        return np.zeros(len(frame), dtype=bool)
    names = list(frame.columns)
    sampled_columns = frame.iloc[:, text_indices[[0, len(text_indices) // 2, -1]]]
    is_header = np.array(sampled_columns.isin(names).any(axis=1))
    # A header has at least two names: MM may be both the month's column and the missing-value marker.
    name_counts = [len(set(row) & set(names)) for row in frame[is_header].to_numpy()]
    is_header[is_header] = np.array(name_counts) >= min(2, len(names))
    header_cells = ["" if name.startswith("Unnamed: ") else name for name in names]
    is_changed = (frame[is_header].astype(object).fillna("") != header_cells).any(axis=1)
    if is_changed.any():
        raise WcnnError(
            f"the header changes at data row {is_changed.idxmax() + 1}. Save each extract as its own file."
        )
    return is_header


def drop_footer(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` without trailing rows that have one text cell, or start with a caption like `Total`."""
    end = len(frame)
    first_cells = [str(cell).strip() for cell in frame.iloc[-_CAPTION_ROWS:, 0].dropna()]
    is_numeric = 2 * sum(map(is_number_or_time, first_cells)) > len(first_cells)
    for row in reversed(range(max(end - _MAX_FOOTER_ROWS, 1), end)):
        first, *others = frame.iloc[row]
        is_summary = is_numeric and is_row_caption(str(first).strip(), first_cells)
        if not others or (pd.notna(others).any() and not is_summary) or is_number_or_time(str(first)):
            break
        if pd.notna(first) or end < len(frame):  # Empty rows above a footer belong to it.
            end = row
    return frame[:end]


def drop_filler_rows(frame: pd.DataFrame, settings: DataConfig) -> tuple[pd.DataFrame, dict[str, int]]:
    """Return `frame` without repeated headers and empty rows that are not missing samples, and the counts."""
    is_header = _find_repeated_headers(frame)
    is_empty = np.array(frame.iloc[:, 0].isna())  # Only these rows need every cell checked.
    is_empty[is_empty] = frame[is_empty].isna().all(axis=1)
    is_missing = np.zeros(len(frame), dtype=bool)
    if 0 < is_empty.sum() < len(frame) and not find_time_columns(frame[~is_empty & ~is_header], settings):
        # Without times, an empty row is a missing sample. Many at the end are a spreadsheet's padding.
        end = np.flatnonzero(~is_empty)[-1] + 1
        is_missing = is_empty & ((np.arange(len(frame)) < end) | (len(frame) - end <= settings.hold))
        label = column_roles.find_column(frame.columns, settings.label[:1])
        if label:
            source_rows = np.maximum.accumulate(frame.index * ~is_missing)  # Forward-fill the labels.
            frame = frame.assign(**{label: frame[label].take(source_rows).array})
    notes = {
        "empty rows dropped": int((is_empty & ~is_missing).sum()),
        "empty rows read as missing samples": int(is_missing.sum()),
        "repeated headers dropped": int(is_header.sum()),
    }
    is_filler = (is_empty & ~is_missing) | is_header
    return frame[~is_filler].reset_index(drop=True) if is_filler.any() else frame, notes
