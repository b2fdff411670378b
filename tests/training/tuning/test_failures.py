"""A study survives signals, killed workers, device errors and database outages."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import optuna
import pytest
import sqlalchemy
import torch
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

import wcnn
from wcnn.networks import PooledCNN
from wcnn.training import Fitter, PreliminaryModule
from wcnn.training.tuning import database, worker
from wcnn.training.tuning.study import MAX_RETRY_COUNT, open_storage

FIXTURES = Path(__file__).parents[2] / "fixtures"
STUDY_NAME = "study-format-2"
# Starts a trial in the way that a worker does, and blocks in it.
BLOCKED_WORKER = """
import sys, optuna
from filelock import ReadWriteLock
from optuna.storages import JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

def objective(trial):
    trial.suggest_float("model.preliminary.dropout", 0, 0.5)
    print(flush=True)
    input()

name, location = sys.argv[1:]
if "://" in location:
    storage = RDBStorage(location, heartbeat_interval=1)
else:
    storage = JournalStorage(JournalFileBackend(location))
    lock = ReadWriteLock(location + ".0.workers")
    lock.acquire_read()
optuna.load_study(study_name=name, storage=storage).optimize(objective)
"""

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


class StoredStudy:
    """A copy of the format 2 fixture, which has two complete trials."""

    def __init__(self, storage_type):
        self.name = STUDY_NAME
        self.location = shutil.copy(FIXTURES / f"{STUDY_NAME}.journal", "study.journal")
        if storage_type != "journal":
            url = "sqlite:///study.db" if storage_type == "sqlite" else os.environ.get("WCNN_TEST_POSTGRES")
            if not url:
                pytest.skip("set WCNN_TEST_POSTGRES to the URL of a PostgreSQL database")
            self.name = f"s{uuid.uuid4().hex}"
            # The application name identifies this test's connections.
            query = {"application_name": self.name} if storage_type == "postgres" else {}
            url = database.parse_database_url(url).update_query_dict(query).render_as_string(False)
            optuna.copy_study(
                from_study_name=STUDY_NAME,
                from_storage=open_storage(self.location),
                to_storage=open_storage(url),
                to_study_name=self.name,
            )
            self.location = url

    def run_search(self, trial_count=3, settings=None):
        config = wcnn.load_config(FIXTURES / f"{STUDY_NAME}.yaml", {"name": self.name} | (settings or {}))
        data = FIXTURES / "model-format-1.csv"
        return wcnn.search(config, data, trials=trial_count, storage=self.location)

    def load_study(self):
        return optuna.load_study(study_name=self.name, storage=open_storage(self.location))

    def get_new_states(self):
        return [trial.state.name for trial in self.load_study().trials[2:]]

    def drop_connections(self):
        engine = sqlalchemy.create_engine(self.location, poolclass=sqlalchemy.NullPool)
        statement = sqlalchemy.text(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE application_name = :name AND pid <> pg_backend_pid()"
        )
        with engine.connect() as connection:
            assert connection.execute(statement, {"name": self.name}).all()


@pytest.fixture(autouse=True)
def _shorten_heartbeats(monkeypatch):
    monkeypatch.setattr(database, "HEARTBEAT_INTERVAL_SECONDS", 1)
    monkeypatch.setattr(database, "GRACE_PERIOD_SECONDS", 3)


@contextmanager
def call_before(owner, method_name, action):
    """Call `action` before the first call of a method."""
    method = getattr(owner, method_name)
    actions = [action]

    def call_wrapped_method(*args, **kwargs):
        if actions:
            actions.pop()()
        return method(*args, **kwargs)

    with mock.patch.object(owner, method_name, call_wrapped_method):
        yield
    assert not actions


@pytest.mark.parametrize("storage_type", ["journal", "sqlite"])
@pytest.mark.parametrize("method", [(PreliminaryModule, "on_train_epoch_end"), (Fitter, "stage")])
def test_sigterm_requeues_trial_and_exits_with_143(storage_type, method, recwarn):
    stored = StoredStudy(storage_type)
    handler = signal.getsignal(signal.SIGTERM)
    with (
        call_before(*method, lambda: signal.raise_signal(signal.SIGTERM)),
        pytest.raises(SystemExit) as exit_info,
    ):
        stored.run_search()
    assert exit_info.value.code == 143
    assert signal.getsignal(signal.SIGTERM) == handler
    assert stored.get_new_states() == ["WAITING"]

    resumed = stored.run_search().study.trials[2]
    assert stored.get_new_states() == ["COMPLETE"]
    uninterrupted = StoredStudy("journal").run_search().study.trials[2]
    assert resumed.params == uninterrupted.params
    assert resumed.intermediate_values == pytest.approx(uninterrupted.intermediate_values)
    assert not [warning for warning in recwarn if "already reported" in str(warning.message)]


def test_sigterm_just_before_pruning_stops_worker():
    def signal_and_prune(*_):
        signal.raise_signal(signal.SIGTERM)
        raise optuna.TrialPruned

    stored = StoredStudy("journal")
    with (
        mock.patch.object(PreliminaryModule, "on_train_epoch_start", signal_and_prune),
        pytest.raises(SystemExit),
    ):
        stored.run_search()
    assert stored.get_new_states() == ["WAITING"]


def test_ctrl_c_requeues_trial():
    stored = StoredStudy("journal")
    with mock.patch.object(Fitter, "stage", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        stored.run_search()
    assert stored.get_new_states() == ["WAITING"]


@pytest.mark.parametrize("trial_count", [3, 9])
def test_sigterm_in_finalizer_after_trial_stops_worker(trial_count):
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    stored = StoredStudy("journal")
    with call_before(worker.Worker, "_handle_trial_end", Finalizer), pytest.raises(SystemExit) as exit_info:
        stored.run_search(trial_count)
    assert exit_info.value.code == 143
    assert stored.get_new_states() == ["COMPLETE"]


def test_missing_gpu_or_device_error_consumes_no_trial(monkeypatch):
    stored = StoredStudy("journal")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(wcnn.WcnnError, match="No CUDA GPU"):
        stored.run_search(settings={"trainer.accelerator": "gpu"})
    device_error = RuntimeError("CUDA error: unspecified launch failure")
    with mock.patch.object(PooledCNN, "features", side_effect=device_error):  # noqa: SIM117
        with pytest.raises(wcnn.WcnnError, match="not counted: CUDA error"):
            stored.run_search()
    assert stored.run_search().table["state"].tolist() == ["complete"] * 3


@pytest.mark.parametrize("storage_type", ["journal", "postgres"])
def test_only_trials_of_killed_workers_are_retried(storage_type):
    """The other worker stores no host name or process id, which containers can share."""
    stored = StoredStudy(storage_type)
    command = [sys.executable, "-W", "ignore", "-c", BLOCKED_WORKER, stored.name, stored.location]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other_worker:
        other_worker.stdout.readline()
        stored.run_search(4)
        assert stored.get_new_states() == ["RUNNING", "COMPLETE"]
        other_worker.kill()
    time.sleep(1)  # The heartbeat then expires well within the next worker's wait.
    result = stored.run_search(4)
    assert sorted(result.table["trial"]) == [0, 1, 3, 4]
    _, _, killed, _, retried = result.study.trials
    assert killed.params.items() <= retried.params.items()


def test_trial_beyond_max_retry_count_fails_and_counts():
    stored = StoredStudy("journal")
    for _ in range(MAX_RETRY_COUNT + 1):
        study = stored.load_study()
        open_storage(stored.location).retry_stale_trials(study)
        study.ask()
    assert stored.run_search().table["state"].tolist() == ["complete", "complete", "fail"]


@pytest.mark.parametrize("storage_type", ["journal", "sqlite"])
def test_trial_left_running_by_version_0_2_is_replaced(storage_type):
    stored = StoredStudy(storage_type)
    stored.load_study().add_trial(
        optuna.create_trial(state=TrialState.RUNNING, user_attrs={"worker": ["host", 1]})
    )
    assert stored.run_search().table["state"].tolist() == ["complete"] * 3


def test_worker_continues_after_trial_is_failed_as_stale():
    stored = StoredStudy("sqlite")
    with call_before(Fitter, "stage", lambda: stored.load_study().tell(2, state=TrialState.FAIL)):
        assert sorted(stored.run_search().table["trial"]) == [0, 1, 3]


def test_last_trial_runs_once_when_two_workers_race():
    stored = StoredStudy("journal")
    with call_before(
        optuna.Study, "optimize", lambda: stored.load_study().add_trial(stored.load_study().trials[0])
    ):
        assert len(stored.run_search().table) == 3


def test_full_disk_error_names_journal(monkeypatch):
    stored = StoredStudy("journal")
    full_disk = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with (
        call_before(
            Fitter, "stage", lambda: monkeypatch.setattr(JournalFileBackend, "append_logs", full_disk)
        ),
        pytest.raises(wcnn.WcnnError, match=r"study\.journal: No space left"),
    ):
        stored.run_search()


def test_dropped_idle_connection_loses_no_trial():
    stored = StoredStudy("postgres")
    with call_before(Fitter, "stage", stored.drop_connections):
        stored.run_search()
    assert stored.get_new_states() == ["COMPLETE"]


@pytest.mark.parametrize(
    "statement_prefix", ["INSERT INTO trials", "INSERT INTO trial_intermediate", "INSERT INTO trial_values"]
)
def test_search_continues_after_disconnect_during_statement(statement_prefix):
    stored = StoredStudy("postgres")
    actions = [stored.drop_connections]

    def drop_once(connection, cursor, statement, *_):
        if actions and statement.startswith(statement_prefix):
            actions.pop()()

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", drop_once)
    try:
        assert stored.run_search().table["state"].tolist() == ["complete"] * 3
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", drop_once)
    assert not actions


def test_database_outage_raises_and_study_resumes(monkeypatch):
    stored = StoredStudy("postgres")
    import psycopg

    def start_outage():
        stored.drop_connections()
        patch.setattr(psycopg, "connect", mock.Mock(side_effect=psycopg.OperationalError("server is down")))

    with monkeypatch.context() as patch, call_before(Fitter, "stage", start_outage):  # noqa: SIM117
        with pytest.raises(wcnn.WcnnError, match=r"server is down.*resumes"):
            stored.run_search()
    assert stored.run_search().table["state"].tolist() == ["complete"] * 3
