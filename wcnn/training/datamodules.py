"""The DataModule of a plant's recordings."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import lightning
import numpy as np

from wcnn.config import Config, StageConfig
from wcnn.config.presets import load_config
from wcnn.data.dataset import Corpus, load_corpus
from wcnn.data.dataset_rebuilding import rebuild_dataset_for_config
from wcnn.data.precision import is_constant
from wcnn.data.preprocessing.sensor_ranges import SensorRanges
from wcnn.data.quality.exclusion_report import ExclusionReport, review_recordings
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.data.quality.tag_types import COUNTER
from wcnn.data.readers.reader import Data
from wcnn.errors import WcnnError
from wcnn.monitoring.model import Model, require_model
from wcnn.networks.cascade import compute_stage_inputs, get_input_shape, get_stage_targets
from wcnn.networks.whitening_layer import Front
from wcnn.training.input_spec import InputSpec
from wcnn.training.sampling.batch_samplers import EvaluationBatches, TrainingBatches
from wcnn.training.sampling.labeled_windows import LabeledWindows
from wcnn.training.sampling.sensor_dropout import SensorDropout
from wcnn.training.sampling.window_dataset import WindowDataset
from wcnn.training.source_model import SourceModel, load_source_model
from wcnn.training.stage_outputs import find_hard_indices, get_output_names

Stage = Literal["preliminary", "secondary"]


class _Module(Protocol):
    stage: str

    def get_input_spec(self) -> InputSpec: ...


class PlantDataModule(lightning.LightningDataModule):
    """Provides (windows, targets) batches for one stage. `for_stage` returns a view for another stage.

    A window has a column for each tag (sensor channel), standardized by the training split's normal rows.
    Under `model.whiten` each tag's prediction residual is an additional column. `hard` has the class indices
    of the hard faults: those that are easily confused, and that the second stage classifies.

    Args:
        config: A preset name, a YAML file or a `Config`. By default, the class's `preset`.
        data: A file, a directory, a DataFrame, a list of those or a `Corpus`. By default, the config's data.
            It is read on first use.
        settings: Overrides for the config, under dotted keys. A `Corpus` is split and cleaned again if
            they affect those steps.

    Example:
        >>> data = PlantDataModule("plant", "history/")
        >>> module = PreliminaryModule.for_data(data)
        >>> lightning.Trainer(max_epochs=5).fit(module, datamodule=data)
    """

    preset = "plant"

    def __init__(
        self,
        config: str | Path | Config | None = None,
        data: Data | Corpus | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.config = load_config(config or self.preset, settings)
        self.source = load_source_model(self.config)  # `for_data` initializes a module from it.
        if self.source is not None:
            self.config = self.source.apply_settings(self.config)
        self._data = data
        self._is_hard_set = False
        self.stage: Stage = "preliminary"
        self.group_size: int | None = None  # See `StageModule.group_steps`.
        self._windows: dict[tuple[str, bool], WindowDataset] = {}
        self._sensor_dropouts: dict[str, SensorDropout] = {}

    @classmethod
    def from_module(cls, module: _Module, data: Data, settings: Mapping[str, Any] | None = None) -> Self:
        """Return a DataModule for `Trainer.test` or `predict`, with a module's tags, scaling and classes.

        Args:
            module: A `PreliminaryModule` or `SecondaryModule`, which may come from a checkpoint.
            data: A file, a directory, a DataFrame or a list of those. All of it is the test split.
            settings: Overrides for the module's `data.` settings, such as another `data.events`.

        Raises:
            WcnnError: If the data lacks one of the module's tags or has another sample period.
        """
        spec = module.get_input_spec()
        config = spec.config.updated(settings).with_defaults({"model.init_from": None})
        view = cls(config, data)
        view.corpus = spec.load_test_dataset(config, data)
        view.front = Front.from_whitening(spec.whitening)
        return view.for_stage("secondary" if module.stage == "secondary" else "preliminary", spec.hard)

    @classmethod
    def from_model(cls, model: Model, data: Data | Corpus, settings: Mapping[str, Any] | None = None) -> Self:
        """Return a DataModule with a model's tags, scaling and classes, followed by the data's new classes.

        `for_data` gives its modules the model's weights.

        Args:
            model: A trained model with networks.
            data: A file, a directory, a DataFrame, a list of those or a `Corpus`. The config splits it.
            settings: Overrides for the model's config, such as `model.freeze`.

        Raises:
            WcnnError: If the data lacks one of the model's tags or has another sample period.
        """
        source = SourceModel.from_model(require_model(model))
        config = model.config.updated({"model.init_from": None, "model.freeze": [], "model.rescale": False})
        view = cls(source.apply_settings(config).updated(settings), data)
        view.source = source
        view.corpus = source.spec.prepend_classes(view.corpus)
        return view.for_stage("preliminary", None if "model.hard" in (settings or {}) else source.spec.hard)

    def get_input_spec(self) -> InputSpec:
        """Return the tags, classes and scaling that define this view's windows and targets."""
        dataset = self.corpus
        whitening = self.front.whitening()
        return InputSpec(
            dataset.tags, dataset.classes, self.hard, dataset.period, dataset.format, whitening, self.config
        )

    def get_effective_config(self) -> Config:
        """Return the config with the `model.lags` in use, which is lower where normal rows are few."""
        return self.config.with_defaults({"model.lags": self.front.lags})

    @cached_property
    def corpus(self) -> Corpus:
        """The dataset, after reading, splitting and cleaning."""
        if isinstance(self._data, Corpus):
            return rebuild_dataset_for_config(self._data, self.config)
        return load_corpus(self.config, self._data)

    @cached_property
    def front(self) -> Front:
        """The scaling and whitening layer, fitted on the training split's normal rows without outliers.

        It masks counters and constant tags, whose future values would be out of distribution. With a source
        model it is the source's layer, unless `model.rescale` is set.
        """
        if self.source is not None:
            self.source.check_dataset(self.corpus)
            if not self.config.model.rescale:
                return Front.from_whitening(self.source.spec.whitening)
        history = NormalHistory.from_raw_runs(self.corpus.normal("train"))
        runs = [segment.values for segment in self.corpus.segments["train"]]
        low = np.min([run.min(axis=0) for run in runs], axis=0)
        high = np.max([run.max(axis=0) for run in runs], axis=0)
        is_ignored = is_constant(low, high) | (np.array(history.kinds) == COUNTER)
        return Front.fit(history.runs, self.config.model.lags, is_ignored)

    @cached_property
    def review(self) -> ExclusionReport:
        """The normal history outside the test split, with its stops and outliers excluded."""
        dataset, config = self.corpus, self.config
        return review_recordings(
            dataset.whole, dataset.tags, config.data, config.model.window, dataset.learnable
        )

    @cached_property
    def hard(self) -> list[int]:
        """The class indices of the faults that `model.hard` lists. Empty under `auto` and `kmeans`."""
        names = self.config.model.hard
        return [] if isinstance(names, str) else find_hard_indices(self.corpus.classes, names)

    @property
    def hard_is_open(self) -> bool:
        """Whether `model.hard` is `auto` or `kmeans`, and `set_hard` has not been called."""
        return isinstance(self.config.model.hard, str) and not self._is_hard_set

    def set_hard(self, hard: Iterable[int]) -> None:
        """Set the class indices of this view's hard faults."""
        self.hard = list(hard)
        self._is_hard_set = True

    def for_stage(
        self, stage: Stage, hard: Sequence[int] | None = None, config: Config | None = None
    ) -> Self:
        """Return a view for a stage: a shallow copy that shares the rows and has no Trainer attached.

        Args:
            stage: `preliminary` or `secondary`.
            hard: The class indices of the hard faults. By default, those that the config lists.
            config: Another config for the view. It must have the same data, split, window and lags.
        """
        self.front  # noqa: B018 (fitted before the copy, so that views share it)
        view = copy(self)
        view.stage = stage
        view.config = config or self.config
        view.trainer = None
        if hard is not None:
            view.set_hard(hard)
        elif config is not None:
            view.__dict__.pop("hard", None)  # cached from the old config
            view._is_hard_set = False
        return view

    @property
    def settings(self) -> StageConfig:
        """This stage's settings."""
        return getattr(self.config.model, self.stage)

    @property
    def shape(self) -> tuple[int, int]:
        """The (rows, columns) of a window at the network's input."""
        return get_input_shape(self.front, self.config.model)

    @property
    def outputs(self) -> list[int]:
        """Each class's output index in this stage, or -1 if the stage omits the class."""
        preliminary, secondary = get_stage_targets(len(self.corpus.classes), self.hard, self.config.model)
        return secondary if self.stage == "secondary" else preliminary

    @property
    def output_names(self) -> list[str]:
        """Each output's class name, or `hard faults` for the output that several classes share."""
        return get_output_names(self.corpus.classes, self.outputs)

    def windows(self, split: str) -> WindowDataset:
        """Return the windows of the `train`, `validation` or `test` split, which are cached for all views.

        They are on the Trainer's device if they fit in its memory.
        """
        model = self.config.model
        segments = self.corpus.segments[split]
        if not segments:
            raise WcnnError(f"There is no {split} data. Raise split.{split}, or add recordings.")
        key = (split, model.whiten)
        if key not in self._windows:
            preprocess = partial(compute_stage_inputs, self.front, model)
            self._windows[key] = WindowDataset(segments, model.window, preprocess)
        windows = self._windows[key]
        if self.trainer is not None:
            windows.move_to_gpu(self.trainer.strategy.root_device)
        return windows

    def get_dataset(self, split: str) -> LabeledWindows:
        """Return a map-style Dataset of this stage's windows in the `train`, `validation` or `test` split."""
        return LabeledWindows(
            self.windows(split), self.corpus.segments[split], self.outputs, self.corpus.classes
        )

    def dead_tags(self, split: str) -> SensorDropout | None:
        """Return the sensor dropout augmentation of the `train`, `validation` or `test` split.

        It is None without `model.whiten`, and if there are too few tags for a monitor to impute one.
        """
        if not self.config.model.whiten or len(self.corpus.tags) < SensorRanges.min_tags_to_impute:
            return None
        if split not in self._sensor_dropouts:
            windows, whitening = self.windows(split), self.front.whitening()
            self._sensor_dropouts[split] = SensorDropout(windows.rows, windows.boundaries, whitening)
        return self._sensor_dropouts[split]

    def release(self, split: str) -> None:
        """Free the cached windows of the `train`, `validation` or `test` split. They are rebuilt on use."""
        self._windows.pop((split, self.config.model.whiten), None)
        self._sensor_dropouts.pop(split, None)

    def _get_trainer_state(self) -> tuple[int, int, int]:
        """Return the current epoch, this process's rank and the world size."""
        if self.trainer is None:
            return 0, 0, 1
        return self.trainer.current_epoch, self.trainer.global_rank, self.trainer.world_size

    def _build_evaluation_batches(self, split: str, max_count: int | None = None) -> EvaluationBatches:
        _, rank, world_size = self._get_trainer_state()
        windows = self.windows(split)
        return EvaluationBatches(windows, self.outputs, self.settings, rank, world_size, max_count)

    def train_dataloader(self) -> TrainingBatches:
        """Return class-balanced batches, which are resampled in each epoch."""
        windows, seed = self.windows("train"), self.config.seed
        dropout = self.dead_tags("train") if self.settings.dead_share else None
        return TrainingBatches(
            windows, self.outputs, self.settings, seed, self._get_trainer_state, dropout, self.group_size
        )

    def val_dataloader(self) -> EvaluationBatches:
        """Return a fixed sample of the validation windows, without those that contain an onset."""
        return self._build_evaluation_batches("validation", self.settings.validation_windows)

    def test_dataloader(self) -> EvaluationBatches:
        """Return all test windows in recording order, without those that contain an onset."""
        return self._build_evaluation_batches("test")

    def predict_dataloader(self) -> EvaluationBatches:
        """Return the batches of `test_dataloader`, or of the validation split if there is no test split."""
        return self._build_evaluation_batches("test" if self.corpus.segments["test"] else "validation")
