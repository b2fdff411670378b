"""Early stopping that restores the weights, seeding by epoch, the progress bar and `trainer.callbacks`."""

import logging
import sys
from contextlib import redirect_stdout
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

from wcnn.config import STAGES, Config
from wcnn.errors import WcnnError
from wcnn.networks import PooledCNN
from wcnn.parallel import get_worker_count
from wcnn.training.custom_classes import instantiate_classes
from wcnn.training.trainer.hardware import seed_generators
from wcnn.training.trainer.thread_pool import is_concurrent

log = logging.getLogger(__name__)

FDR_TOLERANCE = 0.5  # percentage points of the fault diagnosis rate (FDR), which is the macro recall


def create_user_callbacks(config: Config, stage: str, validates: bool) -> list[lightning.Callback]:
    """Return new instances of `trainer.callbacks`, without those whose `monitor` this fit does not log."""
    other_stages = tuple(name + separator for name in STAGES if name != stage for separator in "/_")
    callbacks = []
    for callback in instantiate_classes(config, "callbacks"):
        monitor = str(getattr(callback, "monitor", None) or "")
        if monitor and not validates and "train" not in monitor:
            log.warning(
                "%s is omitted: under cross-validation no fit logs %s.", type(callback).__name__, monitor
            )
        elif not monitor.startswith(other_stages):
            callbacks.append(callback)
    return callbacks


class RestoringEarlyStopping(EarlyStopping):
    """`EarlyStopping` on the validation FDR of `stage`, which restores the best weights after the fit.

    It restores the last epoch within `FDR_TOLERANCE` of the best FDR, which has trained longer on the onsets
    that the FDR excludes. `ModelCheckpoint` has no such tolerance, and would write files in each trial.
    """

    def __init__(self, stage: str, patience: int) -> None:
        super().__init__(f"{stage}/val_fdr", patience=patience, mode="max", check_on_train_epoch_end=False)
        self.stage = stage
        self.best_weights: dict[str, torch.Tensor] = {}

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        trainer.should_stop = self.wait_count >= self.patience  # Lightning would resume a stopped fit.

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        if self.monitor not in trainer.callback_metrics:
            raise WcnnError(
                f"{type(pl_module).__name__} logs no FDR. Call super().on_validation_epoch_end in it."
            )
        if not trainer.callback_metrics[f"{self.stage}/val_loss"].isfinite():
            raise WcnnError(f"The {self.stage} stage diverged. Lower model.{self.stage}.learning_rate.")
        if float(trainer.callback_metrics[self.monitor]) >= float(self.best_score) - FDR_TOLERANCE:
            self.best_weights = {name: value.clone() for name, value in pl_module.state_dict().items()}
        super().on_validation_end(trainer, pl_module)

    def on_fit_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if self.best_weights:
            pl_module.load_state_dict(self.best_weights)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best_weights": self.best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.best_weights = state_dict["best_weights"]


class SeedEachEpoch(lightning.Callback):
    """Seeds dropout from `seed` and the epoch, so that a resumed run equals an uninterrupted one."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        entropy = np.random.SeedSequence([self.seed, trainer.current_epoch, trainer.global_rank])
        seed_generators(int(entropy.generate_state(1)[0]), pl_module.device)


class ReserveCore(lightning.Callback):
    """Trains a pooled CNN's first stage with one thread fewer, which leaves a core to `start_job`'s workers.

    Such a network gains little from a thread, and OpenMP is slow if its threads must share a core. The count
    does not depend on when the workers end, since it affects the rounding of the weights.
    """

    def __init__(self) -> None:
        self._thread_count: int | None = None

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        is_small = isinstance(pl_module.network, PooledCNN)
        if is_small and pl_module.stage == "preliminary" and get_worker_count() > 1:
            self._thread_count = torch.get_num_threads()
            torch.set_num_threads(max(1, self._thread_count - 1))

    def on_fit_end(self, *_: Any, **__: Any) -> None:
        if self._thread_count is not None:
            torch.set_num_threads(self._thread_count)
            self._thread_count = None

    on_exception = on_fit_end


def _can_draw_bar() -> bool:
    return sys.stderr.isatty() and not is_concurrent()


class StderrProgressBar(TQDMProgressBar):
    """Lightning's training bar on standard error, or a log line for each epoch without a TTY of its own.

    `TQDMProgressBar` writes to standard output, and `RichProgressBar` reconfigures the global rich console.
    """

    def init_train_tqdm(self) -> Tqdm:
        if not _can_draw_bar():
            return Tqdm(disable=True)
        with redirect_stdout(sys.stderr):
            return super().init_train_tqdm()

    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(disable=True)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if trainer.is_global_zero and not _can_draw_bar():
            metrics = ", ".join(f"{name} {value:.1f}" for name, value in trainer.progress_bar_metrics.items())
            log.info("Epoch %d of %s: %s", trainer.current_epoch + 1, trainer.max_epochs, metrics)
