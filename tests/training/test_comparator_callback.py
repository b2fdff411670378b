"""The comparator's tuning episodes and monitoring charts."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
from lightning.pytorch.loggers import TensorBoardLogger

from wcnn.data.preprocessing.segments import Segment
from wcnn.training.comparator_callback import (
    MAX_TUNING_ROW_COUNT,
    ComparatorCallback,
    _iterate_fault_episodes,
)


def make_dataset(class_indices):
    segment = Segment(np.arange(len(class_indices))[:, None], class_indices)
    return SimpleNamespace(segments={"validation": [segment]}, classes=["normal", "leak", "noise"], period=60)


def test_long_lookback_does_not_reduce_fault_rows():
    dataset = make_dataset(np.repeat([0, 1], 1500))
    ((rows, onset),) = _iterate_fault_episodes(dataset, lookback=1000)
    assert rows[onset:, 0].tolist() == list(range(1500, 1500 + MAX_TUNING_ROW_COUNT))


def test_each_fault_class_of_one_segment_is_charted_once():
    dataset = make_dataset(np.repeat([0, 1, 0, 2, 0, 1, -1], 20))
    callback = ComparatorCallback()
    callback.comparator = SimpleNamespace(score_samples=lambda values: values[:, 0].astype(float))
    logger = mock.Mock(TensorBoardLogger)
    callback.score(dataset, "validation", logger)
    assert [call.args for call in logger.experiment.add_scalar.call_args_list] == [
        (f"views_of_comparator_validation/{name}", onset + step, step)
        for name, onset in {"leak": 20, "noise": 60, "other": 120}.items()
        for step in range(-10, 20)
    ]
