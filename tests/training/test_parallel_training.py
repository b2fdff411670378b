"""Training and evaluation on several cores give the results of one."""

import numpy as np
import pandas as pd
import pytest
import torch

import wcnn
from wcnn.evaluation import report


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(report, "MIN_PARALLEL_ROW_COUNT", 0)


def test_components_fitted_beside_the_networks_give_the_same_model(plant, history, model, two_cores):
    thread_count = torch.get_num_threads()
    parallel_model = wcnn.train("plant", history, plant.settings)
    assert torch.get_num_threads() == thread_count
    assert parallel_model.summary["smallest_steps"] == model.summary["smallest_steps"]
    np.testing.assert_allclose(parallel_model.profiles.means, model.profiles.means, atol=1e-6)
    assert parallel_model.summary["test"]["mean_window_fdr"] == pytest.approx(
        model.summary["test"]["mean_window_fdr"], abs=1
    )


def test_parallel_evaluation_equals_prediction_of_each_recording(history, model, two_cores):
    result = wcnn.evaluate(model, history)
    assert len(result.recordings) > 2
    for recording, readings in zip(result.recordings, result.readings, strict=True):
        pd.testing.assert_frame_equal(readings, model.predict(recording.to_frame()))
