"""`wcnn compare`: identical test rows for every config, cached results, and the tables."""

import html
import io
import shutil
import statistics
from pathlib import Path

import pandas as pd
import pytest
import yaml
from markdown_it import MarkdownIt

import wcnn
from wcnn.evaluation.comparison import Comparison


def list_test_recordings(config, dataset):
    return {"rows": [recording.name for recording in dataset.recordings["test"]], "config_seed": config.seed}


def test_cli_metrics_match_train_and_are_cached(cli, plant, history, model):
    command = ["compare", "plant", "detector", "--data", history, "--seeds", 1, *plant.options]
    result = cli(*command, "--out", "table.csv", "--out", "table.tex")
    assert result.code == 0, result.err
    table = pd.read_csv("table.csv", index_col="Model")
    assert list(table.index) == ["plant", "detector"]
    assert table.loc["plant", "Window FDR, % (mean)"] == pytest.approx(
        model.summary["test"]["mean_window_fdr"]
    )
    assert table.loc["detector", "Window FDR, % (count)"] == 0
    for heading, key in {"Macro F1, %": "macro_f1", "AUROC, %": "macro_auroc"}.items():
        assert table.loc["plant", f"{heading} (mean)"] == pytest.approx(model.summary["test"][key])
    assert r"\toprule" in Path("table.tex").read_text()

    rerun = cli(*command)
    assert rerun.out == result.out
    assert rerun.err.count("finished earlier") == 2
    (model_directory,) = Path("lightning_logs/compare").glob("plant-seed0-*/")
    assert f"Model of plant, seed 0: {model_directory}" in rerun.err
    assert wcnn.load(model_directory).summary["test"] == model.summary["test"]

    selected = cli(*command, "--column=weights", "--column=classes.leak.auroc", "--out=table.csv")
    assert selected.out.splitlines()[2].split() == ["Model", "Weights", "leak:", "AUROC,", "%"]
    assert selected.out.splitlines()[-1].split() == ["detector", "*", "0.00", "-"]
    assert pd.read_csv("table.csv")["Weights (mean)"].tolist() == [model.weights, 0]


def test_run_is_named_by_row_and_seed_and_saves_model(plant):
    normal = plant.make_run(rows=2000)
    runs = wcnn.compare({"../no cnn": "detector"}, normal, 2).runs["../no cnn"]
    for seed, run in enumerate(runs):
        model = wcnn.load(run["model_directory"])
        assert model.config.seed == seed
        directory = Path(run["log_directory"])
        assert directory == Path(f"lightning_logs/no-cnn-seed{seed}/version_0")
        assert yaml.safe_load((directory / "config.yaml").read_text())["seed"] == seed
        assert {"data_digest", "packages"} <= yaml.safe_load((directory / "metadata.yaml").read_text()).keys()

    shutil.rmtree(runs[0].pop("model_directory"))
    assert wcnn.compare({"../no cnn": "detector"}, normal, 2).runs["../no cnn"] == runs


def test_all_runs_use_split_of_first_config(history):
    first = wcnn.load_config("plant", {"split.seed": 3, "split.cross_validate": False})
    second = wcnn.load_config("plant", {"split.seed": 4, "seed": 10})
    runs = wcnn.compare({"first": first, "second": second}, history, 2, trial=list_test_recordings).runs
    expected = [recording.name for recording in wcnn.load_corpus(first, history).recordings["test"]]
    assert [run["rows"] for run in runs["first"] + runs["second"]] == [expected] * 4
    assert [run["config_seed"] for run in runs["second"]] == [10, 11]


def test_only_changed_runs_are_repeated(plant):
    seeds = []

    def record_trial(config, dataset):
        seeds.append(config.seed)
        return {"value": 1.0}

    frames = plant.make_history()
    wcnn.compare("plant", frames, 2, trial=record_trial)
    wcnn.compare("plant", frames, 3, {"trainer.figures": False}, trial=record_trial)
    assert seeds == [0, 1, 2]
    wcnn.compare("plant", frames, 1, {"model.lags": 2}, trial=record_trial)
    frames[0].loc[10, "FI-1"] += 1
    wcnn.compare("plant", frames, 1, trial=record_trial)
    assert seeds == [0, 1, 2, 0, 0]


def test_edited_network_invalidates_cache(plant):
    sources = []

    def record_trial(config, dataset):
        sources.append(Path("compared_net.py").read_text())
        return {}

    first = "from wcnn.networks import GRU\n\nclass Net(GRU):\n    pass\n"
    edited = first + "    depth = 2\n"
    for text in (first, first, edited):
        Path("compared_net.py").write_text(text)
        wcnn.compare(
            "plant",
            plant.make_history(),
            1,
            {"model.preliminary.network": "compared_net.Net"},
            trial=record_trial,
        )
    assert sources == [first, edited]


def test_cross_validation_excludes_held_out_test_runs(plant, monkeypatch):
    calls = []

    def train_and_test(config, dataset, test, model_directory):
        calls.append((dataset, {run.name for run in test}))
        return {}

    monkeypatch.setattr("wcnn.training.compare._train_and_test", train_and_test)
    wcnn.compare(["detector", "plant"], plant.make_history(), 1)
    (detector, detector_test_names), (cascade, cascade_test_names) = calls
    assert len(cascade.folds) == 3
    assert len(detector_test_names) == 3
    assert detector_test_names == cascade_test_names
    for dataset in (cascade, detector):
        assert {run.name for run in dataset.whole} == {f"frame {i}" for i in range(15)} - detector_test_names
        assert not dataset.recordings["test"]


def test_incompatible_configs_are_rejected(plant):
    short_window = wcnn.load_config("plant", {"model.window": 20})
    run = plant.make_run("leak", rows=4000, onset=2000)
    with pytest.raises(wcnn.WcnnError, match="different rows"):
        wcnn.compare({"long": "plant", "short": short_window}, run, settings={"split.cross_validate": False})
    with pytest.raises(wcnn.WcnnError, match="No window of leak"):
        wcnn.compare("plant", plant.make_run("leak", rows=4000, onset=3850))
    with pytest.raises(wcnn.WcnnError, match="different data"):
        wcnn.compare(["te", "r22"])
    with pytest.raises(wcnn.WcnnError, match="Two configs are named plant"):
        wcnn.compare(["plant", short_window], plant.make_history())


@pytest.mark.parametrize(
    "output_path, message", [("table.xlsx", ".csv, .md or .tex"), ("{}/run0.csv", "among the data")]
)
def test_invalid_output_path_is_rejected_before_training(cli, history, output_path, message):
    result = cli("compare", "plant", "--data", history, "--out", output_path.format(history))
    assert result.code == 2
    assert message in result.err
    assert not Path("lightning_logs").exists()


def test_unknown_column_is_rejected_before_training(cli, history):
    result = cli("compare", "plant", "--data", history, "--column", "macro_f2")
    assert result.code == 2
    assert "Did you mean macro_f1?" in result.err
    assert not Path("lightning_logs").exists()


def test_tables_show_mean_and_sample_std_and_escape_names():
    values = [97.0, 98.5, 99.25]
    runs = [
        {"seed": seed, "fdr": value, "delay": [4.0, None, None][seed]} for seed, value in enumerate(values)
    ]
    comparison = Comparison({"=a|b_c & 5%": runs})
    text = f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"

    numbers = pd.read_csv(io.StringIO(comparison.to_csv()), index_col="Model")
    assert numbers.loc["'=a|b_c & 5%", "fdr (std)"] == pytest.approx(statistics.stdev(values))
    assert comparison.to_markdown().splitlines()[2] == rf"| =a\|b\_c & 5% | {text} | 4.00 (1 of 3 seeds) |"
    assert r"=a|b\_c \& 5\% & " + text.replace("±", r"$\pm$") in comparison.to_latex()


@pytest.mark.parametrize("name", ["_a_", "~~b~~", "**c** `d`", "[e](f)", "<b>", "&amp;", "a|b\\", "$x$"])
def test_markdown_renders_names_literally(name):
    markdown = Comparison({name: [{"seed": 0, name: 1.0}]}).to_markdown()
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(markdown)
    assert f"<th>{html.escape(name)}</th>" in rendered
    assert f"<td>{html.escape(name)}</td>" in rendered


@pytest.mark.parametrize("name", ["[12] CNN", "*ours", " [a]"])
def test_latex_row_does_not_start_with_optional_argument(name):
    latex = Comparison({"first": [{"seed": 0, "fdr": 1.0}], name: [{"seed": 0, "fdr": 2.0}]}).to_latex()
    assert "\nfirst & 1.00 \\\\\n{}" + name + " & 2.00" in latex


def test_detector_has_no_test_split_with_external_test_data(plant, monkeypatch):
    def count_test_rows(config, dataset, test, model_directory):
        return {"held_out": sum(map(len, dataset.recordings["test"]))}

    monkeypatch.setattr("wcnn.training.compare._train_and_test", count_test_rows)
    normal = plant.make_run(rows=2000)
    (without_test_data,) = wcnn.compare("detector", normal, 1).runs["detector"]
    (with_test_data,) = wcnn.compare("detector", normal, 1, test=plant.make_run("leak", 7)).runs["detector"]
    assert without_test_data["held_out"] > 0
    assert with_test_data["held_out"] == 0
