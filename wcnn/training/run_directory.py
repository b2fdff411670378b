"""A run's directory under `lightning_logs/`, and its lookup after an interruption."""

import hashlib
import itertools
import logging
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock, Timeout
from lightning.pytorch.utilities import rank_zero_only

from wcnn import filesystem
from wcnn.config import Config
from wcnn.errors import WcnnError
from wcnn.training.run_logger import RunLogger
from wcnn.training.source_model import compute_source_digest
from wcnn.training.tensorboard.hparams import get_hyperparameters

log = logging.getLogger(__name__)

_SECRET_NAME = re.compile(r"(?i)key$|token|secret|passw|credential|auth(orization)?$")
# A URL's user information, and the value of a query parameter such as `password`.
_URL_SECRET = re.compile(r"(?i)(?<=://)\S+(?=@)|(?:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=password=))[^&\s]+")


def _create_version_directory(parent: Path) -> str:
    """Create the first free `version_N` and return its name. Lightning's numbering races between runs."""
    for number in itertools.count():
        with suppress(FileExistsError):
            (parent / f"version_{number}").mkdir(parents=True)
            break
    return f"version_{number}"


def _lock_directory(directory: Path, log_root: Path) -> BaseFileLock:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / "lock")
        lock.acquire(timeout=0)
    except Timeout:
        raise WcnnError("The same training is already running. Wait for it, or change the seed.") from None
    except OSError as error:
        raise WcnnError(f"Cannot write logs to {log_root}: {error.strerror}. Set trainer.logs.") from error
    return lock


@cache
def _get_package_versions() -> dict[str, str]:
    # In reverse, so that the first distribution on `sys.path`, which is the imported one, takes precedence.
    return {package.name: package.version for package in reversed(list(metadata.distributions()))}


def redact_secrets(value: Any, name: str = "") -> Any:
    """Return `value` with `***` for the values under a secret's name, and for the passwords in URLs."""
    if value is not None and _SECRET_NAME.search(name):
        return "***"
    if isinstance(value, dict):
        return {key: redact_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_secrets(item) for item in value]
    return _URL_SECRET.sub("***", value) if isinstance(value, str) else value


def write_run_records(
    directory: Path, config: Config, data_digest: str, test_digest: str | None = None
) -> None:
    """Write `config.yaml`, and `metadata.yaml` with the data's digests and the packages' versions."""
    packages = _get_package_versions()
    run_metadata = {"data_digest": data_digest, "python": platform.python_version(), "packages": packages}
    if test_digest:
        run_metadata["test_data_digest"] = test_digest
    tree = config.model_dump(mode="json")
    tree["trainer"] = redact_secrets(tree["trainer"])
    config_text = yaml.safe_dump(tree, sort_keys=False)
    filesystem.write_atomically(directory / "config.yaml", config_text)
    filesystem.write_atomically(directory / "metadata.yaml", yaml.safe_dump(run_metadata))


def get_checkpoint_directory(config: Config, data_digest: str) -> Path:
    """Return the directory of a run's checkpoints, which is the same for every rerun and rank."""
    identity = config.model_dump_json(exclude={"search"}) + data_digest + compute_source_digest(config)
    key = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return Path(config.trainer.logs, config.name, f".unfinished-{key}")


@contextmanager
def open_run(config: Config, data_digest: str, test_digest: str | None = None) -> Iterator[RunLogger]:
    """Start a run, or resume the interrupted one with the same settings and data, and yield its logger.

    Only the process of global rank 0 calls it. The checkpoints are deleted when the block succeeds.
    """
    log_root = Path(config.trainer.logs)
    directory = get_checkpoint_directory(config, data_digest)
    # Lightning reads the rank from Slurm, and would silence all but one of srun's independent trainings.
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    lock = _lock_directory(directory, log_root)
    try:
        version_file = directory / "version"
        if version_file.exists() and any(directory.rglob("*.ckpt")):
            log.info("Resuming an interrupted run. To restart it, delete %s", directory)
        else:
            filesystem.write_atomically(version_file, _create_version_directory(directory.parent))
        logger = RunLogger(log_root, config.name, version_file.read_text(), config)
        logger.hparams = get_hyperparameters(config)
        write_run_records(Path(logger.log_dir), config, data_digest, test_digest)
        try:
            yield logger
        except BaseException:
            logger.finalize("failed")
            raise
        logger.finalize("success")
    finally:
        lock.release()
    shutil.rmtree(directory)
