"""Format precedence: the user's settings, then what a file shows unambiguously, then the known format."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from wcnn import WcnnError
from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.parsing.labels import list_class_names, unify_class_names
from wcnn.data.readers.reader import read
from wcnn.data.readers.table_files import from_frame
from wcnn.data.readers.wide_format import to_recording


def read_text(text, known=None, codec="utf-8", **settings):
    Path("a.csv").write_bytes(text.encode(codec))
    (recording,) = read("a.csv", DataConfig(**settings), known)
    return recording


def make_csv(times, cells=("1,5", "2,5")):
    return "time;a\n" + "".join(f"{time};{cell}\n" for time, cell in zip(times, cells))


def test_stored_keys_are_fixed_and_validated():
    stored = {"date-order": "dmy", "decimal-mark": ",", "text-encoding": "cp1252", "numeric-time": "epoch_s"}
    format_ = Format(date_order="dmy", decimal=",", encoding="cp1252", numeric_time="epoch_s")
    assert json.loads(json.dumps(format_.to_dict())) == stored
    assert Format.from_dict(stored) == format_
    assert Format.from_dict({}) == Format()
    for key in stored:
        with pytest.raises(WcnnError, match=key):
            Format.from_dict({key: 5})


def test_common_format_ignores_none_and_drops_conflicts():
    formats = [Format(date_order="dmy", decimal=","), Format(decimal="."), Format(encoding="cp1252")]
    assert Format.find_common(iter(formats)) == Format(date_order="dmy", encoding="cp1252")
    assert Format.find_common([]) == Format()


def test_recording_format_has_only_detected_fields():
    european = make_csv(["13/04/2026 08:00", "13/04/2026 08:01"]).replace(";a", ";Kühler")
    assert read_text(european, codec="cp1252").format == Format("dmy", ",", "cp1252")
    assert read_text(make_csv(["03/03/2026 08:00", "03/03/2026 08:01"], "12")).format == Format()
    assert read_text(make_csv([0.5, 60.5], "12")).format.numeric_time == "elapsed"


def test_date_order_precedence():
    ambiguous = make_csv(["03/04/2026 08:00", "03/04/2026 08:01"])
    known = Format(date_order="dmy")
    assert read_text(ambiguous, known).time[0].month == 4
    assert read_text(ambiguous, known, date_order="mdy").time[0].month == 3
    assert read_text(make_csv(["03/04/2026 23:59", "03/05/2026 00:00"]), known).time[0].month == 3
    with pytest.raises(WcnnError, match=r"data\.date_order"):
        read_text(ambiguous, Format())


def test_decimal_precedence():
    known = Format(decimal=",")
    ambiguous = make_csv("01", ["1,250", "1,251"])
    assert read_text(ambiguous, known).values[0, 0] == 1.25
    assert read_text(ambiguous, known, decimal=".").values[0, 0] == 1250
    assert read_text(make_csv("01", ["1,250", "2.5"]), known).values[0, 0] == 1250
    assert read_text(make_csv("01", ["1.250", "1.251"]), known).values[0, 0] == 1.25
    assert read(pd.DataFrame({"a": ["1,250", "1,251"]}), known=known)[0].values[0, 0] == 1.25


def test_known_format_distinguishes_elapsed_time_from_excel_days():
    elapsed = Format(numeric_time="elapsed")
    assert read_text(make_csv([30000.5, 30000.6], "12"), elapsed).time[0] == 30000.5
    assert read_text(make_csv([46094.5, 46094.5007], "12"), elapsed).time[0].year == 2026
    assert read_text(make_csv([46094], "1"), Format(numeric_time="excel_days")).time[0].year == 2026


def test_valid_utf8_is_detected_as_utf8():
    recording = read_text("a,b\n" + "−1.5,−2\n" * 30)
    assert recording.values[0].tolist() == [-1.5, -2]


def test_read_does_not_modify_input_recordings(plant):
    first = plant.make_run("leak", rows=300)
    recordings = read(first) + read(first.replace({"label": {"leak": "LEAK"}}))
    originals = copy.deepcopy(recordings)
    Path("events.csv").write_text("start,end,label\n2026-03-13 00:10,2026-03-13 00:19,fouling\n")
    excluded = [("2026-03-13 01:00", "2026-03-13 01:09")]
    for settings in (DataConfig(events="events.csv"), DataConfig(events="events.csv", exclude=excluded)):
        assert list_class_names(read(recordings, settings)) == ["normal", "fouling", "leak"]
    assert list_class_names(unify_class_names(recordings, ["Leak"])) == ["normal", "Leak"]
    for recording, original in zip(recordings, originals):
        np.testing.assert_array_equal(recording.labels, original.labels)
        assert recording.notes == original.notes


def test_to_recording_does_not_modify_table_notes():
    cells = from_frame(pd.DataFrame({"a": ["1.5", "Bad", "2.5"]}))
    for _ in range(2):
        assert to_recording(cells, "a", DataConfig()).notes["text cells read as missing"] == 1


def test_plain_text_is_read_without_slow_imports():
    Path("a.csv").write_text("a,b\n1.5,2\n")
    code = (
        "import sys, wcnn.data.streaming.wide_reader, wcnn.feeds.text.reader;"
        "assert not {'chardet', 'clevercsv'} & set(sys.modules); wcnn.read('a.csv');"
        "slow = {'dateparser', 'rdata', 'pyarrow.parquet', 'scipy', 'sklearn', 'torch'};"
        "assert not slow & set(sys.modules), slow & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
