"""New data of the simulated plant with chosen changes, and alarm logs for it."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import wcnn

STDS = np.array([12, 0.5, 4, 2, 0.4, 8])
LOAD = np.array([1, 0.8, 0, 0.5, 0.7, 1]) * STDS


@pytest.fixture(scope="session")
def helpers(plant):
    """Functions that generate and modify data of the simulated plant, and that check a model on it."""

    def simulate_run(seed=1, rows=2000):
        return plant.make_run(seed=seed, rows=rows).drop(columns="label")

    def add_offsets(frame, offsets, start=0, stop=None):
        frame = frame.copy()
        frame.loc[frame.index[start:stop], plant.tags] += offsets
        return frame

    def make_step(tag, size):
        return size * STDS * (np.array(plant.tags) == tag)

    def write_log(frame, *alarms):
        """Write a log of (first row, last row or None, verdict), and return the settings that name it."""
        times = frame["time"].to_numpy()
        rows = [(times[first], last and times[last], "leak", verdict) for first, last, verdict in alarms]
        pd.DataFrame(rows, columns=["start", "end", "diagnosis", "verdict"]).to_csv("alarms.csv", index=False)
        return {"data.events": "alarms.csv"}

    def is_in_control(model, frame):
        readings = model.predict(frame)
        return readings["alarm"].mean() < 0.02 and (readings["status"] == "drifted").mean() < 0.1

    def is_step_detected(model, frame, tag="LI-4"):
        """Return whether a lasting step of four standard deviations alarms at once, on its tag."""
        readings = model.predict(add_offsets(frame, make_step(tag, 4), start=-300))[-290:]
        return readings["alarm"].all() and readings["tags"].iloc[0][0] == tag

    def get_messages(model):
        return " ".join(model.summary["findings"])

    return SimpleNamespace(
        load_offsets=LOAD,
        stds=STDS,
        simulate_run=simulate_run,
        add_offsets=add_offsets,
        make_step=make_step,
        write_log=write_log,
        is_in_control=is_in_control,
        is_step_detected=is_step_detected,
        get_messages=get_messages,
    )


@pytest.fixture(scope="session")
def nonstationary(helpers, tmp_path_factory):
    """A detector of a nonstationary plant, and 4,000 rows that follow its training data."""
    walk = np.random.default_rng(0).normal(size=(9000, 6)).cumsum(axis=0)
    walk -= pd.DataFrame(walk).ewm(span=1500).mean().to_numpy()
    data = helpers.add_offsets(helpers.simulate_run(rows=9000), 0.1 * walk * STDS)
    settings = {"trainer.figures": False, "trainer.logs": str(tmp_path_factory.mktemp("logs"))}
    model = wcnn.train("detector", data[:5000], settings)
    assert not model.detector.is_stationary
    return model, data[5000:].reset_index(drop=True)
