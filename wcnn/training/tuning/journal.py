"""Study storage in a journal file, for the workers of one host."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, ReadWriteLock, Timeout
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from wcnn import filesystem
from wcnn.errors import WcnnError

RECORD_PREFIX = b'{"op_code"'


class _RepairingBackend(JournalFileBackend):
    """Optuna's backend, with recovery from a worker that was killed during an append.

    The base class appends to an incomplete last line, and then cannot read the file. Its lock files outlive
    a killed worker, and the default one is a symbolic link, which needs a privilege on Windows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # Optuna's lock file ends in `.lock`, and a killed worker of version 0.1 may have left one.
        self.lock = FileLock(f"{path}.mutex")
        with self._lock_for_writing():
            super().__init__(str(path), self.lock)  # type: ignore[arg-type]
            self._remove_merged_lines()

    @contextmanager
    def _lock_for_writing(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.lock:
                yield
        except OSError as error:
            raise WcnnError(f"Cannot write {self.path}: {error.strerror}. Specify another file.") from error

    def _remove_merged_lines(self) -> None:
        """Validate the file, and remove each incomplete line to which version 0.1 appended a record."""
        content = self.path.read_bytes()
        if not RECORD_PREFIX.startswith(content[: len(RECORD_PREFIX)]):
            raise WcnnError(f"{self.path} exists and is not a study's journal. Name a new file.")
        *lines, _ = content.split(b"\n")
        valid_lines = []
        for line_number, line in enumerate(lines, start=1):
            try:
                json.loads(line)
                valid_lines.append(line + b"\n")
            except ValueError:
                if RECORD_PREFIX not in line[1:]:
                    raise WcnnError(
                        f"Line {line_number} of {self.path} is damaged. Restore a copy, or delete that "
                        "line and all after it."
                    ) from None
        if len(valid_lines) < len(lines):
            filesystem.write_atomically(self.path, b"".join(valid_lines))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        """Truncate an incomplete last line, and append the records."""
        with self._lock_for_writing():
            with self.path.open("r+b") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - 1))
                if file.read() != b"\n":
                    file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            super().append_logs(logs)


class Journal(JournalStorage):
    """Optuna's journal storage, which calls `retry_callback` with each trial of a killed worker.

    Optuna has heartbeats only for databases. Here each worker holds a shared lock while it runs trials, so
    every running trial is stale when the exclusive lock can be acquired. The file `path` is created if it is
    absent. `WcnnError` is raised if it is unwritable, is not a journal, or is damaged before its last line.
    """

    def __init__(self, path: Path, retry_callback: Callable[[optuna.Study, FrozenTrial], None]) -> None:
        self.path = path.expanduser().absolute()
        self.retry_callback = retry_callback
        super().__init__(_RepairingBackend(self.path))

    def _create_worker_lock(self, study: optuna.Study) -> ReadWriteLock:
        study_id = self.get_study_id_from_name(study.study_name)
        return ReadWriteLock(f"{self.path}.{study_id}.workers", is_singleton=False)

    def register_worker(self, study: optuna.Study) -> AbstractContextManager[None]:
        """Return a context in which no worker treats the running trials of `study` as stale."""
        return self._create_worker_lock(study).read_lock()

    def retry_stale_trials(self, study: optuna.Study) -> None:
        """Fail and retry the running trials of `study`, unless it has a registered worker."""
        with suppress(Timeout), self._create_worker_lock(study).write_lock(blocking=False):
            for trial in study.get_trials(states=[TrialState.RUNNING]):
                self.retry_callback(study, study.tell(trial.number, state=TrialState.FAIL))
