"""The settings and data digests that a study stores, so that all of its trials are comparable.

The record is the study's user attribute `wcnn`:

    {"format": 3, "settings": {DOTTED KEY: VALUE}, "data": {"recordings": DIGEST, "corpus": DIGEST}}

Format 1 stored only the `model` and `search` settings, with the dataset digest among them as "the data".
Formats 1 and 2 had one objective and one pruner, and nested each trial's metrics in one user attribute.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from wcnn.config import Config, SearchConfig
from wcnn.config.dotted_keys import is_in_section
from wcnn.data.recording import Recording
from wcnn.errors import WcnnError

log = logging.getLogger(__name__)

FORMAT = 3
STORED_SECTIONS = ("model.", "search.", "split.", "data.", "trainer.arguments.")
# These may change between runs. The data is identified by its digest, and not by its path.
EXCLUDED_KEYS = (
    "search.trials",
    "search.timeout",
    "search.parallel_trials",
    "data.path",
    "data.simulate",
    "data.events",
)
DIGEST_BLOCK_ROWS = 4096
ARGUMENT_INFIX = "arguments."  # in the key of each of a network's, a module's or the Trainer's arguments
# Format 1 had no such settings. These values split and train as it did, so its trials stay comparable.
IMPLIED_IN_FORMAT_1 = {
    "data.join": False,
    "model.preliminary.dead_share": 0.0,
    "model.secondary.dead_share": 0.0,
}


def hash_recordings(recordings: Sequence[Recording]) -> str:
    """Return the SHA-256 hex digest of the tags, values and labels of `recordings`, before any preprocessing.

    Studies store the result, so the algorithm must never change.
    """
    digest = hashlib.sha256()
    for recording in recordings:
        label_codes, label_names = pd.factorize(recording.labels)
        header = [list(recording.tags), len(recording), list(label_names)]
        digest.update(json.dumps(header).encode())
        digest.update(label_codes.astype("<i4").tobytes())
        for start in range(0, len(recording), DIGEST_BLOCK_ROWS):
            values = recording.values[start : start + DIGEST_BLOCK_ROWS].astype("<f4")
            values[np.isnan(values)] = np.nan  # NaN has many bit patterns.
            digest.update(values.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class DataDigests:
    """The digests that identify a study's data.

    Attributes:
        recordings: From `hash_recordings`. None in a study of format 1, and if the search was given a
            `Corpus`, which has only preprocessed rows.
        corpus: From `Corpus.digest`. It depends on the preprocessing, so it is compared only if either
            side has no `recordings` digest.
    """

    recordings: str | None
    corpus: str


@dataclass(frozen=True)
class StudyRecord:
    """The settings, under dotted keys, and the data that a study's trials ran on."""

    settings: dict[str, Any]
    data: DataDigests

    @classmethod
    def from_config(cls, config: Config, digests: DataDigests) -> Self:
        """Return the record of a new study. It omits the settings that the trials vary."""
        excluded_keys = {*EXCLUDED_KEYS, *config.search.space}
        settings = {key: value for key, value in config.flat().items() if key.startswith(STORED_SECTIONS)}
        return cls({key: value for key, value in settings.items() if key not in excluded_keys}, digests)

    @classmethod
    def from_stored(cls, attribute: Mapping[str, Any], study_name: str) -> Self:
        """Read the user attribute of a study of this format or an earlier one."""
        if attribute["format"] > FORMAT:
            raise WcnnError(f"The study {study_name} has format {attribute['format']}. Upgrade wcnn.")
        settings = dict(attribute["settings"])
        if attribute["format"] == 1:
            data = DataDigests(recordings=None, corpus=settings.pop("the data"))
            settings |= IMPLIED_IN_FORMAT_1
        else:
            data = DataDigests(**attribute["data"])
        if attribute["format"] < 3:
            search = SearchConfig(space=settings["search.space"]).model_dump(mode="json")
            settings["search.space"] = search["space"]  # Each range gets `step`.
            settings["search.objectives"] = ["fdr"]
            # A cascade reported its first stage, whose curves are equal if the space does not vary it.
            varies_only_secondary = all(key.startswith("model.secondary") for key in search["space"])
            has_equal_curves = settings["search.stage"] == "cascade" and varies_only_secondary
            is_unpruned = has_equal_curves or settings["search.sampler"] == "grid"
            settings["search.pruner"] = "none" if is_unpruned else "median"
        return cls(settings | _get_new_defaults(settings), data)

    def to_stored(self) -> dict[str, Any]:
        """Return the study's user attribute, in the current format."""
        return {"format": FORMAT, "settings": self.settings, "data": asdict(self.data)}

    def restore_settings(self, config: Config) -> Config:
        """Return `config` with the stored values. Raise `WcnnError` if a key in `config.chosen()` differs."""
        chosen = config.chosen()
        restored_keys = [key for key in self._find_differing_keys(config) if not _has_overlap(key, chosen)]
        restored = config.with_defaults({key: self.settings[key] for key in restored_keys})
        self.check_settings(restored)
        for key in restored_keys:
            log.info("Keeping the study's %s=%s instead of the default", key, json.dumps(self.settings[key]))
        return restored

    def check_settings(self, config: Config) -> None:
        """Raise a `WcnnError` if `config` differs from a stored setting."""
        differing_keys = self._find_differing_keys(config) or self._find_added_arguments(config)
        if differing_keys:
            raise _create_mismatch_error(config.name, differing_keys[0])

    def check_data(self, digests: DataDigests, study_name: str) -> None:
        """Raise a `WcnnError` if `digests` identify other data than the study's."""
        if self.data.recordings and digests.recordings:
            is_same_data = self.data.recordings == digests.recordings
        else:
            is_same_data = self.data.corpus == digests.corpus
        if not is_same_data:
            raise _create_mismatch_error(study_name, "the data")

    def fill_missing(self, current: "StudyRecord") -> "StudyRecord":
        """Return this record with missing values from `current`, which must have passed both checks."""
        data = current.data if current.data.recordings else self.data
        return StudyRecord(current.settings | self.settings, data)

    def _find_differing_keys(self, config: Config) -> list[str]:
        current = config.flat()

        def is_different(key: str) -> bool:
            if key in current:
                return current[key] != self.settings[key]
            # An absent key differs if it is a network's argument, or if its section is null on one side, as
            # a wavelet can be. Otherwise it is a setting that wcnn no longer has.
            return ARGUMENT_INFIX in key or _has_overlap(key, current)

        return list(filter(is_different, self.settings))

    def _find_added_arguments(self, config: Config) -> list[str]:
        known_keys = self.settings.keys() | config.search.space.keys()
        return [key for key in config.flat() if ARGUMENT_INFIX in key and key not in known_keys]


def _get_new_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of the `model` keys absent from `settings`. They keep the earlier behavior."""
    known_keys = [*settings, *settings["search.space"]]
    defaults = Config().flat()
    new_keys = [key for key in defaults if key.startswith("model.") and not _has_overlap(key, known_keys)]
    return {key: defaults[key] for key in new_keys}


def _has_overlap(key: str, others: Iterable[str]) -> bool:
    """Return whether the dotted `key` equals, contains or is contained in any of `others`."""
    return any(is_in_section(key, other) or is_in_section(other, key) for other in others)


def _create_mismatch_error(study_name: str, difference: str) -> WcnnError:
    return WcnnError(
        f"The stored study {study_name} differs in {difference}. Start another with --set "
        "name=NEW, or --storage."
    )
