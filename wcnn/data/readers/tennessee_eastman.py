"""Readers of the two published Tennessee Eastman datasets: the classic `.dat` files and Rieth's tables."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from wcnn.config import NORMAL, DataConfig
from wcnn.data.parsing.column_roles import find_column
from wcnn.data.readers.scientific_files import read_scientific_file
from wcnn.data.recording import format_names
from wcnn.errors import WcnnError

PERIOD = 180.0  # seconds, in both forms
TAGS = [f"xmeas_{i}" for i in range(1, 42)] + [f"xmv_{i}" for i in range(1, 13)]  # The last is optional.
_TAG_COUNTS = (len(TAGS) - 1, len(TAGS))
_CLASSIC_FILE_NAME = re.compile(r"d(\d\d)(_te)?\.(?:dat|mat)", re.IGNORECASE)
TEST_ONSET = 160  # normal samples at the start of a test run, in both forms
RIETH_TRAINING_ONSET = 20
RIETH_TRAINING_SAMPLES = 500


def _make_labels(fault: int, after_onset: np.ndarray) -> np.ndarray:
    return np.where(after_onset & (fault > 0), f"idv{fault}", NORMAL)  # Fault 0 is normal operation.


def read_classic_file(path: Path, settings: DataConfig) -> pd.DataFrame | None:
    """Return a classic file's tag columns and labels, or None for a file of another name or shape.

    `dNN.dat` has its fault throughout, and `dNN_te.dat` from row 160.
    """
    match = _CLASSIC_FILE_NAME.fullmatch(path.name)
    if match is None:
        return None
    try:
        if path.suffix.lower() == ".mat":
            (table,) = (read_scientific_file(path, settings) or {}).values()
            values = table.frame.to_numpy()
        else:
            with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty file.
                values = np.loadtxt(path, ndmin=2)
    except (ValueError, OSError):
        return None
    if len(values) in _TAG_COUNTS and values.shape[1] > len(TAGS):  # d00.dat is transposed.
        values = values.T
    if values.shape[1] not in _TAG_COUNTS:
        return None
    frame = pd.DataFrame(values, columns=TAGS[: values.shape[1]])
    onset = TEST_ONSET if match[2] else 0
    return frame.assign(label=_make_labels(int(match[1]), frame.index >= onset))


def split_rieth_runs(frame: pd.DataFrame, name: str) -> Iterator[tuple[str, pd.DataFrame, bool]]:
    """Yield the name, labeled rows and test flag of each run in a Rieth table, and nothing for other tables.

    The fault starts after sample 20 of a training run (500 samples) and after sample 160 of a test run. The
    file's `name` identifies a test table that was truncated.
    """
    key_columns = [find_column(frame.columns, [key]) for key in ("faultNumber", "simulationRun", "sample")]
    fault_column, run_column, sample_column = key_columns
    if None in key_columns:
        return
    keys = frame[key_columns].apply(pd.to_numeric, errors="coerce")
    if not np.isfinite(keys.to_numpy(dtype=float, na_value=np.nan)).all():
        raise WcnnError(f"some rows have no number in {format_names(key_columns)}. Remove them.")
    frame = frame.assign(**keys)
    is_long = bool(frame[sample_column].max() > RIETH_TRAINING_SAMPLES)
    is_test = is_long or "testing" in Path(name).name.lower()
    onset = TEST_ONSET if is_test else RIETH_TRAINING_ONSET
    for (fault, run_number), run in frame.groupby([fault_column, run_column]):
        run = run.sort_values(sample_column)
        labels = _make_labels(int(fault), run[sample_column].to_numpy() > onset)
        rows = run.drop(columns=key_columns).assign(label=labels)
        yield f"{name}#fault{int(fault)}-run{int(run_number)}", rows, is_test
