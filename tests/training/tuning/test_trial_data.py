"""Trials with different windows and lags are scored on the same rows, and see no test rows."""

import numpy as np
import pytest

import wcnn
from wcnn.training import PlantDataModule
from wcnn.training.tuning.trial_data import create_trial_data


def list_scored_rows(data):
    """Return the standardized last row, and the class, of each window that a trial is scored on."""
    windows = data.windows("validation")
    indices = windows.select_balanced(200, windows.is_scored)
    last_rows = windows.get_batch(indices)[:, -1, : data.front.tags].numpy()
    return last_rows * data.front.scale.numpy() + data.front.mean.numpy(), windows.classes[indices]


@pytest.mark.parametrize(("window", "lags"), [(16, 0), (33, 2), (60, 1)])
def test_validation_windows_end_on_same_rows(plant, window, lags):
    data = PlantDataModule("plant", plant.make_history(), {"model.window": 60})
    view = create_trial_data(data, data.config.updated({"model.window": window, "model.lags": lags}))
    assert view.shape == (window - lags, 12) == tuple(view.windows("train").get_batch(np.arange(1)).shape[1:])
    assert view.corpus.segments["train"] is data.corpus.segments["train"]
    for actual, expected in zip(list_scored_rows(view), list_scored_rows(data)):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_search_varies_window_and_lags(plant):
    space = {"model.window": [20, 70], "model.lags": [1]}
    search = {"search": {"stage": "preliminary", "sampler": "grid", "space": space}}
    settings = plant.settings | search | {"model.preliminary.steps": 2, "model.preliminary.epochs": 1}
    wcnn.search("plant", plant.make_history(), settings, trials=1)
    result = wcnn.search("plant", plant.make_history(), settings)
    assert result.table.sort_values("trial")["mflops"].diff().iloc[1] > 0
    assert (result.get_config(0).model.window, result.get_config(0).model.lags) == (20, 1)


def test_window_range_that_would_expose_test_rows_is_rejected(plant):
    runs = [plant.make_run(rows=3000), plant.make_run("leak"), plant.make_run("leak", seed=1)]
    with pytest.raises(wcnn.WcnnError, match=r"would see the test rows of model\.window=20"):
        wcnn.search("plant", runs, {"search.space": {"model.window": [20, 100]}})
