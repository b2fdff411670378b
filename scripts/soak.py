"""Soak test: send a million samples through a connector to `wcnn monitor`, and report its memory.

    python scripts/soak.py mqtt
    python scripts/soak.py opcua

A sample is one row of a simulated plant, and gives one reading. It travels as one JSON message at QoS 1
through Mosquitto, or as a data change for each tag from an asyncua server. Both run on the loopback address.
A fault comes every 5,000 samples, and the monitor keeps an alarm log. It needs Linux, for /proc.
"""

import argparse
import asyncio
import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import wcnn

START = datetime(2026, 1, 1, tzinfo=UTC)
HISTORY_ROWS = 7200
BURST_SIZE = 200  # samples sent at a time
MAX_MEMORY_GROWTH = 2.0  # MiB, from the first report to the last

Send = Callable[[datetime, dict[str, float]], Awaitable[None]]


def simulate_plant(sample_count: int, tag_count: int) -> pd.DataFrame:
    """Return tags driven by one slow factor. After the history, the first steps up in 30 of 5,000 rows."""
    rng = np.random.default_rng(0)
    factor = lfilter([0.44], [1, -0.9], rng.normal(size=(HISTORY_ROWS + sample_count, 1)), axis=0)
    values = 50 + factor + 0.3 * rng.normal(size=(len(factor), tag_count))
    values[HISTORY_ROWS:, 0] += 5 * (np.arange(sample_count) % 5000 // 30 == 100)
    start = START - timedelta(minutes=HISTORY_ROWS)
    times = pd.date_range(start, periods=len(values), freq="min", name="time")
    return pd.DataFrame(values, times, [f"TI-{index}" for index in range(tag_count)])


@asynccontextmanager
async def serve_mqtt(port: int, tags: list[str], directory: Path) -> AsyncIterator[tuple[str, Send]]:
    from paho.mqtt.client import CallbackAPIVersion, Client

    config = directory / "mosquitto.conf"
    settings = ["allow_anonymous true", "max_queued_messages 0", "log_dest none"]
    config.write_text("\n".join([f"user {getpass.getuser()}", f"listener {port} 127.0.0.1", *settings, ""]))
    program = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
    client = Client(CallbackAPIVersion.VERSION2)
    client.max_inflight_messages_set(0)

    async def send_sample(timestamp: datetime, values: dict[str, float]) -> None:
        client.publish("plant/samples", json.dumps({"time": timestamp.isoformat(), **values}), qos=1)
        if timestamp.minute == 0:
            client.loop_read()  # the broker's acknowledgements

    with subprocess.Popen([program, "-c", config]) as broker:
        try:
            while not client.is_connected():
                await asyncio.sleep(0.5)
                with suppress(ConnectionRefusedError):
                    client.connect("127.0.0.1", port)
                    client.loop(timeout=10)
            yield f"mqtt://127.0.0.1:{port}/plant", send_sample
        finally:
            client.disconnect()
            broker.terminate()


@asynccontextmanager
async def serve_opcua(port: int, tags: list[str], directory: Path) -> AsyncIterator[tuple[str, Send]]:
    from asyncua import Server, ua

    url = f"opc.tcp://127.0.0.1:{port}"
    server = Server()
    await server.init()
    server.set_endpoint(url)
    server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
    nodes = {tag: (await server.nodes.objects.add_variable(1, tag, 0.0)).nodeid for tag in tags}

    async def send_sample(timestamp: datetime, values: dict[str, float]) -> None:
        for tag, value in values.items():
            data = ua.DataValue(ua.Variant(value, ua.VariantType.Double), SourceTimestamp=timestamp)
            await server.write_attribute_value(nodes[tag], data)

    async with server:
        yield url, send_sample


class MonitorProcess:
    """Runs `wcnn monitor` in a subprocess, and counts its readings by status."""

    def __init__(self, directory: Path, url: str, options: list[str]) -> None:
        command = [sys.executable, "-m", "wcnn", "monitor", directory / "model", url, *options]
        command += ["--alarms", directory / "alarms.csv"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.statuses = Counter[str]()
        self.is_connected = False
        threading.Thread(target=self._count_statuses, daemon=True).start()
        threading.Thread(target=self._forward_stderr, daemon=True).start()

    def _count_statuses(self) -> None:
        for line in self.process.stdout:
            self.statuses[json.loads(line)["status"]] += 1

    def _forward_stderr(self) -> None:
        for line in self.process.stderr:
            self.is_connected |= line.startswith("Connected")
            print(line, end="", file=sys.stderr)

    async def wait_for_readings(self, reading_count: int) -> None:
        deadline = time.monotonic() + 120
        while not self.is_connected or sum(self.statuses.copy().values()) < reading_count:
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The monitor did not reach reading {reading_count:,}.")
            await asyncio.sleep(0.02)

    def get_usage(self) -> tuple[float, float]:
        """Return the resident MiB and the CPU seconds so far."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        ticks = int(fields[11]) + int(fields[12])
        return int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20, ticks / os.sysconf("SC_CLK_TCK")


async def run_soak_test(connector: str, live: pd.DataFrame, directory: Path, options: list[str]) -> tuple:
    """Send `live` to a monitor. Return the count of each status, and the memory growth in MiB."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    tags = list(live.columns)
    memory = []
    serve = {"mqtt": serve_mqtt, "opcua": serve_opcua}[connector]
    async with serve(port, tags, directory) as (url, send_sample):
        monitor = MonitorProcess(directory, url, options)
        try:
            print(f"{'Samples':>10} {'MiB':>7} {'CPU s':>7}")
            for index, values in enumerate(live.to_numpy()):
                if index % BURST_SIZE == 0:  # No queue may overflow: asyncua's hold 1,000 changes of a tag.
                    await monitor.wait_for_readings(index - 3 * BURST_SIZE)
                await send_sample(START + timedelta(minutes=index), dict(zip(tags, values.tolist())))
                if (index + 1) % (len(live) // 10) == 0:
                    await monitor.wait_for_readings(index + 1)
                    resident, seconds = monitor.get_usage()
                    memory.append(resident)
                    print(f"{index + 1:>10,} {resident:7.1f} {seconds:7.1f}", flush=True)
            await monitor.wait_for_readings(len(live))
        finally:
            monitor.process.terminate()
            await asyncio.to_thread(monitor.process.wait)
    return monitor.statuses, memory[-1] - memory[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("connector", choices=["mqtt", "opcua"])
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--tags", type=int, default=2)
    parser.add_argument("--state", action="store_true", help="also write a state file for each sample")
    arguments = parser.parse_args()
    plant = simulate_plant(arguments.samples, arguments.tags)
    history, live = plant[:HISTORY_ROWS], plant[HISTORY_ROWS:]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        model = wcnn.train("detector", history, {"trainer.logs": name, "trainer.figures": False})
        model.save(directory / "model")
        options = ["--state", f"{name}/state"] if arguments.state else []
        statuses, growth = asyncio.run(run_soak_test(arguments.connector, live, directory, options))
        alarm_count = len(pd.read_csv(directory / "alarms.csv"))
    expected = model.predict(live)
    expected_count = int((np.diff(expected["alarm"].astype(int), prepend=0) > 0).sum())
    print(f"Feed: {dict(statuses)}, {alarm_count} alarms.")
    print(f"File: {dict(Counter(expected['status']))}, {expected_count} alarms.")
    print(f"Memory grew by {growth:.1f} MiB.")
    if statuses != Counter(expected["status"]) or alarm_count != expected_count or growth > MAX_MEMORY_GROWTH:
        sys.exit("The soak test failed.")


if __name__ == "__main__":
    main()
