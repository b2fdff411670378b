"""The alarm log, on synthetic readings that are coded as one character each (see `READING_CODES`)."""

import csv
import itertools
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn import filesystem
from wcnn.config import DataConfig
from wcnn.data.readers.event_files import read_events
from wcnn.data.readers.event_labeling import label_event_rows
from wcnn.monitoring.alarm_log import log as alarm_log
from wcnn.monitoring.alarm_log import sqlite_store
from wcnn.monitoring.alarm_log.alarm_events import find_alarms
from wcnn.monitoring.alarm_log.csv_file import AlarmFile, write_alarms
from wcnn.monitoring.alarm_log.csv_table import escape_cell, format_alarm_row, unescape_cell
from wcnn.monitoring.alarm_log.log import AlarmLog
from wcnn.monitoring.alarm_log.sqlite_store import get_journal_path

LOG_PATH = Path("alarms.csv")
# status, label, alarm
READING_CODES = {
    ".": ("normal", "normal", False),
    "w": ("warming_up", None, False),
    "_": ("no_data", None, False),
    "L": ("fault", "leak", True),
    "U": ("unknown", None, True),
    "o": ("normal", "normal", True),
    "W": ("warming_up", None, True),
    "-": ("no_data", None, True),
}
CLOCKS = {
    "dated": lambda row: pd.Timestamp("2026-03-04 08:00:30") + pd.Timedelta(minutes=row),
    "zoned": lambda row: pd.Timestamp("2026-10-25 01:50", tz="Europe/Berlin") + pd.Timedelta(minutes=row),
    "elapsed": lambda row: 0.5 + 60 * row,
    "untimed": lambda row: row,
}


@pytest.fixture(autouse=True)
def _disable_poll_interval(monkeypatch):
    monkeypatch.setattr(alarm_log, "_POLL_SECONDS", 0)


def make_readings(codes, first_row=0, clock="dated", tag="LI-4", name="leak"):
    readings = []
    for row, code in enumerate(codes, first_row):
        status, label, alarm = READING_CODES[code]
        readings.append(
            {
                "time": CLOCKS[clock](row),
                "status": status,
                "label": name if code == "L" else label,
                "confidence": 0.5 + row % 4 / 10 if code == "L" else None,
                "score": 2.0 + row % 3 if code in "LU" else None,
                "alarm": alarm,
                "deviations": {tag: {"value": 40.0 + row, "expected": 53.25}} if alarm else {},
            }
        )
    return readings


def make_rows(readings):
    return [format_alarm_row(alarm) for alarm in find_alarms(pd.DataFrame(readings))]


def read_rows(path=LOG_PATH, separator=",", encoding="utf-8-sig"):
    with path.open(newline="", encoding=encoding) as file:
        return list(csv.DictReader(file, delimiter=separator))


def save_rows(table, separator=",", encoding="utf-8"):
    """Overwrite the log, as a spreadsheet does."""
    with LOG_PATH.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(table[0]), delimiter=separator, restval="")
        writer.writeheader()
        writer.writerows(table)


def read_spans(path=LOG_PATH):
    return [(row["start"], row["end"]) for row in read_rows(path)]


def test_log_content_matches_literal_example():
    log = AlarmLog(LOG_PATH)
    log.record(make_readings("ww.U"))
    assert [(row["end"], row["diagnosis"]) for row in read_rows()] == [("", "unknown")]
    log.record(make_readings("LLo-..U", first_row=4))
    assert LOG_PATH.read_text("utf-8-sig").splitlines() == [
        "start,end,diagnosis,confidence,tags,verdict,id",
        "2026-03-04T08:03:30,2026-03-04T08:07:30,leak,0.550,LI-4: 43 (expected 53.25),,A2026-03-04T08:03:30",
        "2026-03-04T08:10:30,,unknown,,LI-4: 50 (expected 53.25),,A2026-03-04T08:10:30",
    ]


def make_random_codes(rng):
    alarms = ["L" + "".join(rng.choice(list("LLUo-W"), rng.integers(8))) for _ in range(6)]
    normal_segments = ["." + "".join(rng.choice(list(".._w"), rng.integers(4))) for _ in range(6)]
    return "".join(itertools.chain(*zip(normal_segments, alarms))) + "." * rng.integers(2)


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("seed", range(4))
def test_log_is_invariant_to_chunking_restarts_and_replays(clock, seed):
    rng = np.random.default_rng(seed)
    codes = make_random_codes(rng)
    readings = make_readings(codes, clock=clock)
    log = AlarmLog(LOG_PATH)
    recorded_count = 0
    while recorded_count < len(readings):
        start = recorded_count
        if rng.random() < 0.4:
            log = AlarmLog(LOG_PATH)
            start = rng.integers(recorded_count + 1)
        recorded_count += rng.integers(1, 6)
        log.record(readings[start:recorded_count])
    assert LOG_PATH.read_bytes() == write_alarms("batch.csv", make_rows(readings)).read_bytes()

    parse_time = pd.Timestamp if clock in ("dated", "zoned") else float
    actual = [(parse_time(start), end and parse_time(end)) for start, end in read_spans()]
    expected = [
        (readings[run.start()]["time"], readings[run.end() - 1]["time"] if run.end() < len(codes) else "")
        for run in re.finditer("[LUoW-]+", codes)
    ]
    assert actual == expected

    modification_time = LOG_PATH.stat().st_mtime_ns
    log.record(readings)
    AlarmLog(LOG_PATH).record(pd.DataFrame(readings))
    assert LOG_PATH.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("codes", ["..LLo-..U...", "..LLo-..UUUU", "........UUUU"])
def test_annotations_label_exactly_alarm_rows(clock, codes):
    readings = make_readings(codes, clock=clock)
    AlarmLog(LOG_PATH).record(readings)
    save_rows([row | {"verdict": "leak"} for row in read_rows()])
    frame = pd.DataFrame({"x": np.arange(12) % 5 / 2})
    if clock != "untimed":
        frame["time"] = [reading["time"] for reading in readings]
    (recording,) = label_event_rows(wcnn.read(frame), read_events(LOG_PATH, DataConfig()))
    assert list(recording.labels == "leak") == [reading["alarm"] for reading in readings]


@pytest.mark.parametrize("gap_codes", ["", "-" * 100])
@pytest.mark.parametrize(
    ("codes_after", "expected_spans"), [("WWoo.", []), ("WWLo.", [(33_120, 33_123)]), ("ww.", [])]
)
def test_alarm_ends_at_last_data_before_long_gap(gap_codes, codes_after, expected_spans):
    AlarmLog(LOG_PATH).record(
        make_readings(".LL" + gap_codes) + make_readings(codes_after, first_row=23 * 1440)
    )
    time = CLOCKS["dated"]
    expected = [(1, 2), *expected_spans]
    assert read_spans() == [(time(start).isoformat(), time(end).isoformat()) for start, end in expected]


def test_interrupted_write_loses_no_alarm_and_leaves_no_partial_file():
    log = AlarmLog(LOG_PATH)
    empty = LOG_PATH.read_bytes()
    log.record(make_readings(".L.L", clock="untimed"))
    LOG_PATH.rename(".alarms.csv.0a1b2c3d.partial")
    LOG_PATH.write_bytes(empty)
    AlarmLog(LOG_PATH)
    assert read_spans() == [("1", "1"), ("3", "")]
    assert set(Path().iterdir()) == {LOG_PATH, get_journal_path(LOG_PATH), Path(".alarms.csv.lock")}


def test_restart_without_state_ends_alarm_at_last_data():
    AlarmLog(LOG_PATH).record(make_readings(".LLL", clock="untimed"))
    AlarmLog(LOG_PATH).record(make_readings("ww.", first_row=9, clock="untimed"))
    assert read_spans() == [("1", "3")]


def test_clock_rollback_and_row_number_reset_lose_no_alarm():
    log = AlarmLog(LOG_PATH)
    log.record(make_readings(".LL", first_row=500) + make_readings("WWL.L."))
    assert [(start[11:16], end[11:16]) for start, end in read_spans()] == [
        ("16:21", "16:22"),
        ("08:02", "08:02"),
        ("08:04", "08:04"),
    ]
    AlarmLog("rows.csv").record(make_readings(".LLLLLL", clock="untimed"))
    AlarmLog("rows.csv").record(make_readings("w..LL...", clock="untimed"))
    assert read_spans(Path("rows.csv")) == [("1", "6"), ("3", "4")]


@pytest.mark.parametrize(("separator", "encoding"), [(";", "cp1252"), (",", "utf-8-sig"), ("\t", "utf-16")])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_spreadsheet_sorting_reformatting_and_extra_columns_are_preserved(separator, encoding, is_restarted):
    log = AlarmLog(LOG_PATH)
    log.record(make_readings(".L.LL"))
    table = read_rows()[::-1]
    for row in table:
        for column in ("start", "end"):
            row[column] = row[column] and f"{pd.Timestamp(row[column]):%d.%m.%Y %H:%M}"
        row |= {"verdict": "Rührer", "note": 'said "so",\nand; more'}
    save_rows(table, separator, encoding)
    log = AlarmLog(LOG_PATH) if is_restarted else log
    log.record(make_readings("L.U", first_row=5))
    log.record(make_readings(".", first_row=8))
    new_rows = read_rows(LOG_PATH, separator, encoding)
    assert [row["end"] for row in new_rows] == [
        "2026-03-04T08:05:30",
        "04.03.2026 08:01",
        "2026-03-04T08:07:30",
    ]
    assert new_rows[1] == table[1]
    assert (new_rows[0]["verdict"], new_rows[0]["note"]) == (table[0]["verdict"], table[0]["note"])


def test_save_from_old_copy_restores_newer_rows_but_not_deleted_rows():
    log = AlarmLog(LOG_PATH)
    log.record(make_readings(".L.L.L", clock="untimed"))
    old_copy = read_rows()
    log.record(make_readings("L.L.U", first_row=6, clock="untimed"))
    old_copy[1]["verdict"] = "normal"
    save_rows(old_copy[1:])
    log.record(make_readings("U", first_row=11, clock="untimed"))
    assert read_spans() == [("3", "3"), ("5", "6"), ("8", "8"), ("10", "")]
    assert read_rows()[0]["verdict"] == "normal"


@pytest.mark.parametrize("is_restarted", [False, True])
def test_locked_file_warns_once_and_loses_no_alarm(monkeypatch, caplog, is_restarted):
    log = AlarmLog(LOG_PATH)
    log.record(make_readings(".L", clock="untimed"))
    open_file = Path.open

    def open_locked(path, *arguments, **options):
        if path.name == LOG_PATH.name:
            raise PermissionError(13, "Permission denied")
        return open_file(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_locked)
        for reading in make_readings("L.L.U.", first_row=2, clock="untimed"):
            log.record([reading])
        assert len(caplog.records) == 1
        log = AlarmLog(LOG_PATH) if is_restarted else log
    log.record(make_readings(".", first_row=8, clock="untimed"))
    assert read_spans() == [("1", "2"), ("4", "4"), ("6", "6")]


def test_log_can_be_moved_deleted_or_copied_without_journal():
    readings = make_readings(".L.LLL.L.", clock="untimed")
    log = AlarmLog(LOG_PATH)
    log.record(readings[:4])
    Path("copy.csv").write_bytes(LOG_PATH.read_bytes())
    Path("other.csv").write_bytes(LOG_PATH.rename("old.csv").read_bytes())
    log.record(readings[4:])
    assert read_spans() == [("3", "5"), ("7", "7")]
    LOG_PATH.unlink()
    AlarmLog(LOG_PATH).record(readings)
    AlarmLog("copy.csv").record(readings[4:])
    AlarmLog("other.csv").record(readings)
    for path in (LOG_PATH, Path("copy.csv"), Path("other.csv")):
        assert read_spans(path) == [("1", "1"), ("3", "5"), ("7", "7")]


def test_normal_readings_cause_no_write_and_alarms_cause_no_read(monkeypatch):
    log = AlarmLog(LOG_PATH)
    log.record(make_readings(".L."))
    monkeypatch.setattr(AlarmFile, "read_table", None)
    modification_times = [path.stat().st_mtime_ns for path in (LOG_PATH, get_journal_path(LOG_PATH))]
    log.record(make_readings("..._w", first_row=3))
    assert [path.stat().st_mtime_ns for path in (LOG_PATH, get_journal_path(LOG_PATH))] == modification_times
    for reading in make_readings("ULL.U.", first_row=8):
        log.record([reading])
    assert [row["diagnosis"] for row in read_rows()] == ["leak", "leak", "unknown"]


@pytest.mark.parametrize(
    "name", ["=1+1", "+x", "-x", "@x", " =x", "\t=x", "'x", "a;=1", "a\n=1", "007", "1-2", "3E5", "反应器"]
)
def test_formula_like_names_are_escaped_and_round_trip(name):
    log = AlarmLog(LOG_PATH)
    log.record(make_readings(".U."))
    log.record(make_readings("L.", first_row=3, tag=name, name=name))
    row = read_rows()[1]
    assert unescape_cell(row["diagnosis"]) == name
    assert unescape_cell(row["tags"]).startswith(name + ": ")
    for cell in re.split("[;\t\n]", f"{row['diagnosis']};{row['tags']}"):
        assert not cell.strip().startswith(tuple("=+-@"))
    assert not re.fullmatch(r"[-\dE]+", row["diagnosis"])
    assert LOG_PATH.read_bytes().startswith(b"\xef\xbb\xbf")
    safe_names = ["12", "TI-101", "2026-03.csv"]
    assert list(map(escape_cell, safe_names)) == safe_names


def test_write_alarms_replaces_previous_rows_unless_annotated():
    def make_table(codes):
        return make_rows(make_readings(codes, clock="untimed"))

    write_alarms(LOG_PATH, make_table(".LL.L.L.L."))
    annotated = [row | {"note": ""} for row in read_rows()]
    annotated[0]["verdict"] = "normal"
    annotated[1]["note"] = "ask Ada"
    save_rows(annotated)
    write_alarms(LOG_PATH, make_table(".LLL..LL.."))
    actual = [(row["start"], row["end"], row["verdict"], row["note"]) for row in read_rows()]
    assert actual == [("1", "2", "normal", ""), ("4", "4", "", "ask Ada"), ("6", "7", "", "")]

    AlarmLog("live.csv").record(make_readings(".L.", clock="untimed"))
    assert read_spans(write_alarms("live.csv", make_table("...L."))) == [("1", "1"), ("3", "3")]


@pytest.mark.parametrize("content", [b"time,x\n1,2\n", b"start,end,label\n", b"PK\x03\x04\x81\xff"])
def test_non_log_file_is_rejected_and_unchanged(content):
    LOG_PATH.write_bytes(content)
    for write_log in (AlarmLog, lambda path: write_alarms(path, [])):
        with pytest.raises(wcnn.WcnnError, match="not an alarm log"):
            write_log(LOG_PATH)
    assert LOG_PATH.read_bytes() == content
    assert list(Path().iterdir()) == [LOG_PATH]


def override_readings(readings, change):
    """Change the tag, value or score of `readings` in place, as if other data had the same times."""
    for reading in readings:
        if change == "tag":
            reading["deviations"] = dict(zip(["TI-5"], reading["deviations"].values()))
        elif change == "value":
            reading["deviations"] = {tag: {"value": 9.0, "expected": 53.25} for tag in reading["deviations"]}
        elif reading["score"]:
            reading["score"] += 0.5
    return readings


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("change", ["tag", "value", "score"])
@pytest.mark.parametrize("first_run", ["wLLLLL.", "wLLLLL"])
def test_different_data_at_same_times_adds_one_row(clock, change, first_run):
    first = make_readings(first_run, clock=clock)
    second = override_readings(make_readings("wLL.....", clock=clock), change)
    for readings in (first, second, first, second):
        AlarmLog(LOG_PATH).record(readings)
    first_id = make_rows(first)[0]["id"]
    is_another_model = change == "score" and clock in ("dated", "zoned")
    assert [row["id"] for row in read_rows()] == (
        [first_id] if is_another_model else [first_id, first_id + "#2"]
    )
    assert read_rows()[0]["end"] == make_rows(make_readings("wLLLLL.", clock=clock))[0]["end"]


def test_alarm_starting_after_last_row_of_previous_run_is_new():
    AlarmLog(LOG_PATH).record(make_readings(".LL", clock="untimed"))
    AlarmLog(LOG_PATH).record(make_readings("ww.UU.", clock="untimed"))
    assert read_spans() == [("1", "2"), ("3", "4")]


def test_different_tag_at_same_row_is_new_alarm_without_journal():
    AlarmLog("old.csv").record(make_readings(".LL.", clock="untimed"))
    for name in ("monitor.csv", "evaluate.csv"):
        Path(name).write_bytes(Path("old.csv").read_bytes())
    other = make_readings(".L.", clock="untimed", tag="TI-5")
    AlarmLog("monitor.csv").record(other)
    write_alarms("evaluate.csv", make_rows(other))
    assert read_spans(Path("monitor.csv")) == read_spans(Path("evaluate.csv")) == [("1", "2"), ("1", "1")]


def test_old_fingerprints_are_deleted_and_replays_still_match(monkeypatch):
    monkeypatch.setattr(sqlite_store, "MAX_FINGERPRINTS", 3)
    readings = make_readings(".LLLL.UU.", clock="untimed")
    for reading in [*readings, *readings]:
        AlarmLog(LOG_PATH).record([reading])
    assert read_spans() == [("1", "4"), ("6", "7")]
    database = sqlite3.connect(get_journal_path(LOG_PATH))
    assert database.execute("SELECT seconds FROM fingerprints").fetchall() == [(4,), (6,), (7,)]
    database.close()


def test_second_process_is_rejected_until_first_closes():
    command = [sys.executable, "-c", f"from {AlarmLog.__module__} import AlarmLog; AlarmLog('alarms.csv')"]
    with AlarmLog(LOG_PATH):
        assert "Another monitor is using" in subprocess.run(command, capture_output=True, text=True).stderr
    assert subprocess.run(command).returncode == 0


def test_superseded_log_rejects_readings():
    older = AlarmLog(LOG_PATH)
    newer = AlarmLog(LOG_PATH)
    with pytest.raises(wcnn.WcnnError, match="a newer one"):
        older.record(make_readings(".L."))
    older.close()
    newer.record(make_readings(".U."))
    assert [row["diagnosis"] for row in read_rows()] == ["unknown"]


def inject_disk_full(patch, *, include_journal):
    def raise_disk_full(*_arguments):
        raise OSError(28, "No space left on device")

    patch.setattr(filesystem, "sync_path", raise_disk_full)
    if include_journal:
        patch.setattr(sqlite_store.AlarmJournal, "_insert_alarms", raise_disk_full)


@pytest.mark.parametrize(("include_journal", "remedy"), [(False, "next monitor"), (True, "wcnn evaluate")])
def test_unwritten_alarms_give_exit_code_2(cli, detector, plant, monkeypatch, include_journal, remedy):
    plant.make_run("heat", rows=300).to_csv("data.csv", index=False)
    detector.save("model")
    AlarmLog(LOG_PATH).close()
    with monkeypatch.context() as patch:
        inject_disk_full(patch, include_journal=include_journal)
        result = cli("monitor", "model", "data.csv", "--alarms", LOG_PATH)
    assert (result.code, result.out.count("\n"), read_rows()) == (2, 300, [])
    assert re.search(f"Error: The alarms from 2026-03-13T03:2.*{remedy}.*No space left", result.err)
    AlarmLog(LOG_PATH).close()
    assert len(read_rows()) == (0 if include_journal else 1)


def test_close_writes_pending_alarms_once_disk_has_space(monkeypatch):
    readings = make_readings(".L.U.", clock="untimed")
    with AlarmLog(LOG_PATH) as log, monkeypatch.context() as patch:
        inject_disk_full(patch, include_journal=True)
        for reading in readings:
            log.record([reading])
    assert read_spans() == [("1", "1"), ("3", "3")]
    save_rows(read_rows()[:1])
    AlarmLog(LOG_PATH)
    assert read_spans() == [("1", "1"), ("3", "3")]


@pytest.mark.parametrize("name", ["february.csv", "evaluated.csv"])
def test_evaluate_removes_no_row_that_it_did_not_write(name):
    write_alarms("evaluated.csv", make_rows(make_readings(".U.", clock="untimed")))
    AlarmLog(LOG_PATH).record(make_readings(".L.L.", clock="untimed"))
    LOG_PATH.replace(name)
    write_alarms(name, make_rows(make_readings("U.", first_row=7, clock="untimed")))
    write_alarms(name, make_rows(make_readings("U.", first_row=9, clock="untimed")))
    assert read_spans(Path(name)) == [("1", "1"), ("3", "3"), ("9", "9")]


@pytest.mark.parametrize(
    ("encoding", "note", "tag"),
    [
        ("cp1251", "утечка в насосе", "Давление"),
        ("cp1250", "nieszczelność zaworu", "Ciśnienie"),
        ("cp932", "ポンプの漏れ", "圧力"),
        ("cp1252", "Rührer", "Füllstand"),
    ],
)
def test_code_page_log_keeps_existing_bytes(encoding, note, tag):
    log = AlarmLog(LOG_PATH)
    log.record(make_readings(".L."))
    save_rows([row | {"verdict": note} for row in read_rows()], encoding=encoding)
    saved = LOG_PATH.read_bytes()
    log.record(make_readings("L.", first_row=3, tag=tag) + make_readings("L.", first_row=5, tag="압력"))
    assert LOG_PATH.read_bytes().startswith(saved)
    tags = [row["tags"].partition(":")[0] for row in read_rows(encoding=encoding)]
    assert tags == ["LI-4", tag, r"\uc555\ub825"]


def test_tags_show_excursion_value_not_recovery_value():
    readings = make_readings(".UUUUU.")
    for reading, value, score in zip(readings[1:], [76, 74, 72, 80.5, 80.1], [1.1, 1.3, 1.6, 4.6, 3.4]):
        reading |= {"score": score, "deviations": {"TI-11": {"value": value, "expected": 80.2}}}
    for reading in readings:
        AlarmLog(LOG_PATH).record([reading])
    assert read_rows()[0]["tags"] == make_rows(readings)[0]["tags"] == "TI-11: 72 (expected 80.2)"
