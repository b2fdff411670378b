"""The Lightning Trainer of one stage, built from a config."""

import logging
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from wcnn.config import TrainerConfig
from wcnn.config.import_paths import BUILTIN_NETWORKS
from wcnn.errors import WcnnError
from wcnn.networks.baselines import DeepBeliefNetwork
from wcnn.signals import handle_signals
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.distributed.environment import create_cluster_environment
from wcnn.training.estimators.baselines import pretrain_rbms
from wcnn.training.modules import StageModule
from wcnn.training.trainer.callbacks import (
    RestoringEarlyStopping,
    SeedEachEpoch,
    StderrProgressBar,
    create_user_callbacks,
)
from wcnn.training.trainer.checkpoints import (
    GRACE_SECONDS,
    SECONDS_PER_PARAMETER,
    AtomicCheckpointIO,
    EpochEndCheckpoint,
    ExitOnSignal,
    is_valid_checkpoint,
)
from wcnn.training.trainer.hardware import get_training_device, select_precision, uses_cuda_graph
from wcnn.training.trainer.loggers import open_stage_loggers
from wcnn.training.trainer.thread_pool import switch_thread

LOGGED_LOSSES_PER_EPOCH = 10
IGNORED_WARNINGS = (
    ".*LeafSpec",
    "GPU available but not used",
    "The `srun` command is available",
    "Checkpoint directory .* is not empty",
    r"Found \d+ module.* in eval mode",
)


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Hide Lightning's informational messages and `IGNORED_WARNINGS` within the block."""
    with ExitStack() as stack, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.level, logging.WARNING))
        for message in IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield


@contextmanager
def _propagate_keyboard_interrupt() -> Iterator[None]:
    """Undo Lightning's response to Ctrl-C, which ignores SIGINT from then on and raises `SystemExit(1)`."""
    try:
        with handle_signals({signal.SIGINT: signal.getsignal(signal.SIGINT) or signal.SIG_DFL}):
            yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise


@contextmanager
def _compile_step(module: StageModule, settings: TrainerConfig) -> Iterator[None]:
    """Compile the module's training step within the block, if `settings.compile` is set."""
    if not settings.compile:
        yield
        return
    module.compile_step()
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # The compiler's errors have no public class.
        cause = " ".join(str(error).partition("\n\n")[0].split())
        raise WcnnError(f"The compiled training failed: {cause}. Set trainer.compile=false.") from error
    finally:
        torch.compiler.reset()  # After eight networks, torch would stop compiling.


def _compute_logging_interval(data: PlantDataModule) -> int:
    return max(1, data.settings.steps // LOGGED_LOSSES_PER_EPOCH)


def _build_trainer(
    data: PlantDataModule,
    loggers: Sequence[Logger],
    callbacks: list[lightning.Callback],
    checkpoint: Path | None,
    parameter_count: int,
    validates: bool,
) -> lightning.Trainer:
    settings = data.config.trainer
    device = get_training_device(settings)
    epoch_count = data.settings.epochs
    if device.type == "cpu" and data.settings.cpu_epochs:
        epoch_count = min(epoch_count, data.settings.cpu_epochs)
    logging_interval = 1 if data.group_size else _compute_logging_interval(data)
    has_user_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if settings.progress and not has_user_progress_bar:
        callbacks = [*callbacks, StderrProgressBar(refresh_rate=logging_interval)]
    # A user's network or module may have parameters that the loss does not depend on.
    is_custom = bool(data.settings.module) or data.settings.network not in (None, *BUILTIN_NETWORKS)
    arguments: dict[str, Any] = {
        "accelerator": device.type,
        "devices": settings.devices,
        "num_nodes": settings.nodes,
        "strategy": DDPStrategy(find_unused_parameters=is_custom) if settings.processes > 1 else "auto",
        "plugins": [create_cluster_environment(settings), AtomicCheckpointIO()],
        "precision": select_precision(settings, device, parameter_count),
        "max_epochs": epoch_count,
        "gradient_clip_val": None if data.group_size else data.settings.gradient_clip,
        # Folds and DDP workers have no logger, and callbacks such as `LearningRateMonitor` require one.
        "logger": loggers or (DummyLogger() if settings.callbacks else False),
        "callbacks": callbacks,
        # Under Slurm, Lightning resumes from any `hpc_ckpt` file in this directory.
        "default_root_dir": checkpoint.parent if checkpoint else Path(settings.logs, data.config.name),
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_progress_bar": settings.progress or has_user_progress_bar,
        "enable_model_summary": False,
        "enable_autolog_hparams": False,  # The stages' values would conflict in a shared logger.
        "num_sanity_val_steps": 0,
        "log_every_n_steps": logging_interval,
    }
    arguments.update(settings.arguments)
    if not validates:
        arguments["limit_val_batches"] = 0
    return lightning.Trainer(**arguments)


def fit_module(
    module: StageModule,
    data: PlantDataModule,
    logger: TensorBoardLogger | None,
    checkpoint: Path | None,
    extra_callbacks: Sequence[lightning.Callback],
    validates: bool,
) -> lightning.Trainer:
    """Train `module` on `data`, leave it with its best weights, and return the Trainer.

    It resumes from the file `checkpoint`, and saves to it. Without `validates` there is no early stopping.
    With `checkpoint` and `logger`, the best weights go to `checkpoints/STAGE.ckpt` in the log directory.
    """
    settings = data.config.trainer
    device = get_training_device(settings)
    resume_path = checkpoint if checkpoint and is_valid_checkpoint(checkpoint) else None
    if isinstance(module.network, DeepBeliefNetwork) and resume_path is None and data.source is None:
        pretrain_rbms(module.network, data)
    if uses_cuda_graph(settings, device, module):
        module.group_steps()
        data = copy(data)
        data.group_size = _compute_logging_interval(data)
    parameter_count = sum(parameter.numel() for parameter in module.network.parameters())

    exit_callback = ExitOnSignal(GRACE_SECONDS if checkpoint else 0)
    early_stopping = RestoringEarlyStopping(data.stage, data.settings.patience)
    callbacks = [early_stopping, SeedEachEpoch(data.config.seed), exit_callback, *extra_callbacks]
    callbacks.append(LambdaCallback(on_train_batch_end=switch_thread))
    callbacks += create_user_callbacks(data.config, data.stage, validates)
    if checkpoint:
        seconds = settings.checkpoint_seconds
        seconds = SECONDS_PER_PARAMETER * parameter_count if seconds is None else seconds
        callbacks.append(EpochEndCheckpoint(checkpoint, seconds, exit_callback))

    with (
        silence_lightning(),
        _compile_step(module, settings),
        _propagate_keyboard_interrupt(),
        open_stage_loggers(logger, data.stage) as loggers,
    ):
        trainer = _build_trainer(data, loggers, callbacks, checkpoint, parameter_count, validates)
        with suppress(SIGTERMException):
            trainer.fit(module, datamodule=data, ckpt_path=resume_path, weights_only=True)
            # Saving is collective, so the DDP workers, which have no logger and write nothing, take part.
            if checkpoint and (logger or trainer.world_size > 1):
                directory = Path(logger.log_dir) if logger else checkpoint.parent
                trainer.save_checkpoint(directory / "checkpoints" / f"{data.stage}.ckpt", weights_only=True)
    if trainer.received_sigterm:  # It arrived before `exit_callback` had replaced Lightning's handler.
        exit_callback.signal_number = signal.SIGTERM
    exit_callback.exit_if_signaled()
    return trainer
