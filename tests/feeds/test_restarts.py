"""The state file under kills, corruption, a second monitor, clock resets and model switches."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint


def stream_frame(model, frame, state="state", **options):
    with wcnn.Monitor(model, state, **options) as monitor:
        return [monitor.update(sample) for sample in frame.to_dict("records")]


def list_hidden_files():
    return {path.name for path in Path().glob(".*")}


def test_kill_and_restart_keeps_readings_and_alarm_log(
    detector, saved_detector, plant, start_monitor, assert_readings_equal
):
    frame = plant.make_run(seed=6, rows=420).drop(columns="label")
    frame.loc[(frame.index > 60) & (frame.index % 40 < 6), "LI-4"] -= 10
    frame.to_csv("a.csv", index=False)
    expected = detector.predict(frame)
    expected["time"] = expected["time"].map(pd.Timestamp.isoformat)
    stream_frame(detector, frame, state=None, alarms="expected.csv")
    assert len(pd.read_csv("expected.csv")) >= 5
    edges = np.flatnonzero(np.diff(expected["alarm"])) + 1

    for name in ("state", "alarms.csv"):
        Path(f".{name}.0123abcd.partial").touch()
    printed = []
    for kill_after in [*edges[[0, 3, 4, 7]], None]:  # as alarms rise and clear
        monitor = start_monitor(saved_detector, "a.csv", "--state=state", "--alarms=alarms.csv")
        if kill_after:
            printed += monitor.read_readings(kill_after)
            monitor.process.kill()
        printed += monitor.read_remaining()
    scored = [reading for reading in printed if reading["status"] != "no_data"]
    deduplicated = [reading for reading, previous in zip(scored, [None, *scored]) if reading != previous]
    assert_readings_equal(deduplicated, expected)
    assert Path("alarms.csv").read_text() == Path("expected.csv").read_text()
    assert not [name for name in list_hidden_files() if name.endswith("partial")]


def test_undelivered_reading_is_repeated_after_restart(detector, plant):
    samples = plant.make_run(rows=60).to_dict("records")
    with wcnn.Monitor(detector, "state") as monitor:
        batches = monitor.follow([samples])
        lost = [next(batches) for _ in range(55)][-1]
    assert stream_frame(detector, pd.DataFrame(samples[54:]))[0] == lost[0]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_stdout_gives_one_line_error_and_loses_no_reading(detector, saved_detector, plant):
    frame = plant.make_run(rows=5)
    frame.to_csv("a.csv", index=False)
    command = [sys.executable, "-m", "wcnn", "monitor", saved_detector, "a.csv", "--state=state"]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "standard output" in result.stderr
    assert stream_frame(detector, frame)[0].status == "warming_up"


def test_idle_pipe_reads_no_data_and_locks_state_file(detector, plant, start_monitor):
    model = replace(detector, period=0.2)
    Path("feed.yaml").write_text("wait: 100ms")
    monitor = start_monitor(model.save("model"), "-", "--state=state", "--feed=feed.yaml")
    monitor.process.stdin.write(plant.make_run(rows=1).to_csv(index=False).encode())
    monitor.process.stdin.flush()
    assert monitor.read_readings(1)[0]["status"] == "warming_up"
    silent = [(reading["time"], reading["status"]) for reading in monitor.read_readings(2)]
    assert silent == [("2026-03-13T00:00:00.200000", "no_data"), ("2026-03-13T00:00:00.400000", "no_data")]
    with pytest.raises(wcnn.WcnnError, match="Another monitor is using"):
        wcnn.Monitor(model, "state")
    monitor.process.terminate()
    monitor.read_remaining()
    assert (monitor.process.returncode, monitor.log) == (143, "")
    wcnn.Monitor(model, "state")


def test_newest_monitor_in_process_owns_state_file(detector, plant):
    samples = plant.make_run(rows=3).to_dict("records")
    first = wcnn.Monitor(detector, "state")
    first.update(samples[0])
    second = wcnn.Monitor(detector, "state")
    with pytest.raises(wcnn.WcnnError, match="newer one"):
        first.update(samples[1])
    first.close()
    assert second.update(samples[1]).status == "warming_up"


def test_corrupt_state_file_is_rejected(detector, plant):
    stream_frame(detector, plant.make_run(rows=3))
    intact = Path("state").read_bytes()
    rng = np.random.default_rng(0)
    for offset in [*rng.integers(len(intact), size=40), *rng.integers(2000, size=20)]:
        damaged = bytearray(intact)
        damaged[offset] ^= 1 << rng.integers(8)
        Path("state").write_bytes(damaged)
        with pytest.raises(wcnn.WcnnError, match="damaged"):
            wcnn.Monitor(detector, "state")
        assert Path("state").read_bytes() == damaged


@pytest.mark.parametrize("offset", ["365D", "250min", "15030s"])
def test_clock_set_back_across_restart_is_accepted(detector, plant, offset):
    frame = plant.make_run(seed=7, rows=410)
    frame.loc[300:, "time"] -= pd.Timedelta(offset)
    stream_frame(detector, frame[:300])
    assert stream_frame(detector, frame[300:])[-1].status == "normal"


def test_clock_correction_after_earlier_forward_jump_is_accepted(detector, plant):
    frame = plant.make_run(seed=7, rows=310)
    frame.loc[60:199, "time"] += pd.Timedelta("365D")
    stream_frame(detector, frame[:200])
    assert stream_frame(detector, frame[200:])[-1].status == "normal"


def test_resent_feed_is_not_treated_as_clock_reset(detector, plant, assert_readings_equal):
    frame = plant.make_run("leak", 7, rows=420, onset=100)
    stream_frame(detector, frame[:400])
    for start in (0, 1, 67, 130):
        repeated = stream_frame(detector, frame[start:400])
        assert {(reading.status, reading.alarm) for reading in repeated} == {("no_data", True)}
    assert_readings_equal(stream_frame(detector, frame[400:]), detector.predict(frame)[400:])


@pytest.fixture(scope="module")
def retrained(plant, tmp_path_factory):
    settings = {"trainer.logs": str(tmp_path_factory.mktemp("logs")), "trainer.figures": False}
    return wcnn.train("detector", plant.make_run(seed=8, rows=3000), settings)


def test_move_to_keeps_queue_and_alarm(detector, retrained, plant):
    frame = plant.make_run("leak", 9, rows=420, onset=100)
    frame.loc[350:, "LI-4"] += 10
    monitor = wcnn.Monitor(detector, "state", alarms="alarms.csv")
    readings = []
    for i, sample in enumerate(frame.to_dict("records")):
        if i in (70, 200):
            monitor.move_to(retrained if i == 70 else detector)
        readings.append(monitor.update(sample))
    assert {(reading.status, reading.alarm) for reading in readings[49:100]} == {("normal", False)}
    assert {(reading.alarm, reading.tags[0]) for reading in readings[110:350]} == {(True, "LI-4")}
    assert not readings[-1].alarm
    assert len(pd.read_csv("alarms.csv")) == 1
    expected = retrained.predict(frame[21:100])  # The new model has seen only the queued rows.
    np.testing.assert_allclose(
        [reading.score for reading in readings[70:100]], expected["score"][49:], atol=1e-6
    )


def test_model_switch_keeps_diagnosis_and_unchanged_detector_state(model, plant, assert_readings_equal):
    frame = plant.make_run("leak", 9, rows=160, onset=80)
    successor = replace(
        model,
        contribution_rule=replace(model.contribution_rule, max_count=4),
        summary={"updated_from": [compute_model_fingerprint(model)]},
    )
    assert compute_model_fingerprint(successor) != compute_model_fingerprint(model)
    stream_frame(model, frame[:120])
    after = pd.DataFrame(stream_frame(successor, frame[120:]))
    fields = ["status", "label", "window_label", "score", "alarm"]
    assert_readings_equal(after[fields], model.predict(frame)[120:][fields])
    assert set(after["label"]) == {"leak"}


def test_updated_model_resumes_from_predecessor_state(detector, plant):
    from wcnn.updating import update

    updated = update(detector, plant.make_run(seed=10, rows=3000).drop(columns="label"))
    assert compute_model_fingerprint(updated) != compute_model_fingerprint(detector)
    frame = plant.make_run("leak", 9, rows=130, onset=80)
    stream_frame(detector, frame[:120])
    assert {(reading.status, reading.alarm) for reading in stream_frame(updated, frame[120:])} == {
        ("unknown", True)
    }


def test_new_thresholds_keep_detector_state(detector, plant, assert_readings_equal):
    parameters = detector.detector.parameters
    parameters = replace(parameters, thresholds=1.01 * parameters.thresholds)
    rescaled = replace(detector, detector=replace(detector.detector, parameters=parameters))
    frame = plant.make_run(seed=9, rows=130)
    stream_frame(detector, frame[:120])
    assert_readings_equal(stream_frame(rescaled, frame[120:], move=True), rescaled.predict(frame)[120:])


def test_unrelated_model_state_requires_move_flag(cli, detector, retrained, plant):
    frame = plant.make_run("leak", 9, rows=130, onset=80)
    stream_frame(detector, frame[:120])
    frame[120:].to_csv("a.csv", index=False)
    command = ["monitor", retrained.save("new"), "a.csv", "--state=state"]
    assert "--move" in cli(*command).err
    assert all(json.loads(line)["alarm"] for line in cli(*command, "--move").out.splitlines())
    assert cli(*command).code == 0
    for change, message in [({"tags": plant.tags[::-1]}, "other tags"), ({"period": 10.0}, "sample period")]:
        with pytest.raises(wcnn.WcnnError, match=message):
            wcnn.Monitor(replace(detector, **change), "state", move=True)
        with pytest.raises(wcnn.WcnnError, match=message):
            wcnn.Monitor(detector).move_to(replace(detector, **change))
