"""Fixtures for feeds: Mosquitto on a free loopback port, certificates, and `wcnn monitor` as a subprocess."""

import getpass
import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest

TIMEOUT = 60  # seconds. It only keeps a failing test from hanging.


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)


@pytest.fixture(name="wait_until", scope="session")
def _wait_until():
    return wait_until


@pytest.fixture(name="find_free_port", scope="session")
def _find_free_port():
    return find_free_port


class Link:
    """A TCP proxy to a loopback port, which stands for a network link that can fail."""

    def __init__(self, target_port):
        self.is_up = True  # While it is down, data is discarded and new connections wait.
        self._is_closed = False
        self.connections = []  # the (client, server) socket pairs that the server has not closed
        self.should_forward = lambda _data: True
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def cut(self, notify_server=True):
        """Take the link down. The client sees its connection end, and the server only if `notify_server`."""
        self.is_up = False
        for pair in list(self.connections):
            for end in pair[: 1 + notify_server]:
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._is_closed = True
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve_client, args=[client], daemon=True).start()

    def _serve_client(self, client):
        wait_until(lambda: self.is_up or self._is_closed)
        with client, socket.socket() as server:
            if self.is_up and server.connect_ex(("127.0.0.1", self._target_port)) == 0:
                self.connections.append((client, server))
                threading.Thread(target=self._forward_data, args=[client, server], daemon=True).start()
                self._forward_data(server, client)
                self.connections.remove((client, server))

    def _forward_data(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                if self.is_up and self.should_forward(data):
                    target.sendall(data)
        with suppress(OSError):
            if self.is_up:
                target.shutdown(socket.SHUT_WR)


@pytest.fixture
def create_link():
    links = []

    def create_link(target_port):
        links.append(Link(target_port))
        return links[-1]

    yield create_link
    for link in links:
        link.close()


class Broker:
    def __init__(self, program, directory):
        self.program = program
        self.directory = directory
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.process = None
        self.clients = []

    def start(self, *settings):
        lines = [f"user {getpass.getuser()}", f"listener {self.port} 127.0.0.1", "max_queued_messages 0"]
        config = self.directory / "mosquitto.conf"
        config.write_text("\n".join([*lines, *(settings or ["allow_anonymous true"]), ""]))
        self.process = subprocess.Popen([self.program, "-c", config], stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)
        return self

    def _is_listening(self):
        assert self.process.poll() is None, "Mosquitto did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def connect_client(self, topics=None):
        """Return a client subscribed to `topics`. Its `received` lists each message's topic and payload."""
        from paho.mqtt.client import CallbackAPIVersion, Client

        client = Client(CallbackAPIVersion.VERSION2)
        client.received = []
        ready = threading.Event()
        client.on_message = lambda _c, _d, message: client.received.append(
            (message.topic, message.payload.decode())
        )
        client.on_connect = lambda *_: client.subscribe(topics or "none", 1)
        client.on_subscribe = lambda *_: ready.set()
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        assert ready.wait(TIMEOUT)
        self.clients.append(client)
        return client

    def publish(self, messages, retain=False):
        client = self.connect_client()
        for topic, payload in messages:
            text = json.dumps(payload, default=str) if isinstance(payload, dict) else payload
            sent = client.publish(topic, text, qos=1, retain=retain)
        sent.wait_for_publish(TIMEOUT)
        client.disconnect()


@pytest.fixture
def broker(tmp_path):
    """A Mosquitto broker that is not started yet."""
    pytest.importorskip("paho.mqtt")
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if program is None:
        pytest.skip("install Mosquitto")
    broker = Broker(program, tmp_path)
    yield broker
    for client in broker.clients:
        client.disconnect()
    if broker.process:
        broker.kill()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A directory with the CAs `ca` and `other`. `ca` issued `server`, `client` and `misnamed`."""
    if shutil.which("openssl") is None:
        pytest.skip("install OpenSSL")
    directory = tmp_path_factory.mktemp("certificates")
    subprocess.run(
        ["openssl", "genrsa", "-out", "ca.key", "2048"], cwd=directory, check=True, capture_output=True
    )
    subprocess.run(
        ["openssl", "genrsa", "-out", "key.pem", "2048"], cwd=directory, check=True, capture_output=True
    )
    alt_names = {
        "server": "IP:127.0.0.1,URI:urn:server",
        "client": "URI:urn:wcnn",
        "misnamed": "DNS:plant.invalid",
    }
    for name in ("ca", "other", *alt_names):
        command = ["openssl", "req", "-x509", "-days", "2", "-subj", f"/CN={name}", "-out", f"{name}.pem"]
        if name in alt_names:
            command += ["-key", "key.pem", "-CA", "ca.pem", "-CAkey", "ca.key"]
            command += [
                "-addext",
                f"subjectAltName={alt_names[name]}",
                "-addext",
                "basicConstraints=CA:FALSE",
            ]
        else:
            command += ["-key", "ca.key" if name == "ca" else "key.pem"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return directory


class MonitorProcess:
    """Runs `wcnn monitor` in a subprocess, and collects its output."""

    def __init__(self, *arguments):
        command = [sys.executable, "-m", "wcnn", "monitor", *map(str, arguments)]
        with Path("service.log").open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        self._lines = queue.Queue()
        self._reader = threading.Thread(
            target=lambda: [*map(self._lines.put, self.process.stdout)], daemon=True
        )
        self._reader.start()

    @property
    def log(self):
        return Path("service.log").read_text()

    def read_readings(self, count):
        return [json.loads(self._lines.get(timeout=TIMEOUT)) for _ in range(count)]

    def read_remaining(self):
        """Wait for the process to exit, and return the unread readings."""
        self.process.wait(TIMEOUT)
        self._reader.join()
        return self.read_readings(self._lines.qsize())


@pytest.fixture
def start_monitor():
    started = []

    def start_process(*arguments):
        started.append(MonitorProcess(*arguments))
        return started[-1]

    yield start_process
    for monitor in started:
        monitor.process.kill()
        monitor.process.wait()


@pytest.fixture(scope="session")
def saved_detector(detector, tmp_path_factory):
    return detector.save(tmp_path_factory.mktemp("saved") / "detector")


@pytest.fixture(scope="session")
def take_readings():
    """A function that returns a `Watch`'s next `count` readings, and stops it on timeout."""

    def take_from(watch, count, skip_status=None):
        timer = threading.Timer(TIMEOUT, watch.stop)
        timer.start()
        readings = list(islice((reading for reading in watch if reading.status != skip_status), count))
        timer.cancel()
        return readings

    return take_from
