"""Training one stage, or both stages of a cascade: the two-stage fault classifier."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from wcnn.errors import WcnnError
from wcnn.evaluation.metrics.classification import count_confusion
from wcnn.networks import Cascade
from wcnn.networks.baselines import KernelSVM
from wcnn.networks.devices import wrap_network_for_device
from wcnn.training import hard_faults
from wcnn.training.custom_classes import find_module_class
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.estimators.baselines import fit_svm
from wcnn.training.trainer.factory import fit_module
from wcnn.training.trainer.hardware import fork_generators, get_training_device, scale_batch_to_devices

log = logging.getLogger(__name__)


@torch.inference_mode()
def compute_validation_confusion(
    data: PlantDataModule, classify: Callable[[torch.Tensor], torch.Tensor], outputs: Sequence[int]
) -> np.ndarray:
    """Return the confusion matrix of the outputs on evenly spaced validation windows.

    `classify` maps windows to logits. `outputs` has each class's output index, or -1 to omit the class.
    """
    windows = data.windows("validation")
    targets = windows.get_targets(outputs)
    max_count = 2 * data.settings.validation_windows
    indices = windows.select_balanced(max_count, windows.is_scored & (targets >= 0))
    if not len(indices):
        raise WcnnError("The validation data has no complete window of a hard fault. Add recordings of them.")
    batches = np.array_split(indices, 1 + len(indices) // 128)
    predictions = [classify(windows.get_batch(batch)).argmax(1) for batch in batches]
    return count_confusion(targets[indices], torch.cat(predictions).numpy(), max(outputs) + 1)


def _broadcast_hard_faults(hard: list[int]) -> list[int]:
    """Return the hard faults of rank 0, since every process must train the same second stage."""
    if not torch.distributed.is_initialized():
        return hard
    message = [hard]
    torch.distributed.broadcast_object_list(message)
    return message[0]


@dataclass
class Fitter:
    """Trains stages with one logger.

    Attributes:
        logger: The logger of the learning curves, if any.
        checkpoints: The checkpoint directory, if any. A stage resumes from its last checkpoint there.
        callbacks: Additional callbacks for each stage's Trainer.
        costs: The seconds, epoch count and training window count of each stage fitted so far.
        validates: Whether a stage is validated after each epoch, and may stop early.
    """

    logger: TensorBoardLogger | None = None
    checkpoints: Path | None = None
    callbacks: list[lightning.Callback] = field(default_factory=list)
    costs: dict[str, dict[str, float]] = field(default_factory=dict)
    validates: bool = True

    def stage(self, data: PlantDataModule) -> nn.Module:
        """Train the stage of the view `data`. Return its best network, on the CPU and in evaluation mode."""
        if data.config.trainer.processes > 1:
            hard_faults.resolve_hard_faults(data)
            data = data.for_stage(data.stage, data.hard, scale_batch_to_devices(data.config, data.stage))
        with fork_generators(data.config.seed, get_training_device(data.config.trainer)):
            return self._fit_network(data)

    def _fit_network(self, data: PlantDataModule) -> nn.Module:
        module = find_module_class(data.config, data.stage).for_data(data)
        network = module.network

        start_time = time.perf_counter()
        epoch_count = step_count = 0
        if isinstance(network, KernelSVM):
            fit_svm(network, data)
        elif any(
            parameter.requires_grad for parameter in network.parameters()
        ):  # `model.freeze` may leave none.
            checkpoint = self.checkpoints / f"{data.stage}.ckpt" if self.checkpoints else None
            trainer = fit_module(module, data, self.logger, checkpoint, self.callbacks, self.validates)
            epoch_count, step_count = trainer.current_epoch, trainer.global_step
        self.costs[data.stage] = {
            "seconds": time.perf_counter() - start_time,
            "epochs": epoch_count,
            "windows": step_count * data.settings.batch_size,
        }
        if not all(parameter.isfinite().all() for parameter in network.parameters()):
            raise WcnnError(f"The {data.stage} stage diverged. Lower model.{data.stage}.learning_rate.")
        network.zero_grad()
        return network.cpu().eval()

    def preliminary(self, data: PlantDataModule) -> tuple[nn.Module, list[int]]:
        """Train the first stage, and return its network and the class indices of the hard faults.

        `model.hard` lists the hard faults, or selects them by clustering or by this network's errors.
        """
        hard = hard_faults.find_before_training(data)
        view = data.for_stage("preliminary", hard)
        network = self.stage(view)
        if data.config.model.hard == "auto":
            on_device = wrap_network_for_device(network, get_training_device(data.config.trainer))
            confusion = compute_validation_confusion(view, on_device, view.outputs)
            hard = _broadcast_hard_faults(hard_faults.find_after_training(view, confusion))
        return network, hard

    def cascade(self, data: PlantDataModule, hard: list[int] | None = None) -> tuple[Cascade, list[int]]:
        """Train the first stage, and the second if it has at least two classes.

        Args:
            data: The dataset and the config.
            hard: The class indices of the hard faults, if they are already known.

        Returns:
            The cascade in evaluation mode, and the class indices of the hard faults.
        """
        classes = data.corpus.classes
        if hard is None:
            preliminary, hard = self.preliminary(data)
        else:
            hard = _broadcast_hard_faults(hard)
            preliminary = self.stage(data.for_stage("preliminary", hard))
        view = data.for_stage("secondary", hard)
        secondary = None
        if max(view.outputs) > 0:
            log.info("Hard faults: %s", ", ".join(classes[index] for index in hard))
            secondary = self.stage(view)
        cascade = Cascade(data.front, data.config.model, len(classes), hard, (preliminary, secondary))
        return cascade.eval(), hard
