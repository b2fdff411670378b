"""A tag near 1e9 that changes by 1 is monitored through every interface, and rounding error is no signal."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.data.precision import round_for_display
from wcnn.data.preprocessing.shutdown_rule import StopRule, propose_stop_rule
from wcnn.data.readers.reader import read
from wcnn.evaluation.html import chart_data

OFFSET = 1e9
ONSET = 300
FIXTURES = Path(__file__).parent / "fixtures"


def generate_frame(row_count, seed, step=0.0):
    """Return four Gaussian tags with a standard deviation of 1. `large` has a step at row `ONSET`."""
    noise = np.random.default_rng(seed).normal(size=(row_count, 4))
    frame = pd.DataFrame((noise + np.array([OFFSET, 87, 50, 20])).round(3), columns=["large", "A", "B", "C"])
    frame.loc[ONSET:, "large"] += step
    return frame.assign(time=pd.date_range("2026-03-13", periods=row_count, freq="min"))


def train_model(preset, data, log_directory, settings=None):
    logging_settings = {"trainer.logs": str(log_directory), "trainer.figures": False}
    return wcnn.train(preset, data, (settings or {}) | logging_settings)


def to_long_format(frame):
    return frame.melt("time", var_name="tag").sort_values("time", kind="stable")


@pytest.fixture(scope="module")
def offset_detector(tmp_path_factory):
    directory = tmp_path_factory.mktemp("offset")
    generate_frame(3000, 0).to_csv(directory / "history.csv", index=False)
    return wcnn.load(train_model("detector", directory / "history.csv", directory).save(directory / "model"))


@pytest.mark.parametrize("preset", ["detector", "detector-paper"])
def test_step_alarm_is_independent_of_offset(preset, tmp_path):
    readings = []
    for offset in (0, OFFSET):
        history, live = generate_frame(3000, 0), generate_frame(400, 1, step=20)
        for frame in (history, live):
            frame["large"] -= offset
        readings.append(train_model(preset, history, tmp_path).predict(live))
    assert not readings[0]["alarm"][:ONSET].any()
    assert readings[0]["alarm"][ONSET + 10 :].all()
    np.testing.assert_allclose(readings[0]["score"], readings[1]["score"], rtol=1e-3)


@pytest.mark.parametrize("interface", ["csv", "parquet", "long file", "samples", "values", "standard input"])
def test_every_interface_matches_frame_readings(offset_detector, interface, cli, assert_readings_equal):
    frame = generate_frame(340, 1, step=20)
    expected = offset_detector.predict(frame).drop(columns="time")
    if interface == "samples":
        monitor = wcnn.Monitor(offset_detector)
        readings = [monitor.update(sample) for sample in frame.to_dict("records")]
    elif interface == "values":
        parts = wcnn.Monitor(offset_detector).follow([to_long_format(frame).to_dict("records")])
        readings = [reading for part in parts for reading in part]
    elif interface == "standard input":
        result = cli("monitor", offset_detector.save("model"), "-", stdin=frame.to_csv(index=False).encode())
        readings = list(map(json.loads, result.out.splitlines()))
    elif interface == "parquet":
        frame.to_parquet("live.parquet")
        readings = offset_detector.predict("live.parquet")
    else:
        (frame if interface == "csv" else to_long_format(frame)).to_csv("live.csv", index=False)
        readings = offset_detector.predict("live.csv")
    readings = pd.DataFrame(readings)[expected.columns]
    assert_readings_equal(readings, expected)
    assert readings["alarm"].iloc[-1]
    assert readings["deviations"].iloc[-1]["large"] == expected["deviations"].iloc[-1]["large"]


def test_resampling_keeps_all_digits():
    frame = generate_frame(100, 0)
    (recording,) = read(frame, wcnn.Config().updated({"data.resample": "2min"}).data)
    np.testing.assert_array_equal(recording.select(["large"])[:, 0], frame["large"][::2])


def test_deviations_and_alarm_log_show_significant_digits(offset_detector):
    frame = generate_frame(340, 1)
    frame.loc[ONSET:, ["large", "A"]] = [OFFSET + 20, float(np.float32(107.2))]
    with wcnn.Monitor(offset_detector, alarms="alarms.csv") as monitor:
        deviations = [monitor.update(sample) for sample in frame.to_dict("records")][-1].deviations
    assert (deviations["large"]["value"], deviations["A"]["value"]) == (1000000020, 107.2)
    assert deviations["large"]["expected"] == pytest.approx(OFFSET, abs=3)
    assert "large: 1000000020 (expected" in Path("alarms.csv").read_text()


def test_cnn_classifies_fault_on_offset_tag_and_export_is_rejected(plant, tmp_path, assert_readings_equal):
    def add_offset(frame):
        return frame.assign(**{"LI-4": frame["LI-4"] + OFFSET})

    model = train_model("plant", list(map(add_offset, plant.make_history())), tmp_path, plant.settings)
    frame = add_offset(plant.make_run("leak", 60))
    readings = model.predict(frame)
    assert not readings["alarm"][:200].any()
    assert (readings["label"][240:] == "leak").all()
    monitor = wcnn.Monitor(model)
    assert_readings_equal(
        [monitor.update(sample) for sample in frame[:260].to_dict("records")], readings[:260]
    )
    assert model.explain(frame, at=frame["time"][300], baselines=2).tags.index[0] == "LI-4"
    with pytest.raises(wcnn.WcnnError, match="float32, which rounds LI-4"):
        wcnn.export(model, "model.onnx")


def test_integer_offset_tag_is_not_parsed_as_timestamps():
    frame = generate_frame(300, 0).drop(columns="time")
    frame["large"] = np.rint(OFFSET + 3 * (frame["large"] - OFFSET))
    (recording,) = read(frame)
    assert (recording.time, recording.tags[0]) == (None, "large")


@pytest.mark.parametrize(
    ("comparison", "values", "expected"),
    [
        ("X < 1000000010", [OFFSET, OFFSET + 9, OFFSET + 10, OFFSET + 20], [True, True, False, False]),
        ("X = 0.1", [0.1, float(np.float32(0.1)), 0.1001], [True, True, False]),
        ("X > 0.1", [0.1, float(np.float32(0.1)), 0.1001], [False, False, True]),
    ],
)
def test_stop_rule_resolves_large_values_and_accepts_float32_sources(comparison, values, expected):
    assert StopRule([comparison], ["X"]).find_stopped_rows(np.array(values)[:, None]).tolist() == expected


def test_proposed_stop_rule_has_enough_digits():
    running = OFFSET + np.random.default_rng(0).normal(size=(100, 1))
    rule = StopRule([propose_stop_rule(running - 30, running, ["X"])], ["X"])
    assert rule.find_stopped_rows(running - 30).all()
    assert not rule.find_stopped_rows(running).any()


@pytest.mark.parametrize(("level", "step"), [(87.2, 0.01), (1e7 / 3, 1), (OFFSET, 20)])
def test_rounding_error_of_constant_tag_is_ignored(level, step, tmp_path):
    history = generate_frame(3000, 0)
    history["constant"] = level + np.spacing(level) * np.random.default_rng(0).integers(-3, 4, len(history))
    live = generate_frame(400, 1).assign(constant=float(np.float32(level)))
    live.loc[ONSET:, "constant"] += step
    statuses = train_model("detector", history, tmp_path).predict(live)["status"]
    assert set(statuses[100:ONSET]) == {"normal"}
    assert set(statuses[ONSET:]) <= {"normal", "drifted"}
    assert statuses.iloc[-1] == "drifted"


def test_inspection_and_charts_keep_source_digits():
    frame = generate_frame(300, 0).astype({"A": np.float32})
    maxima = {tag["tag"]: tag["max"] for tag in wcnn.inspect(frame)["tags"]}
    assert (maxima["large"], maxima["A"]) == (frame["large"].max(), float(str(frame["A"].max())))
    assert [
        chart_data.encode_trend(tag, frame[tag].to_numpy(), 300)["isDouble"] for tag in ("large", "B")
    ] == [
        True,
        False,
    ]


@pytest.mark.parametrize("name", ["format-1/detector", "format-2/detector", "format-2/cnn"])
def test_stored_model_rounds_input_to_float32(name):
    model = wcnn.load(wcnn.load(FIXTURES / name).save("converted"))
    frame = pd.read_csv(FIXTURES / "format-1" / "feed.csv")[:300]
    expected = model.predict(frame.astype(dict.fromkeys(model.tags, np.float32)))
    pd.testing.assert_frame_equal(model.predict(frame), expected, check_exact=True)
    assert not replace(model, input_dtype="float64").predict(frame)["score"].equals(expected["score"])


def test_stored_state_recognizes_resent_samples():
    state = shutil.copy(FIXTURES / "format-2" / "detector.state", "state")
    frame = pd.read_csv(FIXTURES / "format-2" / "clean-feed.csv")[:200]
    with wcnn.Monitor(wcnn.load(FIXTURES / "format-2" / "detector"), state) as monitor:
        statuses = {monitor.update(sample).status for sample in frame.to_dict("records")}
    assert statuses == {"no_data"}


@pytest.mark.parametrize(
    ("value", "reference", "expected"),
    [
        (751.1898, 706, 751.2),
        (751.1898, 751.2, 751.19),
        (1e9 + 20.4, 1e9, 1000000020),
        (0.000123456, 1500, 0.0001235),
        (-2.9000000953674316, -2.9000000953674316, -2.9),
        (0, 5, 0),
    ],
)
def test_displayed_values_keep_digits_that_resolve_difference(value, reference, expected):
    assert round_for_display(value, reference) == expected
