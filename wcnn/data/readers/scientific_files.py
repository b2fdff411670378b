"""Readers of MATLAB, R and LabVIEW files. Their optional libraries are imported on first use."""

import codecs
import faulthandler
import re
import warnings
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.readers import table_files
from wcnn.data.readers.table_files import Table, from_frame
from wcnn.data.recording import WarningNote, format_names
from wcnn.errors import WcnnError

_R_DURATION_UNITS = {"secs": "s", "mins": "min", "hours": "h", "days": "D", "weeks": "W"}
_LABVIEW_SIGNATURE = b"LabVIEW Measurement"


def _flatten_variables(variables: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each variable's name and value, with a struct expanded into its dotted fields."""
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _flatten_variables(value, f"{prefix}{name}.")
        elif not name.startswith("__"):
            yield prefix + name, value


def _to_frame(name: str, array: np.ndarray, prefix: str) -> pd.DataFrame:
    """Return a vector as the column `name`, or a matrix as numbered columns with its longer axis as rows."""
    if array.ndim == 1:
        return pd.DataFrame({name: array})
    frame = pd.DataFrame(array if len(array) >= array.shape[1] else array.T)
    return frame.rename(columns=lambda i: f"{prefix}_{i + 1}")


def _select_variables(variables: dict[str, Any], settings: DataConfig) -> dict[str, Any]:
    """Return the variable that `data.sheet` names, or all `variables` if it is not set."""
    if not variables:
        raise WcnnError("it contains no matrix or table of numbers that can be read. Save it as CSV.")
    if settings.sheet and settings.sheet not in variables:
        raise WcnnError(f"it has only the variables {format_names(variables)}. Correct data.sheet.")
    return {settings.sheet: variables[settings.sheet]} if settings.sheet else variables


def _load_mat_variables(path: Path) -> dict[str, Any]:
    import pymatreader

    faulthandler.disable()  # The parent process reports a crash, so no stack dump is needed.
    with warnings.catch_warnings(action="ignore"):
        return dict(_flatten_variables(pymatreader.read_mat(path)))


def _is_numeric(value: Any) -> bool:
    """Return whether `value` is a vector or a matrix of numbers."""
    return isinstance(value, np.ndarray) and value.size > 1 and value.dtype.kind in "fiub" and value.ndim <= 2


def _read_matlab(path: Path, settings: DataConfig) -> dict[str, Table]:
    """Return the arrays of a MATLAB file as one table per run, or else side by side in one table.

    Matrices of equal width are runs if they differ in length, or if their names differ only in a number.
    """
    from joblib import Parallel, delayed

    try:  # A damaged file can crash SciPy's reader, so it runs in a subprocess.
        (variables,) = Parallel(n_jobs=2)([delayed(_load_mat_variables)(path.resolve())])
    except BrokenExecutor as error:
        raise WcnnError("it is damaged, or too large to load. Export it again.") from error
    arrays = {name: value for name, value in variables.items() if _is_numeric(value)}
    arrays = _select_variables(arrays, settings)
    largest = max(arrays.values(), key=np.size)
    same_width = [
        name for name, array in arrays.items() if array.ndim == 2 and min(array.shape) == min(largest.shape)
    ]
    stems = {re.sub(r"\d+", "", name) for name in same_width}
    if len(same_width) > 1 and (len(stems) == 1 or len({arrays[name].size for name in same_width}) > 1):
        used = same_width
        frames = {f"#{name}": _to_frame(name, arrays[name], "column") for name in used}
    else:
        used = [name for name, array in arrays.items() if max(array.shape) == max(largest.shape)]
        short_names = [name.rpartition(".")[2] for name in used]
        names = short_names if len(set(short_names)) == len(used) else used
        is_single_matrix = sum(arrays[name].ndim == 2 for name in used) == 1
        prefixes = ["column"] * len(used) if is_single_matrix else names
        blocks = map(_to_frame, names, (arrays[key] for key in used), prefixes)
        frames = {"": pd.concat(list(blocks), axis=1)}
    tables = {name: from_frame(frame) for name, frame in frames.items()}
    unused = [name for name in variables if name not in used]
    note = WarningNote(f"variables that are not read: {format_names(unused)}")
    next(iter(tables.values())).notes[note] = len(unused)
    return tables


def _read_r(path: Path, settings: DataConfig) -> dict[str, Table]:
    import rdata

    def to_floats(numbers: Any) -> np.ndarray:
        return np.ma.filled(numbers.astype(float), np.nan)

    def to_durations(numbers: Any, attributes: Any) -> pd.TimedeltaIndex:
        return pd.to_timedelta(to_floats(numbers), unit=_R_DURATION_UNITS[attributes["units"][0]])

    classes = {
        **rdata.conversion.DEFAULT_CLASS_MAP,
        "POSIXct": lambda seconds, _: pd.to_datetime(to_floats(seconds), unit="s", utc=True),
        "Date": lambda days, _: pd.to_datetime(to_floats(days), unit="D"),
        "difftime": to_durations,
    }
    content = rdata.read_rda(path, constructor_dict=classes)
    variables = content if isinstance(content, dict) else {"": content}  # An .rds file has one, with no name.
    frames = {name: value for name, value in variables.items() if isinstance(value, pd.DataFrame)}
    frames = _select_variables(frames, settings)
    return {f"#{name}" if len(frames) > 1 else "": from_frame(frame) for name, frame in frames.items()}


def _get_x_values(segment: dict[str, Any]) -> np.ndarray:
    """Return the X value (elapsed time) of each row of a LabVIEW segment."""
    data = segment["data"]
    names = segment["Channel names"][: data.shape[1]]
    times = data[:, [i for i, name in enumerate(names) if name == "X_Value"]]
    if (np.abs(times - times[:, :1]) > 0).any():
        raise WcnnError("its channels have different X columns. Save it with one X column.")
    if np.isnan(times).all():
        return segment["X0"][0] + segment["Delta_X"][0] * np.arange(len(data))
    return times[:, 0]


def _read_labview(path: Path, settings: DataConfig) -> dict[str, Table]:
    """Return a file's segments as one table. If X restarts, each segment starts at its own date and time."""
    import lvm_read

    text = path.read_text(table_files.detect_file_encoding(path, settings) or "utf-8")
    # lvm_read parses any empty line as the end of a segment, and trailing spaces as cells.
    text = re.sub(r"(?m)(?<! ) +$", "", text).rstrip() + "\n"
    text = re.sub(r"(?m)^[\t,]?\n(?![A-Z*])", "", text)
    content = lvm_read.read_str(text)  # Its `read` would load and write a pickle beside the file.
    segments = [content[i] for i in range(content["Segments"]) if len(content[i]["data"])]
    names = segments[0]["Channel names"]
    if any(segment["Channel names"] != names for segment in segments):
        raise WcnnError("its segments have different channels. Save each set of channels as its own file.")
    column_count = len(names) - ("Comment" in names)
    frame = pd.DataFrame(np.vstack([segment["data"][:, :column_count] for segment in segments]))
    frame = frame.rename(columns=dict(enumerate(names))).drop(columns="X_Value", errors="ignore")
    times = [_get_x_values(segment) for segment in segments]
    frame["time"] = np.concatenate(times)
    if any(later[0] <= earlier[-1] for earlier, later in pairwise(times)):
        texts = (f"{segment['Date'][0]} {segment['Time'][0]}" for segment in segments)
        timestamps = [text.replace(",", ".")[:26] for text in texts]  # truncated to microseconds
        starts = pd.to_datetime(timestamps, format="ISO8601").repeat(list(map(len, times)))
        frame["time"] = starts + pd.to_timedelta(np.concatenate([x - x[0] for x in times]), unit="s")
    units = zip(names[names[0] == "X_Value" :], segments[0].get("Y_Unit_Label", []))
    return {"": Table(frame, {name: unit for name, unit in units if unit})}


READERS = {".mat": _read_matlab, ".rdata": _read_r, ".rda": _read_r, ".rds": _read_r}


def read_scientific_file(path: Path, settings: DataConfig) -> dict[str, Table] | None:
    """Return a file's tables by the suffix for their recording name, or None if it has another format.

    A LabVIEW file is recognized by its first line, and the other formats by an extension in `READERS`.
    """
    with table_files.wrap_read_errors(path), warnings.catch_warnings(action="ignore"):
        with path.open("rb") as file:
            is_labview = _LABVIEW_SIGNATURE in file.read(len(codecs.BOM_UTF8 + _LABVIEW_SIGNATURE))
        read_tables = _read_labview if is_labview else READERS.get(path.suffix.lower())
        return read_tables(path, settings) if read_tables else None
