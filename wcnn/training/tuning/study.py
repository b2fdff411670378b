"""Opening a study and its storage, and selecting the trials that count toward `search.trials`."""

import os
from pathlib import Path

import optuna
from optuna.storages import RetryHeartbeatStaleTrialCallback
from optuna.trial import FrozenTrial, TrialState

from wcnn.config import Config
from wcnn.training.tuning.database import Database, open_database, parse_database_url
from wcnn.training.tuning.journal import Journal
from wcnn.training.tuning.metrics import MAXIMIZED_OBJECTIVES, list_objective_labels
from wcnn.training.tuning.pruning import create_pruner
from wcnn.training.tuning.study_metadata import DataDigests, StudyRecord

RECORD_ATTRIBUTE = "wcnn"
MAX_RETRY_COUNT = 2  # A trial may kill its own worker, for example by exhausting the host's memory.


def open_storage(location: str) -> Database | Journal:
    """Open or create the storage at `location`: a database URL, or the path of a journal file."""
    retry_callback = RetryHeartbeatStaleTrialCallback(MAX_RETRY_COUNT)
    url = parse_database_url(location)
    return Journal(Path(location), retry_callback) if url is None else open_database(url, retry_callback)


def restore_config(config: Config, location: str) -> Config:
    """Return `config` with the stored settings of the study `config.name`, if `location` has that study.

    Call it before reading the data, which depends on those settings. See `StudyRecord.restore_settings`.
    """
    # Unlike os.path.exists, Path.exists can raise OSError.
    if parse_database_url(location) is None and not os.path.exists(Path(location).expanduser()):  # noqa: PTH110
        return config
    try:
        study = optuna.load_study(study_name=config.name, storage=open_storage(location))
        stored_record = study.user_attrs[RECORD_ATTRIBUTE]
    except KeyError:  # The study or its record does not exist yet.
        return config
    return StudyRecord.from_stored(stored_record, config.name).restore_settings(config)


def open_study(config: Config, digests: DataDigests, storage: Database | Journal) -> optuna.Study:
    """Open or create the study of a config from `restore_config`, and migrate its record to this format.

    It raises `WcnnError` if the study has other data or settings, since its trials would not be comparable.
    """
    objectives = config.search.objectives
    study = optuna.create_study(
        storage=storage,
        study_name=config.name,
        directions=["maximize" if name in MAXIMIZED_OBJECTIVES else "minimize" for name in objectives],
        pruner=create_pruner(config),
        load_if_exists=True,
    )
    current = StudyRecord.from_config(config, digests)
    if RECORD_ATTRIBUTE not in study.user_attrs:
        study.set_user_attr(RECORD_ATTRIBUTE, current.to_stored())

    stored_record = study.user_attrs[RECORD_ATTRIBUTE]
    record = StudyRecord.from_stored(stored_record, config.name)
    record.check_settings(config)
    record.check_data(digests, config.name)
    migrated = record.fill_missing(current).to_stored()
    if migrated != stored_record:
        study.set_user_attr(RECORD_ATTRIBUTE, migrated)
    if study.metric_names is None:
        study.set_metric_names(list_objective_labels(config.search))
    return study


def load_study(config: Config, storage: Database | Journal) -> optuna.Study:
    """Return the study that `open_study` has opened and checked, through another connection."""
    return optuna.load_study(study_name=config.name, storage=storage, pruner=create_pruner(config))


def get_counted_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Return all trials except the failures that their own settings did not cause.

    A failure is included if the trial stored an `error`, or was the last retry of a stale trial. Optuna's
    `MaxTrialsCallback` selects by state alone, so it would count a killed worker's trial and also its retry.
    """
    return [
        trial
        for trial in study.get_trials(deepcopy=False)
        if trial.state != TrialState.FAIL
        or "error" in trial.user_attrs
        or len(RetryHeartbeatStaleTrialCallback.retry_history(trial)) >= MAX_RETRY_COUNT
    ]
