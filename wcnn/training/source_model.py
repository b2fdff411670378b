"""The model that a training starts from (`model.init_from`), and the settings that it implies."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from wcnn.config import STAGES, Config
from wcnn.config.dotted_keys import is_in_section
from wcnn.config.model import LAYER_SETTINGS
from wcnn.data.dataset import Corpus
from wcnn.data.preprocessing.resampling import is_same_period
from wcnn.data.recording import find_tags, format_names
from wcnn.errors import WcnnError
from wcnn.loading import load
from wcnn.monitoring.model import Model
from wcnn.training.input_spec import InputSpec

# The settings that determine the shapes and the meaning of the weights.
_ARCHITECTURE_KEYS = (
    *(f"model.{name}" for name in ("window", "whiten", "lags", "routing")),
    *(f"model.{stage}.{name}" for stage in STAGES for name in ("network", "arguments", *LAYER_SETTINGS)),
)


@dataclass(frozen=True)
class SourceModel:
    """The part of a trained model that is transferred.

    Attributes:
        spec: Its tags, classes, scaling and config.
        tensors: The cascade's state dict.
    """

    spec: InputSpec
    tensors: dict[str, np.ndarray]

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the source of `model`. Raise `WcnnError` if it has no network with trainable weights."""
        if model.classifier is None or model.config.model.preliminary.layers == "SVM":
            raise WcnnError(f"The model {model.config.name} has no neural network to start a training from.")
        hard = [model.classes.index(name) for name in model.hard]
        spec = InputSpec(
            model.tags, model.classes, hard, model.period, model.format, model.whitening, model.config
        )
        return cls(spec, dict(model.classifier.tensors))

    def compute_digest(self) -> str:
        """Return a hash of the tensors, which include the scaling, and of the tag and class names."""
        digest = hashlib.sha256(repr((self.spec.tags, self.spec.classes)).encode())
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].tobytes())
        return digest.hexdigest()

    def apply_settings(self, config: Config) -> Config:
        """Return `config` with the source's tags, and its architecture where the user set no other."""
        chosen = config.chosen()
        architecture = {
            key: value
            for key, value in self.spec.config.flat().items()
            if is_in_section(key, *_ARCHITECTURE_KEYS)
            and not any(is_in_section(key, other) or is_in_section(other, key) for other in chosen)
        }
        # The networks need a column for each tag, also for one that is constant in the new data.
        return config.with_defaults(architecture).updated(
            {"data.tags": self.spec.tags, "data.constant": "keep"}
        )

    def check_dataset(self, dataset: Corpus) -> None:
        """Raise `WcnnError` unless `dataset` has the source's tags and sample period."""
        tags, period = self.spec.tags, self.spec.period
        if missing := [tag for tag, index in zip(tags, find_tags(tags, dataset.tags)) if index < 0]:
            raise WcnnError(
                f"The source model needs {format_names(missing)}, and the data has too few values."
            )
        if period and dataset.period and not is_same_period(dataset.period, period):
            raise WcnnError(
                f"The data has a sample period of {dataset.period:g} s and the source model one of "
                f"{period:g} s. Export it at that period, or set data.resample."
            )


def load_source_model(config: Config) -> SourceModel | None:
    """Return the model that `model.init_from` names, if any."""
    path = config.model.init_from
    if path is None or not config.model.cnn:
        return None
    try:
        return SourceModel.from_model(load(path))
    except WcnnError as error:
        raise WcnnError(
            f"model.init_from={path} is unusable. {error} Correct it, or set it to null."
        ) from error


def apply_source_settings(config: Config) -> Config:
    """Return `config` with the settings that `model.init_from` implies. Call it before reading the data."""
    source = load_source_model(config)
    return source.apply_settings(config) if source else config


def list_fixed_keys(config: Config) -> list[str]:
    """Return the keys of `search.space` that select the source model, or that its weights depend on."""
    sections = ("model.init_from", "model.rescale", *(_ARCHITECTURE_KEYS if config.model.init_from else ()))
    return [
        key for key in config.search.space if is_in_section(key, *sections) and not key.endswith(".dropout")
    ]


def compute_source_digest(config: Config) -> str:
    """Return the digest of the model `model.init_from`, or an empty string without one."""
    source = load_source_model(config)
    return source.compute_digest() if source else ""
