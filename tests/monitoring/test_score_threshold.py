import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import wcnn

KEY = "monitor.score_threshold"
THRESHOLDS = [0.4, 0.8, 1, 1.5, 3, 8, 1e6]


@pytest.fixture(scope="module")
def frame(plant):
    """Normal operation with steps of growing size, and a slow ramp that reaches the guard."""
    frame = plant.make_run(seed=41, rows=1500)
    for index, size in enumerate([0.5, 1, 2, 4]):
        frame.loc[200 * index + 200 : 200 * index + 230, "TI-5"] += size
    frame.loc[1000:, "TI-2"] += np.linspace(0, 25, 500)
    return frame


@pytest.mark.parametrize("name", ["detector", "model"])
def test_higher_threshold_flags_a_subset(name, frame, request):
    model = request.getfixturevalue(name)
    results = [model.with_settings({KEY: value}).predict(frame)[model.warm_up_rows :] for value in THRESHOLDS]
    for lower, higher in pairwise(results):
        assert not (higher["alarm"] & ~lower["alarm"]).any()
        assert higher["window_label"].equals(lower["window_label"])
    assert results[0]["alarm"].sum() > results[2]["alarm"].sum() > results[-1]["alarm"].sum()
    for value, readings in zip(THRESHOLDS, results):
        assert readings["status"][readings["score"] > value].isin(["unknown", "fault"]).all()
        if name == "detector":
            assert ((readings["status"] == "unknown") == (readings["score"] > value)).all()
    for index in (0, -1):
        assert results[index]["score"].equals(results[2]["score"])


def test_threshold_is_saved_and_state_resumes_under_another(detector, frame):
    detector.with_settings({KEY: 1e6}).save("quiet")
    with wcnn.Monitor(detector, "state") as monitor:
        assert [monitor.update(sample) for sample in frame[740:815].to_dict("records")][-1].alarm
    with wcnn.Monitor(wcnn.load("quiet"), "state") as monitor:
        alarms = [monitor.update(sample).alarm for sample in frame[815:827].to_dict("records")]
    assert alarms == [True] * 9 + [False] * 3  # The alarm clears after the off-delay.


def test_commands_accept_threshold(detector, frame, cli):
    detector.save("model")
    frame.to_csv("today.csv", index=False)
    expected = detector.with_settings({KEY: 3}).predict(frame)
    lines = cli("monitor", "model", "today.csv", f"--set={KEY}=3").out.splitlines()
    assert pd.DataFrame(map(json.loads, lines))["alarm"].equals(expected["alarm"])
    report = wcnn.evaluate(detector, "today.csv", {KEY: 3})
    assert report.measures["comparator"]["far"] == pytest.approx(
        100 * (expected["score"].dropna() > 3).mean(), abs=0.01
    )
    assert (
        cli("evaluate", "model", "today.csv", f"--set={KEY}=3").out
        != cli("evaluate", "model", "today.csv").out
    )


def test_update_keeps_threshold(detector, plant):
    new = wcnn.update(detector, plant.make_run(seed=42, rows=2000).drop(columns="label"), settings={KEY: 2})
    assert new.config.monitor.score_threshold == 2


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "high"])
def test_invalid_threshold_is_rejected(detector, value):
    with pytest.raises(wcnn.WcnnError, match="score_threshold"):
        detector.with_settings({KEY: value})
