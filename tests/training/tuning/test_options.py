"""A search's objectives, samplers, pruners, timeout and steps."""

import shlex
from pathlib import Path

import numpy as np
import optuna
import pytest
from sklearn.metrics import confusion_matrix, f1_score

import wcnn
from wcnn.training.tuning import metrics
from wcnn.training.tuning.pruning import get_pruner_name
from wcnn.training.tuning.samplers import POPULATION_SIZE, create_sampler, decode_parameters, suggest_value

DATA = Path(__file__).parents[2] / "fixtures" / "model-format-1.csv"
SETTINGS = {
    "model.preliminary": {
        "layers": "Mix(4)",
        "steps": 4,
        "epochs": 1,
        "batch_size": 8,
        "validation_windows": 30,
    },
    "trainer.accelerator": "cpu",
    "search.stage": "preliminary",
    "search.space": {"model.preliminary.dropout": {"low": 0, "high": 0.5, "step": 0.25}},
}


def run_search(settings, trials=None):
    return wcnn.search("plant", DATA, SETTINGS | settings, trials=trials)


def test_pareto_front_has_undominated_trials_and_their_configs(cli):
    space = {
        "model.preliminary.layers": ["Mix(2)", "Mix(8)"],
        "model.preliminary.learning_rate": [1e-6, 0.05],
    }
    search = {
        "search.objectives": ["macro_f1", "parameters"],
        "search.sampler": "grid",
        "search.space": space,
    }
    result = run_search(search)
    table = result.table
    scores = table[["macro_f1", "weights"]].to_numpy() * [1, -1]
    is_dominated = [((scores >= row).all(axis=1) & (scores > row).any(axis=1)).any() for row in scores]
    assert any(is_dominated)
    assert result.pareto_front["trial"].tolist() == table["trial"][~np.array(is_dominated)].tolist()
    assert table["macro_f1"].is_monotonic_decreasing
    assert result.study.metric_names == ["macro_f1", "weights"]
    assert {type(value) for trial in result.study.trials for value in trial.user_attrs.values()} == {
        int,
        float,
    }
    assert (result.folder / "pareto.png").exists()
    with pytest.raises(wcnn.WcnnError, match="no finished trial 4"):
        result.get_config(4)
    with pytest.raises(wcnn.WcnnError, match=r"differs in search\.objectives"):
        run_search(search | {"search.objectives": "fdr"})

    printed = cli("search", "plant", "--data", DATA).out
    paths = [shlex.split(line)[-1] for line in printed.splitlines() if "wcnn train" in line]
    stages = [wcnn.load_config(path).model.preliminary for path in paths]
    expected = result.pareto_front[list(space)].to_numpy().tolist()
    assert [[stage.layers, str(stage.learning_rate)] for stage in stages] == expected


def test_latency_objective_is_minimized_and_unpruned():
    result = run_search({"search.objectives": "latency"}, trials=1)
    assert result.study.direction.name == "MINIMIZE"
    assert 0 < result.table["latency_ms"][0] == result.table["value"][0] < 100
    assert not result.study.trials[0].intermediate_values


def test_macro_f1_matches_scikit_learn():
    rng = np.random.default_rng(0)
    for _ in range(10):
        targets, predictions = rng.integers(4, size=20), rng.integers(5, size=20)
        expected = f1_score(targets, predictions, labels=np.unique(targets), average="macro")
        counts = confusion_matrix(targets, predictions, labels=range(5))
        assert metrics.compute_macro_f1(counts) == pytest.approx(100 * expected)


def test_timeout_starts_no_further_trial_and_is_not_stored():
    assert len(run_search({"search.timeout": 1e-9}, trials=50).table) == 1
    assert len(run_search({"search.timeout": 600}, trials=2).table) == 2


@pytest.mark.parametrize("sampler", ["random", "nsga2", "tpe"])
def test_samplers_are_seeded_and_keep_to_steps(sampler):
    space = {
        "model.window": {"low": 20, "high": 80, "step": 15},
        "model.preliminary.dropout": {"low": 0, "high": 0.4, "step": 0.1},
    }
    config = wcnn.load_config(settings={"search": {"sampler": sampler, "space": space}})

    def run_study():
        study = optuna.create_study()

        def compute_value(trial):
            study.sampler = create_sampler(config, trial.number, [])
            return sum(suggest_value(trial, key, options) for key, options in config.search.space.items())

        study.optimize(compute_value, 2 * POPULATION_SIZE)
        return study

    study = run_study()
    assert type(study.sampler).__name__.lower().startswith(sampler.removesuffix("2"))
    assert [trial.params for trial in study.trials] == [trial.params for trial in run_study().trials]
    assert {trial.params["model.window"] for trial in study.trials} <= {20, 35, 50, 65, 80}
    settings = [decode_parameters(config.search, trial) for trial in study.trials]
    assert {0.3} < {values["model.preliminary.dropout"] for values in settings} <= {0, 0.1, 0.2, 0.3, 0.4}


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ({}, "halving"),
        ({"cost_weight": 1}, "median"),
        ({"sampler": "grid"}, "none"),
        ({"sampler": "grid", "pruner": "hyperband"}, "hyperband"),
        ({"objectives": ["fdr", "flops"]}, "none"),
        ({"objectives": "parameters"}, "none"),
    ],
)
def test_default_pruner_follows_other_settings(search, expected):
    assert get_pruner_name(wcnn.load_config(settings={"search": search}).search) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search.objectives": ["fdr", "flops"], "search.pruner": "median"}, "pruner=median needs"),
        ({"search.objectives": ["fdr", "fdr"]}, "duplicate"),
        ({"search.objectives": []}, "search.objectives"),
        ({"search.objectives": "speed"}, "search.objectives"),
        ({"search.space": {"model.window": [8, 32]}}, "model.window cannot be 8"),
    ],
)
def test_invalid_setting_is_rejected_before_reading_data(settings, message):
    with pytest.raises(wcnn.WcnnError, match=message):
        wcnn.search("plant", "absent.csv", SETTINGS | settings)


@pytest.mark.parametrize(("pruner", "expected_steps"), [("halving", [1, 2]), ("none", [1, 2, 3, 4])])
def test_halving_prunes_after_second_epoch(pruner, expected_steps):
    space = {"model.preliminary.learning_rate": [0.05, 1e-9]}
    settings = {"search.pruner": pruner, "search.sampler": "grid", "search.space": space}
    trials = run_search(
        settings | {"model.preliminary.epochs": 4, "model.preliminary.steps": 10}
    ).study.trials
    assert [list(trial.intermediate_values) for trial in trials] == [[1, 2, 3, 4], expected_steps]
