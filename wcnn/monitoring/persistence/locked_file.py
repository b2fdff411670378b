"""The lock on a file that only one monitor at a time may write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout

from wcnn import filesystem
from wcnn.errors import WcnnError

_OWNERS: WeakValueDictionary[Path, "WriterLock"] = WeakValueDictionary()


class WriterLock:
    """Locks a file, which need not exist yet, against other processes. A killed process releases the lock.

    Within one process the newest instance can take ownership, as when a notebook cell is run again.

    Raises:
        WcnnError: Another process holds the lock, or the file cannot be written.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        if self.path.is_dir():
            raise WcnnError(f"{path} is a directory. Name a file.")
        owner = _OWNERS.get(self.path)
        self._lock: FileLock | None = owner._lock if owner else self._acquire_lock()

    def _acquire_lock(self) -> FileLock:
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), thread_local=False)
        with self._translate_errors():
            filesystem.create_directory(self.path.parent)
            lock.acquire(blocking=False)
            filesystem.remove_stale_staging_paths(self.path)
        return lock

    @property
    def is_open(self) -> bool:
        """Whether this instance has neither been closed nor lost ownership."""
        return self._lock is not None

    def take_ownership(self) -> None:
        """Become the owner within this process. The previous owner can no longer write."""
        owner = _OWNERS.get(self.path)
        if owner is not None and owner is not self:
            owner._lock = None
        _OWNERS[self.path] = self

    def check_owner(self) -> None:
        """Raise WcnnError unless `is_open`."""
        if not self.is_open:
            raise WcnnError(f"This monitor was closed, or a newer one has taken {self.path}. Use a new one.")

    def close(self) -> None:
        """Release the lock, unless another instance in this process owns it."""
        if self._lock is not None and _OWNERS.get(self.path, self) is self:
            self._lock.release()
            _OWNERS.pop(self.path, None)
        self._lock = None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise WcnnError(f"Another monitor is using {self.path}. Stop it, or name another file.") from None
        except OSError as error:
            raise WcnnError(f"Cannot write {self.path}: {error.strerror}. Choose another path.") from error
