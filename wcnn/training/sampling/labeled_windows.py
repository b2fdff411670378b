"""A split's windows as a map-style Dataset, for a stock `DataLoader`."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from wcnn.data.preprocessing.segments import Segment
from wcnn.training.sampling.window_dataset import WindowDataset


class LabeledWindows(Dataset[tuple[Tensor, Tensor]]):
    """All (window, target) pairs of a stage's classes, in recording order, on the CPU and not augmented.

    Args:
        windows: The split's windows.
        segments: The segments that they were cut from.
        outputs: Each class's output index in the stage, or -1 if the stage omits the class.
        classes: The class names.
    """

    def __init__(
        self,
        windows: WindowDataset,
        segments: Sequence[Segment],
        outputs: Sequence[int],
        classes: Sequence[str],
    ) -> None:
        targets = windows.get_targets(outputs)
        self._indices = np.flatnonzero(targets >= 0)
        self._rows = windows.rows.cpu()  # DataLoader workers cannot use CUDA tensors.
        self._length = windows.length
        self._starts = windows.starts[self._indices]
        self._labels = np.array(classes, dtype=object)[windows.classes[self._indices]]
        self._is_scored = windows.is_scored[self._indices]
        self._segments = segments
        self.targets = torch.from_numpy(targets[self._indices])
        # Each segment's first rows end no window.
        self._first_end = (sum(map(len, segments)) - len(targets)) // len(segments)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self._starts[index]
        return self._rows[start : start + self._length].clone(), self.targets[index].clone()

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each window: the `recording`, `time` and `label` of its last sample, and `is_scored`."""
        frames = [
            pd.DataFrame(
                {"recording": segment.recording_name, "time": segment.get_times()[self._first_end :]}
            )
            for segment in self._segments
        ]
        table = pd.concat(frames).iloc[self._indices].reset_index(drop=True)
        return table.assign(label=self._labels, is_scored=self._is_scored)
