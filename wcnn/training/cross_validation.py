"""Cross-validation for few fault episodes: a cascade per fold for calibration, and one on all data."""

import logging
import math
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from wcnn.config import STAGES, Config
from wcnn.data.dataset import Corpus
from wcnn.networks import Cascade
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.hard_faults import find_before_training, find_by_discriminant
from wcnn.training.scheduler import count_workers, run_training_jobs
from wcnn.training.stage_fitting import Fitter

log = logging.getLogger(__name__)

ADAPTED_STAGE_SETTINGS = ("epochs", "shift")  # the settings that `apply_cross_validation_defaults` changes
SHIFT = 1.0  # the default of the `shift` augmentation, since few episodes cover few loads
PASS_COUNT = 1.5  # Passes over the training rows. More would overfit the few runs.
MIN_EPOCH_COUNT = 3

_Result = tuple[Cascade, dict[str, dict[str, float]]]  # with `Fitter.costs`


class TrainedNetworks(NamedTuple):
    """The final cascade (None without networks), its hard faults, and each fold's cascade and data."""

    cascade: Cascade | None
    hard: list[int]
    folds: list[tuple[Cascade, PlantDataModule]]


def apply_cross_validation_defaults(config: Config, dataset: Corpus) -> Config:
    """Return `config` with the defaults for few episodes. Values that the user set are kept."""
    row_count = sum(map(len, dataset.segments["train"]))
    defaults: dict[str, object] = {"split.cross_validate": True}
    for name in STAGES:
        stage = getattr(config.model, name)
        epoch_count = math.ceil(PASS_COUNT * row_count / (stage.steps * stage.batch_size))
        defaults[f"model.{name}.epochs"] = min(max(epoch_count, MIN_EPOCH_COUNT), stage.epochs)
        defaults[f"model.{name}.shift"] = SHIFT
    user_keys = config.chosen()
    return config.with_defaults({key: value for key, value in defaults.items() if key not in user_keys})


def train_networks(fitter: Fitter, data: PlantDataModule) -> TrainedNetworks:
    """Train a cascade on each fold of the dataset, if it has folds, and a final one, which `fitter` logs.

    With folds there is no early stopping, which would bias the out-of-fold metrics.
    """
    if not data.corpus.folds:
        return TrainedNetworks(*fitter.cascade(data), folds=[])
    views = [PlantDataModule(data.config, fold) for fold in data.corpus.folds]
    hard = find_by_discriminant(views) if data.config.model.hard == "auto" else find_before_training(data)
    has_custom_network = any(getattr(data.config.model, name).network for name in STAGES)
    # A worker process pickles its cascade, which a user's network may not support.
    worker_count = 1 if has_custom_network else count_workers([data.config], len(views) + 1)

    def train_fold(number: int, view: PlantDataModule) -> _Result:
        log.info("Training fold %d of %d", number, len(views))
        checkpoints = fitter.checkpoints / f"fold-{number}" if fitter.checkpoints else None
        fold_fitter = Fitter(checkpoints=checkpoints, validates=False)
        cascade, _ = fold_fitter.cascade(view, hard)
        view.release("train")
        return cascade, fold_fitter.costs

    def train_final() -> _Result:
        log.info("Training on all episodes")
        # A copy opens its own event file: the thread that writes the logger's does not survive a fork.
        logger = fitter.logger if worker_count == 1 else copy(fitter.logger)
        final_fitter = replace(fitter, logger=logger, callbacks=[], validates=False)
        return final_fitter.cascade(data, hard)[0], final_fitter.costs

    jobs = [
        *(partial(train_fold, number, view) for number, view in enumerate(views, 1)),
        partial(train_final),
    ]
    *fold_results, (cascade, costs) = run_training_jobs(jobs, worker_count, data.config)
    fitter.costs.update(costs)
    for view in views:
        view.release("train")
    return TrainedNetworks(cascade, hard, [(result[0], view) for result, view in zip(fold_results, views)])
