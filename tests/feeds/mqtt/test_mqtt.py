"""The MQTT feed, publishing and replay, against a real Mosquitto."""

import json
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.feeds import Watch, replay
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint

PASSWORD = "tr0ub4dor"


def iter_messages(frame, prefix="plant"):
    for sample in frame.drop(columns="label").to_dict("records"):
        time = sample.pop("time")
        for tag, value in sample.items():
            yield f"{prefix}/{tag}", {"time": time, "value": value}


def format_times(readings):
    return readings.assign(time=readings["time"].map(pd.Timestamp.isoformat))


@pytest.mark.parametrize("settings", [{}, {"data.resample": "1min"}])
def test_replay_gives_same_readings_as_file(
    broker, cli, detector, plant, assert_readings_equal, take_readings, settings
):
    names = {"FI-1": "FI#1+", "TI-2": "Kühler/°C", "TI-5": "$TI\x7f5%20"}
    model = replace(detector, tags=[names.get(tag, tag) for tag in plant.tags]).with_settings(settings)
    frame = plant.make_run("leak", 1, rows=240).rename(columns=names).drop([60, *range(70, 90)])
    frame.loc[150, "LI-4"] = np.nan
    frame.loc[160, "PI-3"] = -9999
    frame.to_csv("a.csv", index=False)
    expected = model.predict("a.csv")
    url = f"{broker.start().url}/trial"
    with Watch(wcnn.Monitor(model), url) as watch:
        result = cli("replay", "a.csv", url, "--rate=1e6", "--model", model.save("model"))
        assert (result.code, result.err.splitlines()[-1]) == (0, f"Replayed {len(expected)} samples.")
        assert_readings_equal(take_readings(watch, len(expected)), expected)


def test_mixed_duplicate_and_malformed_payloads_give_file_readings(
    broker, detector, plant, assert_readings_equal, take_readings
):
    frame = plant.make_run("leak", 2, rows=90, onset=70)
    old_payload = {"time": "2026-03-01 08:00", "value": 9e3}
    broker.start().publish(
        [("plant/FI-1", old_payload), ("plant/PI-3", "9000"), ("other/level", old_payload)], retain=True
    )
    feed = []
    for i, row in enumerate(frame.to_dict("records")):
        time = row["time"]
        feed += [
            ("plant/fi-1", {"ts": time.value // 10**6, "v": row["FI-1"]}),
            ("plant/unit", {"timestamp": time, "TI-2": row["TI-2"], "PI-3": str(row["PI-3"]), "other": 1}),
            ("other/level", {"time": time, "value": row["LI-4"], "quality": "Bad" if i == 60 else "Good"}),
            ("plant/LI-4", {"time": time, "value": 0}),
            ("plant/all", {"time": time, "tag": "TI-5", "value": row["TI-5"], "q": 192}),
            ("plant/FI-6", {"time": time, "value": row["FI-6"]}),
        ]
        if i % 20 == 19:
            feed += feed[-100:]
            feed += [
                ("plant/FI-6", payload)
                for payload in ("", {"time": [1], "value": {}}, {"time": "3/4/26 8:00", "v": 1})
            ]
            feed += [("plant/camera", payload) for payload in (b"\xff\x00", "[" * 10**5)]
    frame.loc[60, "LI-4"] = np.nan
    with Watch(wcnn.Monitor(detector), f"{broker.url}/plant/#", {"tags": {"LI-4": "other/level"}}) as watch:
        broker.publish(feed)
        assert_readings_equal(take_readings(watch, 90), detector.predict(frame))


def test_bare_numbers_use_arrival_time_and_timeout_reads_no_data(broker, detector, plant, take_readings):
    first = plant.make_run().iloc[0]
    broker.start().publish([("FI-6", str(first["FI-6"]))], retain=True)
    with Watch(wcnn.Monitor(replace(detector, period=0.1)), broker.url, {"wait": "200ms"}) as watch:
        before = pd.Timestamp.now("UTC")
        broker.publish([(tag, str(first[tag])) for tag in plant.tags[:5]])
        readings = []
        while not readings or readings[-1].time is None:
            readings = take_readings(watch, 1)
        readings += take_readings(watch, 12)
    assert before <= readings[0].time <= pd.Timestamp.now("UTC")
    assert any("FI-6" not in reading.missing for reading in readings)
    assert (readings[-1].status, readings[-1].missing) == ("no_data", plant.tags)


def test_watch_reconnects_and_republishes_after_broker_restart(
    broker, detector, plant, assert_readings_equal, take_readings, wait_until, caplog
):
    caplog.set_level("INFO")
    frame = plant.make_run("leak", 3, rows=150, onset=70)
    frame.loc[110:, "LI-4"] += 10
    expected = detector.predict(frame)
    broker.start()
    with Watch(wcnn.Monitor(detector), f"{broker.url}/plant", publish=f"{broker.url}/plant/wcnn") as watch:
        subscriber = broker.connect_client("plant/wcnn/#")
        broker.publish(iter_messages(frame[:90]))
        readings = take_readings(watch, 90)
        wait_until(lambda: len(subscriber.received) == 93)
        assert_readings_equal(
            [json.loads(text) for topic, text in subscriber.received if "reading" in topic],
            format_times(expected[:90]),
        )
        subscriber.disconnect()
        broker.kill()
        subscriber = broker.start().connect_client("plant/wcnn/#")
        wait_until(lambda: caplog.text.count("Connected to") == 4 and len(subscriber.received) >= 2)
        broker.publish(iter_messages(frame[85:]))
        readings += take_readings(watch, 60)
    assert_readings_equal(readings, expected)
    assert "No connection to" in caplog.text
    wait_until(lambda: subscriber.received[-1] == ("plant/wcnn/status", "offline"))
    assert ("plant/wcnn/status", "online") in subscriber.received
    changes = [json.loads(text) for topic, text in subscriber.received if topic.endswith("alarm")]
    assert [(change["alarm"], change["tags"][:1]) for change in changes] == [(True, ["LI-4"]), (False, [])]


def test_service_reloads_model_resumes_and_sends_last_will(
    broker, detector, plant, start_monitor, wait_until
):
    frame = plant.make_run("leak", 4, rows=130, onset=70)
    updated = wcnn.train("detector", plant.make_run(seed=8, rows=3000), {"trainer.figures": False})
    updated = replace(
        updated, summary=updated.summary | {"updated_from": [compute_model_fingerprint(detector)]}
    )
    detector.save("model")
    Path("feed.yaml").write_text("client_id: reactor")
    url = broker.start().url
    arguments = [
        "model",
        f"{url}/plant",
        "--state=state",
        "--alarms=alarms.csv",
        "--feed=feed.yaml",
        f"--publish={url}",
    ]
    subscriber = broker.connect_client("wcnn/status")
    first = start_monitor(*arguments)
    wait_until(lambda: subscriber.received)
    broker.publish(iter_messages(frame[:90]))
    readings = first.read_readings(90)
    updated.save("model", overwrite=True)
    first.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "moved to the new model" in first.log)
    feed = list(iter_messages(frame[90:]))
    broker.publish(feed[:63])
    readings += first.read_readings(10)
    first.process.terminate()
    assert first.read_remaining() == []
    assert first.process.returncode == 0

    broker.publish(feed[63:])  # The broker queues these for the stopped client.
    second = start_monitor(*arguments)
    readings += second.read_readings(30)
    wait_until(lambda: len(subscriber.received) == 3)
    second.process.kill()
    wait_until(lambda: len(subscriber.received) == 4)
    assert [text for _, text in subscriber.received] == ["online", "offline"] * 2
    assert [reading["time"] for reading in readings] == format_times(frame)["time"].tolist()
    assert {(reading["status"], reading["alarm"], *reading["missing"]) for reading in readings[80:]} == {
        ("unknown", True)
    }
    assert len(pd.read_csv("alarms.csv")) == 1


def test_watch_waits_for_late_broker(broker, detector, plant, take_readings, wait_until, caplog):
    caplog.set_level("INFO")
    with pytest.raises(wcnn.WcnnError, match="Connection refused"):
        replay(plant.make_run(rows=3), broker.url)
    with Watch(wcnn.Monitor(detector), broker.url) as watch:
        broker.start()
        wait_until(lambda: "Connected to" in caplog.text)
        replay(plant.make_run(rows=3), broker.url)
        assert len(take_readings(watch, 3)) == 3


def test_tls_and_password_authentication(
    broker, certificates, detector, plant, take_readings, monkeypatch, caplog
):
    caplog.set_level("DEBUG")
    subprocess.run(["mosquitto_passwd", "-b", "-c", "passwords", "plant", PASSWORD], check=True)
    server = [f"password_file {Path('passwords').absolute()}", f"keyfile {certificates}/key.pem"]
    broker.start(
        *server,
        f"certfile {certificates}/server.pem",
        f"cafile {certificates}/ca.pem",
        "require_certificate true",
    )
    url = f"mqtts://plant@127.0.0.1:{broker.port}"
    valid_config = {
        "trusted": certificates / "ca.pem",
        "certificate": certificates / "client.pem",
        "private_key": certificates / "key.pem",
    }

    def get_connection_error(config):
        with pytest.raises(wcnn.WcnnError) as error, Watch(wcnn.Monitor(detector), url, config):
            pass
        assert PASSWORD not in str(error.value)
        return str(error.value)

    monkeypatch.setenv("WCNN_MQTT_PASSWORD", PASSWORD + "x")
    assert "Check the username and password" in get_connection_error(valid_config)
    monkeypatch.setenv("WCNN_MQTT_PASSWORD", PASSWORD)
    assert "not trusted" in get_connection_error({})
    assert "CERTIFICATE_REQUIRED" in get_connection_error({"trusted": certificates / "ca.pem"})  # TLS 1.3
    assert "UNKNOWN_CA" in get_connection_error(valid_config | {"certificate": certificates / "other.pem"})
    assert "not trusted" in get_connection_error(valid_config | {"trusted": certificates / "other.pem"})
    Path("secret").write_text(PASSWORD + "\n")
    with Watch(wcnn.Monitor(detector, "state", alarms="alarms.csv"), url, valid_config, publish=url) as watch:
        monkeypatch.delenv("WCNN_MQTT_PASSWORD")
        replay(
            plant.make_run(rows=3),
            url,
            config=valid_config | {"password_file": "secret", "trusted": certificates / "server.pem"},
        )
        assert len(take_readings(watch, 3)) == 3
    assert PASSWORD not in caplog.text
    assert PASSWORD.encode() not in Path("state").read_bytes()

    broker.kill()
    broker.start(*server, f"certfile {certificates}/misnamed.pem")
    assert "mismatch" in get_connection_error(valid_config)
    with Watch(wcnn.Monitor(detector), url, valid_config | {"insecure": True, "password_file": "secret"}):
        pass


def test_source_password_is_not_sent_to_publish_broker(broker, detector, monkeypatch):
    subprocess.run(["mosquitto_passwd", "-b", "-c", "passwords", "plant", PASSWORD], check=True)
    broker.start(f"password_file {Path('passwords').absolute()}")
    monkeypatch.setenv("WCNN_MQTT_PASSWORD", PASSWORD)
    source = type(broker)(broker.program, broker.directory).start()
    try:
        watch = Watch(wcnn.Monitor(detector), source.url, {"username": "plant"}, publish=broker.url)
        with pytest.raises(wcnn.WcnnError, match="Not authorized"), watch:
            pass
        config = {"publish": {"username": "plant", "password_env": "WCNN_MQTT_PASSWORD"}}
        with Watch(wcnn.Monitor(detector), source.url, config, publish=broker.url):
            pass
    finally:
        source.kill()


def test_replay_keeps_precision_of_large_values(broker, plant, assert_readings_equal, take_readings):
    def add_offset(frame):
        return frame.assign(**{"LI-4": frame["LI-4"] + 1e9})

    model = wcnn.train("detector", add_offset(plant.make_run(rows=2000)), {"trainer.figures": False})
    frame = add_offset(plant.make_run("leak", 1, rows=240))
    with Watch(wcnn.Monitor(model), f"{broker.start().url}/trial") as watch:
        replay(frame, f"{broker.url}/trial", rate=1e6)
        readings = take_readings(watch, len(frame))
    assert_readings_equal(readings, model.predict(frame))
    assert pd.DataFrame(readings)["tags"].iloc[-1][0] == "LI-4"
