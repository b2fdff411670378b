"""A text feed gives the same timed values as a file, however its bytes are chunked."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from wcnn import WcnnError
from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.readers.reader import read
from wcnn.data.recording import to_seconds
from wcnn.data.streaming.wide_reader import SampleReader
from wcnn.feeds.text.reader import read_samples

TAGS = ["FI-1", "TI-2"]


class ChunkedStream(io.RawIOBase):
    """Returns at most `size` bytes for each read."""

    def __init__(self, content, size):
        self.content = io.BytesIO(content)
        self.size = size

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.content.readinto(memoryview(buffer)[: self.size])


def read_batches(content, tags=TAGS, size=2**20, **settings):
    content = content if isinstance(content, bytes) else content.encode()
    stream = io.BufferedReader(ChunkedStream(content, size))
    return list(read_samples(stream, tags, DataConfig(**settings)))


def parse_samples(content, **options):
    return [sample for batch in read_batches(content, **options) for sample in batch]


def read_timed_values(content, tags=TAGS, stored_format=None, size=2**20):
    reader = SampleReader(tags, DataConfig(), stored_format)
    return [part for batch in read_batches(content, tags, size) for part in reader.read(batch, False)]


def format_time_columns(times):
    """Return the time columns of a table in each supported format."""
    seconds = to_seconds(times)
    layouts = [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%d.%m.%Y %H:%M",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%y %I:%M %p",
        "%d-%b-%y %H:%M:%S",
        "%Y/%m/%d %H:%M",
        "%Y%m%d%H%M",
        "%H:%M:%S",
    ]
    return [
        *({"time": times.strftime(layout)} for layout in layouts),
        {"Zeit": times.strftime("%d.%m.%Y %H:%M")},
        {"Date": times.strftime("%m/%d/%Y"), "Time": times.strftime("%H:%M")},
        {"Date": times.strftime("%Y-%m-%d 00:00:00"), "Time": times.strftime("%H:%M:%S")},
        {"time": seconds.astype(int)},
        {"time": seconds.astype(int) * 1000},
        {"time": (seconds / 86400 + 25569).round(7)},
        {"time": seconds - seconds[0] + 23000.5},
        {"Time (min)": np.arange(len(times))},
        {},
    ]


@pytest.mark.parametrize("seed", range(72))
def test_file_and_feed_give_same_timed_values(seed):
    rng = np.random.default_rng(seed)
    tags = ["FI-1", "Kühler °C", "PI 3"]
    times = pd.date_range(f"2026-04-{rng.integers(2, 20)} 23:30", periods=70, freq="min")
    frame = pd.DataFrame(rng.normal([1250, 87, 0], 3, (70, 3)).round(rng.integers(1, 5)), columns=tags)
    frame.iloc[rng.integers(1, 70), 1] = np.nan
    frame.iloc[rng.integers(70), 2] = -9999
    variants = format_time_columns(times)
    frame = pd.concat([pd.DataFrame(variants[seed % len(variants)]), frame], axis=1)
    separator, decimal = [",.", ";,", ";.", "\t,", "\t.", "|."][rng.integers(6)]
    text = frame.to_csv(index=False, sep=separator, decimal=decimal, na_rep=rng.choice(["", "Bad"]))
    text = rng.choice(["", "Trend export\n\n"]) + text
    text = text.replace("\n", rng.choice(["\n", "\r\n"]))
    content = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    Path("a.csv").write_bytes(content)

    (recording,) = read("a.csv", known=Format(date_order="dmy", encoding="cp1252"))
    parts = read_timed_values(content, tags, recording.format, size=rng.choice([1, 37, 2**20]))
    np.testing.assert_array_equal(np.concatenate([part.values for part in parts]), recording.select(tags))
    if recording.time is None:
        assert all(part.times is None for part in parts)
    else:
        assert [time for part in parts for time in part.times] == list(recording.time)
        np.testing.assert_array_equal(
            np.concatenate([part.seconds for part in parts]), to_seconds(recording.time)
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("tag", ["°C", "Kühler", "µS/cm²", "Débit m³/h ±½"])
def test_encoding_is_detected_without_stored_format(tag, encoding):
    assert parse_samples(f"{tag}\n1\n".encode(encoding), tags=[tag]) == [{tag: "1"}]


def test_configured_encoding_takes_precedence():
    assert parse_samples("温度\n1\n".encode("gb18030"), tags=["温度"], encoding="gb18030") == [{"温度": "1"}]
    with pytest.raises(WcnnError, match=r"data\.encoding"):
        parse_samples("FI-1\n", encoding="klingon")


def test_line_noise_does_not_determine_encoding():
    content = b"FI-1,TI-2\n1,2\n\xff\x00x\n\xff\xfeab\n" + "−1,2\n".encode()
    assert read_timed_values(content)[0].values[-1].tolist() == [-1, 2]


@pytest.mark.parametrize("text", ["FI-1  TI-2\n1.5  2\n3 4\n", "FI-1;TI-2\nr1;1.5;2\nr2;3;4\n"])
def test_spaces_and_row_names_are_parsed_as_in_file(text):
    Path("a.csv").write_text(text)
    assert (
        read_timed_values(text)[0].values.tolist()
        == read("a.csv")[0].select(TAGS).tolist()
        == [[1.5, 2], [3, 4]]
    )


@pytest.mark.parametrize("header", ["FI-1,TI-2,label", "FI-1,TI-2,other"])
def test_empty_row_is_sample_in_untimed_feed(header):
    rows = parse_samples(f"Title,,\n,,\n{header}\n,,\n1,2,x\n,,\n\n,,\n3,4,x\n")
    assert [bool(row) for row in rows] == [False, True, False, False, True]


@pytest.mark.parametrize("name", ["time", "Zeit"])
def test_empty_row_is_skipped_in_timed_feed(name):
    assert len(parse_samples(f"{name},FI-1,TI-2\n,,\n,kg/h,C\n2026-03-13 08:00,1,2\n,,\n")) == 1


@pytest.mark.parametrize("kind", ["csv", "json"])
def test_malformed_line_gives_row_of_missing_values(plant, kind, caplog):
    frame = plant.make_run(rows=20)
    if kind == "csv":
        text = frame.to_csv(index=False)
    else:
        text = "\n" + frame.to_json(orient="records", lines=True, date_format="iso")
    lines = text.encode().splitlines()
    malformed = [
        b"\xff\x00junk",
        lines[1][:25],
        b"[" * 10**5,
        b"x" * 3 * 2**20,
        b'{"time": [1], "FI-1": {}}',
        b'"',
        b"5",
    ]
    lines[2:16:2] = malformed
    parts = read_timed_values(b"\n".join(lines), plant.tags)
    expected = frame[plant.tags].to_numpy(float, copy=True)
    expected[1:15:2] = np.nan
    np.testing.assert_array_equal(np.concatenate([part.values for part in parts]), expected)
    assert "Line 3 is malformed" in caplog.text


@pytest.mark.parametrize(
    ("text", "tags", "settings"),
    [
        (
            "time~FI-1~TI-2\n72/2026 8h00~1~2\n72/2026 8h01~3~4\n",
            TAGS,
            {"separator": "~", "date_format": "%j/%Y %Hh%M"},
        ),
        ("Log\n2026-03-13 08:00;1;2\n2026-03-13 08:01;3;4\n", ["column_2", "column_3"], {"header_row": 0}),
    ],
)
def test_file_layout_settings_apply_to_feed(text, tags, settings):
    Path("a.csv").write_text(text)
    (recording,) = read("a.csv", DataConfig(**settings))
    (part,) = SampleReader(tags, DataConfig(**settings)).read(parse_samples(text, tags=tags, **settings))
    assert part.values.tolist() == recording.select(tags).tolist() == [[1, 2], [3, 4]]
    assert part.times == list(recording.time)


def test_new_header_may_reorder_and_drop_tags():
    (part,) = read_timed_values("FI-1,TI-2\n1,2\nTI-2;FI-1\n4;3\nTI-2\n6\n")
    np.testing.assert_array_equal(part.values, [[1, 2], [3, 4], [np.nan, 6]])


def test_first_header_must_name_every_tag():
    with pytest.raises(WcnnError, match="no column for TI-2"):
        parse_samples("FI-1,TI_2\n1,2\n")
    with pytest.raises(WcnnError, match="No header"):
        parse_samples("1,2\n" * 300)
    assert parse_samples("") == []
