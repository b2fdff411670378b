"""Baseline classifiers for te_benchmark.py. Each `fit_*` takes a DataModule and returns a predict function.

Windows are scaled by normal data and passed through asinh, which helps all of them.
"""

import time
from functools import wraps

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import wcnn
from wcnn.data.preprocessing.segments import split_into_segments
from wcnn.training import Fitter, PlantDataModule
from wcnn.training.sampling.window_dataset import WindowDataset

TEST_WINDOW_COUNT = 14_700  # 700 of each TE class
PLAIN_INPUT = {"model.whiten": False, "model.hard": []}
# The three networks train identically: on class-balanced single-class windows, with no augmentation.
NETWORK_TRAINING = {
    "model.preliminary.epochs": 6,
    "model.preliminary.steps": 250,
    "model.preliminary.batch_size": 64,
    "model.preliminary.learning_rate": 5e-3,
    "model.preliminary.weight_decay": 0.01,
    "model.preliminary.gradient_clip": 1,
    "model.preliminary.validation_windows": 2100,
    "model.preliminary.normal_weight": 1,
    "model.preliminary.onset_share": 0,
    "model.preliminary.blend": 0,
    "model.preliminary.dead_share": 0,
}


def extract_features(windows):
    """Return each tag's mean, std, std of differences and trend."""
    ramp = torch.linspace(-1, 1, windows.shape[1])
    return torch.cat([windows.mean(1), windows.std(1), windows.diff(dim=1).std(1), ramp @ windows], 1).numpy()


def _fit_on_features(estimator, train, max_count):
    indices = train.select_balanced(max_count, train.is_single_class)
    batches = np.array_split(indices, 1 + len(indices) // 500)
    estimator.fit(
        np.vstack([extract_features(train.get_batch(batch).asinh()) for batch in batches]),
        train.classes[indices],
    )
    return lambda windows: estimator.predict(extract_features(windows.asinh()))


def fit_gradient_boosting(data):
    trees = HistGradientBoostingClassifier(
        max_iter=60, max_features=0.3, l2_regularization=1, random_state=data.config.seed
    )
    return _fit_on_features(trees, data.windows("train"), 30_000)


def fit_network(data):
    """Train the config's `model.preliminary.network` as the only stage, with no calibration."""
    trained = Fitter().stage(data)
    return lambda windows: trained(windows).argmax(1).numpy()


def fit_minirocket(data):
    from aeon.transformations.collection.convolution_based import MiniRocket

    def to_series(windows):
        return windows.asinh().transpose(1, 2).contiguous().numpy()

    train = data.windows("train")
    indices = train.select_balanced(6300, train.is_single_class)
    rocket = MiniRocket(n_kernels=2000, random_state=data.config.seed)
    ridge = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 5, 6)))
    ridge.fit(rocket.fit_transform(to_series(train.get_batch(indices))), train.classes[indices])
    return lambda windows: ridge.predict(rocket.transform(to_series(windows)))


@torch.no_grad()
def compute_window_fdr(classify, windows, classes):
    """Return the window FDR metrics of `classify`, on evenly spaced single-class windows."""
    indices = windows.select_balanced(TEST_WINDOW_COUNT, windows.is_single_class)
    batches = np.array_split(indices, 1 + len(indices) // 500)
    predictions = np.concatenate([classify(windows.get_batch(batch)) for batch in batches])
    names = np.array(classes)
    metrics = wcnn.score(names[windows.classes[indices]], names[predictions])
    return {
        "mean_window_fdr": metrics["mean_window_fdr"],
        "normal_recall": metrics["normal_recall"],
        "classes": {name: {"window_fdr": row["window_fdr"]} for name, row in metrics["classes"].items()},
    }


def create_trial(fit, test_runs):
    """Wrap a `fit_*` function as a trial of `wcnn.compare`, which caches results under its name."""

    @wraps(fit)
    def run_trial(config, dataset):
        data = PlantDataModule(config, dataset)
        window = config.model.window
        segments = []
        for recording in test_runs:
            segments += split_into_segments(recording, dataset.tags, dataset.classes, window, 0)[0]
        test = WindowDataset(segments, window, data.front.scaled)
        data.windows("train")  # Exclude building the windows from the training time.
        start_time = time.perf_counter()
        classify = fit(data)
        seconds = time.perf_counter() - start_time
        return compute_window_fdr(classify, test, dataset.classes) | {"training_seconds": seconds}

    return run_trial


def _build_network_config(name):
    return {"model.preliminary.network": f"wcnn.networks.{name}"} | NETWORK_TRAINING


# Each baseline's fit function, and its changes to the preset.
BASELINES = {
    "Gradient boosting": (fit_gradient_boosting, {}),
    "GRU": (fit_network, _build_network_config("GRU")),
    "TCN": (fit_network, _build_network_config("TCN")),
    "Transformer": (fit_network, _build_network_config("Transformer")),
    "MiniRocket": (fit_minirocket, {}),
}
