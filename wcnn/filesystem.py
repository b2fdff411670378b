"""Path checks and atomic writes.

Output is written to a hidden staging path and then renamed, so an interruption leaves the old or new content.
"""

import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from wcnn.errors import WcnnError

METADATA_FILE_NAME = "model.json"
MODEL_FILE_TEMPLATES = {"tensors": "tensors-{}.safetensors", "graph": "cascade-{}.onnx"}  # {} is a checksum
_STAGING_PATTERN = f".{'[0-9a-f]' * 8}.partial"  # the glob pattern of a staging path's suffix


def make_staging_path(target: Path) -> Path:
    """Return a unique hidden path in the directory of `target`, for writing its content before the rename."""
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")


def sync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    is_windows = os.name == "nt"  # It syncs only writable handles, and opens no directory.
    if is_windows and path.is_dir():
        return
    try:
        descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a directory, and a write-only directory cannot be opened.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP, errno.EACCES)):
            raise


def commit_staging_path(staging_path: Path, target: Path) -> None:
    """Rename the synced `staging_path` to `target`, and sync the rename so that it survives a power cut."""
    if staging_path.is_dir() and target.is_dir():
        target.rmdir()  # Windows replaces no directory, not even an empty one.
    staging_path.replace(target)
    sync_path(target.parent)


def create_directory(directory: Path) -> None:
    """Create `directory` and any missing parents, and sync their entries."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_path(path.parent)


@contextmanager
def _lock_staging_path(staging_path: Path, blocking: bool) -> Iterator[None]:
    """Lock `staging_path` within the block, and delete it afterwards. The lock ends with its process."""
    lock_path = staging_path.with_name(f"{staging_path.name}.lock")
    lock = FileLock(lock_path)
    lock.acquire(blocking=blocking)
    try:
        yield
    finally:
        try:
            if staging_path.is_dir():
                shutil.rmtree(staging_path)
            else:
                staging_path.unlink(missing_ok=True)
        finally:
            lock.release()
        with suppress(OSError):
            lock_path.unlink()


def remove_stale_staging_paths(target: Path) -> None:
    """Delete the unlocked staging paths that killed writers left in the directory of `target`."""
    target = target.expanduser().resolve()
    staging_paths = {path.with_suffix("") for path in target.parent.glob(f".*{_STAGING_PATTERN}.lock")}
    staging_paths.update(target.parent.glob(f".{glob.escape(target.name)}{_STAGING_PATTERN}"))
    for staging_path in staging_paths:
        with suppress(OSError), _lock_staging_path(staging_path, blocking=False):
            pass  # Leaving the block deletes it. A held lock raises Timeout, which is an OSError.


@contextmanager
def stage_output(target: Path) -> Iterator[Path]:
    """Yield a staging path. On success, its content is synced and atomically renamed to `target`.

    A file replaces a file. A directory replaces only an empty directory.
    """
    target = target.expanduser().resolve()
    staging_path = make_staging_path(target)
    try:
        create_directory(target.parent)
        remove_stale_staging_paths(target)
        with _lock_staging_path(staging_path, blocking=True):
            yield staging_path
            for path in (*staging_path.rglob("*"), staging_path):
                sync_path(path)
            commit_staging_path(staging_path, target)
    except OSError as error:
        raise WcnnError(f"Cannot write {target}: {error.strerror}. Choose another path.") from error


def write_atomically(target: Path, content: bytes | str) -> None:
    """Replace the file `target` atomically, once `content` is on the disk."""
    with stage_output(target) as staging_path:
        staging_path.write_bytes(content.encode() if isinstance(content, str) else content)


def _get_file_identity(path: Path) -> object:
    """Return a value that is equal for all names of one file, whether or not the file exists."""
    path = path.expanduser()
    with suppress(OSError):
        status = path.stat()
        if status.st_ino:  # Some network drives have no inode numbers.
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def _is_model_file(path: Path) -> bool:
    path = Path(os.path.realpath(path.expanduser()))
    patterns = [METADATA_FILE_NAME, *(name.format("[0-9a-f]" * 16) for name in MODEL_FILE_TEMPLATES.values())]
    return any(map(path.match, patterns)) and path.with_name(METADATA_FILE_NAME).is_file()


def check_outputs(outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
    """Raise `WcnnError` if an output is an input, another output or a saved model's file. None is skipped."""
    roles = {_get_file_identity(Path(path)): "an input" for path in inputs if path}
    for path in (Path(output) for output in outputs if output):
        identity = _get_file_identity(path)
        role = "a part of a model" if _is_model_file(path) else roles.get(identity)
        if role:
            raise WcnnError(f"{path} is {role}, and would be replaced. Name another file for the output.")
        roles[identity] = "another output"


def is_absent_or_empty(path: Path) -> bool:
    """Return whether `path` does not exist or is an empty directory."""
    path = path.expanduser()
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def require_existing_path(path: Path) -> Path:
    """Return `path` with `~` expanded. Raise `WcnnError` if it does not exist."""
    if not path.expanduser().exists():
        raise WcnnError(f"{path} does not exist. Check the path.")
    return path.expanduser()


def resolve_data_path(path: str | None, simulate: str | None) -> Path | None:
    """Return the existing path of the user's data, or None if the data is to be simulated."""
    if path is None and simulate is None:
        raise WcnnError("There is no data. Pass a file or directory as --data, or use the r22 or te preset.")
    return None if path is None else require_existing_path(Path(path))


def require_model_directory(path: Path) -> Path:
    """Return `path` with `~` expanded. Raise `WcnnError` if it is not a model directory."""
    path = require_existing_path(path)
    if not (path / METADATA_FILE_NAME).is_file():
        raise WcnnError(
            f"{path} is not a model: it has no {METADATA_FILE_NAME}. Give a directory from `wcnn train`."
        )
    return path


def check_model_target(path: Path, overwrite: bool) -> None:
    """Raise `WcnnError` unless `path` is absent, an empty directory or, with `overwrite`, a saved model."""
    path = path.expanduser()
    if is_absent_or_empty(path):
        return
    if not ((path / METADATA_FILE_NAME).is_file() and any(path.glob("tensors-*.safetensors"))):
        raise WcnnError(f"{path} exists and is not a model. Name a new or empty directory.")
    if not overwrite:
        raise WcnnError(f"{path} contains another model. Name a new directory, or use the overwrite option.")
