"""A LightningModule, loggers, callbacks and Trainer arguments from the config."""

import importlib
import sys
from functools import partial
from pathlib import Path

import lightning
import pandas as pd
import pytest
import torch
import yaml

import wcnn
from wcnn.networks import GRU
from wcnn.training import Fitter, PlantDataModule, PreliminaryModule, StageModule
from wcnn.training.cross_validation import train_networks
from wcnn.training.distributed.environment import get_launch_variables
from wcnn.training.distributed.launcher import open_process_group
from wcnn.training.prechecks import check_networks
from wcnn.training.run_directory import write_run_records
from wcnn.training.run_logger import RunLogger
from wcnn.training.trainer.hardware import uses_cuda_graph

SOURCE = """
import torch
from wcnn.training import StageModule

class Projected(StageModule):
    def __init__(self, shape, classes, settings, weight=1.0):
        super().__init__(shape, classes, settings)
        self.weight = weight
        self.projection = torch.nn.Linear(self.embedding_size, 1)
        torch.nn.init.zeros_(self.projection.weight)

    def compute_batch_loss(self, windows, targets):
        logits, embeddings = self.forward_with_embeddings(windows)
        error = (self.projection(embeddings)[:, 0] - targets).square().mean()
        self.log("error", error)
        return self.compute_loss(logits, targets) + self.weight * error
"""
CALLBACKS = "lightning.pytorch.callbacks"
CSV_LOGGER = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "csv"}}
MLFLOW_LOGGER = {
    "class_path": "lightning.pytorch.loggers.MLFlowLogger",
    "init_args": {"save_dir": "mlruns", "tracking_uri": None, "tags": {"api_key": "hunter2"}},
}
USER_CALLBACKS = [
    f"{CALLBACKS}.LearningRateMonitor",
    {"class_path": f"{CALLBACKS}.ModelCheckpoint", "init_args": {"monitor": "val_fdr", "mode": "max"}},
    {
        "class_path": f"{CALLBACKS}.EarlyStopping",
        "init_args": {"monitor": "preliminary/val_loss", "min_delta": 100, "patience": 1},
    },
]
SHORT_STAGES = {
    f"model.{stage}.{name}": value
    for stage in ("preliminary", "secondary")
    for name, value in {"steps": 10, "epochs": 2}.items()
}


@pytest.fixture(scope="module")
def data(plant):
    return PlantDataModule(data=plant.make_history(), settings=plant.settings | SHORT_STAGES)


@pytest.fixture
def module_file():
    Path("projected.py").write_text(SOURCE)
    yield
    sys.modules.pop("projected", None)


def create_view(data, settings):
    return data.for_stage("preliminary", config=data.config.updated(settings))


def test_train_uses_module_loggers_and_callbacks(plant, data, module_file, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    settings = plant.settings | {
        "model.preliminary.module": "projected.Projected",
        "model.secondary": {"module": "projected.Projected", "module_arguments": {"weight": 0.5}},
        "trainer.logger": [CSV_LOGGER, MLFLOW_LOGGER],
        "trainer.callbacks": USER_CALLBACKS,
    }
    model = wcnn.train("plant", data.corpus, settings)
    assert [costs["epochs"] for costs in model.summary["costs"].values()] == [2, 2]  # Stopped before 3.

    checkpoints = Path("lightning_logs", model.summary["logs"], "checkpoints")
    assert len(list(checkpoints.glob("epoch=*.ckpt"))) == 2
    module = importlib.import_module("projected").Projected.load_from_checkpoint(
        checkpoints / "secondary.ckpt"
    )
    assert (module.stage, module.weight) == ("secondary", 0.5)
    assert module.projection.weight.abs().min() > 0
    for name, tensor in module.network.state_dict().items():
        assert (model.classifier.tensors[f"secondary.{name}"] == tensor.numpy()).all()

    table = pd.read_csv("csv/lightning_logs/version_0/metrics.csv")
    client = importlib.import_module("mlflow").MlflowClient("file:mlruns")
    (run,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    assert run.info.status == "FINISHED"
    assert run.data.params["model.secondary.module_arguments.weight"] == "0.5"
    assert run.data.metrics["summary/test_fdr"] == model.summary["test"]["mean_window_fdr"]
    for stage in ("preliminary", "secondary"):
        for name in (f"{stage}/{metric}" for metric in ("val_fdr", "error", "lr-AdamW")):
            curve = table.dropna(subset=name)
            points = sorted(client.get_metric_history(run.info.run_id, name), key=lambda point: point.step)
            assert len(curve) > 1 and curve["step"].is_unique
            assert [point.value for point in points] == pytest.approx(curve[name].tolist())

    del sys.modules["projected"]
    loaded = wcnn.load(model.save("saved"))
    files = [path for name in ("saved", "lightning_logs") for path in Path(name).rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
    frame = plant.make_run("leak", 30, rows=300)
    assert loaded.predict(frame)["label"].iloc[-1] == "leak"
    loaded.explain(frame)
    with pytest.raises(wcnn.WcnnError, match=r"name the path in model\.preliminary\.module"):
        wcnn.train(loaded.config, data.corpus)
    assert "projected" not in sys.modules


def test_search_varies_module_arguments_and_logs_each_trial(plant, data, module_file):
    settings = plant.settings | SHORT_STAGES | {"trainer.logger": CSV_LOGGER}
    settings |= {"search.stage": "preliminary", "search.sampler": "grid"}
    space = {"search.space": {"model.preliminary.module_arguments.weight": [0.25, 2.0]}}
    module = {"model.preliminary.module": "projected.Projected"}
    result = wcnn.search("plant", data.corpus, settings | space | module, trials=2)
    for trial in result.study.trials:
        directory = Path(f"csv/lightning_logs/version_{trial.number}")
        ((key, value),) = trial.params.items()
        assert yaml.safe_load((directory / "hparams.yaml").read_text())[key] == float(value)
        table = pd.read_csv(directory / "metrics.csv")
        assert table["summary/validation_fdr"].max() == pytest.approx(trial.value)
        assert "preliminary/error" in table

    del sys.modules["projected"]
    with pytest.raises(wcnn.WcnnError, match=r"projected\.Projected"):
        wcnn.search("plant", data.corpus, settings | space, trials=3)
    assert "projected" not in sys.modules


def test_ddp_workers_use_module_and_callbacks(data, module_file):
    settings = {"model.preliminary.module": "projected.Projected", "trainer.callbacks": USER_CALLBACKS}
    view = create_view(data, settings | {"trainer.devices": 2, "trainer.logger": CSV_LOGGER})
    worker_function = partial(Fitter(checkpoints=Path("resume")).stage, view)
    logger = RunLogger(Path("logs"), "", "run", view.config)
    with open_process_group(worker_function, view.config, get_launch_variables(view.config.trainer)):
        network = Fitter(logger, Path("resume")).stage(view)
    state = torch.load("logs/run/checkpoints/preliminary.ckpt")["state_dict"]
    assert torch.equal(state["network.head.weight"], network.head.weight)
    assert state["projection.weight"].abs().min() > 0
    assert [path.name for path in Path("csv/lightning_logs").iterdir()] == ["version_0"]


class CountingModule(StageModule):
    step_count = 0

    def training_step(self, batch, index):
        CountingModule.step_count += 1
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_folds_use_notebook_class_and_callbacks(plant, monkeypatch, caplog):
    monkeypatch.setattr(CountingModule, "__module__", "__main__")
    monkeypatch.setattr(CountingModule, "step_count", 0)
    monkeypatch.setattr(sys.modules["__main__"], "CountingModule", CountingModule, raising=False)
    settings = (
        plant.settings | SHORT_STAGES | {"split.cross_validate": True, "split.folds": 2, "model.hard": []}
    )
    settings |= {"model.preliminary.module": CountingModule, "trainer.callbacks": USER_CALLBACKS}
    config = wcnn.load_config("plant", settings | {"trainer.arguments": {"max_steps": 7}})
    train_networks(
        Fitter(), PlantDataModule(config, wcnn.load_corpus(config, plant.make_history(2), folds=True))
    )
    assert CountingModule.step_count == 3 * 7
    assert "EarlyStopping is omitted" in caplog.text


@pytest.mark.parametrize("network", [None, GRU, "torch.nn.Sequential"])
def test_one_forward_pass_gives_logits_and_embeddings(network):
    module = PreliminaryModule((20, 4), ["a", "b"], {"network": GRU if network is GRU else None})
    if isinstance(network, str):
        module.network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(80, 2))
    head = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)][-1]
    logits, embeddings = module.forward_with_embeddings(torch.randn(8, 20, 4))
    torch.testing.assert_close(head(embeddings), logits)  # A second pass would have another dropout mask.
    assert embeddings.shape == (8, module.embedding_size)
    assert module.network.training


@pytest.mark.parametrize(
    ("override", "settings", "expected"),
    [
        (None, {"trainer.logger": CSV_LOGGER, "trainer.arguments": {"max_epochs": 1}}, True),
        ("compute_loss", {}, True),
        ("training_step", {}, False),
        ("compute_batch_loss", {}, False),
        ("configure_optimizers", {}, False),
        ("on_after_backward", {}, False),
        (None, {"trainer.arguments": {"accumulate_grad_batches": 2}}, False),
        (None, {"trainer.callbacks": USER_CALLBACKS}, False),
    ],
)
def test_cuda_graph_is_used_only_where_it_bypasses_nothing(override, settings, expected):
    module_class = type("Custom", (PreliminaryModule,), {override or "helper": lambda *_: None})
    trainer_settings = wcnn.load_config("plant", settings).trainer
    assert (
        uses_cuda_graph(trainer_settings, torch.device("cuda"), module_class((20, 4), "ab", {})) is expected
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.preliminary.module": "torch.nn.Linear"}, "no StageModule class Linear"),
        ({"model.secondary.module": PreliminaryModule}, "a preliminary module"),
        ({"trainer.logger": CSV_LOGGER["class_path"]}, "save_dir.*trainer.logger"),
        ({"trainer.logger": {"init_args": {"api_key": "hunter2"}}}, "class_path is invalid"),
        ({"trainer.callbacks": CSV_LOGGER}, "no Callback class CSVLogger"),
        ({"trainer.callbacks": [lightning.Callback()]}, "write a list of"),
        ({"trainer.callbacks": f"{CALLBACKS}.EarlyStopping"}, "monitor.*trainer.callbacks"),
        ({"trainer.arguments": {"devices": 2}}, "trainer.devices"),
        ({"trainer.arguments": {"max_epoch": 2}}, "trainer.arguments.*max_epoch"),
    ],
)
def test_invalid_setting_is_named_before_training(settings, message):
    with pytest.raises(wcnn.WcnnError, match=message) as error:
        check_networks(wcnn.load_config("plant", settings))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_override_that_drops_validation_fdr_is_rejected(data, hook, monkeypatch):
    monkeypatch.setattr(PreliminaryModule, hook, lambda *_: None)
    with pytest.raises(wcnn.WcnnError, match=rf"Call super\(\)\.{hook}"):
        Fitter().stage(create_view(data, {}))


@pytest.mark.parametrize("key", ["trainer.logger", "trainer.callbacks"])
def test_stored_config_imports_no_logger_or_callback(key, module_file):
    with pytest.raises(wcnn.WcnnError, match="imports nothing by itself"):
        check_networks(wcnn.load_config("plant", {key: "projected.Projected"}).as_stored())
    assert "projected" not in sys.modules


def test_run_record_redacts_secrets():
    arguments = {"api_key": "hunter2", "uri": "postgresql://me:hunter@2@host/db?password=hunter2&a=1", "n": 1}
    config = wcnn.load_config("plant", {"trainer.logger": {"class_path": "a.B", "init_args": arguments}})
    write_run_records(Path(), config, "")
    (logger,) = wcnn.load_config("config.yaml").trainer.logger
    assert logger.init_args == {"api_key": "***", "uri": "postgresql://***@host/db?password=***&a=1", "n": 1}


def test_for_data_passes_module_arguments_to_a_class_that_the_config_does_not_name(plant, history):
    class Weighted(PreliminaryModule):
        def __init__(self, shape, classes, settings, weight=0.1):
            super().__init__(shape, classes, settings)
            self.weight = weight

    settings = plant.settings | {"model.preliminary.module_arguments": {"weight": 0.7}}
    data = wcnn.training.PlantDataModule("plant", history, settings)
    assert Weighted.for_data(data).weight == 0.7
    assert type(PreliminaryModule.for_data(data)) is PreliminaryModule
