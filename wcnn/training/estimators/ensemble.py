"""Fitting the ensemble classifiers that supplement the cascade, and converting them to NumPy arrays."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from wcnn.data.dataset import Corpus
from wcnn.data.preprocessing.segments import Segment
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.data.running_moments import Moments, iterate_blocks
from wcnn.monitoring.inference.ensemble import Ensemble, Forest
from wcnn.monitoring.inference.ewma_features import EwmaFeatures, EwmaRule
from wcnn.monitoring.inference.feature_pipeline import BLOCK_ROWS
from wcnn.monitoring.inference.whitening import Whitening
from wcnn.training.estimators.linear import fit_discriminant, fit_linear, select_columns

EWMA_SPANS = (5.0, 20.0, 100.0, 400.0)  # rows, of the exponentially weighted moving averages
VARIANCE_FLOORS = (0.05, 0.002, 0.05, 0.05)
RELATIONS_RIDGE = 1e-3
NOISE_BLOCK_ROWS = 50
MAX_NOISE_BLOCK_COUNT = 200  # in each run
EXAMPLE_COUNT = 6000
MAX_VALUE_COUNT = 10**7  # examples x tags, which bounds the memory
MAX_FEATURE_COUNT = 800
MAX_SHIFT = 1.0  # the largest fraction of a difference between two normal examples that augmentation adds
LOG_SCALE_STD = 0.3  # of the random factor that scales an example's deviation from normal
SENSOR_DROPOUT_RATE = 0.1
TREE_COUNT = 60
MIN_LEAF_SIZE = 15
MAX_DEPTH = 24
INVERSE_PENALTY = 0.002
DISCRIMINANT_TEMPERATURE = 10.0  # The classes are not Gaussian, so LDA is overconfident.


def _fit_feature_parameters(whitening: Whitening, normal: Sequence[np.ndarray]) -> EwmaRule:
    """Fit the regression of each tag on the others, and each tag's noise level, to normal runs."""
    standardized = ((block - whitening.mean) / whitening.scale for block in iterate_blocks(normal))
    correlation = Moments(standardized).covariance
    precision = np.linalg.inv(correlation + RELATIONS_RIDGE * np.eye(len(correlation)))
    relations = precision / precision.diagonal()
    variances = np.einsum("ij,ij->j", relations, correlation @ relations)
    relations /= np.sqrt(np.maximum(variances, 1e-6))

    # The median over blocks is robust to the few in which a set point changes.
    rms_differences = [
        np.sqrt(np.square(np.diff(run[start : start + NOISE_BLOCK_ROWS], axis=0)).mean(axis=0))
        for run in normal
        for start in range(0, len(run) - 1, max(NOISE_BLOCK_ROWS, len(run) // MAX_NOISE_BLOCK_COUNT))
    ]
    noise = np.maximum(np.median(rms_differences, axis=0) / whitening.scale, 1e-4)
    spans = np.array(EWMA_SPANS)
    return EwmaRule(relations, noise, spans, whitening.lags + 1, np.array(VARIANCE_FLOORS))


def _sample_rows(segments: Sequence[Segment], window: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return row indices for each segment, sampled with replacement: n for each fault and 2n for normal."""
    classes = np.concatenate([segment.classes for segment in segments])
    ends_window = np.concatenate([np.arange(len(segment)) >= window - 1 for segment in segments])
    present_classes = np.unique(classes[ends_window & (classes >= 0)])
    example_count = min(EXAMPLE_COUNT, MAX_VALUE_COUNT // segments[0].values.shape[1])
    samples = []
    for class_index in present_classes:
        is_normal = class_index == 0
        count = example_count * (2 if is_normal else 1) // (len(present_classes) + 1)
        samples.append(rng.choice(np.flatnonzero(ends_window & (classes == class_index)), count))
    rows = np.sort(np.concatenate(samples))
    starts = np.cumsum([0, *map(len, segments[:-1])])
    return [part - start for part, start in zip(np.split(rows, np.searchsorted(rows, starts[1:])), starts)]


def _compute_features(
    rule: EwmaRule, whitening: Whitening, values: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return the EWMA features that a monitor computes at the ascending indices `rows` of a segment."""
    tracker = EwmaFeatures(rule)
    padded = np.pad(values, ((whitening.lags, 0), (0, 0)), mode="edge")
    parts = []
    for start in range(0, rows[-1] + 1, BLOCK_ROWS):
        block = padded[start : start + BLOCK_ROWS + whitening.lags].astype(float)
        first, last = np.searchsorted(rows, [start, start + BLOCK_ROWS])
        parts.append(tracker.update(whitening.compute_features(block))[rows[first:last] - start])
    return np.concatenate(parts)


def _augment_examples(
    inputs: np.ndarray, targets: np.ndarray, column_tags: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the examples with a random fault size and load, and some with a failed sensor.

    `inputs` is examples x features, with zero mean in normal operation. `column_tags` has each feature's tag.
    """
    count = len(inputs)
    normal = inputs[targets == 0]
    differences = rng.choice(normal, count) - rng.choice(normal, count)
    scales = np.exp(LOG_SCALE_STD * rng.normal(size=(count, 1)))
    augmented = inputs * scales + differences * rng.uniform(0, MAX_SHIFT, (count, 1))
    has_failed_sensor = rng.random((count, 1)) < SENSOR_DROPOUT_RATE
    augmented[has_failed_sensor & (column_tags == rng.choice(column_tags, (count, 1)))] = 0
    return augmented


def to_forest(estimator: ExtraTreesClassifier, class_count: int) -> Forest:
    """Return trees that were fitted on class indices as a `Forest` with `class_count` outputs."""
    trees = [tree.tree_ for tree in estimator.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = []
    for tree, root in zip(trees, roots):
        pairs = np.column_stack([tree.children_left, tree.children_right])
        children.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
    class_weights = np.concatenate([tree.value[:, 0] for tree in trees])
    probabilities = np.zeros((len(class_weights), class_count), dtype=np.float32)
    probabilities[:, estimator.classes_] = class_weights / class_weights.sum(axis=1, keepdims=True)
    return Forest(
        roots=roots,
        columns=np.concatenate([np.maximum(tree.feature, 0) for tree in trees]),
        thresholds=np.concatenate([tree.threshold for tree in trees]),
        children=np.concatenate(children),
        probabilities=probabilities,
        depth=max(tree.max_depth for tree in trees),
    )


def fit_ensemble(dataset: Corpus, whitening: Whitening, window: int, seed: int) -> Ensemble:
    """Fit extra trees, a logistic regression and LDA to the EWMA features of the training split.

    A monitor classifies no row before its first `window` rows are complete, so those are not sampled.
    """
    rng = np.random.default_rng(seed)
    rule = _fit_feature_parameters(whitening, NormalHistory.from_raw_runs(dataset.normal("train")).runs)
    segments = dataset.segments["train"]
    samples = [(part, rows) for part, rows in zip(segments, _sample_rows(segments, window, rng)) if len(rows)]
    features = np.vstack([_compute_features(rule, whitening, part.values, rows) for part, rows in samples])
    targets = np.concatenate([part.classes[rows] for part, rows in samples])

    columns = select_columns(features, targets, MAX_FEATURE_COUNT)
    features = features[:, columns].astype(float)
    normal_mean = features[targets == 0].mean(axis=0)
    std = np.maximum(features.std(axis=0), 0.01)
    inputs = _augment_examples((features - normal_mean) / std, targets, columns % len(dataset.tags), rng)

    class_count = len(dataset.classes)
    trees = ExtraTreesClassifier(TREE_COUNT, min_samples_leaf=MIN_LEAF_SIZE, max_depth=MAX_DEPTH)
    trees.set_params(class_weight="balanced", random_state=seed).fit(inputs, targets)
    logistic = LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced", max_iter=100)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regression = fit_linear(logistic, inputs, targets, class_count)
    return Ensemble(
        rule=rule,
        columns=columns,
        mean=normal_mean,
        std=std,
        forest=to_forest(trees, class_count),
        regression=regression,
        discriminant=fit_discriminant(inputs, targets, class_count, DISCRIMINANT_TEMPERATURE),
    )
