"""Searches over custom networks. Only the user's config can make wcnn import one."""

import shutil
import sys
from pathlib import Path

import pytest
from torch import nn

import wcnn
from wcnn.networks import GRU, Transformer
from wcnn.training.tuning.metrics import count_flops
from wcnn.training.tuning.search_space import check_space, remove_unused_preset_keys
from wcnn.training.tuning.study import restore_config

FIXTURES = Path(__file__).parents[2] / "fixtures"
DATA = FIXTURES / "model-format-1.csv"
MODULE_SOURCE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, rows, columns, classes, width=1, bias=True):
        first = nn.Linear(rows * columns, width, bias)
        super().__init__(nn.Flatten(), first, nn.Linear(width, classes, bias))
"""
TRAINER_CLASSES_SOURCE = """
import lightning
from wcnn.training import PreliminaryModule

EPOCH_SCALES = []

class Scaled(PreliminaryModule):
    def __init__(self, shape, classes, settings, scale):
        super().__init__(shape, classes, settings)
        self.scale = scale

class Recorder(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        EPOCH_SCALES.append(module.scale)
"""
FAST_SETTINGS = {
    "name": "own",
    "model.preliminary": {"steps": 3, "epochs": 1, "batch_size": 8, "validation_windows": 30},
    "search": {"stage": "preliminary", "sampler": "grid"},
}
WIDTH_SPACE = {"model.preliminary.arguments.width": [2, 3]}
CUSTOM_NETWORK = {"model.preliminary.network": "searched.Net", "model.preliminary.arguments.bias": False}


@pytest.fixture(autouse=True)
def _user_module(monkeypatch):
    Path("searched.py").write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(".")
    sys.path_importer_cache.pop(".", None)
    yield
    sys.modules.pop("searched", None)


def run_search(settings, trials=None):
    return wcnn.search("plant", DATA, FAST_SETTINGS | settings, trials=trials)


def test_study_searches_some_arguments_and_keeps_fixed_arguments():
    run_search(CUSTOM_NETWORK | {"search.space": WIDTH_SPACE}, trials=1)
    result = run_search({"model.preliminary.network": "searched.Net"})
    parameter_counts = result.table.sort_values("trial")["weights"].tolist()
    assert parameter_counts[0] / 2 == parameter_counts[1] / 3  # as without biases
    assert result.config.model.preliminary.arguments["bias"] is False
    assert wcnn.load_config(result.save("best.yaml")).model == result.config.model
    for key in ("model.preliminary.arguments.bias", "model.preliminary.arguments.other"):
        with pytest.raises(wcnn.WcnnError, match=f"differs in {key}"):
            run_search(CUSTOM_NETWORK | {key: True})


def test_search_varies_networks_with_per_network_arguments():
    options = [
        {"layers": "Mix(2)"},
        {"network": GRU, "arguments": {"hidden": 2}},
        {"network": "searched.Net", "arguments": {"unheard_of": 1}},
        {"network": "searched.Net", "arguments": {"width": 2}},
    ]
    table = run_search({"search.space": {"model.preliminary": options}}).table.sort_values("trial")
    assert table["state"].tolist() == ["complete", "complete", "fail", "complete"]
    assert table["weights"].nunique() == 3


@pytest.mark.parametrize(
    "settings",
    [
        CUSTOM_NETWORK | {"search.space": WIDTH_SPACE},
        {"search.space": {"model.preliminary.network": ["searched.Net"]}},
    ],
    ids=["in a stage", "in the space"],
)
def test_study_imports_no_network_absent_from_config(settings):
    run_search(settings, trials=1)
    del sys.modules["searched"]
    with pytest.raises(wcnn.WcnnError, match=r"searched\.Net"):
        run_search({}, trials=2)
    assert "searched" not in sys.modules


def test_trial_settings_outside_space_are_ignored():
    stored = (FIXTURES / "study-format-2.journal").read_text()
    edited = '"user_attr":{"settings":{"model.secondary.network":"searched.Net",'
    Path("study.journal").write_text(stored.replace('"user_attr":{"settings":{', edited))
    result = wcnn.search(FIXTURES / "study-format-2.yaml", DATA, trials=2, storage="study.journal")
    assert result.config.model.secondary.network is None
    assert "searched" not in sys.modules


@pytest.mark.parametrize("version", [1, 2])
def test_study_predating_network_setting_rejects_custom_network(version):
    journal = shutil.copy(FIXTURES / f"study-format-{version}.journal", ".")
    config = wcnn.load_config(FIXTURES / f"study-format-{version}.yaml", {"model.preliminary.network": GRU})
    with pytest.raises(wcnn.WcnnError, match=r"differs in model\.preliminary\.network"):
        restore_config(config, journal)


def test_preset_space_drops_keys_unused_by_custom_network():
    config = remove_unused_preset_keys(wcnn.load_config("plant", CUSTOM_NETWORK))
    preliminary_keys = [key for key in config.search.space if "preliminary" in key]
    assert preliminary_keys == ["model.preliminary.learning_rate", "model.preliminary.weight_decay"]
    assert "model.secondary.layers" in config.search.space


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (CUSTOM_NETWORK | {"search.space": {"model.preliminary.dropout": [0.1]}}, "no trial would read"),
        ({"search.space": WIDTH_SPACE}, "no trial would read"),
        ({"search.space": {"model.secondary.network": ["absent.Net"]}}, "Cannot import absent"),
        ({"model.preliminary.network": "absent.Net", "search.space": WIDTH_SPACE}, "Cannot import absent"),
    ],
)
def test_space_with_unused_key_or_missing_module_is_rejected(settings, message):
    with pytest.raises(wcnn.WcnnError, match=message):
        check_space(wcnn.load_config("plant", settings))


@pytest.mark.parametrize(
    ("key", "options", "sampler", "message"),
    [
        ("dropout", [], "tpe", "empty list for model.preliminary.dropout"),
        ("network", [], "tpe", "empty list for model.preliminary.network"),
        ("dropout", {"low": 0.1, "high": 0.2}, "grid", "sampler=grid needs a list"),
        ("dropout", {"low": 0.2, "high": 0.1}, "tpe", "low=0.2 > high=0.1"),
        ("dropout", {"low": 0, "high": 0.1, "log": True}, "tpe", "log=true needs low > 0"),
        ("dropout", {"low": 0.1, "high": 0.2, "step": 0.1, "log": True}, "tpe", "both step and log"),
        ("dropout", {"low": 0.1, "high": 0.4, "step": 0.2}, "tpe", "must divide high - low"),
        ("epochs", {"low": 1, "high": 2, "step": 0.5}, "tpe", "epochs cannot be 1.5"),
        ("dropout", [2], "tpe", "dropout cannot be 2"),
    ],
)
def test_error_names_cause_of_invalid_options(key, options, sampler, message):
    search = {"space": {f"model.preliminary.{key}": options}, "sampler": sampler}
    with pytest.raises(wcnn.WcnnError, match=message):
        check_space(wcnn.load_config("plant", {"search": search}))


def test_operations_inside_fused_kernels_are_counted():
    row_count = 10
    lstm = nn.LSTM(4, 8, batch_first=True).eval()
    assert count_flops(lstm, (row_count, 4)) == 2 * row_count * 4 * 8 * (4 + 8)
    shallow, deep = (Transformer(row_count, 4, 2, hidden=8, layers=layers).eval() for layers in (1, 2))
    per_layer = 2 * row_count * (4 * 8 * 8 + 2 * 8 * 16 + 2 * row_count * 8)
    assert count_flops(deep, (row_count, 4)) - count_flops(shallow, (row_count, 4)) == per_layer


def test_trials_use_custom_module_logger_callback_and_trainer_arguments():
    Path("searched.py").write_text(TRAINER_CLASSES_SOURCE)
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "csv"}}
    settings = {
        "model.preliminary.module": "searched.Scaled",
        "trainer": {"logger": [logger], "callbacks": ["searched.Recorder"], "arguments": {"max_epochs": 2}},
        "search.space": {"model.preliminary.module_arguments.scale": [2, 3]},
    }
    run_search(settings, trials=1)
    result = run_search(settings)
    assert sys.modules["searched"].EPOCH_SCALES == [2, 2, 3, 3]
    assert len(list(Path("csv").rglob("metrics.csv"))) == 2
    assert wcnn.load_config(result.save("best.yaml")).trainer == result.config.trainer
    with pytest.raises(wcnn.WcnnError, match=r"differs in trainer\.arguments\.max_epochs"):
        run_search(settings | {"trainer.arguments.max_epochs": 3})
    del sys.modules["searched"]
    with pytest.raises(wcnn.WcnnError, match=r"searched\.Scaled"):
        run_search({}, trials=3)
    assert "searched" not in sys.modules
