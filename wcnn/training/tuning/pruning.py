"""The pruner of a study, and the callback that reports a trial's learning curve to it."""

import math

import lightning
import optuna
from optuna.pruners import BasePruner, HyperbandPruner, MedianPruner, NopPruner, SuccessiveHalvingPruner

from wcnn.config import Config, SearchConfig
from wcnn.errors import WcnnError
from wcnn.training.tuning.metrics import MAXIMIZED_OBJECTIVES

# One in this many trials passes each rung, and the next rung has this many times the epochs.
REDUCTION_FACTOR = 3
MIN_RUNG_EPOCH_COUNT = 2  # The first epoch is the learning rate's warm-up, and its FDR is mostly noise.


def has_learning_curve(search: SearchConfig) -> bool:
    """Return whether the validation FDR predicts the study's value. Optuna prunes only with one objective."""
    return len(search.objectives) == 1 and search.objectives[0] in MAXIMIZED_OBJECTIVES


def get_pruner_name(search: SearchConfig) -> str:
    """Return `search.pruner` with `auto` resolved. Raise `WcnnError` if the objectives allow no pruning."""
    if search.pruner not in ("auto", "none") and not has_learning_curve(search):
        raise WcnnError(
            f"search.pruner={search.pruner} needs fdr or macro_f1 as the only one of search.objectives. "
            "Set it to auto or none."
        )
    if search.pruner != "auto":
        return search.pruner
    if search.sampler == "grid" or not has_learning_curve(search):
        return "none"
    # The curves have no cost penalty, so halving would discard the small networks that `cost_weight` favors.
    return "median" if search.cost_weight else "halving"


def get_pruned_stage(search: SearchConfig) -> str:
    """Return the stage whose learning curve the trials report: the first one that differs among them."""
    varies_only_secondary = all(key.startswith("model.secondary") for key in search.space)
    if search.stage == "cascade":
        return "secondary" if varies_only_secondary else "preliminary"
    return search.stage


def create_pruner(config: Config) -> BasePruner:
    """Return the pruner for curves whose step is the number of epochs trained."""
    epoch_count = getattr(config.model, get_pruned_stage(config.search)).epochs
    first_rung = max(MIN_RUNG_EPOCH_COUNT, epoch_count // REDUCTION_FACTOR**2)
    pruners = {
        "halving": SuccessiveHalvingPruner(first_rung, REDUCTION_FACTOR),
        "hyperband": HyperbandPruner(first_rung, epoch_count, REDUCTION_FACTOR),
        "median": MedianPruner(n_warmup_steps=2),
        "none": NopPruner(),
    }
    return pruners[get_pruner_name(config.search)]


class PruningCallback(lightning.Callback):
    """Reports a stage's validation FDR (fault diagnosis rate), and prunes at the start of the next epoch.

    Optuna's `PyTorchLightningPruningCallback` prunes after validation, so it also discards a trial that has
    finished training. Here the next epoch may be the secondary stage's first.
    """

    def __init__(self, trial: optuna.Trial, search: SearchConfig) -> None:
        self.trial = trial
        self.metric_name = f"{get_pruned_stage(search)}/val_fdr"
        # Studies of formats 1 and 2 have the median pruner, and number the epochs from 0.
        self.first_step = int(get_pruner_name(search) != "median")
        # A requeued trial keeps the values that it reported before the interruption.
        self.reported_steps = set(trial.study.get_trials(deepcopy=False)[trial.number].intermediate_values)
        self.should_prune = False

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        fdr = trainer.callback_metrics.get(self.metric_name)
        step = self.first_step + trainer.current_epoch
        if fdr is not None and step not in self.reported_steps and not trainer.sanity_checking:
            self.reported_steps.add(step)
            self.trial.report(float(fdr), step)
            # Halving at a late rung would save few epochs, and discard a contender.
            is_late_rung = self.first_step and 2 * step > (trainer.max_epochs or math.inf)
            self.should_prune = not is_late_rung and self.trial.should_prune()

    def on_train_epoch_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if self.should_prune:
            raise optuna.TrialPruned
