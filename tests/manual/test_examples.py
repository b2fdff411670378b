"""Every Python block and shell command of the manual is run, and its result is checked.

The function `run_<name>_page` runs a page's examples. An example that it neither runs nor passes to
`skip_examples` fails the page's test.
"""

import json
import logging
import runpy
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import wcnn
from wcnn import feeds

ROOT = Path(__file__).parents[2]
RUN_BY_CI = "CI runs it, which test_notebooks.py checks"


def test_every_example_is_run(page, page_name):
    run_examples = globals().get(f"run_{Path(page_name).stem.lower().replace('-', '_')}_page")
    if run_examples:
        run_examples(page)
    assert page.remaining == [], f"Run these in the function for {page_name}."


def test_examples_are_found_in_all_block_types(open_page):
    shell = "```sh\na && b \\\n  c  # note\n# note\n```\n"
    text = shell + "- ```yaml``` is data\n\n  ```py\n  d\n  ```\n```\ne\n```\n```csv\nf\n```"
    assert [example.split() for example in open_page(text).remaining] == [["a"], ["b", "c"], ["d"], ["e"]]


def parse_readings(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_leak_detected(readings, label="leak"):
    """Assert that the readings of `today.csv` alarm during its leak, and rarely before."""
    readings = pd.DataFrame(readings)
    assert len(readings) == 300
    assert readings["alarm"][:200].mean() < 0.1
    assert readings["alarm"][240:].all()
    assert label is None or readings["label"].iloc[-1] == label


def assert_accurate(model):
    model = wcnn.load(model) if isinstance(model, str) else model
    assert model.summary["validation_fdr"] > 90
    return model


def assert_leak_logged(file):
    assert "leak" in pd.read_csv(file)["diagnosis"].tolist()


def create_replay(page, topic):
    def replay():
        feeds.replay("today.csv", f"{page.broker.url}/{topic}", rate=2000)
        return 300

    return replay


def run_readme_page(page):
    page.skip_examples("-m venv", "-m venv", "pip install", "pip install", "pytest", reason=RUN_BY_CI)
    shutil.rmtree("reactor")
    page.run_wcnn("wcnn train r22", {"r22": "r22 --set data.path=null"})  # on the simulated plant itself
    assert len(assert_accurate("models/r22").classes) == 6
    assert "PI-102" in page.run_wcnn("wcnn inspect")
    assert "PI-102" in Path("review.html").read_text()
    page.run_wcnn("wcnn train --data")
    assert_leak_detected(parse_readings(page.run_wcnn("wcnn monitor")))
    assert "leak" in page.run_wcnn("wcnn evaluate")
    assert "leak" in Path("report.html").read_text()
    page.run_wcnn("wcnn train detector")
    assert_leak_detected(wcnn.load("models/detector").predict("today.csv"), label=None)
    page.run_python("wcnn.train")
    assert_leak_detected(page.namespace["readings"])
    assert (page.namespace["reading"].status, page.namespace["reading"].missing) == ("warming_up", [])


def run_alarms_page(page):
    assert_leak_detected(parse_readings(page.run_wcnn("wcnn monitor", stdin=Path("today.csv").read_bytes())))
    assert_leak_logged("alarms.csv")
    page.run_wcnn("wcnn evaluate")
    assert_leak_logged("history-alarms.csv")
    for file in ("alarms.csv", "history-alarms.csv", "report.html"):
        Path(file).unlink()
    page.namespace |= {"model": wcnn.load("reactor"), "frame": pd.read_csv("today.csv")}
    page.run_python("report.alarms")
    assert len(pd.read_csv("history-alarms.csv")) == len(page.namespace["report"].alarms) >= 5
    assert "leak" in Path("report.html").read_text()
    page.run_python("AlarmLog")
    assert_leak_logged("alarms.csv")


def run_papers_page(page):
    page.skip_examples(*page.remaining, reason="the benchmarks take hours")


def run_compare_page(page):
    page.run_wcnn("--out table.csv")
    assert {"plant", "detector"} <= set(pd.read_csv("table.csv").iloc[:, 0])
    assert r"\toprule" in Path("table.tex").read_text()
    assert "leak: detection delay, min" in page.run_wcnn("--column macro_f1")
    table = page.run_python("wcnn.compare")
    assert "no wavelet" in table and "Normal right" in table
    assert page.namespace["comparison"].to_frame({"FDR": "mean_window_fdr"})["FDR"].min() > 90


def write_classic_files(directory):
    """Write noise in the layout of the classic TE files, with a step in the first tag as fault 1."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for name, rows, onset in [("d00", 500, 500), ("d01", 480, 0), ("d00_te", 300, 300), ("d01_te", 300, 160)]:
        values = rng.normal(size=(rows, 52))
        values[onset:, 0] += 10
        np.savetxt(directory / f"{name}.dat", values.T if name == "d00" else values)


def run_data_page(page):
    assert "TI-101" in page.run_wcnn("wcnn inspect")
    Path("events.csv").write_text(page.get_block("csv", "start,end,label"))
    for file in Path("history").iterdir():  # The event must not lie in a recording's first window.
        frame = pd.read_csv(file, parse_dates=["time"])
        frame.assign(time=frame["time"] - pd.Timedelta("100min")).to_csv(file, index=False)
    page.run_wcnn("data.events=events.csv")
    assert "fouling" in wcnn.load("models/plant").classes
    write_classic_files(Path("te_braatz"))
    page.run_wcnn("te_braatz/")
    assert assert_accurate("models/te").classes == ["normal", "idv1"]


def run_detector_page(page):
    page.run_wcnn("wcnn inspect")
    assert "TI-101" in Path("review.html").read_text()
    page.run_wcnn("wcnn train")
    readings = parse_readings(page.run_wcnn("wcnn monitor"))
    assert_leak_detected(readings, label=None)
    assert (readings[-1]["status"], readings[-1]["tags"][0]) == ("unknown", "PI-102")


def run_explain_page(page):
    page.run_python("explanation.plot")
    assert page.namespace["explanation"].tags.index[0] == "PI-102"
    assert Path("why.png").read_bytes().startswith(b"\x89PNG")
    page.run_python("mean_parts")
    assert page.namespace["mean_parts"].idxmax() == "PI-102"

    Path("mine.py").write_text("from wcnn.networks import TCN\n\nclass Net(TCN): ...")
    settings = {
        "model.preliminary.network": "mine.Net",
        "model.preliminary.arguments.hidden": 8,
        "model.hard": [],
    }
    page.namespace |= {"model": wcnn.train("plant", "history", settings), "frame": pd.read_csv("today.csv")}
    del sys.modules["mine"]
    page.get_fixture("monkeypatch").syspath_prepend(Path.cwd())  # as for a script in this directory
    page.run_python("from mine import Net")
    del sys.modules["mine"]
    assert page.namespace["explanation"].tags.index[0] == "PI-102"


def run_watch_example(page):
    """Run the `Watch` example, and return its lines. It never ends, so a patched `print` stops it."""
    lines = []
    replay = threading.Thread(target=create_replay(page, "plant/reactor"))

    def start_replay(record):
        if "Connected" in record.getMessage() and replay.ident is None:
            replay.start()

    def record_line(*line):
        lines.append(line)
        if len(lines) == 300:
            page.namespace["readings"].stop()

    caplog = page.get_fixture("caplog")
    caplog.set_level(logging.INFO, "wcnn")
    page.get_fixture("monkeypatch").setattr(caplog.handler, "filters", [start_replay])
    page.namespace["print"] = record_line
    page.run_python("with Watch")
    replay.join()
    return lines


def run_feeds_page(page):
    page.skip_examples("opc.tcp://", reason="tests/feeds/opcua/ has the server and its certificates")
    page.skip_examples("mosquitto", reason="the test's own broker takes a free port")
    page.run_shell("openssl req")
    assert "CERTIFICATE" in Path("wcnn.pem").read_text() and "PRIVATE KEY" in Path("wcnn.key").read_text()

    page.start_broker()
    assert_leak_detected(
        page.run_live_monitor("/plant/reactor --state", create_replay(page, "plant/reactor"))
    )
    assert_leak_logged("alarms.csv")

    def replay():
        page.run_wcnn("wcnn replay", {"today.csv": "today.csv --rate 2000"})
        return 300

    assert_leak_detected(page.run_live_monitor("/trial &", replay))
    Path("reactor.state").unlink()
    Path("feed.yaml").write_text("time: source")
    assert run_watch_example(page)[-1][1:] == ("fault", True)


def run_gpu_page(page):
    page.run_wcnn("trainer.devices=2")
    assert_accurate("models/r22")

    _, script = page.pop_example("scripts/throughput.py").split()
    monkeypatch = page.get_fixture("monkeypatch")
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    throughput = runpy.run_path(str(ROOT / script))
    throughput["count_operations"](wcnn.load_corpus(wcnn.load_config("te")))
    rows = [
        line.split(" | ")
        for line in page.get_fixture("capsys").readouterr().out.splitlines()
        if "| te |" in line
    ]
    plain_count, wcnn_count = (int(row[3]) for row in rows)
    assert 0 < wcnn_count < plain_count


def run_lightning_page(page):
    Path("contrastive.py").write_text(page.pop_example("class Contrastive"))
    Path("contrastive.yaml").write_text(page.get_block("yaml", "contrastive.Contrastive"))
    page.run_wcnn("train contrastive.yaml")
    page.run_wcnn("search contrastive.yaml")
    Path("tracked.yaml").write_text(page.get_block("yaml", "CSVLogger"))
    page.run_wcnn("train tracked.yaml")
    assert "preliminary/lr-AdamW" in Path("csv-logs/lightning_logs/version_0/metrics.csv").read_text()
    page.run_python("R22DataModule()")
    assert page.namespace["scores"]["preliminary/test_fdr"] > 90
    assert assert_accurate("by-hand").hard == page.namespace["second"].classes[1:] != []
    page.run_python("get_dataset")
    assert page.namespace["table"].query("is_scored").eval("label == predicted").mean() > 0.9
    page.run_python("load_from_checkpoint")
    targets = np.concatenate([targets for _, targets in page.namespace["data"].predict_dataloader()])
    assert np.mean(np.concatenate(page.namespace["probabilities"]).argmax(1) == targets) > 0.9
    page.run_python("from_module", {'"later/"': "data.config.data.path"})
    assert page.namespace["later_scores"]["preliminary/test_fdr"] > 90
    page.run_python("class Smoothed")
    assert_accurate(page.namespace["other"])
    assert "detection_rate" in page.run_python("ComparatorCallback")
    assert (
        assert_accurate(page.namespace["with_comparator"]).detector.kind
        != page.namespace["other"].detector.kind
    )


def run_methods_page(page):
    page.run_python("score(truth")  # The Python examples of this page assert their own results.
    pytest.importorskip("tep_studio")
    page.run_wcnn("simulate te runs/", {"--runs 4": "--runs 1", "1-28": "28"})
    assert {label for run in wcnn.read("runs") for label in run.labels} == {"normal", "idv28"}
    page.run_wcnn("simulate te mode1/", {"1-3": "1"})
    assert {label for run in wcnn.read("mode1") for label in run.labels} == {"normal", "idv1"}
    page.run_python("te.Schedule")


def run_monitoring_page(page):
    page.skip_examples("-m venv", *["plant/bin/pip"] * 3, reason=RUN_BY_CI)
    assert_leak_detected(parse_readings(page.run_wcnn("monitor reactor today.csv")))
    page.run_wcnn("wcnn export")
    windows = pd.read_csv("today.csv")[["TI-101", "PI-102"]].to_numpy(np.float32).reshape(6, 50, 2).copy()
    (probabilities,) = onnxruntime.InferenceSession("reactor.onnx").run(None, {"windows": windows})
    assert probabilities.argmax(1).tolist() == [0, 0, 0, 0, 1, 1]

    assert_leak_detected(
        parse_readings(page.run_wcnn("historian-feed", stdin=Path("today.csv").read_bytes()))
    )
    page.run_python("monitor.update")
    assert page.namespace["reading"].missing == []
    page.run_python("quieter")
    assert_leak_detected(page.namespace["readings"])
    page.run_python("predict_proba")
    assert page.namespace["probabilities"].iloc[-1].idxmax() == "leak"
    assert page.namespace["embeddings"].index.equals(page.namespace["probabilities"].dropna().index)
    newer = wcnn.load("reactor").with_settings({"monitor.on_delay": 5})
    newer.save("reactor-2")
    page.run_python("move_to")
    assert page.namespace.pop("monitor").model.config.monitor.on_delay == 5

    shutil.copytree("reactor", "live/reactor")
    shutil.copy("today.csv", "live")
    page.get_fixture("monkeypatch").chdir("live")
    page.start_broker()
    assert_leak_detected(page.run_live_monitor("mqtt://", create_replay(page, "plant")))


def run_networks_page(page):
    Path("mine.py").write_text(page.pop_example("class Net"))
    Path("own.yaml").write_text(page.get_block("yaml", "mine.Net"))
    page.run_wcnn(
        "wcnn train", {"--out own": "--out own --set model.hard=[case2] --set model.preliminary.epochs=4"}
    )
    page.run_wcnn("wcnn search")
    del sys.modules["mine"]
    Path("mine.py").unlink()
    tensors = assert_accurate("own").classifier.tensors
    assert (tensors["preliminary.head.weight"].shape, tensors["secondary.head.weight"].shape) == (
        (4, 24),
        (2, 32),
    )
    assert 16 <= wcnn.load_config("best.yaml").model.preliminary.arguments["hidden"] <= 64
    page.run_wcnn("wcnn export")
    assert onnxruntime.InferenceSession("own.onnx").get_outputs()[0].shape[1] == 4


def run_search_page(page):
    assert page.run_wcnn("search r22-paper").count("complete") == 6
    page.run_wcnn("search plant", {"--trials 40": "--trials 2"})
    page.run_wcnn("train best.yaml")
    (trained,) = Path("models").iterdir()
    assert assert_accurate(str(trained)).config.model == wcnn.load_config("best.yaml").model
    assert "Pareto front of fdr, parameters" in page.run_wcnn("name=pareto", {"--trials 20": "--trials 2"})
    page.run_python("pareto_front", {"trials=20": "trials=2"})
    assert page.namespace["model"].config.model == wcnn.load_config("smallest.yaml").model
    page.skip_examples("install optuna-dashboard", "study.journal", reason="it is not a dependency")


def run_service_page(page):
    page.skip_examples(*page.remaining, reason="they change the host; tests/feeds has systemd check the unit")


def run_tensorboard_page(page):
    listing = {"tensorboard": "tensorboard --inspect"}  # It lists what the server would show.
    assert "preliminary/train_loss" in page.run_shell("tensorboard --logdir", listing)
    wcnn.search("te", trials=1)
    assert "preliminary/val_fdr" in page.run_shell("te-search", listing)


def run_transfer_page(page):
    page.run_wcnn("model.init_from")
    name = "preliminary.mix.weight"
    tuned, source = (assert_accurate(path).classifier.tensors for path in ("tuned", "reactor"))
    assert np.array_equal(tuned[name], source[name])
    page.run_python("from_model")
    assert min(page.namespace[name]["preliminary/test_fdr"] for name in ("zero_shot", "fine_tuned")) > 90
    page.skip_examples("transfer_benchmark.py", reason="it simulates both TE modes and trains for minutes")


def run_training_page(page):
    shutil.rmtree("reactor")
    page.run_wcnn("wcnn train r22")
    assert_accurate("models/r22")
    page.run_wcnn("--out reactor")
    assert assert_accurate("reactor").config.monitor.false_alarms_per_week == 0.5
    Path("mine.yaml").write_text(page.get_block("yaml", "base: te").replace("epochs: 20", "epochs: 1"))
    page.run_wcnn("wcnn train mine.yaml")
    model = wcnn.load("models/mine")
    assert model.hard == ["idv3", "idv9", "idv16"]
    assert model.classifier.tensors["secondary.wavelet.filters"].shape == (4, 6)  # db3's, learned


def run_updating_page(page):
    """A transmitter is recalibrated in March."""
    plant = page.get_fixture("plant")
    march = plant.make_run(seed=3, rows=1200)
    march.loc[200:, "LI-4"] += 20
    page.get_fixture("export_run")(march.drop(columns="label"), "march.csv")
    wcnn.train("detector", "normal").save("watch")
    rows = pd.read_csv("march.csv")

    def replay_rows(frame):
        feeds.replay(frame, f"{page.broker.url}/plant", rate=2000)
        return len(frame)

    page.start_broker()
    assert page.run_live_monitor("monitor watch mqtt", lambda: replay_rows(rows[:300]))[-1]["alarm"]
    annotated = pd.read_csv("alarms.csv").assign(verdict="normal")
    annotated.to_csv("alarms.csv", index=False)
    page.run_wcnn("wcnn update")
    assert not page.run_live_monitor("monitor watch-2", lambda: replay_rows(rows[300:500]))[-1]["alarm"]

    shutil.rmtree("watch-2")
    annotated.to_csv("alarms.csv", index=False)  # As it was before the new model ended the alarm.
    model = wcnn.load("watch")
    page.namespace |= {"model": model, "monitor": wcnn.Monitor(model)}
    page.run_python("wcnn.update")
    readings = [page.namespace["monitor"].update(row) for row in rows[300:500].to_dict("records")]
    assert readings[-1].status == wcnn.load("watch-2").predict(rows[300:500])["status"].iloc[-1] == "normal"
