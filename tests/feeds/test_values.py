"""Single values and resampled samples give the same readings as a file of the same values."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.feeds import Value

START = pd.Timestamp("2026-03-13")


def to_long_table(frame):
    table = frame.drop(columns="label").melt("time", var_name="tag")
    return table.sort_values("time", kind="stable", ignore_index=True)


def generate_asynchronous_table(plant, seed):
    """Return a long table at random times, with bad quality flags, one tag's outage and a gap."""
    rng = np.random.default_rng(seed)
    table = to_long_table(plant.make_run("leak", seed, rows=300))
    table = table.sample(frac=1.5, replace=True, random_state=seed)
    table["time"] += pd.to_timedelta(rng.integers(-60_000, 0, len(table)), unit="ms")
    minutes = (table["time"] - START) / pd.Timedelta("1min")
    table = table[
        ~minutes.between(80, 82 + 3 * seed) & ~(minutes.between(230, 250) & (table["tag"] == "FI-6"))
    ]
    table["quality"] = rng.choice(["Good", "Bad"], len(table), p=[0.98, 0.02])
    return table.sort_values("time", ignore_index=True)


def follow_in_batches(monitor, samples, seed=0):
    bounds = [0, *np.unique(np.random.default_rng(seed).integers(len(samples), size=30)), len(samples)]
    return flatten_readings(monitor.follow(samples[start:stop] for start, stop in zip(bounds, bounds[1:])))


def flatten_readings(batches):
    return [reading for readings in batches for reading in readings]


def to_values(frame):
    return [Value(tag, value, time) for time, tag, value in to_long_table(frame).itertuples(index=False)]


@pytest.fixture(scope="module")
def resampling_model(detector):
    return detector.with_settings({"data.resample": "1min", "data.good_quality": "Good"})


@pytest.mark.parametrize("seed", range(6))
def test_asynchronous_values_match_file_readings(
    detector, resampling_model, plant, assert_readings_equal, seed
):
    model = resampling_model.with_settings({"data.max_age": [None, "2min", "1h"][seed % 3]})
    table = generate_asynchronous_table(plant, seed)
    expected = model.predict(table)
    assert expected["alarm"].any()
    arrival_time = table["time"] + pd.to_timedelta(
        np.random.default_rng(seed).uniform(0, 5, len(table)), unit="s"
    )
    arrived = (
        pd.concat([table, table[::7]])
        .assign(arrival_time=arrival_time)
        .sort_values("arrival_time")
        .drop(columns="arrival_time")
    )
    assert_readings_equal(follow_in_batches(wcnn.Monitor(model), arrived.to_dict("records"), seed), expected)
    if seed % 3 == 0:  # A model of wide samples needs no setting.
        assert_readings_equal(
            follow_in_batches(wcnn.Monitor(detector), arrived.to_dict("records"), seed), expected
        )


def test_restart_keeps_latest_values_and_skips_resent_values(resampling_model, plant, assert_readings_equal):
    table = generate_asynchronous_table(plant, 1)
    rows = table.to_dict("records")
    readings = []
    for part in (rows[:400], rows[400:1100], rows[:1300], rows[1000:]):
        with wcnn.Monitor(resampling_model, "state") as monitor:
            readings += flatten_readings(monitor.receive(part))
            monitor.save()
    expected = resampling_model.predict(table)
    assert len(readings) >= len(expected) - 1
    assert_readings_equal(readings, expected[: len(readings)])


def test_scanned_tags_keep_original_timestamps(detector, plant, assert_readings_equal):
    frame = plant.make_run("leak", 2, rows=300).drop([70, *range(100, 120)])
    frame["time"] += pd.to_timedelta(17 + np.random.default_rng(0).integers(-3, 4, len(frame)), unit="s")
    frame.loc[[60, 61], "TI-2"] = np.nan
    frame.loc[65, plant.tags] = np.nan
    assert_readings_equal(
        follow_in_batches(wcnn.Monitor(detector), to_values(frame)), detector.predict(frame)
    )


def test_constant_set_point_is_forward_filled(detector, plant, assert_readings_equal):
    ranges = detector.ranges
    is_set_point = np.arange(7) == 5
    ranges = replace(
        ranges,
        max_flat_rows=np.where(is_set_point, np.inf, ranges.max_flat_rows),
        flat_tolerance=ranges.flat_tolerance * ~is_set_point[:6],
    )
    model = replace(detector, ranges=ranges)
    frame = plant.make_run(rows=100).assign(**{"FI-6": 400.0})
    changes = [value for value in to_values(frame) if value.tag != "FI-6" or value.time == START]
    assert_readings_equal(follow_in_batches(wcnn.Monitor(model), changes), model.predict(frame))


@pytest.mark.parametrize("kind", ["long csv", "long json", "fast", "sparse"])
def test_standard_input_is_resampled_like_file(cli, saved_detector, plant, assert_readings_equal, kind):
    table = generate_asynchronous_table(plant, 3)
    if kind == "fast":
        table = (
            plant.make_run("leak", 3, rows=260).set_index("time").resample("20s").ffill()[1:].reset_index()
        )
    if kind == "sparse":
        table = table.pivot_table("value", "time", "tag").reset_index()
    if kind == "long csv":
        table = table.rename(columns={"tag": "Messstelle", "value": "Wert"})
    table.to_csv("a.csv", index=False)
    feed = (
        table.to_json(orient="records", lines=True, date_format="iso")
        if "json" in kind
        else Path("a.csv").read_text()
    )
    options = ["--set", "data.resample=1min", "--set", "data.good_quality=Good"]
    options += ["--set", "data.tag_column=Messstelle", "--set", "data.value_column=Wert"]
    from_file = cli("monitor", saved_detector, "a.csv", *options)
    from_feed = cli("monitor", saved_detector, "-", *options, stdin=feed.encode())
    assert from_feed.code == 0
    assert '"alarm": true' in from_file.out
    assert_readings_equal(
        *([json.loads(line) for line in result.out.splitlines()] for result in (from_feed, from_file))
    )


def test_long_feed_without_one_tag_fails(cli, saved_detector, plant):
    feed = to_long_table(plant.make_run(rows=20).rename(columns={"LI-4": "LI_4"})).to_csv(index=False)
    result = cli("monitor", saved_detector, "-", stdin=feed.encode())
    assert result.code == 2
    assert "LI-4. The feed has other names, such as LI_4" in result.err
    assert "needs a timestamp" in cli("monitor", saved_detector, "-", stdin=b"tag,value\nFI-1,3\n").err


def test_update_returns_newest_row_reading(resampling_model, plant, assert_readings_equal):
    frame = plant.make_run("leak", 4, rows=230)
    expected = resampling_model.predict(frame)
    fast = frame.set_index("time").resample("20s").ffill().reset_index()
    for samples, stride in [(frame, 1), (fast, 3), (to_long_table(frame), 6)]:
        monitor = wcnn.Monitor(resampling_model)
        readings = [monitor.update(sample) for sample in samples.to_dict("records")]
        assert_readings_equal(readings[5 * (stride == 6) :: stride], expected)
        assert "no_data" not in {reading.status for reading in readings}


@pytest.mark.parametrize("shift", ["365D", "-365D", "20min"])
def test_wrong_clock_affects_only_its_tag(resampling_model, plant, assert_readings_equal, caplog, shift):
    frame = plant.make_run(rows=120)

    def is_wrong(value):
        return value.tag == "FI-6" and value.time >= frame["time"][60]

    feed = [
        value._replace(time=value.time + pd.Timedelta(shift)) if is_wrong(value) else value
        for value in to_values(frame)
    ]
    readings = follow_in_batches(wcnn.Monitor(resampling_model), feed)
    frame.loc[60:, "FI-6"] = np.nan
    assert_readings_equal(
        readings, resampling_model.predict(frame.melt("time", plant.tags, var_name="tag").dropna())
    )
    assert readings[-1].missing == ["FI-6"]
    assert caplog.text.count("check that clock") == 1


@pytest.mark.parametrize("shift", ["365D", "-365D"])
def test_clock_reset_of_all_tags_is_accepted(detector, plant, shift):
    frame = plant.make_run(rows=200)
    frame.loc[60:, "time"] += pd.Timedelta(shift)
    last = follow_in_batches(wcnn.Monitor(detector), to_values(frame[:60]) + to_values(frame[60:]))[-1]
    assert (last.time, last.status) == (frame["time"][199], "normal")


def test_timeout_gives_no_data_and_backlog_is_scored(detector, plant, assert_readings_equal):
    frame = plant.make_run("leak", 5, rows=260)
    for feed, items_per_row in [(frame.to_dict("records"), 1), (to_values(frame), 6)]:
        monitor = wcnn.Monitor(detector)
        readings = flatten_readings(monitor.receive(feed[: 230 * items_per_row]))
        assert flatten_readings(monitor.tick(1000)) == flatten_readings(monitor.tick(1090)) == []
        overdue = (
            flatten_readings(monitor.tick(1100))
            + flatten_readings(monitor.tick(1101))
            + flatten_readings(monitor.tick(1640))
        )
        assert [reading.time for reading in overdue] == frame["time"][230:240].tolist()
        assert {(reading.status, reading.alarm, len(reading.missing)) for reading in overdue} == {
            ("no_data", True, 6)
        }
        assert_readings_equal(
            readings + flatten_readings(monitor.receive(feed[230 * items_per_row :])), detector.predict(frame)
        )


def test_tick_completes_same_rows_as_later_values(resampling_model, plant, assert_readings_equal):
    table = generate_asynchronous_table(plant, 3)
    seconds = ((table["time"] - START) / pd.Timedelta("1s")).tolist()
    events = sorted(
        [*zip(seconds, table.to_dict("records")), *((tick, None) for tick in range(0, int(seconds[-1]), 7))],
        key=lambda event: event[0],
    )
    monitor = wcnn.Monitor(resampling_model)
    readings = []
    for now, row in events:
        for reading in flatten_readings(monitor.receive([row] if row else [])) + flatten_readings(
            monitor.tick(now)
        ):
            assert now - (reading.time - START).total_seconds() < 60
            readings.append(reading)
    assert set(np.diff([reading.time for reading in readings])) == {pd.Timedelta("1min")}
    expected = resampling_model.predict(table)
    expected = expected[expected["time"] <= readings[-1].time]
    file_times = set(expected["time"])
    assert_readings_equal([reading for reading in readings if reading.time in file_times], expected)
    assert {reading.status for reading in readings if reading.time not in file_times} == {"no_data"}


def test_forward_fill_does_not_cover_outage(detector, plant):
    frame = plant.make_run(rows=100)
    monitor = wcnn.Monitor(detector.with_settings({"data.resample": "1min", "data.max_age": "1D"}))
    flatten_readings(monitor.receive(to_values(frame[:60])))
    flatten_readings(monitor.tick(0))
    outage = flatten_readings(monitor.tick(1240, is_connected=False))
    assert [reading.status for reading in outage] == ["no_data"] * 20
    after = flatten_readings(monitor.receive(to_values(frame[80:])))
    assert [reading.time for reading in outage + after] == frame["time"][60:].tolist()


def test_model_without_period_requires_resample(detector, plant):
    with pytest.raises(wcnn.WcnnError, match=r"data\.resample"):
        wcnn.Monitor(replace(detector, period=None)).update(to_values(plant.make_run(rows=1))[0])


@pytest.mark.parametrize("seed", range(6))
def test_monitor_recovers_from_invalid_values(detector, resampling_model, plant, seed):
    rng = np.random.default_rng(seed)
    frame = plant.make_run(seed=seed, rows=260)
    invalid_cells = [
        None,
        "",
        "x",
        0,
        -1,
        1e300,
        10**400,
        np.nan,
        [1],
        {},
        "9999-12-31",
        "0001-01-01",
        "2062-01-01T00:00Z",
    ]
    monitor = wcnn.Monitor([detector, resampling_model][seed % 2])
    monitor.prepare(values_stand=seed > 3)
    readings = []
    for i, value in enumerate(to_values(frame)):
        feed = [value]
        if i < 600 and rng.random() < 0.3:
            field = rng.choice(["value", "time", "time", "quality"])
            feed.insert(
                0,
                value._replace(
                    is_stored=rng.random() < 0.3, **{field: invalid_cells[rng.integers(len(invalid_cells))]}
                ),
            )
        readings += flatten_readings(monitor.receive(feed))
        readings += flatten_readings(monitor.tick(60 * (i // 6), is_connected=i > 600 or rng.random() < 0.9))
    readings += flatten_readings(monitor.finish())
    assert all(json.loads(reading.to_json()) for reading in readings)
    assert [reading.time for reading in readings[-100:]] == frame["time"][-100:].tolist()
    assert {(reading.score is None, len(reading.missing)) for reading in readings[-20:]} == {(False, 0)}


def test_report_by_exception_fills_idle_periods_but_not_earlier_gap(resampling_model, plant):
    monitor = wcnn.Monitor(resampling_model)
    monitor.prepare(values_stand=True)
    readings = flatten_readings(monitor.receive(to_values(plant.make_run(rows=1)))) + flatten_readings(
        monitor.tick(0)
    )
    updates = [Value("FI-1", 1250, START + pd.Timedelta(minutes=minute)) for minute in (990.5, 992.5)]
    readings += (
        flatten_readings(monitor.receive(updates))
        + flatten_readings(monitor.tick(1))
        + flatten_readings(monitor.tick(601))
    )
    minutes = [(reading.time - START) / pd.Timedelta("1min") for reading in readings]
    assert minutes == [*range(6), *range(991, 1003)]
