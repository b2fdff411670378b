"""Selection of the windows to explain, and of the normal windows that are their attribution baselines."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.data.recording import Recording
from wcnn.monitoring.inference.batch_prediction import iterate_classified_batches
from wcnn.monitoring.inference.model_components import ModelComponents

MAX_NORMAL_WINDOW_COUNT = 1000  # The baselines are sampled from this many of the newest normal windows.


class ScoredWindow(NamedTuple):
    """A window with the outputs of the classifier and the anomaly detector for it."""

    sample_index: int  # of its newest row, in the recording
    rows: np.ndarray  # rows x tags in plant units, with imputed values for failed sensors
    probabilities: np.ndarray  # by class, calibrated
    is_normal: bool  # according to both the classifier and the detector


def scan_windows(
    model: ModelComponents, recording: Recording
) -> Iterator[tuple[ScoredWindow, Sequence[np.ndarray]]]:
    """Yield each classified window with the newest normal windows before it, valid until the next one."""
    normal_windows: deque[np.ndarray] = deque(maxlen=MAX_NORMAL_WINDOW_COUNT)
    window = None
    for sample_indices, batch, probabilities in iterate_classified_batches(model, recording):
        is_in_control = batch.scores.score <= max(model.config.monitor.score_threshold, 1)
        is_normal = is_in_control & (probabilities.argmax(1) == NORMAL_INDEX)
        for index, start in enumerate(batch.starts):
            if window is not None and window.is_normal:
                normal_windows.append(window.rows)
            rows = batch.rows[start : start + model.window]
            window = ScoredWindow(int(sample_indices[index]), rows, probabilities[index], is_normal[index])
            yield window, normal_windows


def sample_evenly(windows: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    """Split `windows` into up to `count` equal groups, and return each one's middle window."""
    groups = np.array_split(np.arange(len(windows)), count)
    return [windows[group[len(group) // 2]] for group in groups if len(group)]
