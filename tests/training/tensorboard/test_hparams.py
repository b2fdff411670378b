"""The HParams tab, read through TensorBoard's own backend."""

from pathlib import Path

import yaml
from tensorboard import context
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment

import wcnn
from wcnn.training.tensorboard.hparams import LEADING_METRICS, get_hyperparameters, log_hyperparameters
from wcnn.training.tensorboard.logger import StagesLogger


def load_stage_config(**stage):
    return wcnn.load_config("plant", {"model.preliminary": stage})


def log_runs_and_get_columns(*configs):
    """Return the names of the tab's hyperparameters and metrics, in its order."""
    for config in configs:
        logger = StagesLogger("logs", default_hp_metric=False)
        logger.log_metrics({"preliminary/train_loss": 1.0})
        logger.save()  # as a Trainer does
        log_hyperparameters(logger, config, dict.fromkeys(LEADING_METRICS, 1.0) | {"mflops": None})
        logger.finalize("success")
        assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text()) == get_hyperparameters(config)
    multiplexer = EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    backend = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(multiplexer, "logs")))
    request = api_pb2.GetExperimentRequest(include_metrics=True)
    experiment = get_experiment.Handler(context.RequestContext(), backend, "", request).run()
    return [info.name for info in experiment.hparam_infos], [
        info.name.tag for info in experiment.metric_infos
    ]


def test_settings_that_differ_and_main_metrics_are_first_columns():
    hparams, metrics = log_runs_and_get_columns(load_stage_config(), load_stage_config(dropout=0.1, steps=9))
    assert hparams[:3] == ["preliminary.dropout", "preliminary.steps", "cnn"]
    assert metrics[:5] == sorted(f"hp/{name}" for name in LEADING_METRICS)


def test_columns_include_arguments_of_every_run():
    hparams, _ = log_runs_and_get_columns(
        load_stage_config(),
        load_stage_config(network="wcnn.networks.Transformer"),
        load_stage_config(network="not_imported.Net", arguments={"width": 8}),
    )
    assert {"preliminary.layers", "preliminary.arguments.heads", "preliminary.arguments.width"} <= set(
        hparams
    )


def test_arguments_include_defaults_and_replace_layer_settings():
    hparams = get_hyperparameters(load_stage_config(network="wcnn.networks.GRU", arguments={"hidden": 8}))
    arguments = {key.rpartition(".")[2]: value for key, value in hparams.items() if ".arguments." in key}
    assert arguments == {"hidden": 8, "layers": 1, "dropout": 0.1}
    assert not {"preliminary.layers", "preliminary.wavelet.name"} & hparams.keys()
