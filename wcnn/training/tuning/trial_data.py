"""The data of trials that differ in `model.window` or `model.lags`, on one split and the same scored rows."""

from dataclasses import replace

import numpy as np

from wcnn.config import Config
from wcnn.data.dataset import Corpus
from wcnn.data.preprocessing.segments import Segment, find_observable_rows
from wcnn.data.splitting import find_learnable_rows
from wcnn.errors import WcnnError
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.tuning.search_space import list_windows


def apply_max_window(config: Config) -> Config:
    """Return `config` with the longest window of its space. A split with that gap suits every trial."""
    return config.with_defaults({"model.window": max(list_windows(config))})


def check_test_rows(config: Config, dataset: Corpus) -> None:
    """Raise `WcnnError` if the trials would see rows that are test data for a winner with a shorter window.

    A split by time omits the test part of a span that is too short for the window.
    """
    min_window = min(list_windows(config))
    if min_window == config.model.window:
        return
    winner_masks = find_learnable_rows(dataset.whole, config.split, min_window)
    for recording, search_mask, winner_mask in zip(dataset.whole, dataset.learnable, winner_masks):
        if (search_mask & ~winner_mask).any():
            raise WcnnError(
                f"{recording.name} is too short for a test split with model.window={config.model.window}, "
                f"so the search would see the test rows of model.window={min_window}. Lower the longest "
                "window in search.space, or set split.test_files."
            )


def create_trial_data(data: PlantDataModule, config: Config) -> PlantDataModule:
    """Return the DataModule of a trial's `config`, given `data` with the longest window.

    Its validation windows end on the same rows as those of `data`, and the same ones are scored.
    """
    max_window = data.config.model.window
    if (config.model.window, config.model.lags) == (max_window, data.config.model.lags):
        return data.for_stage("preliminary", config=config)
    segments = data.corpus.segments["validation"]
    offset = max_window - config.model.window
    trimmed = [Segment(segment.values[offset:], segment.classes[offset:]) for segment in segments]
    view = PlantDataModule(config)
    view.corpus = replace(data.corpus, segments=data.corpus.segments | {"validation": trimmed}, config=config)
    masks = [find_observable_rows(segment.classes, max_window)[max_window - 1 :] for segment in segments]
    view.windows("validation").is_scored = np.concatenate(masks)
    return view
