"""Replaying the training history through the control charts, out of fold."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wcnn.detectors.adaptive.parameters import Parameters
from wcnn.detectors.adaptive.statistics import ChartValues, ControlCharts


class MaskedRows(NamedTuple):
    """Contiguous rows x tags, and the mask of the values that are valid and not interpolated."""

    values: np.ndarray
    valid: np.ndarray


def get_valid_mask(parameters: Parameters, segments: Sequence[MaskedRows]) -> np.ndarray:
    """Return the mask of valid values for the rows of `replay_segments`."""
    return np.concatenate([segment.valid[parameters.constants.warm_up_rows :] for segment in segments])


def replay_segments(
    folds: Sequence[Parameters], segments: Sequence[MaskedRows], extract: Callable[[ChartValues], np.ndarray]
) -> np.ndarray:
    """Return the arrays that `extract` stacks (n x rows x tags) for all rows after each warm-up, in float32.

    `segments` contain the standardized watched tags. `folds` has the parameters for each equal part of their
    rows, whose regressions were fitted without that part.
    """
    warm_up_rows = folds[0].constants.warm_up_rows
    row_count = sum(len(segment.values) - warm_up_rows for segment in segments)
    row_index = 0
    blocks = []
    for segment in segments:
        charts = ControlCharts(folds[0])
        for rows in charts.split_rows(len(segment.values)):
            charts.parameters = folds[row_index * len(folds) // row_count]
            chart_values, _ = charts.update(segment.values[rows])
            if rows.start >= warm_up_rows:
                blocks.append(extract(chart_values).astype(np.float32))
                row_index += rows.stop - rows.start
    return np.concatenate(blocks, axis=1)
