"""Delivery through a real Mosquitto: backlogs, failed links, kept sessions and the order of messages."""

import json
import socket
import threading

import pytest

import wcnn
from wcnn.feeds import Watch, replay

pytest.importorskip("paho.mqtt")


def get_retained_status(broker, wait_until):
    subscriber = broker.connect_client("wcnn/status")
    wait_until(lambda: subscriber.received)
    return subscriber.received[0][1]


def publish_samples(broker, topic, frame):
    broker.publish((topic, sample) for sample in frame.drop(columns="label").to_dict("records"))


def test_stalled_monitor_keeps_receiving_and_loses_nothing(
    broker, detector, plant, assert_readings_equal, wait_until, monkeypatch, caplog
):
    caplog.set_level("INFO", "wcnn")
    monkeypatch.setattr("wcnn.feeds.source._MEMORY_CAPACITY", 50)
    frame = plant.make_run("leak", 1, rows=100, onset=70)
    with Watch(wcnn.Monitor(detector), f"{broker.start().url}/plant") as watch:
        replay(frame, f"{broker.url}/plant", rate=1e6)
        broker.publish([("plant/last", {"FI-1": None})])  # Its warning shows that all values have arrived.
        wait_until(lambda: "'plant/last'" in caplog.text)
        assert caplog.text.count("The monitor is behind its feed") == 1
        watch.stop()
        assert_readings_equal(list(watch), detector.predict(frame))
    assert "has caught up" in caplog.text


def test_kept_session_delivers_outage_and_clean_session_reports_loss(
    broker, create_link, detector, plant, assert_readings_equal, take_readings, wait_until, caplog
):
    frame = plant.make_run(rows=20)
    link = create_link(broker.start().port)
    url = f"mqtt://127.0.0.1:{link.port}/plant"
    with (
        Watch(wcnn.Monitor(detector), url, {"client_id": "unit"}) as watch,
        Watch(wcnn.Monitor(detector), url),
    ):
        link.cut()
        publish_samples(broker, "plant", frame)
        link.is_up = True
        assert_readings_equal(take_readings(watch, 20), detector.predict(frame))
        wait_until(lambda: "kept no session" in caplog.text)
    assert caplog.text.count("kept no session") == 1


@pytest.mark.parametrize("old_prefix", ["plant/A", "plant", ""])
def test_previous_subscriptions_of_client_id_are_ignored_and_removed(
    broker, detector, plant, assert_readings_equal, take_readings, wait_until, caplog, old_prefix
):
    frame, other_unit = plant.make_run(seed=1, rows=90), plant.make_run("leak", 2, rows=90, onset=10)
    config = {"client_id": "unit"}
    with Watch(wcnn.Monitor(detector), f"{broker.start().url}/{old_prefix}", config):
        pass
    publish_samples(broker, "plant/A/all", other_unit)
    with Watch(wcnn.Monitor(detector), f"{broker.url}/plant/B", config) as watch:
        publish_samples(broker, "plant/B/all", frame)
        assert_readings_equal(take_readings(watch, 90), detector.predict(frame))
    assert "was subscribed to other topics" in caplog.text

    caplog.clear()
    publish_samples(broker, "plant/A/all", other_unit[:1])
    publish_samples(broker, "plant/B/next", plant.make_run(seed=1, rows=91)[90:])
    with Watch(wcnn.Monitor(detector), f"{broker.url}/plant/B", config) as watch:
        assert len(take_readings(watch, 1)) == 1
    assert "was subscribed to other topics" not in caplog.text


def test_mapped_topic_of_other_unit_gives_only_its_tag(
    broker, detector, plant, assert_readings_equal, take_readings
):
    frame = plant.make_run(rows=90)
    feed = []
    for sample in frame.drop(columns="label").to_dict("records"):
        feed.append(("B/level", {"time": sample["time"], "value": sample.pop("LI-4"), "TI-2": 900}))
        feed.append(("A/all", sample))
    with Watch(wcnn.Monitor(detector), f"{broker.start().url}/A", {"tags": {"LI-4": "B/level"}}) as watch:
        broker.publish(feed)
        assert_readings_equal(take_readings(watch, 90), detector.predict(frame))


@pytest.mark.parametrize(
    ("good_quality", "good", "bad"), [(["false"], False, True), ([192], 192.0, 0.0), (["Good"], "good", None)]
)
def test_quality_flags_are_read_as_in_file(
    broker, detector, plant, assert_readings_equal, take_readings, good_quality, good, bad
):
    model = detector.with_settings({"data.quality": "{tag}.Q", "data.good_quality": good_quality})
    frame = plant.make_run(rows=30).assign(**{"LI-4.Q": [good] * 10 + [bad] * 15 + [good] * 5})
    frame["LI-4.Q"] = frame["LI-4.Q"].astype(object).where(frame["LI-4.Q"].notna(), None)
    with Watch(wcnn.Monitor(model), f"{broker.start().url}/plant") as watch:
        publish_samples(broker, "plant", frame)
        readings = take_readings(watch, 30)
    assert_readings_equal(readings, model.predict(frame))
    assert (readings[9].missing, readings[24].missing) == ([], ["LI-4"])


def test_last_will_of_previous_process_does_not_overwrite_online(broker, create_link, detector, wait_until):
    link = create_link(broker.start().port)
    subscriber = broker.connect_client("wcnn/status")
    with Watch(wcnn.Monitor(detector), [], publish=f"mqtt://127.0.0.1:{link.port}"):
        wait_until(lambda: subscriber.received)
        link.cut(notify_server=False)
        with Watch(wcnn.Monitor(detector), [], publish=broker.url):
            wait_until(lambda: not link.connections)  # The broker has ended the previous connection.
            wait_until(lambda: subscriber.received[1:].count(("wcnn/status", "online")))
            assert get_retained_status(broker, wait_until) == "online"


@pytest.mark.parametrize("max_queued_count", [10_000, 50])
def test_backlog_is_published_in_order_before_online(
    broker, create_link, detector, plant, take_readings, wait_until, monkeypatch, caplog, max_queued_count
):
    monkeypatch.setattr("wcnn.feeds.mqtt.publisher._MAX_QUEUED_COUNT", max_queued_count)
    frame = plant.make_run(rows=300).drop(columns="label")
    frame.loc[80:120, "LI-4"] += 50
    link = create_link(broker.start().port)
    subscriber = broker.connect_client("wcnn/#")
    samples = [frame.to_dict("records")]
    with Watch(wcnn.Monitor(detector), samples, publish=f"mqtt://127.0.0.1:{link.port}") as watch:
        wait_until(lambda: subscriber.received)
        link.cut()
        wait_until(lambda: len(subscriber.received) == 2 and "No connection to" in caplog.text)
        times = [reading.time.isoformat() for reading in take_readings(watch, 300)]
        link.is_up = True
        wait_until(lambda: subscriber.received.count(("wcnn/status", "online")) == 2)
        *backlog, last = subscriber.received[2:]
    assert last == ("wcnn/status", "online")
    messages = [(topic, json.loads(text)) for topic, text in backlog]
    assert [item["time"] for topic, item in messages if topic == "wcnn/reading"] == times[-max_queued_count:]
    assert [item["alarm"] for topic, item in messages if topic == "wcnn/alarm"] == [False, True, False]
    assert ("The 250 oldest messages" in caplog.text) == (max_queued_count == 50)


def test_unacknowledged_offline_is_sent_as_last_will(
    broker, create_link, detector, wait_until, monkeypatch, caplog
):
    monkeypatch.setattr("wcnn.feeds.mqtt.publisher.TIMEOUT", 0.1)
    link = create_link(broker.start().port)
    subscriber = broker.connect_client("wcnn/status")
    with Watch(wcnn.Monitor(detector), [], publish=f"mqtt://127.0.0.1:{link.port}"):
        wait_until(lambda: subscriber.received)
        # The link drops PUBLISH packets, and would forward a DISCONNECT.
        link.should_forward = lambda data: data[0] >> 4 != 3
    wait_until(lambda: subscriber.received[-1] == ("wcnn/status", "offline"))
    assert "did not reach" in caplog.text


def test_tls_connection_closed_by_proxy_is_retried(certificates, detector, wait_until, caplog):
    def close_connections():
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.recv(65536)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = threading.Thread(target=close_connections, daemon=True)
        proxy.start()
        url = f"mqtts://127.0.0.1:{listener.getsockname()[1]}"
        with Watch(wcnn.Monitor(detector), url, {"trusted": certificates / "ca.pem"}):
            wait_until(lambda: not proxy.is_alive())
            listener.close()
    assert "EOF" in caplog.text


def test_downgrade_to_qos_0_is_reported(broker, detector, caplog):
    with Watch(wcnn.Monitor(detector), broker.start("allow_anonymous true", "max_qos 0").url):
        assert "granted only QoS 0" in caplog.text


@pytest.mark.parametrize(
    ("path", "config", "message"),
    [
        ("plant%0Aunit", {}, r"character '\\n' from the URL"),
        ("plant\nunit", {}, r"character '\\n' from the URL"),
        ("$share/group/plant", {}, "shared subscription"),
        ("plant", {"tags": {"LI-4": "$share/group/level"}}, "`tags` is a shared subscription"),
        ("plant", {"tags": {"LI-4": "other/level\n"}}, "from the feed setting `tags`"),
        ("plant", {"tags": {"LI-4": "other/+"}}, "wildcard"),
        ("plant", {"client_id": "unit\n"}, "from the feed setting `client_id`"),
        ("plant", {"client_id": "unit", "publish": {"client_id": "unit"}}, "must differ"),
    ],
)
def test_invalid_topic_or_client_id_is_rejected_before_connecting(broker, detector, path, config, message):
    with pytest.raises(wcnn.WcnnError, match=message):
        Watch(wcnn.Monitor(detector), f"{broker.url}/{path}", config, publish=broker.url)
