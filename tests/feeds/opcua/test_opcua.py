"""The OPC UA feed, against a real asyncua server."""

import asyncio
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.feeds import Watch

pytest.importorskip("asyncua")

PASSWORD = "tr0ub4dor"
NODE_NAMES = "FI-1,TI-2,PI-3,Level,TI-5,FI-6,Twice,Twice"


class Server:
    def __init__(self, port, *arguments):
        self.port = port
        self.url = f"opc.tcp://127.0.0.1:{port}"
        self.command = [
            sys.executable,
            Path(__file__).with_name("opcua_server.py"),
            str(port),
            NODE_NAMES,
            *arguments,
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self.process.stdout.readline() == "ready\n"

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def write_rows(self, frame, statuses=None):
        """Write a frame's values, with `statuses` by (row, name). The server notifies only of changes."""
        writes = [
            [name, row[name], row["time"].isoformat(), (statuses or {}).get((i, name), "Good")]
            for i, row in frame.rename(columns={"LI-4": "Level"}).iterrows()
            for name in NODE_NAMES.split(",")[:6]
        ]
        self.send_command(writes)

    def send_command(self, command):
        """Send writes or a behavior, and return the number of requests rejected for their size."""
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())


@pytest.fixture(scope="module")
def shared_server(find_free_port):
    server = Server(find_free_port())
    yield server
    server.kill()


@pytest.fixture
def server(shared_server):
    shared_server.send_command({})
    return shared_server


@pytest.fixture
def frame(plant, server):
    """A run whose first row is the server's current state."""
    frame = plant.make_run("leak", 5, rows=100, onset=70)
    frame["time"] = frame["time"].dt.tz_localize("UTC")
    server.write_rows(frame[:1])
    return frame


LEVEL_MAPPING = {"tags": {"LI-4": "nsu=urn:plant;i=5"}}


def test_readings_match_file_across_server_restart(
    server, detector, plant, assert_readings_equal, take_readings, wait_until, caplog
):
    caplog.set_level("INFO", "wcnn")
    frame = plant.make_run("leak", 1, rows=150, onset=70)
    frame["time"] = frame["time"].dt.tz_localize("UTC")
    frame.loc[20:35, "TI-5"] = frame["TI-5"][20]  # It is not sent again, and is still current.
    statuses = {(60, "Level"): "BadSensorFailure", (62, "FI-1"): "UncertainLastUsableValue"}
    server.write_rows(frame[:1])
    with Watch(wcnn.Monitor(detector), server.url, LEVEL_MAPPING) as watch:
        server.write_rows(frame[1:90], statuses)
        readings = take_readings(watch, 90)
        server.kill()
        server.start()
        wait_until(lambda: caplog.text.count("Connected to") == 2)
        server.write_rows(frame[90:])
        readings += take_readings(watch, 60)
    frame.loc[60, "LI-4"] = frame.loc[62, "FI-1"] = np.nan
    assert_readings_equal(readings, detector.predict(frame))
    assert readings[-1].alarm
    assert "No connection to" in caplog.text


@pytest.mark.parametrize("is_failure_silent", [False, True])
def test_changes_during_link_outage_are_recovered(
    server,
    frame,
    create_link,
    detector,
    assert_readings_equal,
    take_readings,
    wait_until,
    monkeypatch,
    is_failure_silent,
):
    monkeypatch.setattr("wcnn.feeds.opcua.subscription._KEEPALIVE_MARGIN", 5)
    model = replace(detector, period=0.5)
    frame["time"] = frame["time"][0] + pd.to_timedelta(0.5 * frame.index, unit="s")
    link = create_link(server.port)
    with Watch(wcnn.Monitor(model), f"opc.tcp://127.0.0.1:{link.port}", LEVEL_MAPPING) as watch:
        server.write_rows(frame[1:30])
        # A keep-alive after the monitor has taken these values would confirm that they still hold.
        wait_until(lambda: frame["time"][29] in [value.time for value in watch._source._items])
        link.is_up = False
        readings = take_readings(watch, 30)
        server.write_rows(frame[30:50])
        if not is_failure_silent:
            link.cut()
        assert take_readings(watch, 1)[0].status == "no_data"  # It holds no value over the outage.
        server.write_rows(frame[50:])
        link.is_up = True
        readings += take_readings(watch, 70, skip_status="no_data")
    assert_readings_equal(readings, model.predict(frame))


@pytest.mark.parametrize("behavior", [{"drop_message": "once"}, {"max_notifications": 150}])
def test_skipped_or_split_notifications_give_file_readings(
    server, frame, detector, assert_readings_equal, take_readings, caplog, behavior
):
    caplog.set_level("WARNING", "wcnn")
    with Watch(wcnn.Monitor(detector), server.url, LEVEL_MAPPING) as watch:
        server.write_rows(frame[1:30])
        readings = take_readings(watch, 30)
        server.send_command(behavior)
        server.write_rows(frame[30:])
        readings += take_readings(watch, 70)
    assert_readings_equal(readings, detector.predict(frame))
    assert server.url not in caplog.text


def test_lost_notification_is_reported_and_leaves_no_stale_value(
    server, frame, detector, take_readings, wait_until, caplog
):
    with Watch(wcnn.Monitor(detector), server.url, LEVEL_MAPPING) as watch:
        server.write_rows(frame[1:30])
        take_readings(watch, 30)
        server.send_command({"drop_message": "permanently"})
        server.send_command([["TI-5", 0.0, frame["time"][30].isoformat(), "BadSensorFailure"]])
        wait_until(lambda: "reports BadSensorFailure for TI-5" in caplog.text)
        server.write_rows(
            frame[30:].assign(**{"TI-5": 0.0}), {(i, "TI-5"): "BadSensorFailure" for i in range(100)}
        )
        assert take_readings(watch, 30)[-1].missing == ["TI-5"]
    assert "cannot resend 1 lost notification messages" in caplog.text


def test_queue_overflow_is_reported_and_lost_values_are_missing(
    server, frame, detector, assert_readings_equal, take_readings, caplog
):
    server.send_command({"queue_size": 200})
    with Watch(wcnn.Monitor(detector), server.url, LEVEL_MAPPING) as watch:
        server.write_rows(frame[1:30])
        readings = take_readings(watch, 30)
        writes = [
            [name, row[name], row["time"].isoformat(), 0x480 if (i, name) == (50, "TI-5") else "Good"]
            for i, row in frame[30:].rename(columns={"LI-4": "Level"}).iterrows()
            for name in NODE_NAMES.split(",")[:6]
            if name != "TI-5" or i >= 50
        ]
        server.send_command(writes)
        readings += take_readings(watch, 70)
    frame.loc[30:49, "TI-5"] = np.nan
    assert_readings_equal(readings, detector.predict(frame))
    assert "discarded values of TI-5" in caplog.text
    assert caplog.text.count("revised the queue size from 1000 to 200") == 1


@pytest.mark.parametrize("declared_limit", [2, 0])
def test_requests_stay_within_operation_limits(server, frame, detector, take_readings, declared_limit):
    server.send_command({"max_operations": 2, "declared_limit": declared_limit})
    with Watch(wcnn.Monitor(detector), server.url, LEVEL_MAPPING) as watch:
        server.write_rows(frame[1:3])
        assert [reading.missing for reading in take_readings(watch, 3)] == [[]] * 3
    assert (server.send_command([]) == 0) == bool(declared_limit)


def test_rejected_item_is_reported_with_its_status(server, detector):
    server.send_command({"last_item_status": "BadTooManyMonitoredItems"})
    message = r"rejected the monitoring of \S+ with BadTooManyMonitoredItems"
    with (
        pytest.raises(wcnn.WcnnError, match=message),
        Watch(wcnn.Monitor(detector), server.url, LEVEL_MAPPING),
    ):
        pass


def test_namespace_index_keeps_its_uri_when_server_renumbers(server):
    from asyncua import Client

    from wcnn.feeds.opcua.nodes import NodeFinder

    async def find_node_id():
        async with Client(server.url) as client:
            return (await finder.find_nodes(client, ["LI-4"]))["LI-4"].to_string()

    finder = NodeFinder({"LI-4": "ns=2;i=5"}, root=None)
    assert asyncio.run(find_node_id()) == "ns=2;i=5"
    server.send_command({"namespaces": ["urn:other-unit", "urn:plant"]})
    assert asyncio.run(find_node_id()) == "ns=3;i=5"


def test_change_that_arrives_with_initial_value_is_live():
    from asyncua import ua

    from wcnn.feeds.opcua.notifications import ChangeParser

    parser = ChangeParser(uses_source_time=False, period=1, warn=pytest.fail)
    arrival = pd.Timestamp("2026-03-01", tz="UTC")
    for number in (1.0, 2.0):
        parser.add_change("TI-2", ua.DataValue(ua.Variant(number, ua.VariantType.Double)), arrival)
    initial, change = parser.pop_values()
    assert (initial.value, initial.is_stored, change.value, change.is_stored) == (1.0, True, 2.0, False)
    assert change.time > initial.time


def test_constant_tags_get_periodic_readings(server, detector, plant, take_readings):
    frame = plant.make_run(rows=2)
    with Watch(
        wcnn.Monitor(replace(detector, period=0.1)), server.url, LEVEL_MAPPING | {"time": "arrival"}
    ) as watch:
        server.write_rows(frame[1:])
        readings = take_readings(watch, 1, skip_status="no_data") + take_readings(watch, 12)
    assert set(np.diff([reading.time for reading in readings[1:]])) == {pd.Timedelta("100ms")}
    assert (readings[2].status, readings[2].missing) == ("warming_up", [])
    assert readings[-1].status == "no_data"  # All tags have been constant for too long.


@pytest.mark.parametrize(
    ("tag", "config", "message"),
    [
        ("LI-4", {}, "no readable node for LI-4"),
        ("LI-4", {"tags": {"LI-4": "ns=2;i=999"}}, "no readable node for LI-4"),
        ("LI-4", {"tags": {"LI-4": "level"}}, "not a node id"),
        ("LI-4", {"tags": {"LI-4": "nsu=urn:other;i=1"}}, "no namespace urn:other"),
        ("Level", {"root": "ns=2;i=2"}, "no readable node for FI-1"),
        ("Twice", {}, "several nodes are named Twice"),
    ],
)
def test_tag_without_unique_node_is_rejected(server, detector, plant, tag, config, message):
    model = replace(detector, tags=[tag if name == "LI-4" else name for name in plant.tags])
    with pytest.raises(wcnn.WcnnError, match=message), Watch(wcnn.Monitor(model), server.url, config):
        pass


def test_encryption_and_password_authentication(
    server, certificates, find_free_port, detector, plant, take_readings, monkeypatch, caplog
):
    caplog.set_level("INFO", "wcnn")
    secure = Server(find_free_port(), certificates)
    keys = {"certificate": certificates / "client.pem", "private_key": certificates / "key.pem"}
    valid_config = LEVEL_MAPPING | keys | {"username": "plant", "trusted": certificates / "ca.pem"}

    def get_connection_error(config, url=secure.url):
        with pytest.raises(wcnn.WcnnError) as error, Watch(wcnn.Monitor(detector), url, config):
            pass
        assert PASSWORD not in str(error.value)
        return str(error.value)

    try:
        monkeypatch.setenv("WCNN_OPCUA_PASSWORD", PASSWORD + "x")
        assert "BadUserAccessDenied" in get_connection_error(valid_config)
        monkeypatch.setenv("WCNN_OPCUA_PASSWORD", PASSWORD)
        assert "only secure connections" in get_connection_error(LEVEL_MAPPING)
        assert "needs all three" in get_connection_error(LEVEL_MAPPING | keys)
        assert "not trusted" in get_connection_error(valid_config | {"trusted": certificates / "other.pem"})
        assert "no SignAndEncrypt" in get_connection_error(valid_config, server.url)
        for seed, trusted in enumerate(["ca.pem", "server.pem"]):
            with Watch(
                wcnn.Monitor(detector, f"state{seed}"),
                secure.url,
                valid_config | {"trusted": certificates / trusted},
            ) as watch:
                frame = plant.make_run(seed=seed, rows=3)
                secure.write_rows(frame.assign(time=frame["time"] + pd.Timedelta(days=seed)))
                assert [reading.missing for reading in take_readings(watch, 3)] == [[]] * 3
    finally:
        secure.kill()
    assert PASSWORD not in caplog.text
    assert PASSWORD.encode() not in Path("state0").read_bytes()


def test_certificate_for_other_host_is_not_trusted(certificates):
    from cryptography import x509

    from wcnn.feeds.opcua.security import find_trust_error

    def load_certificate(name):
        return x509.load_pem_x509_certificate((certificates / f"{name}.pem").read_bytes())

    assert find_trust_error(load_certificate("server"), [load_certificate("ca")], "127.0.0.1") is None
    assert "nor issued to" in find_trust_error(
        load_certificate("misnamed"), [load_certificate("ca")], "127.0.0.1"
    )
    assert "nor issued to" in find_trust_error(
        load_certificate("server"), [load_certificate("client")], "127.0.0.1"
    )
