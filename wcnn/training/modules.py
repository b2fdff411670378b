"""One LightningModule for each stage of the cascade, the two-stage fault classifier."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from itertools import compress
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassConfusionMatrix

from wcnn.config import StageConfig
from wcnn.errors import WcnnError
from wcnn.networks import build_network
from wcnn.networks.base import as_network, disable_autocast
from wcnn.networks.dynamic_import import find_network, format_error
from wcnn.training.cuda_graph import StepRunner, TrainingStep
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.hard_faults import resolve_hard_faults
from wcnn.training.input_checks import InputCheckedModule
from wcnn.training.sampling.batch_samplers import Batch, StepGroup
from wcnn.training.stage_metrics import MacroScores
from wcnn.training.transfer import initialize_network

# The float16 maximum is 65,504. This leaves headroom for the sums in subsequent layers.
MAX_FLOAT16_INPUT = 1024.0
MIN_SCHEDULE_STEP_COUNT = 10  # With fewer, the warm-up of the one-cycle schedule is under two steps.


def _prevent_overflow(windows: Tensor) -> AbstractContextManager[Any]:
    """Return a context that disables autocast if it is to float16 and `windows` would overflow that."""
    device = windows.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    is_float16 = is_autocast and torch.get_autocast_dtype(device) == torch.float16
    would_overflow = is_float16 and bool(windows.abs().max() > MAX_FLOAT16_INPUT)
    return disable_autocast(windows.device) if would_overflow else nullcontext()


class StageModule(InputCheckedModule):
    """Trains `network`. Logs the loss, the learning rate and the held-out FDR (fault diagnosis rate: recall).

    A subclass may add layers, and override `compute_loss`, `compute_batch_loss`, `make_optimizer`,
    `make_schedule` or Lightning's hooks. The arguments are plain values, so that `load_from_checkpoint` works
    with `weights_only=True`. `input_spec` has the tags and the scaling of the training data. `for_data` and
    `Trainer.fit` set it, and checkpoints store it.

    Args:
        shape: The (rows, columns) of a window.
        classes: The name of each output.
        settings: A `StageConfig` as a mapping.
    """

    stage = "stage"

    def __init__(self, shape: Sequence[int], classes: Sequence[str], settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.shape = (shape[0], shape[1])
        self.classes = list(classes)
        self.settings = StageConfig.model_validate(settings)
        self.network = build_network(self.shape, len(classes), self.settings)
        self.held_out_loss = MeanMetric(nan_strategy="disable")
        self.macro_scores = MacroScores(len(classes))
        self.confusion = MulticlassConfusionMatrix(len(classes), validate_args=False)
        self._frozen_layer_names: list[str] = []
        self._recent_losses: list[Tensor] = []
        self._step_runner: StepRunner | None = None
        self._compiled_loss: Callable[[Tensor, Tensor], Tensor] | None = None

    @classmethod
    def for_data(cls, data: PlantDataModule) -> Self:
        """Return a module for the view `data`, with random weights or those of its source model.

        If the stage needs hard faults that the config does not list, they are selected now and set on `data`.
        """
        if cls.stage not in (data.stage, StageModule.stage):
            raise WcnnError(f"{cls.__name__} got the {data.stage} view. Pass data.for_stage({cls.stage!r}).")
        resolve_hard_faults(data)
        if data.settings.network:
            find_network(data.settings.network, data.config.may_import(f"model.{data.stage}.network"))
        settings = data.settings.model_dump(mode="json")
        arguments = {} if cls.__module__ == __name__ else settings["module_arguments"]
        try:
            module = cls(list(data.shape), data.output_names, settings, **arguments)
        except TypeError as error:
            raise WcnnError(
                f"{cls.__name__}(shape, classes, settings, **{arguments}) failed ({format_error(error)}). "
                f"Correct the class, or model.{data.stage}.module_arguments."
            ) from error
        module.stage = data.stage
        module._frozen_layer_names = initialize_network(module.network, data)
        module.train()
        module.input_spec = data.get_input_spec()
        return module

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Frozen normalization layers stay in evaluation mode, which keeps their statistics."""
        super().train(mode)
        for name in self._frozen_layer_names:
            self.network.get_submodule(name).eval()
        return self

    @property
    def embedding_size(self) -> int:
        """The number of columns of the embeddings from `forward_with_embeddings`."""
        network = as_network(deepcopy(self.network)).eval()
        with torch.no_grad():
            return network.features(torch.zeros(2, *self.shape, device=self.device)).shape[1]

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy of `logits` (batch x classes), for training and for evaluation."""
        return functional.cross_entropy(logits, targets)

    def make_optimizer(self) -> Optimizer:
        """Return the optimizer: AdamW, with the stage's learning rate and weight decay."""
        return torch.optim.AdamW(
            self.parameters(),
            self.settings.learning_rate,
            weight_decay=self.settings.weight_decay,
            fused=self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val,
        )

    def make_schedule(self, optimizer: Optimizer, steps: float) -> LRScheduler | None:
        """Return the per-step scheduler, a one-cycle schedule up to the optimizer's learning rate, or None.

        `steps` is the total number of optimizer steps: infinite or -1 if the Trainer has no limit.
        """
        if self.settings.schedule == "constant" or not MIN_SCHEDULE_STEP_COUNT <= steps < float("inf"):
            return None
        rates = [group["lr"] for group in optimizer.param_groups]
        # Cycling the momentum would prevent a CUDA graph, which holds Adam's betas by value.
        return OneCycleLR(optimizer, rates, int(steps), pct_start=0.15, cycle_momentum=False)

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer()
        step_count = self.trainer.estimated_stepping_batches
        if not self.automatic_optimization:
            step_count = self.settings.steps * (self.trainer.max_epochs or -1)
        schedule = self.make_schedule(optimizer, step_count)
        if schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def compile_step(self, **options: Any) -> None:
        """Compile the network and the loss for training. Evaluation batches vary in size, and stay eager.

        `options` are passed to `torch.compile`, such as `mode="reduce-overhead"` for CUDA graphs.
        """
        self._compiled_loss = torch.compile(self.compute_batch_loss, dynamic=False, **options)

    def group_steps(self) -> None:
        """Take a group of optimizer steps in each `training_step`, each by a CUDA graph on a GPU.

        Lightning's loop takes more host time for a batch than the default network takes on a GPU. So the
        module switches to manual optimization, and expects batches from a DataModule with a `group_size`.
        """
        self.automatic_optimization = False

    def forward(self, windows: Tensor) -> Tensor:
        """Return the logits of batch x rows x columns. A batch that overflows float16 runs in float32."""
        with _prevent_overflow(windows):
            return self.network(windows)

    def forward_with_embeddings(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the embeddings (the output layer's input), from one forward pass."""
        with _prevent_overflow(windows):
            return as_network(self.network).forward_with_features(windows)

    def compute_batch_loss(self, windows: Tensor, targets: Tensor) -> Tensor:
        """Return the training loss of a batch. Override it for a term on `forward_with_embeddings`."""
        return self.compute_loss(self(windows), targets)

    def batch_loss(self, windows: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of a training batch, by the compiled function after `compile_step`."""
        if self._compiled_loss is None:
            return self.compute_batch_loss(windows, targets)
        torch.compiler.cudagraph_mark_step_begin()
        return self._compiled_loss(windows, targets).clone()  # The next replay overwrites a graph's output.

    def _log_training_metrics(self) -> None:
        self.log(f"{self.stage}/train_loss", torch.stack(self._recent_losses).mean())
        self.log(f"{self.stage}/learning_rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        self._recent_losses.clear()

    def _train_group(self, group: StepGroup, index: int) -> None:
        if self._step_runner is None:
            (optimizer,) = self.trainer.optimizers
            step = TrainingStep(self, self.batch_loss, optimizer, self.settings.gradient_clip, group)
            self._step_runner = StepRunner(step)
        if index == 0:
            self._step_runner.request_verification()
        schedule: Any = self.lr_schedulers()
        self._recent_losses.append(self._step_runner.run_group(group.plan, schedule))
        # A replay bypasses the optimizer's wrapper, in which Lightning counts `global_step`.
        progress = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        progress.total.completed += len(group.plan.targets)

    def training_step(self, batch: Batch | StepGroup, index: int) -> Tensor | None:
        if isinstance(batch, StepGroup):
            self._train_group(batch, index)
            self._log_training_metrics()
            self.log("step", float(self.global_step - 1))  # The default step would count groups.
            return None
        loss = self.batch_loss(*batch)
        self._recent_losses.append(loss.detach())
        # Logging synchronizes the device, so it is done only at the steps that a logger writes.
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if self.trainer.is_last_batch or (interval and (self.global_step + 1) % interval == 0):
            self._log_training_metrics()
        return loss

    def on_fit_start(self) -> None:
        super().on_fit_start()
        for metric in self.modules():
            if isinstance(metric, Metric):
                metric.reset()  # `Trainer.test` leaves inference tensors, which `fit` cannot update.

    def validation_step(self, batch: Batch, index: int) -> None:
        windows, targets = batch
        logits = self(windows).float()
        self.held_out_loss.update(self.compute_loss(logits, targets), len(targets))
        self.confusion.update(logits.argmax(1), targets)
        self.macro_scores.update(logits.softmax(1), targets)

    def test_step(self, batch: Batch, index: int) -> None:
        self.validation_step(batch, index)

    def predict_step(
        self, batch: Tensor | Sequence[Tensor], index: int = 0, dataloader_idx: int = 0
    ) -> Tensor:
        """Return the probability of each of `classes`, for a batch of windows with or without targets."""
        windows = batch if isinstance(batch, Tensor) else batch[0]
        return self(windows).float().softmax(1)

    def _log_evaluation_metrics(self, split: str) -> None:
        if not self.confusion.update_called:
            raise WcnnError(f"{type(self).__name__} computes no FDR. Call super().validation_step in it.")
        counts = self.confusion.compute()
        is_present = counts.sum(1) > 0  # The recall of an absent class is undefined, not 0.
        recalls = 100 * counts.diag() / counts.sum(1).clamp_min(1)
        fdr = recalls[is_present].mean()
        self.log(f"{self.stage}/{split}_fdr", fdr, prog_bar=True, sync_dist=True)
        means = {"loss": self.held_out_loss.compute(), **self.macro_scores.compute_means(is_present)}
        values = {f"{self.stage}/{split}_{name}": value for name, value in means.items()}
        for name, recall in compress(zip(self.classes, recalls), is_present.tolist()):
            values[f"{self.stage}_{split}_fdr/{name}"] = recall
        if self._step_runner is not None:
            self.log("step", float(self.global_step - 1))
        self.log_dict(values, sync_dist=True)
        # One callback config monitors these names in both stages.
        monitored = {f"{split}_{name}": value for name, value in {"fdr": fdr, **means}.items()}
        self.log_dict(monitored, logger=False, sync_dist=True)
        self.confusion.reset()
        self.held_out_loss.reset()

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation_metrics("test")


class PreliminaryModule(StageModule):
    """The first stage: classifies normal and all faults. The paper's routing merges the hard faults."""

    stage = "preliminary"


class SecondaryModule(StageModule):
    """The second stage: classifies the hard faults, and normal too under soft routing.

    Its data is `datamodule.for_stage("secondary")`.
    """

    stage = "secondary"
