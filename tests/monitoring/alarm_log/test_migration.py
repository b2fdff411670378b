"""An alarm log of format 1, as version 0.2.0 wrote it: two ended, annotated alarms, and an active one."""

import csv
import shutil
from pathlib import Path

import pandas as pd
import pytest

from wcnn.config import DataConfig
from wcnn.data.readers.event_files import read_events
from wcnn.monitoring.alarm_log.log import AlarmLog

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format-1" / "alarm-log"
LOG_PATH = Path("alarms.csv")


@pytest.fixture(autouse=True)
def _copy_fixture(tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)


def read_rows(path=LOG_PATH):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def make_reading(clock_time, alarm):
    return {
        "time": pd.Timestamp(f"2026-03-13 {clock_time}"),
        "status": "unknown" if alarm else "normal",
        "label": None if alarm else "normal",
        "confidence": None,
        "score": 99.0 if alarm else 0.5,
        "alarm": alarm,
        "deviations": {"PI-3": {"value": 2750.0, "expected": 2700.0}} if alarm else {},
    }


def test_opening_keeps_file_bytes_and_annotations():
    AlarmLog(LOG_PATH)
    assert LOG_PATH.read_bytes() == (FIXTURE_DIRECTORY / LOG_PATH).read_bytes()
    assert list(read_events(LOG_PATH, DataConfig())["label"]) == ["leak", "normal", ""]


def test_active_alarm_resumes_with_journal_votes():
    expected = read_rows()
    assert expected[0]["note"] == 'Dichtung geprüft, "P-7" getauscht'
    expected[2]["end"] = "2026-03-13T16:41:00"
    alarms = {"16:39": True, "16:40": True, "16:41": True, "16:42": False, "16:43": True}
    for clock_time, alarm in alarms.items():
        AlarmLog(LOG_PATH).record([make_reading(clock_time, alarm)])
    *old_rows, new_row = read_rows()
    assert old_rows == expected
    assert (new_row["id"], new_row["end"]) == ("A2026-03-13T16:43:00", "")


def test_replayed_readings_add_no_row():
    AlarmLog(LOG_PATH).record([make_reading(time, time != "03:00") for time in ("03:00", "03:01", "09:00")])
    assert LOG_PATH.read_bytes() == (FIXTURE_DIRECTORY / LOG_PATH).read_bytes()


def test_journal_restores_rows_missing_from_file():
    LOG_PATH.write_bytes(b"".join(LOG_PATH.read_bytes().splitlines(keepends=True)[:2]))
    AlarmLog(LOG_PATH)
    expected = read_rows(FIXTURE_DIRECTORY / LOG_PATH)
    expected[1]["verdict"] = ""
    assert read_rows() == expected
