"""Fast scoring of many detectors on one recording: its rows are validated once, and then replayed.

The alarms equal the monitor's, except that a missing tag does not prolong one.
"""

from dataclasses import dataclass, field

import numpy as np

from wcnn.data.readers.reader import read
from wcnn.detectors.base import Scores
from wcnn.monitoring.inference.alarm_delay import AlarmDelay
from wcnn.monitoring.inference.batch_prediction import get_data_config, iterate_chunks
from wcnn.monitoring.inference.feature_pipeline import FeaturePipeline


@dataclass
class InputRecorder:
    """A tracker that stores its inputs, and scores each row with its index."""

    rows: list = field(default_factory=list)
    missing: list = field(default_factory=list)
    row_count: int = 0

    def update(self, rows, missing):
        self.rows.append(rows.copy())
        self.missing.append(missing.copy())
        self.row_count += len(rows)
        return Scores(np.arange(self.row_count - len(rows), self.row_count), explain=None)

    def correct_recent_rows(self, corrections):
        """Do nothing: the adaptive detector uses no imputed value."""


class RecordingReplay:
    """The detector's inputs for one frame and, for each sample, its row, its status and the guard's ratio."""

    def __init__(self, model, frame):
        (self.recording,) = read(frame, get_data_config(model, with_labels=True), model.format)
        self.config = model.config.monitor
        features = FeaturePipeline(model)
        features.tracker = recorder = InputRecorder()
        sample_count = len(self.recording)
        self.row_indices = np.full(sample_count, -1)
        self.is_diagnosed = np.zeros(sample_count, dtype=bool)
        self.guard_scores = np.zeros(sample_count)
        (chunk,) = iterate_chunks(model, self.recording, sample_count)
        for batch in features.process_samples(*chunk).batches:
            self.row_indices[batch.samples] = batch.scores.score
            self.is_diagnosed[batch.samples] = batch.status is None
            if batch.guard_ratios is not None:
                self.guard_scores[batch.samples] = batch.guard_ratios.max(axis=1)
        self.rows, self.missing = np.concatenate(recorder.rows), np.concatenate(recorder.missing)

    def compute_scores(self, detector):
        """Return each sample's score by `detector` or the guard, or NaN if it has none."""
        scores = detector.create_tracker().update(self.rows, self.missing).score
        return np.where(self.row_indices < 0, np.nan, np.maximum(scores[self.row_indices], self.guard_scores))

    def compute_alarms(self, scores, score_threshold):
        """Return each sample's alarm state. A sample that is not diagnosed clears no alarm."""
        alarm = AlarmDelay(self.config.on_delay, self.config.off_delay)
        is_active, states = False, []
        for score, is_diagnosed in zip(scores.tolist(), self.is_diagnosed.tolist()):
            if is_diagnosed or (not is_active and score >= 0):
                is_active = alarm.update(score > score_threshold)
            states.append(is_active)
        return np.array(states)
