"""Atomic checkpoints at the end of an epoch, and a graceful exit on SIGTERM."""

import logging
import math
import os
import signal
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from wcnn import filesystem
from wcnn.signals import set_signal_handlers

log = logging.getLogger(__name__)

# A checkpoint has 16 bytes for each parameter, so this interval writes 8 MB a second on average.
SECONDS_PER_PARAMETER = 2e-6
GRACE_SECONDS = 10.0  # Schedulers commonly allow 30 between SIGTERM and SIGKILL.


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a temporary file beside the target and renames it. The base class copies across filesystems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with filesystem.stage_output(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            torch.save(checkpoint, file)


def is_valid_checkpoint(path: Path) -> bool:
    """Return whether `path` exists and its checksums match. It warns of a corrupt file."""
    if not path.exists():
        return False
    with suppress(zipfile.BadZipFile, OSError, EOFError), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return True
    log.warning("The checkpoint %s is corrupt, so its stage restarts.", path)
    return False


def list_stop_signals() -> list[signal.Signals]:
    """Return SIGTERM and, under Slurm, SIGUSR1."""
    return [signal.SIGTERM, signal.SIGUSR1] if "SLURM_JOB_ID" in os.environ else [signal.SIGTERM]


class ExitOnSignal(lightning.Callback):
    """Raises `SystemExit(128 + signal)` at SIGTERM, and at the SIGUSR1 that Slurm sends before a time limit.

    It waits up to `grace_seconds`, so that the current epoch can end and be saved. Lightning's handler stops
    within the epoch and exits with 0, which a scheduler reports as success.
    """

    def __init__(self, grace_seconds: float) -> None:
        self.grace_seconds = grace_seconds
        self.signal_number = 0  # until a signal is received
        self._deadline = math.inf

    def record_signal(self, number: int, _frame: object) -> None:
        """Record a signal. It does not raise: Python ignores a handler's exception inside `__del__`."""
        self.signal_number = number
        self._deadline = min(self._deadline, time.monotonic() + self.grace_seconds)

    def exit_if_signaled(self) -> None:
        """Raise `SystemExit` if a signal has been received."""
        if self.signal_number:
            log.warning("Stopped by %s. The same command resumes.", signal.Signals(self.signal_number).name)
            raise SystemExit(128 + self.signal_number)

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        # Lightning has installed its handlers by now, and restores the previous ones when the fit ends.
        set_signal_handlers(dict.fromkeys(list_stop_signals(), self.record_signal))

    def on_exception(
        self, trainer: lightning.Trainer, _module: lightning.LightningModule, error: BaseException
    ) -> None:
        # A search continues after a pruned or failed trial, so the signal would be lost with this callback.
        if isinstance(error, Exception):
            self.exit_if_signaled()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if time.monotonic() >= self._deadline:
            self.exit_if_signaled()


class EpochEndCheckpoint(Checkpoint):
    """Saves to `path` at the end of an epoch: after `interval_seconds`, after a signal, and after the last.

    Batches and dropout are seeded by the epoch, so only a resume from the end of an epoch is exact.
    `ModelCheckpoint(train_time_interval=...)` saves within an epoch, and never under manual optimization.
    """

    def __init__(self, path: Path, interval_seconds: float, exit_callback: ExitOnSignal) -> None:
        self.path = path
        self.interval_seconds = interval_seconds
        self.exit_callback = exit_callback
        self._saved_at = time.monotonic()

    def on_train_epoch_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        is_last = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        is_due = is_last or time.monotonic() - self._saved_at >= self.interval_seconds
        signal_number = self.exit_callback.signal_number
        if trainer.world_size > 1:  # Saving is collective, and each process has its own clock and signals.
            flags = torch.tensor([is_due, signal_number], device=pl_module.device)
            is_due, signal_number = trainer.strategy.reduce(flags, reduce_op="max").tolist()
        if is_due or signal_number:
            trainer.save_checkpoint(self.path, weights_only=False)
            self._saved_at = time.monotonic()
        if signal_number:
            self.exit_callback.signal_number = signal_number
            self.exit_callback.exit_if_signaled()
