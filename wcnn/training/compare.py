"""`wcnn.compare`: several configs, each trained over several seeds and tested on the same rows."""

import hashlib
import inspect
import json
import logging
import re
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from wcnn import filesystem
from wcnn.config import Config, SplitConfig
from wcnn.config.dotted_keys import is_in_section
from wcnn.config.presets import load_config
from wcnn.data.dataset import Corpus, load_corpus
from wcnn.data.quality.shared_noise import find_shared_noise
from wcnn.data.readers.reader import Data, list_input_files, read
from wcnn.data.recording import Recording, format_names
from wcnn.data.splitting import count_episodes, is_default_model, split_holdout
from wcnn.errors import WcnnError
from wcnn.evaluation.comparison import MODEL_DIRECTORY_KEY, Comparison
from wcnn.evaluation.comparison_columns import SHARED_NOISE_KEY
from wcnn.evaluation.report import evaluate
from wcnn.training.custom_classes import find_custom_classes
from wcnn.training.scheduler import count_workers, run_training_jobs
from wcnn.training.source_model import apply_source_settings, compute_source_digest
from wcnn.training.train import Source, train
from wcnn.training.trainer.thread_pool import get_job_time
from wcnn.training.tuning.study_metadata import hash_recordings

log = logging.getLogger(__name__)

Trial = Callable[[Config, Corpus], Mapping[str, Any]]

# Settings that do not affect the metrics, and so are excluded from a result's cache key.
IGNORED_KEYS = ("name", "search", "trainer.logs", "trainer.logger", "trainer.figures", "trainer.progress")
# For recordings that are already labeled, and from which the test data has been removed.
PRESPLIT_SETTINGS = {"data.events": None, "split.test": 0}
NO_TEST_DATA_MESSAGE = "There is no test data. Raise split.test, set split.test_files, or give --test."


def _load_configs(
    configs: Source | Sequence[Source] | Mapping[str, Source], settings: Mapping[str, Any]
) -> dict[str, Config]:
    if isinstance(configs, Mapping):
        return {name: load_config(source, settings) for name, source in configs.items()}
    sources = [configs] if isinstance(configs, str | Path | Config) else configs
    configs_by_name: dict[str, Config] = {}
    for source in sources:
        config = load_config(source, settings)
        if config.name in configs_by_name:
            raise WcnnError(f"Two configs are named {config.name}. Give each its own `name`.")
        configs_by_name[config.name] = config
    return configs_by_name


def _apply_first_split(configs: dict[str, Config], has_data: bool, needs_test: bool) -> dict[str, Config]:
    """Return the configs with the first one's `split`. Without `has_data`, their sources must be equal."""
    first_name, first = next(iter(configs.items()))
    # The `detector` preset has no test split by default.
    if needs_test and not first.split.test and "split.test" not in first.chosen():
        first = first.with_defaults({"split.test": SplitConfig().test})
    first_split = {key: value for key, value in first.flat().items() if key.startswith("split.")}
    unified = configs | {first_name: first}
    for name, config in unified.items():
        source = config.data.path or config.data.simulate
        if not has_data and source != (first.data.path or first.data.simulate):
            raise WcnnError(f"{first_name} and {name} name different data. Specify it with --data.")
        if config.split != first.split:
            log.info("%s is trained on the split of %s.", name, first_name)
            unified[name] = config.updated(first_split)
    return unified


def _load_datasets(configs: dict[str, Config], data: Data | None, test: Data | None) -> dict[str, Corpus]:
    """Return each config's dataset, without the rows of `test`. Equivalent configs share one."""
    cache: dict[tuple[Any, ...], Corpus] = {}
    datasets = {}
    for name, config in configs.items():
        model_key = (config.model.window, config.model.cnn, is_default_model(config))
        key = (config.data.model_dump_json(), *model_key, config.monitor.detector)
        if key not in cache:
            cache[key] = load_corpus(config, data, folds=True, test=test)
        datasets[name] = cache[key]
    return datasets


def _hold_out_test_data(datasets: dict[str, Corpus]) -> tuple[list[Recording], list[Recording]]:
    """Return training and test recordings, for datasets that cross-validation would use in full.

    Out-of-fold rows calibrate a model's thresholds, so they cannot serve as its test data.
    """
    first = next(iter(datasets.values()))
    max_window = max(dataset.config.model.window for dataset in datasets.values())
    splits = split_holdout(first.whole, first.config.split, max_window, has_validation=False)
    if not splits["test"]:
        raise WcnnError(NO_TEST_DATA_MESSAGE)
    test_episodes = count_episodes(splits["test"], max_window)
    all_episodes = count_episodes(first.whole, max_window)
    untested = [name for name, count in all_episodes.items() if count and not test_episodes[name]]
    if untested:
        raise WcnnError(
            f"No window of {format_names(sorted(untested))} can be held out for a test. Add episodes, set "
            "split.test_files, or give --test."
        )
    return splits["train"] + splits["validation"], splits["test"]


def _check_same_test_rows(datasets: dict[str, Corpus]) -> None:
    """Raise `WcnnError` if a test split is empty, or differs in its recordings' names or lengths."""
    lengths = {
        name: [(recording.name, len(recording)) for recording in dataset.recordings["test"]]
        for name, dataset in datasets.items()
    }
    first_name = next(iter(lengths))
    for name in lengths:
        if not lengths[name]:
            raise WcnnError(NO_TEST_DATA_MESSAGE)
        if lengths[name] != lengths[first_name]:
            raise WcnnError(
                f"{first_name} and {name} would be tested on different rows. "
                "Set split.test_files, or give test data with --test."
            )


def _check_shared_noise(name: str, dataset: Corpus, test: Sequence[Recording]) -> dict[str, float]:
    """Warn if test rows share their noise with training rows, and return the metric for the tables."""
    shared = find_shared_noise([(dataset.recordings["train"] + dataset.recordings["validation"], test)])
    if shared is None:
        return {}
    log.warning("%s: %s", name, shared.format_message("test"))
    return {SHARED_NOISE_KEY: shared.percent}


def _compute_digest(recordings: Sequence[Recording]) -> str:
    """Return a digest of the recordings and their sample periods, on which delays and alarm rates depend."""
    return hash_recordings(recordings) + repr([recording.period for recording in recordings])


def _read_network_sources(config: Config) -> list[str]:
    """Return the source code of the custom classes' modules, so that an edit invalidates cached results."""
    sources = []
    for custom_class in find_custom_classes(config):
        try:
            sources.append(inspect.getsource(sys.modules[custom_class.__module__]))
        except (OSError, TypeError):  # A class in a notebook has no file, so it is never cached.
            sources.append(secrets.token_hex())
    return sources


def _get_result_path(config: Config, dependencies: Sequence[str]) -> Path:
    """Return the path of a run's cached metrics, named by a hash of everything that affects them."""
    settings = {key: value for key, value in config.flat().items() if not is_in_section(key, *IGNORED_KEYS)}
    identity = json.dumps([settings, *dependencies, metadata.version("wcnn")], sort_keys=True)
    key = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return Path(config.trainer.logs, "compare", f"{config.name}-seed{config.seed}-{key}.json")


def _format_run_name(row_name: str, seed: int) -> str:
    """Return the TensorBoard run name of a table row, without the characters that `Config.name` rejects."""
    words = re.findall(r"\w[\w.-]*", str(row_name))
    return "-".join([*words, f"seed{seed}"])


def _train_and_test(
    config: Config, dataset: Corpus, test: Data | None, model_directory: Path
) -> dict[str, Any]:
    """Train and test a model, save it in `model_directory`, and return its metrics."""
    start_time = get_job_time()
    model = train(config, dataset, test=test is None)  # `train` tests on the training device.
    metrics = model.summary["test"] if test is None else evaluate(model, test).measures
    seconds = get_job_time() - start_time
    model.save(model_directory, overwrite=True)
    log_directory = str(Path(config.trainer.logs, model.summary["logs"]))
    records = {"weights": model.weights, "hard": model.hard, "log_directory": log_directory}
    return metrics | records | {"training_seconds": seconds}


def compare(
    configs: Source | Sequence[Source] | Mapping[str, Source],
    data: Data | None = None,
    seeds: int = 3,
    settings: Mapping[str, Any] | None = None,
    *,
    test: Data | None = None,
    trial: Trial | None = None,
) -> Comparison:
    """Train each config over several seeds, and test every model on the same rows.

    Each finished run's metrics and model are cached in `compare/` under `trainer.logs`, so the same call
    resumes, and a call with more seeds or configs trains only the new runs.

    Args:
        configs: Preset names, YAML files or `Config`s, or a mapping from the table's row names to those.
            All use the `split` of the first.
        data: A file, a directory, a DataFrame or a list of those. By default, the configs' data.
        seeds: The number of consecutive seeds, starting at each config's `seed`. The split stays fixed.
        settings: Overrides for every config, under dotted keys.
        test: Data to test on instead of the test split. Its rows are dropped from `data`.
        trial: Replaces training and testing. It takes a config with its seed set and the `Corpus`, and
            returns JSON-serializable metrics. Its results are cached under its `__qualname__`.

    Returns:
        The metrics of every run, and tables of their mean and standard deviation.

    Example:
        >>> wcnn.compare(["r22", "my-gru.yaml"], seeds=5).save("table.tex")
    """
    if seeds < 1:
        raise WcnnError(f"seeds is {seeds}, but must be at least 1.")
    row_configs = _load_configs(configs, settings or {})
    if not row_configs:
        raise WcnnError("configs is empty. Give at least one config to compare.")
    row_configs = {name: apply_source_settings(config) for name, config in row_configs.items()}
    input_files = []
    for config in row_configs.values():
        for source in (config.data.path if data is None else data, test):
            input_files += list_input_files(source, config.data)
    needs_test = test is None and trial is None
    row_configs = _apply_first_split(row_configs, data is not None, needs_test)
    datasets = _load_datasets(row_configs, data, test)
    if needs_test:
        if any(dataset.folds and not dataset.recordings["test"] for dataset in datasets.values()):
            training_recordings, test = _hold_out_test_data(datasets)
            row_configs = {name: config.updated(PRESPLIT_SETTINGS) for name, config in row_configs.items()}
            datasets = _load_datasets(row_configs, training_recordings, None)
        else:
            _check_same_test_rows(datasets)
    test_recordings = [] if test is None else read(test, next(iter(row_configs.values())).data)
    test_digest = "" if test is None else _compute_digest(test_recordings)

    trial_name = "" if trial is None else getattr(trial, "__qualname__", repr(trial))

    def run_seed(name: str, config: Config, records: dict[str, Any], result_path: Path) -> None:
        log.info("%s, seed %d", name, config.seed)
        metrics: Mapping[str, Any]
        if trial is None:
            run_config = config.updated({"name": _format_run_name(name, config.seed)})
            metrics = _train_and_test(run_config, datasets[name], test, result_path.with_suffix(""))
        else:
            metrics = trial(config, datasets[name])
        filesystem.write_atomically(result_path, json.dumps({**metrics, **records, "seed": config.seed}))

    results: list[tuple[str, dict[str, Any], Path]] = []
    jobs: dict[Path, Callable[[], None]] = {}
    for name, config in row_configs.items():
        dataset = datasets[name]
        digests = [dataset.digest(), _compute_digest(dataset.recordings["test"]), test_digest]
        dependencies = [*digests, trial_name, *_read_network_sources(config)]
        records: dict[str, Any] = (
            {"test_data_digest": hash_recordings(test_recordings)} if test_recordings else {}
        )
        records |= _check_shared_noise(name, dataset, test_recordings or dataset.recordings["test"])
        if config.model.init_from:
            dependencies.append(compute_source_digest(config))
        for seed in range(config.seed, config.seed + seeds):
            seed_config = config.updated({"seed": seed})
            result_path = _get_result_path(seed_config, dependencies)
            results.append((name, records, result_path))
            if result_path.exists():
                log.info("%s, seed %d: finished earlier, in %s", name, seed, result_path)
            else:
                jobs.setdefault(result_path, partial(run_seed, name, seed_config, records, result_path))
    # A user's `trial` may change objects of this process, so it is never run in another.
    all_configs = list(row_configs.values())
    worker_count = count_workers(all_configs, len(jobs)) if trial is None and len(jobs) > 1 else 1
    run_training_jobs(list(jobs.values()), worker_count, all_configs[0])

    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in row_configs}
    for name, records, result_path in results:
        model_directory = result_path.with_suffix("")
        location = {MODEL_DIRECTORY_KEY: str(model_directory)} if model_directory.is_dir() else {}
        runs[name].append(json.loads(result_path.read_text()) | records | location)
    return Comparison(runs, input_files)
