"""Study storage in a database, for the workers of several hosts."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import optuna
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback
from optuna.trial import TrialState
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError, ProgrammingError, SQLAlchemyError

from wcnn.errors import WcnnError

HEARTBEAT_INTERVAL_SECONDS = 10
GRACE_PERIOD_SECONDS = 60
# A connection string without `://`: a scheme and one slash, `user:password@` that follows neither a drive
# letter nor a path's first `/` or `./`, or libpq's `password=`.
_CONNECTION_STRING = re.compile(r"^\w[\w+.-]+:[/\\]|^(?![./~]|\w:[/\\]).*:.*@|\bpassword\s*=")
_MALFORMED_URL = (
    "--storage is neither a path nor a valid database URL. Write postgresql://user@host:port/database, and "
    "set the password in PGPASSWORD or percent-encode it in the URL (@ is %40)."
)


def parse_database_url(storage: str) -> URL | None:
    """Return the URL in `storage`, or None for a path. Errors omit it, as it may have a password."""
    if "://" not in storage and not _CONNECTION_STRING.search(storage):
        return None
    try:
        url = make_url(storage)
    except (ArgumentError, ValueError):
        raise WcnnError(_MALFORMED_URL) from None
    # SQLAlchemy ends a password at its first @, and would look up the rest as a host name.
    if url.password is not None and re.search(r":.*@.*@|\?\w+=.*@", storage.partition("://")[2]):
        raise WcnnError(_MALFORMED_URL)
    return url.set(drivername="postgresql+psycopg") if url.drivername == "postgresql" else url


class Database(RDBStorage):
    """Optuna's database storage, with heartbeats and reconnection. `retry_callback` gets each stale trial."""

    def __init__(self, url: str, retry_callback: RetryHeartbeatStaleTrialCallback) -> None:
        super().__init__(
            url,
            engine_kwargs={"pool_pre_ping": True},
            heartbeat_interval=HEARTBEAT_INTERVAL_SECONDS,
            grace_period=GRACE_PERIOD_SECONDS,
            heartbeat_stale_trial_callback=retry_callback,
        )

    def record_heartbeat(self, trial_id: int) -> None:
        """Record a heartbeat if the database is reachable. An error would end Optuna's heartbeat thread."""
        with suppress(StorageInternalError):
            super().record_heartbeat(trial_id)

    def retry_stale_trials(self, study: optuna.Study) -> None:
        """Fail and retry the trials of `study` whose heartbeat has expired."""
        optuna.storages.fail_stale_trials(study)
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            if "worker" in trial.user_attrs:  # Versions 0.1 and 0.2 stored this, and no heartbeat.
                with suppress(UpdateFinishedTrialError):
                    study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)


def open_database(url: URL, retry_callback: RetryHeartbeatStaleTrialCallback) -> Database:
    """Connect to the database at `url`, and create Optuna's tables if it has none."""
    url_text = url.render_as_string(hide_password=False)
    try:
        return Database(url_text, retry_callback)
    except (IntegrityError, ProgrammingError, AssertionError):  # Another worker was creating the tables.
        return Database(url_text, retry_callback)
    except ImportError:
        raise WcnnError("The database driver is missing. For PostgreSQL: pip install '.[postgres]'") from None


def _find_driver_error(error: BaseException | None) -> DBAPIError | None:
    while error is not None and not isinstance(error, DBAPIError):
        error = error.__cause__
    return error


def is_disconnect(error: BaseException) -> bool:
    """Return whether `error` was caused by an open database connection that was dropped."""
    driver_error = _find_driver_error(error)
    return driver_error is not None and driver_error.connection_invalidated


@contextmanager
def translate_database_errors() -> Iterator[None]:
    """Raise a `WcnnError` instead of any database error in the block."""
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        driver_error = _find_driver_error(error)
        cause = str(driver_error.orig).partition("\n")[0] if driver_error else type(error).__name__
        raise WcnnError(
            f"Cannot use the study's database: {cause}. Check --storage and the server. The same command "
            "resumes the study."
        ) from None
