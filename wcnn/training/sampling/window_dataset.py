"""The sliding windows of a split, sliced on demand from one tensor of rows."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from wcnn.data.preprocessing.segments import Segment, count_rows_since_class_change, find_observable_rows

BLOCK_VALUE_COUNT = 2**19  # Values preprocessed at a time, which bounds the size of the float64 copy.


class WindowDataset:
    """A split's rows, stored once, and an index of its sliding windows.

    Args:
        segments: Contiguous segments, each at least one window long.
        window: The number of raw rows in a window.
        prepare: Maps raw rows to a network's input. It may drop leading rows, which it uses as lags.

    Attributes:
        rows: The preprocessed rows of all segments, concatenated.
        length: The number of preprocessed rows in a window.
        starts: The index in `rows` of each window's first row.
        classes: The class index of each window's last row, or -1 for a class without training windows.
        rows_since_onset: The number of consecutive rows before each window's last row that have its class.
        is_single_class: Whether all rows of each window have one class.
        is_scored: Whether each window is single-class, or ends late in a fault shorter than a window.
        boundaries: The index in `rows` at which each segment after the first begins.
    """

    def __init__(self, segments: Sequence[Segment], window: int, prepare: Callable[[Tensor], Tensor]) -> None:
        self.length, column_count = prepare(torch.from_numpy(segments[0].values[:window].astype(float))).shape
        lag_count = window - self.length
        block_size = max(window, BLOCK_VALUE_COUNT // column_count)

        self.rows = torch.empty(sum(len(segment) - lag_count for segment in segments), column_count)
        starts = []
        offset = 0
        for segment in segments:
            starts.append(offset + np.arange(len(segment) - window + 1))
            for start in range(0, len(segment) - lag_count, block_size):
                raw_block = segment.values[start : start + block_size + lag_count]
                block = prepare(torch.from_numpy(raw_block.astype(float)))
                self.rows[offset : offset + len(block)] = block
                offset += len(block)

        labels = [segment.classes for segment in segments]
        ends = slice(window - 1, None)  # the rows of a segment that end a window
        self.starts = np.concatenate(starts)
        self.classes = np.concatenate([classes[ends] for classes in labels])
        self.rows_since_onset = np.concatenate(
            [count_rows_since_class_change(classes)[ends] for classes in labels]
        )
        self.is_single_class = self.rows_since_onset >= window - 1
        self.is_scored = np.concatenate([find_observable_rows(classes, window)[ends] for classes in labels])
        self.boundaries = np.array([segment_starts[0] for segment_starts in starts[1:]], dtype=int)

    def move_to_gpu(self, device: torch.device) -> None:
        """Move the rows to a GPU if they need under half of its free memory. Otherwise batches are copied."""
        if device.type != "cuda" or self.rows.is_cuda:
            return
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if 2 * self.rows.nbytes < free_bytes:
            self.rows = self.rows.to(device)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        """Return `array` as a tensor on the device of `rows`."""
        return torch.from_numpy(array).to(self.rows.device)

    def slice_windows(self, starts: Tensor) -> Tensor:
        """Return windows x length x columns: copies of the windows at `starts`, on the device of `rows`."""
        row_indices = starts[:, None] + torch.arange(self.length, device=starts.device)
        return self.rows.index_select(0, row_indices.flatten()).view(len(starts), self.length, -1)

    def get_batch(self, indices: np.ndarray) -> Tensor:
        """Return the windows with these indices, on the CPU."""
        return self.slice_windows(self.to_tensor(self.starts[indices])).cpu()

    def select_balanced(self, max_count: int, is_eligible: np.ndarray) -> np.ndarray:
        """Return the indices of about `max_count` evenly spaced eligible windows, ordered by class.

        Each class gets an equal number, and at least two. A class with fewer windows gets all of them.
        """
        present_classes = np.unique(self.classes[is_eligible])
        selected = [np.empty(0, dtype=int)]
        for class_index in present_classes:
            candidates = np.flatnonzero(is_eligible & (self.classes == class_index))
            count = min(len(candidates), max(2, max_count // len(present_classes)))
            selected.append(candidates[np.linspace(0, len(candidates) - 1, count).astype(int)])
        return np.concatenate(selected)

    def get_targets(self, outputs: Sequence[int]) -> np.ndarray:
        """Return each window's output index in a stage, or -1, given each class's in `outputs`."""
        return np.array([*outputs, -1])[self.classes]  # The class index -1 selects the appended -1.
