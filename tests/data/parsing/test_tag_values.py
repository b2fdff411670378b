"""Files and feeds read state words and angles identically."""

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.config import DataConfig
from wcnn.config.presets import load_config, parse_settings
from wcnn.data.file_format import Format
from wcnn.data.streaming.long_reader import ValueReader
from wcnn.data.streaming.wide_reader import SampleReader

TAGS = ["other", "x"]
TIMES = pd.date_range("2026-03-13", periods=4, freq="min")


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["ON", "Off ", "1", "Bad"], [], [1, 0, 1, np.nan]),
        (["On", "-9999", "OFF", "0"], [], [1, np.inf, 0, 0]),
        (["80.5", "Off", "81", "On"], [], [80.5, np.nan, 81, np.nan]),
        (["80.5", "Off", "81", "On"], ["data.states={off: 0}"], [80.5, 0, 81, np.nan]),
        (["Open", "shut", "Yes", "?"], ["data.states={open: 1, Shut: 0, yes: 2}"], [1, 0, 2, np.nan]),
        (["358.5", "1.5", "-9999", "160"], ["data.angles={X: 340}"], [358.5, 361.5, np.inf, 160]),
        (["358.5", "1.5", "Bad", "190"], ["data.angles={x: 10}"], [-1.5, 1.5, np.nan, -170]),
    ],
)
def test_files_and_feeds_convert_same_cells(cells, settings, expected):
    config = load_config(settings=parse_settings(settings)).data
    wide = pd.DataFrame({"time": TIMES, "other": [7.5, 2.5, 9.5, 3.5], "x": cells})
    long = wide.melt("time", var_name="tag").sort_values("time")
    for frame in (wide, long):
        frame.to_csv("a.csv", index=False)
        np.testing.assert_array_equal(wcnn.read("a.csv", config)[0].select(["x"])[:, 0], expected)
    (block,) = SampleReader(TAGS, config).read(wide.to_dict("records"))
    np.testing.assert_array_equal(block.values[:, 1], expected)
    reader = ValueReader(TAGS, config, Format(), SampleReader(TAGS, config).timestamps)
    values = reader.read(long.to_dict("records"))
    np.testing.assert_array_equal([item.value for item in values if item.column == 1], expected)


def test_column_of_unknown_words_names_states_setting():
    frame = pd.DataFrame({"time": TIMES, "x": [7.5, 2.5, 9.5, 3.5], "valve": ["Open", "Shut"] * 2})
    assert any("data.states" in note for note in +wcnn.read(frame.assign(y=frame["x"] / 3))[0].notes)
    assert wcnn.read(frame, DataConfig(states={"open": 1, "shut": 0}))[0].tags == ["x", "valve"]


@pytest.mark.parametrize(("tag", "mean"), [("Wind direction", 330), ("WD", 358)])
def test_proposed_angle_setting_removes_wraparound(plant, tag, mean):
    frame = plant.make_run(rows=600)
    unwrapped = mean + 4 * (frame["TI-2"] - 87)
    (message,) = (
        text for text in wcnn.inspect(frame.assign(**{tag: unwrapped % 360}))["findings"] if "angle" in text
    )
    config = load_config(settings=parse_settings([message.split("'")[1]])).data
    later = frame.assign(**{tag: (unwrapped + 30) % 360})
    np.testing.assert_allclose(wcnn.read(later, config)[0].select([tag])[:, 0], unwrapped + 30)
    assert not any("angle" in text for text in wcnn.inspect(later, config)["findings"])
