"""Rebuilding of a loaded dataset for a config other than the one that it was loaded with."""

from collections.abc import Sequence
from dataclasses import replace

from wcnn.config import Config
from wcnn.data.dataset import Corpus, load_corpus
from wcnn.data.parsing.column_roles import select_tags
from wcnn.data.recording import Recording
from wcnn.errors import WcnnError

# These apply to recordings, which a dataset keeps. The other data settings apply to files, which it does not.
_RECORDING_DATA_KEYS = ("data.tags", "data.ignore", "data.constant", "data.hold", "data.stopped")
_REBUILD_PREFIXES = (*_RECORDING_DATA_KEYS, "split.", "model.window", "model.cnn")
_SOURCE_KEYS = ("data.path", "data.simulate")


def build_dataset_from_recordings(
    config: Config, recordings: Sequence[Recording], folds: bool = False
) -> Corpus:
    """Return `load_corpus` of `recordings` to which `data.events` and `data.exclude` are already applied."""
    dataset = load_corpus(config.updated({"data.events": None, "data.exclude": []}), recordings, folds=folds)
    return replace(dataset, config=config, folds=[replace(fold, config=config) for fold in dataset.folds])


def rebuild_dataset_for_config(dataset: Corpus, config: Config, folds: bool = False) -> Corpus:
    """Return `dataset`, or a copy that is split and cleaned again if `config` changes its settings.

    Only the window and the settings that the user set are compared with `dataset.config`. A changed setting
    that applies while files are parsed raises WcnnError. `folds` is as in `load_corpus`.
    """
    loaded_values = dataset.config.flat()
    values = config.flat()
    keys = sorted(config.chosen() | {"model.window"})
    changed = [key for key in keys if values[key] != loaded_values.get(key)]
    for key in changed:
        if key.startswith("data.") and not key.startswith(_RECORDING_DATA_KEYS + _SOURCE_KEYS):
            raise WcnnError(
                f"{key} says how data is read, and the corpus is already loaded. Pass the data itself, or "
                "the config that the corpus was loaded with."
            )
    if not any(key.startswith(_REBUILD_PREFIXES) for key in changed):
        return dataset
    recordings = []
    for recording in dataset.whole:
        tags = select_tags(recording.tags, config.data)
        recordings.append(replace(recording, tags=tags, values=recording.select(tags)))
    return build_dataset_from_recordings(config, recordings, folds)
