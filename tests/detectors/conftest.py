"""A simulated plant of six correlated tags with mean 50 and std 0.7, whose data tests can modify."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import wcnn

TAGS = [f"T{number}" for number in range(6)]
HISTORY_ROWS = 7200


class PlantCase:
    """`history` and `live` are frames of one run. A nonstationary plant adds a random walk to each tag."""

    def __init__(self, seed=0, is_nonstationary=False, live_rows=3000):
        self.rng = np.random.default_rng(seed)
        self.is_nonstationary = is_nonstationary
        row_count = HISTORY_ROWS + live_rows
        factors = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], self.rng.normal(size=(row_count, 2)), axis=0)
        angles = self.rng.uniform(0, 1.5, len(TAGS))
        self.loadings = 0.65 * np.array([np.cos(angles), np.sin(angles)])
        values = 50 + factors @ self.loadings + 0.25 * self.rng.normal(size=(row_count, len(TAGS)))
        values += is_nonstationary * lfilter([0.05], [1, -0.9995], self.rng.normal(size=values.shape), axis=0)
        frame = pd.DataFrame(values, columns=TAGS)
        self.history = frame[:HISTORY_ROWS].copy()
        self.live = frame[HISTORY_ROWS:].reset_index(drop=True)

    def add_tag(self, tag, generate_values):
        """Add a tag whose values `generate_values` computes from the row indices."""
        values = np.asarray(generate_values(np.arange(HISTORY_ROWS + len(self.live))), dtype=float)
        self.history[tag] = values[:HISTORY_ROWS]
        self.live[tag] = values[HISTORY_ROWS:]

    def train_model(self, preset="detector", **settings):
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        self.model = wcnn.train(preset, self.history, settings | {"trainer.figures": False})
        self.messages = " ".join(self.model.summary["findings"])
        self.set_aside = {(period["kind"], period["tag"]) for period in self.model.summary["set_aside"]}
        return self.model

    def assert_detects_step_only(self, step=5.0):
        """Assert few false alarms, and that a step on T1 alarms within ten rows and is ranked first."""
        assert self.model.predict(self.live)["alarm"].mean() < 0.02
        stepped = self.live.copy()
        stepped.loc[len(stepped) - 1000 :, "T1"] += step
        readings = self.model.predict(stepped)[-1000:]
        assert readings["alarm"].iloc[9]
        assert readings["tags"].iloc[9][0] == "T1"
        # On a stationary plant the alarm lasts.
        assert self.is_nonstationary or readings["alarm"].iloc[10:].all()


@pytest.fixture
def make_case():
    return PlantCase


@pytest.fixture(params=["stationary", "nonstationary"])
def case(request):
    return PlantCase(is_nonstationary=request.param == "nonstationary")
