import gc
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.data.recording import to_seconds
from wcnn.monitoring.inference.onnx_classifier import OnnxClassifier
from wcnn.monitoring.inference.pipeline import Pipeline


def stream_frame(model, frame, **options):
    monitor = wcnn.Monitor(model, **options)
    return [monitor.update(sample) for sample in frame.to_dict("records")]


def make_corrupted_run(plant, seed):
    """Return a fault run with missing, out-of-range and frozen values, invalid times and gaps."""
    rng, frame = np.random.default_rng(seed), plant.make_run("leak", 50 + seed, rows=700, onset=400)
    for value, length in [(np.nan, 2), (np.nan, 40), (1e30, 1), (9e5, 3), (None, 60)]:
        start, tag = rng.integers(640), rng.choice(plant.tags)
        frame.loc[start : start + length - 1, tag] = frame.loc[start, tag] if value is None else value
    frame.loc[rng.integers(700), plant.tags] = np.nan
    frame.loc[rng.integers(1, 700), "time"] = frame["time"][0]
    gap = rng.integers(600)
    return frame.drop([*rng.integers(700, size=5), *range(gap, gap + 20)]).reset_index(drop=True)


@pytest.mark.parametrize("seed", range(4))
def test_batch_stream_reload_and_restart_agree(model, saved_model_path, plant, assert_readings_equal, seed):
    frame = make_corrupted_run(plant, seed)
    expected = model.predict(frame)
    assert_readings_equal(stream_frame(wcnn.load(saved_model_path), frame), expected)
    boundaries = [0, *sorted(np.random.default_rng(seed).integers(len(frame), size=4)), len(frame)]
    readings = []
    for start, stop in zip(boundaries, boundaries[1:]):
        readings += stream_frame(model, frame[start:stop], state="state")
    assert_readings_equal(readings, expected)


@pytest.mark.parametrize("seed", range(6))
def test_readings_are_independent_of_chunking(model, detector, plant, assert_readings_equal, seed):
    model, frame = [model, detector][seed % 2], make_corrupted_run(plant, seed)
    values = frame[plant.tags].to_numpy(float)
    seconds = to_seconds(pd.DatetimeIndex(frame["time"]))
    pipeline = Pipeline(model)
    boundaries = [0, *np.unique(np.random.default_rng(seed).integers(1, len(frame), size=40)), len(frame)]
    parts = [
        pd.DataFrame(pipeline.process_samples(values[start:stop], seconds[start:stop])).astype(object)
        for start, stop in zip(boundaries, boundaries[1:])
    ]
    assert_readings_equal(pd.concat(parts), model.predict(frame).drop(columns="time"))


@pytest.mark.parametrize("seed", range(3))
def test_readings_are_causal(model, plant, assert_readings_equal, seed):
    frame, row = make_corrupted_run(plant, seed), 150 * (seed + 1)
    changed = frame.copy()
    changed.loc[row:, plant.tags] *= 1.05
    assert_readings_equal(model.predict(changed)[:row], model.predict(frame)[:row])


def test_fault_is_labeled_early_with_top_tag_and_clears(model, plant):
    frame = plant.make_run("leak", 77, rows=600)
    frame.loc[400:, "LI-4"] += 10
    readings = model.predict(frame.set_index(frame.index + 1000))
    assert readings.index[0] == 1000
    assert readings["status"].tolist()[:50] == ["warming_up"] * 49 + ["normal"]
    assert not readings["alarm"].iloc[:200].any()
    fault_readings = readings.iloc[215:400]
    assert fault_readings["alarm"].all()
    assert (fault_readings["label"] == "leak").mean() > 0.95
    assert {tags[0] for tags in fault_readings["tags"]} == {"LI-4"}
    assert readings.iloc[-1][["status", "alarm", "tags"]].tolist() == ["normal", False, []]


def test_unseen_fault_is_unknown(model, detector, plant):
    for candidate in (model, detector):
        fault_readings = candidate.predict(plant.make_run("heat", 5))[240:]
        assert (fault_readings["status"] == "unknown").all()
        assert fault_readings["alarm"].all()
        assert fault_readings["label"].isna().all()
        assert {tags[0] for tags in fault_readings["tags"]} == {"TI-5"}
    assert fault_readings["window_label"].isna().all()


def test_tags_match_by_name_and_untimed_rows_get_indices(model, plant, assert_readings_equal):
    frame = plant.make_run("leak", 9)
    assert_readings_equal(
        model.predict(frame[frame.columns[::-1]].rename(columns=str.lower).assign(other=1.0)),
        model.predict(frame),
    )
    assert_readings_equal(model.predict(frame[::-1])[::-1], model.predict(frame))
    assert [reading.time for reading in stream_frame(model, frame[plant.tags][:3])] == [0, 1, 2]
    assert model.predict(frame[:0]).shape == (0, 11)
    with pytest.raises(wcnn.WcnnError, match="no column for PI-3"):
        model.predict(frame.drop(columns="PI-3"))


@pytest.mark.parametrize("seconds", [72, 120])
def test_wrong_sample_period_is_reported_and_never_normal(model, plant, caplog, seconds):
    frame = plant.make_run(seed=9).assign(time=pd.date_range("2026-03-13", periods=500, freq=f"{seconds}s"))
    with pytest.raises(wcnn.WcnnError, match=rf"{seconds} s .* 60 s"):
        model.predict(frame)
    assert "normal" not in {reading.status for reading in stream_frame(model, frame)}
    assert "not 60 s apart" in caplog.text


@pytest.mark.parametrize("value", [np.nan, np.inf, -9999, 1e12, "frozen"])
def test_failure_of_all_sensors_is_no_data_until_recovery(model, plant, value):
    frame = plant.make_run(seed=31)
    frame.loc[100:199, plant.tags] = frame.loc[99, plant.tags].to_numpy(float) if value == "frozen" else value
    readings = model.predict(frame)
    assert set(readings["status"][105 if value == "frozen" else 100 : 200]) == {"no_data"}
    assert set(readings["status"][200:249]) == {"warming_up"}
    assert set(readings["status"][249:]) == {"normal"}


def test_spike_is_no_data_and_raises_no_alarm(model, plant):
    frame = plant.make_run(seed=31)
    frame.loc[100, "TI-2"] = 5000
    readings = model.predict(frame)
    assert readings.loc[100, ["status", "missing"]].tolist() == ["no_data", ["TI-2"]]
    assert not readings["alarm"].any()


@pytest.mark.parametrize("frozen", [False, True])
def test_single_failed_sensor_is_reported_and_keeps_sensitivity(model, plant, frozen):
    frame = plant.make_run("leak", 32, rows=700, onset=550)
    for rows in (slice(100, 250), slice(400, 700)):
        frame.loc[rows, "FI-6"] = frame["FI-6"][rows.start - 1] if frozen else np.nan
    readings = model.predict(frame)
    assert {tuple(tags) for tags in readings["missing"][130:250]} == {("FI-6",)}
    assert not readings["alarm"][:550].any()
    assert readings["alarm"][580:].all()


def test_alarm_persists_through_gaps_and_invalid_times(model, plant):
    frame = plant.make_run("leak", 33, rows=600, onset=100)
    frame.loc[200, "time"], frame.loc[210, "time"] = frame["time"][199], frame["time"][20]
    frame.loc[450, "time"] = pd.Timestamp("2062-01-01")
    readings = model.predict(frame.drop(range(300, 330)))
    assert readings["status"][[200, 201, 210, 211]].tolist() == ["no_data", "fault"] * 2
    assert set(readings.loc[330:378, "status"]) == {"warming_up"}
    assert readings.loc[120:, "alarm"].all()
    assert set(readings.loc[510:, "status"]) == {"fault"}


def test_repeated_daylight_saving_hour_reads_normal(model, plant):
    frame = plant.make_run(seed=34, rows=240)
    frame["time"] = pd.date_range(
        "2026-10-25 00:30", periods=240, freq="min", tz="Europe/Berlin"
    ).tz_localize(None)
    readings = stream_frame(model.with_settings({"data.timezone": "Europe/Berlin"}), frame)
    assert {reading.status for reading in readings[49:]} == {"normal"}


def test_nan_probabilities_read_no_data(model, plant, monkeypatch):
    monkeypatch.setattr(
        OnnxClassifier, "predict_probabilities", lambda _, rows, starts: np.full((len(starts), 3), np.nan)
    )
    assert set(model.predict(plant.make_run())["status"]) == {"warming_up", "no_data"}


def test_memory_does_not_grow(model, plant):
    frame = plant.make_run("leak", rows=6000)
    frame.loc[::7, "FI-6"] = np.nan
    samples = frame.to_dict("records")
    monitor = wcnn.Monitor(model)
    allocated = []
    tracemalloc.start()
    for start in (0, 2000, 4000):
        for sample in samples[start : start + 2000]:
            monitor.update(sample)
        gc.collect()
        allocated.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated[2] - allocated[1] < 12_000  # One pointer kept for each sample would be 16,000 bytes.


def test_misspelled_tag_raises_error(model, plant):
    sample = plant.make_run().rename(columns={"LI-4": "LI_4"}).iloc[0]
    with pytest.raises(wcnn.WcnnError, match="LI-4"):
        wcnn.Monitor(model).update(sample)


def test_model_reuses_training_file_format(cli, plant):
    day_first = {"index": False, "date_format": "%d/%m/%Y %H:%M", "encoding": "cp1252"}
    frame = plant.make_run(rows=3000).rename(columns={"TI-2": "Kühler °C"})
    frame.to_csv("history.csv", **day_first)
    frame[:99].assign(time=pd.date_range("2026-04-03", periods=99, freq="min")).to_csv("new.csv", **day_first)
    wcnn.train("detector", "history.csv", {"trainer.figures": False}).save("m")
    from_file = cli("monitor", "m", "new.csv").out
    from_feed = cli("monitor", "m", "-", stdin=Path("new.csv").read_bytes()).out
    assert from_feed == from_file
    last = json.loads(from_file.splitlines()[-1])
    assert (last["time"], last["status"]) == ("2026-04-03T01:38:00", "normal")


def test_elapsed_times_are_preserved_and_empty_untimed_row_is_no_data(cli, saved_model_path, model, plant):
    frame = plant.make_run(seed=36).assign(time=0.5 + 60 * np.arange(500))
    assert [reading.time for reading in stream_frame(model, frame)] == frame["time"].tolist()
    untimed = frame[plant.tags][:99].copy()
    untimed.loc[70] = np.nan
    feed = untimed.to_csv(index=False)
    assert get_cli_statuses(cli, saved_model_path, feed)[69:] == ["normal", "no_data"] + ["normal"] * 28


def test_csv_feed_json_feed_and_file_give_equal_readings(
    cli, saved_model_path, model, plant, assert_readings_equal
):
    frame = plant.make_run("leak", 35, rows=260)
    frame.to_csv("run.csv", index=False)
    expected = model.predict(frame).assign(time=frame["time"].dt.strftime("%Y-%m-%dT%H:%M:%S"))
    european = "Trend\r\n\r\n" + frame.to_csv(
        sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", lineterminator="\r\n"
    )
    feeds = [
        frame.to_csv(index=False),
        european,
        frame.to_json(orient="records", lines=True, date_format="iso"),
    ]
    for result in [
        cli("monitor", saved_model_path, "run.csv"),
        *(cli("monitor", saved_model_path, "-", stdin=feed.encode()) for feed in feeds),
    ]:
        assert_readings_equal([json.loads(line) for line in result.out.splitlines()], expected)


def test_malformed_line_is_no_data_and_monitor_continues(cli, saved_model_path, plant):
    lines = plant.make_run(seed=36, rows=80).to_csv(index=False).splitlines()
    lines[71] = lines[71][:25]
    assert (
        get_cli_statuses(cli, saved_model_path, "\n".join(lines))[69:]
        == ["normal", "no_data"] + ["normal"] * 9
    )


def test_live_process_flushes_each_reading_and_resumes_after_kill(saved_model_path, model, plant):
    frame = plant.make_run("leak", 37, rows=160, onset=80)
    header, *lines = frame.to_csv(index=False).splitlines(keepends=True)
    arguments = ["monitor", saved_model_path, "-", "--state", "state"]
    command = [sys.executable, "-X", "importtime", "-m", "wcnn", *arguments]
    with Path("imports").open("w") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, bufsize=1
        )
        process.stdin.write(header)
        first = [json.loads(process.stdin.write(line) and process.stdout.readline()) for line in lines[:120]]
        process.stdin.write(lines[119])  # Its reading shows that the last state was saved.
        process.stdout.readline()
        process.kill()
        process.communicate()
    imported = {line.split("|")[-1].strip() for line in Path("imports").read_text().splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "sklearn", "scipy", "lightning", "matplotlib"}
    second = stream_frame(model, frame[100:], state="state")  # The feed repeats its last 20 samples.
    assert {(reading.status, reading.alarm) for reading in second[:20]} == {("no_data", True)}
    joined = pd.DataFrame(first + second[20:])
    assert (
        joined[["status", "alarm"]].to_numpy().tolist()
        == model.predict(frame)[["status", "alarm"]].to_numpy().tolist()
    )


def test_unrelated_state_file_is_rejected_and_unchanged(model, detector, plant):
    Path("notes").write_text("mine")
    stream_frame(detector, plant.make_run()[:2], state="other")
    for name, message in [("notes", "not a monitor's state"), ("other", "another model")]:
        with pytest.raises(wcnn.WcnnError, match=message):
            wcnn.Monitor(model, name)
    assert Path("notes").read_text() == "mine"


def get_cli_statuses(cli, saved_model_path, feed, *options):
    result = cli("monitor", saved_model_path, "-", *options, stdin=feed.encode())
    assert result.code == 0, result.err
    return [json.loads(line)["status"] for line in result.out.splitlines()]


def test_bad_quality_flags_in_feed_read_no_data(cli, saved_model_path, plant):
    flags = {f"{tag}.quality": [192] * 80 + [0] * 20 for tag in plant.tags}
    feed = plant.make_run(seed=36, rows=100).assign(**flags).to_csv(index=False)
    assert "data.good_quality" in cli("monitor", saved_model_path, "-", stdin=feed.encode()).err
    assert (
        get_cli_statuses(cli, saved_model_path, feed, "--set", "data.good_quality=192")[79:]
        == ["normal"] + ["no_data"] * 20
    )


@pytest.mark.parametrize("date_format", ["%m/%d/%Y %H:%M", "%d/%m/%Y %H:%M", "%H:%M"])
def test_feed_reads_normal_across_midnight_and_header_change(cli, saved_model_path, plant, date_format):
    frame = plant.make_run(seed=36, rows=120).assign(
        time=pd.date_range("2026-03-03 23:00", periods=120, freq="min")
    )
    parts = frame[:80], frame[80:][["time", *plant.tags[:0:-1]]]
    feed = "".join(part.to_csv(index=False, date_format=date_format) for part in parts)
    assert set(get_cli_statuses(cli, saved_model_path, feed)[49:]) == {"normal"}


def test_invalid_cell_or_time_affects_only_one_sample(model, plant):
    samples = plant.make_run(seed=36, rows=120).astype(str).to_dict("records")
    samples[60] |= dict.fromkeys(plant.tags, "Bad") | {"FI-1": "1250,5"}
    samples[70]["time"], samples[80]["time"] = np.inf, "9999-12-31T23:59:59-05:00"
    monitor = wcnn.Monitor(model)
    indices = [index for index, sample in enumerate(samples) if monitor.update(sample).status != "normal"]
    assert indices[49:] == [60, 70, 80]


def test_monitor_recovers_from_future_time_before_restart(model, plant):
    frame = plant.make_run(seed=36, rows=140)
    frame.loc[69, "time"] = pd.Timestamp("2036-01-01")
    stream_frame(model, frame[:70], state="state")
    assert stream_frame(model, frame[70:], state="state")[-1].status == "normal"


def test_frame_is_resampled_as_in_training(model, plant, assert_readings_equal):
    frame = plant.make_run("leak", 36)
    upsampled = frame.set_index("time").resample("10s").ffill()
    assert_readings_equal(
        model.with_settings({"data.resample": "1min"}).predict(upsampled), model.predict(frame)
    )
