"""`wcnn.search`: architecture and optimizer search, scored on validation runs only."""

import gc
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import torch

from wcnn import filesystem
from wcnn.config import Config
from wcnn.config.presets import list_config_files, load_config
from wcnn.data.dataset import Corpus
from wcnn.data.dataset_rebuilding import build_dataset_from_recordings, rebuild_dataset_for_config
from wcnn.data.readers.reader import Data, list_input_files, read
from wcnn.errors import WcnnError
from wcnn.plants.simulation import get_or_simulate_runs
from wcnn.training import scheduler
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.hard_faults import find_before_training
from wcnn.training.source_model import apply_source_settings
from wcnn.training.stage_fitting import Fitter
from wcnn.training.trainer.hardware import get_training_device
from wcnn.training.tuning.database import translate_database_errors
from wcnn.training.tuning.logical_clock import LogicalClock
from wcnn.training.tuning.objective import Objective
from wcnn.training.tuning.pruning import get_pruner_name
from wcnn.training.tuning.result import SearchResult, build_trial_config, rank_trials, save_plots
from wcnn.training.tuning.samplers import list_grid_points
from wcnn.training.tuning.search_space import check_space, list_boundary_configs, remove_unused_preset_keys
from wcnn.training.tuning.study import load_study, open_storage, open_study, restore_config
from wcnn.training.tuning.study_metadata import DataDigests, hash_recordings
from wcnn.training.tuning.trial_data import apply_max_window, check_test_rows
from wcnn.training.tuning.worker import Worker


def _load_data(config: Config, data: Data | Corpus | None) -> tuple[Corpus, DataDigests]:
    """Return the dataset and its digests, reading the data once for both."""
    if isinstance(data, Corpus):
        dataset = rebuild_dataset_for_config(data, config)
        return dataset, DataDigests(recordings=None, corpus=dataset.digest())
    if data is None:
        path = filesystem.resolve_data_path(config.data.path, config.data.simulate)
        data = path or get_or_simulate_runs(config.data.simulate or "")
    recordings = read(data, config.data)
    recordings_digest = hash_recordings(recordings)
    dataset = build_dataset_from_recordings(config, recordings)
    return dataset, DataDigests(recordings_digest, dataset.digest())


def _find_hard_faults(study: optuna.Study, data: PlantDataModule) -> list[int]:
    """Return the hard faults that the trials of a single stage share."""
    hard = find_before_training(data)
    if data.config.search.stage != "secondary":
        return hard
    if data.config.model.hard == "auto":  # Found once, so that every trial has the same task.
        if "hard" not in study.user_attrs:
            _, hard = Fitter().preliminary(data)
            study.set_user_attr("hard", hard)
        hard = study.user_attrs["hard"]
    if max(data.for_stage("secondary", hard).outputs) < 1:
        raise WcnnError("There is no secondary stage to search. List hard faults in model.hard.")
    return hard


def _run_concurrent_workers(worker: Worker, location: str) -> None:
    """Run trials in `search.parallel_trials` copies of `worker`, if more than one can run."""
    data = worker.objective.data
    config = data.config
    requested = None if config.search.parallel_trials == "auto" else config.search.parallel_trials
    if requested is None and "latency" in config.search.objectives:
        requested = 1  # Other trials would disturb the timing.
    worker_count = scheduler.count_workers(
        list_boundary_configs(config), worker.count_remaining_trials(), requested
    )
    if worker_count <= 1:
        return
    # Built before the fork, so that the workers share them.
    data.windows("validation")
    data.train_dataloader()
    # Threads, which a GPU gets, already run in a fixed order.
    clock = LogicalClock(1 if scheduler.uses_threads(get_training_device(config.trainer)) else worker_count)
    objective = replace(worker.objective, clock=clock)

    def run_worker(index: int) -> None:
        with clock.register_worker(index):
            storage = open_storage(location)  # Processes cannot share a connection.
            copy = Worker(
                load_study(config, storage), storage, objective, worker.max_trial_count, worker.deadline
            )
            copy.run_trials(waits_for_heartbeats=False)  # A wait would block the other copies.

    jobs = [partial(run_worker, index) for index in range(worker_count)]
    scheduler.run_training_jobs(jobs, worker_count, config)


@contextmanager
def _freeze_objects() -> Iterator[None]:
    """Exclude existing objects from garbage collection in the block, since each trial runs a full one."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _silence_optuna() -> Iterator[None]:
    """Suppress Optuna's log messages and its warnings about experimental features in the block."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            warnings.filterwarnings("ignore", "PedAnovaImportanceEvaluator computes")  # See `save_plots`.
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def search(
    config: str | Path | Config,
    data: Data | Corpus | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    trials: int | None = None,
    storage: str | Path | None = None,
) -> SearchResult:
    """Search for the best network settings, or resume or join an existing search.

    An existing study supplies its stored value of each setting outside `config.chosen()`, so a changed
    default or preset does not affect it.

    Args:
        config: A preset's name, a YAML file or a `Config`, with a `search.space`. It names the study.
        data: A file, a directory, a DataFrame, a list of those or a `Corpus`. By default, the config's own.
        settings: Values under dotted keys, which override the config's.
        trials: The study's total trial count, including those of earlier runs and other workers. By
            default, `search.trials`.
        storage: A journal file or a database URL. By default, a journal beside the trials' logs.

    Returns:
        The study, its ranked trials, their Pareto front and the best config.

    Raises:
        WcnnError: If the study has other data, a chosen setting differs from the study's, the study names
            a network that the config does not, this machine cannot train, or no trial has completed.
        SystemExit: With code 143 on SIGTERM, once the running trials have been requeued.

    Example:
        >>> result = wcnn.search("plant", "history/", trials=40)
        >>> model = wcnn.train(result.config, "history/")
    """
    input_files = list_config_files([config])
    config = remove_unused_preset_keys(apply_source_settings(load_config(config or "plant", settings)))
    output_directory = Path(config.trainer.logs) / f"{config.name}-search"
    location = str(storage or output_directory / "study.journal")
    with _silence_optuna(), translate_database_errors():
        config = restore_config(config, location)
        check_space(config)
        get_pruner_name(config.search)  # Raises if the objectives allow no pruning.
        get_training_device(config.trainer)  # Raises if the requested GPU is unavailable.
        data_config = apply_max_window(config)
        dataset, digests = _load_data(data_config, data)
        check_test_rows(data_config, dataset)
        input_files += list_input_files(config.data.path if data is None else data, config.data)
        if len(dataset.classes) < 2:
            raise WcnnError("A search needs labeled faults, and the training data has none. Add labels.")

        datamodule = PlantDataModule(data_config, dataset)
        study_storage = open_storage(location)
        study = open_study(config, digests, study_storage)
        trial_count = trials or config.search.trials
        trial_count = min(trial_count, len(list_grid_points(config.search)) or trial_count)
        with torch.random.fork_rng(devices=[]), _freeze_objects():
            hard_faults = _find_hard_faults(study, datamodule)
            objective = Objective(datamodule, hard_faults, output_directory, LogicalClock())
            deadline = time.monotonic() + (config.search.timeout or math.inf)
            worker = Worker(study, study_storage, objective, trial_count, deadline)
            _run_concurrent_workers(worker, location)
            worker.run_trials()

        table = rank_trials(study)
        save_plots(study, output_directory)
        best_config = build_trial_config(config, study, int(table["trial"][0]))
    if "://" not in location:
        input_files.append(Path(location).expanduser().absolute())
    return SearchResult(study, table, best_config, output_directory, input_files, _base_config=config)
