"""The table of alarms, the pages and the figures, with a stored model so that nothing is trained."""

import csv
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager

import wcnn
from wcnn.evaluation import figures
from wcnn.evaluation.html.chart_data import select_min_max_rows
from wcnn.evaluation.report import Report
from wcnn.monitoring.alarm_log.log import AlarmLog

MODEL_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format-2" / "cnn"
TAG = "液位 </script><b>$\\x{$</b>"
FAULT = "=[/b]<i>$\\y$|{{7*7}}%{x}"


@pytest.fixture(scope="module")
def stored_model():
    return wcnn.load(MODEL_DIRECTORY)


@pytest.fixture(scope="module")
def renamed_model(stored_model):
    tags = [TAG if tag == "LI-4" else tag for tag in stored_model.tags]
    return replace(stored_model, tags=tags, classes=["normal", FAULT, "noise"])


@pytest.fixture
def frame_with_gap(plant):
    """A leak from row 200, then 23 days without data, and heat from row 700 to the end."""
    after = plant.make_run("heat", seed=1, rows=500, onset=400)
    after["time"] += pd.Timedelta(days=23)
    return pd.concat([plant.make_run("leak", rows=300), after], ignore_index=True).drop(columns="label")


class ParsedPage(HTMLParser):
    """The elements and the visible text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem not in ("script", "style"):
            self.text += data


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_cli_python_and_live_monitor_write_same_alarm_log(cli, stored_model, frame_with_gap):
    frame_with_gap.to_csv("a.csv", index=False)
    assert not cli("evaluate", MODEL_DIRECTORY, "a.csv", "--alarms", "command.csv").code
    report = wcnn.evaluate(stored_model, "a.csv")
    log = AlarmLog("live.csv")
    for readings in wcnn.Monitor(stored_model).replay("a.csv"):
        log.record(readings)
    assert read_rows("command.csv") == read_rows(report.save_alarms("python.csv")) == read_rows("live.csv")

    leak, *_, heat = report.alarms.itertuples()
    assert (leak.diagnosis, leak.end, leak.tags[:5]) == ("leak", frame_with_gap["time"][299], "LI-4:")
    assert (heat.diagnosis, heat.end, heat.tags[:5]) == ("unknown", pd.NaT, "TI-5:")
    assert frame_with_gap["time"][700] <= heat.start <= frame_with_gap["time"][705]


def test_alarm_log_names_recordings_and_keeps_annotations_on_rerun(cli, plant):
    Path("runs").mkdir()
    for seed, name in enumerate(("=a", "b")):
        plant.make_run("leak", seed).drop(columns="time").to_csv(f"runs/{name}.csv", index=False)
    cli("evaluate", MODEL_DIRECTORY, "runs", "--alarms", "alarms.csv")
    table = pd.read_csv("alarms.csv")
    assert list(table["file"]) == ["'=a.csv", "b.csv"]
    table.assign(verdict=["", "normal"]).to_csv("alarms.csv", index=False, sep=";")
    cli("evaluate", MODEL_DIRECTORY, "runs", "--alarms", "alarms.csv")
    assert list(pd.read_csv("alarms.csv", sep=";")["verdict"].fillna("")) == ["", "normal"]

    content = Path("runs/b.csv").read_bytes()
    assert "is an input" in cli("evaluate", MODEL_DIRECTORY, "runs", "--alarms", "runs/b.csv").err
    assert Path("runs/b.csv").read_bytes() == content


def test_unlabeled_data_lists_alarms_without_calling_them_false(cli, stored_model, frame_with_gap):
    frame_with_gap.to_csv("march.csv", index=False)
    output = cli("evaluate", MODEL_DIRECTORY, "march.csv", "--report", "r.html").out
    page = ParsedPage("r.html").text
    for text in (output, page, repr(wcnn.evaluate(stored_model, frame_with_gap))):
        assert "not evaluated" in text
        assert "LI-4: " in text
        assert "false" not in text.lower()
    assert "Monitoring report: march.csv" in page


def test_report_renders_for_detector_without_alarms(cli, detector, plant):
    plant.make_run(rows=100).to_csv("a.csv", index=False)
    result = cli("evaluate", detector.save("d"), "a.csv", "--json", "--report", "r.html", "--alarms", "l.csv")
    assert json.loads(result.out)["mean_window_fdr"] is None
    assert "0 alarms in 1 recording" in ParsedPage("r.html").text
    assert list(pd.read_csv("l.csv")) == list(wcnn.evaluate(detector, "a.csv").alarms)


def test_page_is_self_contained_and_escapes_names(renamed_model, plant):
    report = wcnn.evaluate(
        renamed_model, plant.make_run("leak").rename(columns={"LI-4": TAG}).replace("leak", FAULT)
    )
    page = ParsedPage(report.to_html("r.html"))
    assert TAG in page.text
    assert page.text.count(FAULT) == 5  # The alarm has it twice, its class once and the matrix twice.
    assert not {"b", "i"} & {name for name, _ in page.elements}
    assert {attrs.get("src") or attrs.get("href") for _, attrs in page.elements} == {None, "data:,"}


@pytest.mark.parametrize("seed", range(5))
def test_downsampling_keeps_every_spike(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(20_000, 30_000))
    values[5000:6000] = np.nan
    spikes = np.arange(7000, 20_000, 1000) + rng.integers(500, size=13)
    values[spikes] = rng.choice([-50, 50], size=13)
    indices = select_min_max_rows(values, 300)
    assert len(indices) <= 302
    assert set(spikes) <= set(indices)
    assert np.isnan(values[indices]).any()


def test_timeline_leaves_gap_blank_and_shows_date_range(stored_model, frame_with_gap):
    report = wcnn.evaluate(stored_model, frame_with_gap)
    lane_axes, score_axes = figures.timeline(
        report.recordings[0], report.readings[0], stored_model.classes
    ).axes
    days = [np.ptp(path.vertices[:, 0]) for bars in lane_axes.collections for path in bars.get_paths()]
    assert 0 < max(days) < 0.3
    assert score_axes.get_xlabel() == "2026-03-13 to 2026-04-05"


@pytest.mark.filterwarnings("error")
def test_long_and_chinese_names_fit_confusion_matrix():
    names = ["normal", "condenser fouling on the second train, after the turnaround $x$ " * 2]
    if any("CJK" in path for path in font_manager.findSystemFonts()):
        names.append("冷凝器结垢")
    figure = figures.confusion_matrix({name: dict.fromkeys(names, 1) for name in names})
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert all(figure.bbox.contains(*corner) for corner in axes.get_tightbbox().corners())
    assert axes.bbox.width > figure.dpi


def extend_to_one_year(report, model):
    """Return a one-year report that repeats one normal row, except for three alarms, a spike and a gap."""
    normal_row = 150
    time = pd.date_range("2026-01-01", "2026-12-31 23:59", freq="min")
    time = time[(time < "2026-06-01") | (time >= "2026-06-24")]
    source_rows = np.full(len(time), normal_row)
    gap_row = time.searchsorted("2026-06-01")
    for start, length in ((1000, 30), (gap_row - 100, 100), (400_000, 1)):
        source_rows[start : start + length] = 299
    recording = replace(report.recordings[0][source_rows], time=time)
    recording.values[300_000, model.tags.index(TAG)] = 99
    readings = report.readings[0].iloc[source_rows].reset_index(drop=True).assign(time=time)
    return Report(model, [recording], [readings], report.measures)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_one_year_report_and_inspection_page_work_in_browser(cli, renamed_model, frame_with_gap):
    playwright = pytest.importorskip("playwright.sync_api")
    frame = frame_with_gap.rename(columns={"LI-4": TAG})
    report = (
        extend_to_one_year(wcnn.evaluate(renamed_model, frame), renamed_model)
        .to_html("report.html")
        .resolve()
    )
    assert report.stat().st_size < 6e6
    frame.to_csv("a.csv", index=False)
    cli("inspect", "a.csv", "--report", "inspection.html")
    inspection = Path("inspection.html").resolve()

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(timezone_id="America/Los_Angeles", viewport={"width": 1200, "height": 1000})
        playwright.expect.set_options(timeout=60_000)
        console_messages = []
        requests = []
        page.on("console", lambda message: console_messages.append(message.text))
        page.on("pageerror", console_messages.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        playwright.expect(page.locator(".annotation-text").nth(1)).to_have_text(TAG)
        assert FAULT in page.locator("#timeline .legend").inner_text()

        traces = page.locator(".js-plotly-plot").evaluate("plot => plot.data")
        (alarms,) = [trace for trace in traces if trace.get("text") == "alarm"]
        corners = pd.to_datetime([x for x in alarms["x"] if x]).to_numpy().reshape(3, 4)
        days = np.ptp(corners, axis=1) / np.timedelta64(1, "D")
        assert ((days > 365 / 1200) & (days < 1)).all()  # a pixel at least, and not across the gap
        assert any(99 in trace["y"] for trace in traces)

        ticks = page.locator(".xtick")
        area = page.locator(".nsewdrag").last.bounding_box()
        page.mouse.move(area["x"] + 0.2 * area["width"], area["y"] + 20)
        page.mouse.down()
        page.mouse.move(area["x"] + 0.22 * area["width"], area["y"] + 20, steps=2)
        page.mouse.up()
        playwright.expect(ticks.nth(2)).to_contain_text("Mar 1")

        page.get_by_role("button", name="Duration").click()
        assert page.locator("#alarms td:nth-child(3)").all_inner_texts() == ["1 min", "30 min", "1.7 h"]
        page.locator("#alarms tbody tr").nth(1).click()  # from 16:40 on 1 January
        playwright.expect(ticks.first).to_contain_text("15:00")
        playwright.expect(ticks.first).to_contain_text("Jan 1, 2026")

        page.goto(inspection.as_uri())
        page.locator(".trends").scroll_into_view_if_needed()
        playwright.expect(page.locator(".annotation-text").filter(has_text="液位")).to_have_text(TAG)
        browser.close()
    assert not console_messages
    assert requests == [report.as_uri(), inspection.as_uri()]
