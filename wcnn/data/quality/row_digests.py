"""Digests of a sample of rows, by which a model recognizes its training data without storing any of it."""

import zlib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from wcnn.data.recording import Recording, to_seconds

SAMPLE_SIZE = 256
_MANTISSA_LEVELS = 2**12  # Most rows keep their digest when they are exported at another precision.


def _compute_digests(recording: Recording, tags: Sequence[str]) -> list[int]:
    """Return a checksum of each row's rounded values and, if it has one, its date."""
    mantissas, exponents = np.frexp(np.nan_to_num(recording.select(tags), posinf=0, neginf=0))
    columns = [np.rint(mantissas * _MANTISSA_LEVELS), exponents]
    if isinstance(recording.time, pd.DatetimeIndex):
        columns.append(np.nan_to_num(to_seconds(recording.time)))
    return [zlib.crc32(row.tobytes()) for row in np.column_stack(columns).astype("<i8")]


def sample_row_digests(recordings: Sequence[Recording], tags: Sequence[str]) -> str:
    """Return the digests of about `SAMPLE_SIZE` evenly spaced rows, as one hexadecimal string."""
    stride = 1 + sum(map(len, recordings)) // SAMPLE_SIZE
    samples = [recording[np.arange(len(recording))[::-stride]] for recording in recordings]
    return "".join(f"{digest:08x}" for sample in samples for digest in _compute_digests(sample, tags))


def find_sampled_rows(recordings: Sequence[Recording], digests: str) -> np.ndarray:
    """Return a mask over all rows of those in `digests`. The recordings must have the sampled tags."""
    row_digests = [digest for run in recordings for digest in _compute_digests(run, run.tags)]
    return np.isin(row_digests, np.frombuffer(bytes.fromhex(digests), dtype=">u4"))
