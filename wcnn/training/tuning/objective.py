"""The objective function of a search: it trains one trial's networks and returns their score."""

import gc
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import lightning
import optuna
import torch
from lightning.pytorch.callbacks import LambdaCallback

from wcnn.config import Config, StageConfig
from wcnn.errors import WcnnError
from wcnn.networks import Cascade
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.modules import StageModule
from wcnn.training.run_directory import write_run_records
from wcnn.training.run_logger import RunLogger
from wcnn.training.stage_fitting import Fitter
from wcnn.training.tensorboard.hparams import log_hyperparameters
from wcnn.training.tuning.logical_clock import LogicalClock
from wcnn.training.tuning.metrics import compute_metrics, compute_objective_values
from wcnn.training.tuning.pruning import PruningCallback, get_pruned_stage, has_learning_curve
from wcnn.training.tuning.samplers import suggest_value
from wcnn.training.tuning.trial_data import create_trial_data

log = logging.getLogger(__name__)

# torch's out-of-memory and shape errors are RuntimeErrors.
TRIAL_ERRORS = (WcnnError, RuntimeError, MemoryError)


def _get_first_line(error: Exception) -> str:
    return (str(error) or repr(error)).splitlines()[0]


def _free_memory() -> None:
    gc.collect()
    with suppress(RuntimeError):  # After a device fault, every CUDA call fails.
        torch.cuda.empty_cache()


@dataclass
class _TrialFitter(Fitter):
    """Reuses the first stage in `shared_stage`, if the space varies only the second."""

    shared_stage: list[tuple[torch.nn.Module, list[int]]] = field(default_factory=list)

    def preliminary(self, data: PlantDataModule) -> tuple[torch.nn.Module, list[int]]:
        if get_pruned_stage(data.config.search) != "secondary":
            return super().preliminary(data)
        if not self.shared_stage:
            self.shared_stage.append(super().preliminary(data))
        return self.shared_stage[0]


@dataclass
class Objective:
    """The function that `Study.optimize` optimizes.

    Attributes:
        data: The dataset, and the config that the trials vary, with the longest window.
        hard_faults: The class indices of the hard faults, for a search of one stage.
        log_directory: The parent of each trial's TensorBoard run.
        clock: It orders the concurrent workers' accesses to the study.
    """

    data: PlantDataModule
    hard_faults: list[int]
    log_directory: Path
    clock: LogicalClock
    _shared_stage: list[tuple[torch.nn.Module, list[int]]] = field(default_factory=list)

    def __call__(self, trial: optuna.Trial, callback: lightning.Callback) -> list[float] | float:
        """Return the value of each of `search.objectives`, or NaN, which Optuna records as a failure.

        `trial` gets a user attribute for each metric, or `error`. Each Trainer gets `callback`.
        """
        search = self.data.config.search
        settings = {key: suggest_value(trial, key, options) for key, options in search.space.items()}
        self.clock.advance_time(1)  # The other workers need not wait for the trial's setup.
        _free_memory()
        try:
            config = self.data.config.updated(settings | {"trainer.progress": False})
            metrics = self._train_with_logger(trial, config, callback)
        except TRIAL_ERRORS as error:
            cause = _get_first_line(error)
        else:
            self.clock.wait_until_earliest()
            for name, value in metrics.items():
                trial.set_user_attr(name, value)
            return compute_objective_values(search, metrics)

        _free_memory()  # Inside the except block, the traceback references the trial's tensors.
        self._check_machine()
        self.clock.wait_until_earliest()
        trial.set_user_attr("error", cause)
        log.warning("Trial %d failed: %s", trial.number, cause)
        return math.nan

    def _advance_clock(self, _trainer: lightning.Trainer, module: StageModule) -> None:
        # The square root grows as a layer's width, and so does the time of a small network's step.
        width = math.sqrt(sum(parameter.numel() for parameter in module.parameters()))
        self.clock.advance_time(module.settings.steps * module.settings.batch_size * width)

    def _train_with_logger(
        self, trial: optuna.Trial, config: Config, callback: lightning.Callback
    ) -> dict[str, float]:
        logger = RunLogger(self.log_directory, "", f"trial_{trial.number}", config)
        data = create_trial_data(self.data, config)
        effective_config = data.get_effective_config()
        write_run_records(Path(logger.log_dir), effective_config, self.data.corpus.digest())
        # The clock must wait before `PruningCallback` reports, and must not advance for a pruned trial.
        callbacks = [callback, LambdaCallback(on_validation_end=lambda *_: self.clock.wait_until_earliest())]
        if has_learning_curve(config.search):
            callbacks.append(PruningCallback(trial, config.search))
        callbacks.append(LambdaCallback(on_train_epoch_start=self._advance_clock))
        fitter = _TrialFitter(logger, callbacks=callbacks, shared_stage=self._shared_stage)
        metrics: dict[str, float] = {}
        try:
            metrics = self._train_and_validate(fitter, data)
        finally:
            log_hyperparameters(logger, effective_config, metrics)
            logger.finalize("success")
        return metrics

    def _train_and_validate(self, fitter: Fitter, data: PlantDataModule) -> dict[str, float]:
        """Train the cascade or the stage `search.stage`, and return its metrics."""
        stage = data.config.search.stage
        if stage == "cascade":
            cascade, _ = fitter.cascade(data)
            return compute_metrics(cascade, data, range(len(data.corpus.classes)))
        view = data.for_stage(stage, self.hard_faults)
        single_stage = Cascade(
            view.front, view.config.model, len(view.output_names), [], (fitter.stage(view), None)
        )
        return compute_metrics(single_stage.eval(), view, view.outputs)

    def _check_machine(self) -> None:
        """Raise a `WcnnError` if a minimal network cannot be trained for two steps."""
        stage = StageConfig(
            layers="Mix(2)", wavelet=None, batch_size=8, steps=2, epochs=1, validation_windows=8
        )
        settings = {"model.rival": None, "model.preliminary": stage.model_dump(), "trainer.progress": False}
        config = self.data.config.updated(settings)
        try:
            Fitter().stage(self.data.for_stage("preliminary", hard=[], config=config))
        except TRIAL_ERRORS as error:
            raise WcnnError(
                f"This machine cannot train, so the trial is not counted: {_get_first_line(error)}"
            ) from error
