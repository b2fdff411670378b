"""Batch iterators: class-balanced and augmented for training, deterministic for evaluation."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wcnn.config import NORMAL_INDEX, StageConfig
from wcnn.training.sampling.sensor_dropout import SensorDropout
from wcnn.training.sampling.window_dataset import WindowDataset

Batch = tuple[Tensor, Tensor]

MAX_MEAN_ROW_COUNT = 50_000  # enough to estimate a class's mean
GPU_BATCH_FACTOR = 8  # Without gradients, this many times the windows fit in the same memory.
ONSET_HALF_WEIGHT_ROWS = 15.0  # A window that ends this many rows after an onset is sampled half as often.
SHIFT_WINDOW_COUNT = 500  # normal windows whose means sample the variation of normal operation


def _compute_sampling_weights(
    windows: WindowDataset, outputs: Sequence[int], settings: StageConfig
) -> np.ndarray:
    """Return each window's sampling weight. Classes with the same output divide that output's weight."""
    weights = np.zeros(len(windows.classes))
    for class_index, output in enumerate(outputs):
        if output < 0:
            continue
        in_class = windows.classes == class_index
        after_onset = np.flatnonzero(in_class & windows.is_scored)
        at_onset = np.flatnonzero(in_class & ~windows.is_scored)
        onset_fraction = settings.onset_share if len(at_onset) else 0.0
        if not len(after_onset):
            onset_fraction = 1.0
        class_weight = (settings.normal_weight if class_index == NORMAL_INDEX else 1) / outputs.count(output)
        onset_weights = 1 / (windows.rows_since_onset[at_onset] + ONSET_HALF_WEIGHT_ROWS)
        weights[after_onset] = class_weight * (1 - onset_fraction) / max(len(after_onset), 1)
        weights[at_onset] = class_weight * onset_fraction * onset_weights / onset_weights.sum()
    return weights


class BatchPlan(NamedTuple):
    """The random choices of a batch or, with a leading axis of steps, of several.

    A window is a weighted sum of source windows (itself and, with blending, a partner) and of mean rows.
    """

    starts: Tensor  # batch x sources: the first row of each source window
    weights: Tensor  # batch x sources
    mean_indices: Tensor  # batch x terms, into `TrainingBatches.means`
    mean_weights: Tensor  # batch x terms
    dropped_tags: Tensor  # the tag to impute in each of the first few windows
    targets: Tensor


class StepGroup:
    """The plan of several steps, and the function that loads one. Lightning passes it on unchanged."""

    def __init__(self, plan: BatchPlan, load_batch: Callable[[BatchPlan], Batch]) -> None:
        self.plan = plan
        self.load_batch = load_batch


def _sum_rows(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Return the sums of `table[indices] * weights` over the last axis of `indices`, in one pass."""
    bag_weights = weights.expand_as(indices).flatten(0, -2)
    sums = functional.embedding_bag(indices.flatten(0, -2), table, mode="sum", per_sample_weights=bag_weights)
    return sums.unflatten(0, indices.shape[:-1])


@dataclass(eq=False)
class TrainingBatches:
    """An epoch of `settings.steps` class-balanced batches, sampled from the seed and the epoch number.

    A fraction of each class's windows contain its onset, the earliest most often, so that the network learns
    to classify a fault from its first samples. Under DDP each process takes a part of every batch.

    There are three augmentations. Blending rotates two windows of one class about the class mean: for a
    Gaussian process that gives a new window of the class, so a small network cannot memorize its runs.
    Shifting adds a fraction of the difference between two normal windows' means, so that the network does not
    associate a fault with the load at which it was recorded. Sensor dropout imputes one tag of some windows.

    Attributes:
        outputs: Each class's output index in the stage, or -1.
        get_trainer_state: Returns the current epoch, this process's rank and the world size.
        dropout: The sensor dropout of `windows`, or None to disable it.
        group_size: If set, each item is a `StepGroup` of up to this many steps.
        means: The mean row of each class and then, with `settings.shift`, of some normal windows.
    """

    windows: WindowDataset
    outputs: Sequence[int]
    settings: StageConfig
    seed: int
    get_trainer_state: Callable[[], tuple[int, int, int]]
    dropout: SensorDropout | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        windows, outputs, settings = self.windows, self.outputs, self.settings
        self.targets = windows.get_targets(outputs)
        self.cumulative_weights = _compute_sampling_weights(windows, outputs, settings).cumsum()
        self.blend_pools: dict[int, np.ndarray] = {}  # the single-class windows, by class
        self.means = windows.rows.new_zeros(len(outputs), windows.rows.shape[1])
        for class_index, output in enumerate(outputs if settings.blend else []):
            pool = np.flatnonzero((windows.classes == class_index) & windows.is_single_class)
            if output >= 0 and len(pool):
                self.blend_pools[class_index] = pool
                first_rows = windows.to_tensor(windows.starts[pool[:: 1 + len(pool) // MAX_MEAN_ROW_COUNT]])
                self.means[class_index] = windows.rows[first_rows].mean(0)
        if settings.shift:
            is_normal = windows.is_single_class & (windows.classes == NORMAL_INDEX)
            normal = windows.select_balanced(SHIFT_WINDOW_COUNT, is_normal)
            normal_windows = windows.slice_windows(windows.to_tensor(windows.starts[normal]))
            self.means = torch.cat([self.means, normal_windows.mean(1)])
        self._row_offsets = windows.to_tensor(np.arange(windows.length)[:, None])

    def __len__(self) -> int:
        return math.ceil(self.settings.steps / (self.group_size or 1))

    def _sample_windows(self, epoch: int, rank: int, world_size: int) -> np.ndarray:
        """Return steps x batch window indices. Every process samples the same ones and keeps its part."""
        rng = np.random.default_rng([self.seed, epoch])
        batch_size = max(2, self.settings.batch_size // world_size)
        draws = rng.random((self.settings.steps, batch_size, world_size)) * self.cumulative_weights[-1]
        indices = np.searchsorted(self.cumulative_weights, draws, side="right")[..., rank]
        if self.dropout is None:
            return indices
        # Dropout affects a batch's first windows and could hide an onset, so onset windows go last.
        order = np.argsort(~self.windows.is_scored[indices], axis=1, kind="stable")
        return np.take_along_axis(indices, order, axis=1)

    def _sample_blends(self, indices: np.ndarray, seed: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return each window's blend partner and rotation angle. An angle of 0 leaves it unchanged."""
        rng = np.random.default_rng(seed)
        is_blended = self.windows.is_single_class[indices] & (rng.random(indices.shape) < self.settings.blend)
        classes = self.windows.classes[indices]
        partners = indices.copy()
        for class_index, pool in self.blend_pools.items():
            in_class = classes == class_index
            partners[in_class] = rng.choice(pool, in_class.sum())
        angles = is_blended * rng.uniform(0, 2 * math.pi, indices.shape)
        return partners, angles.astype(np.float32)

    def _sample_dropped_tags(self, shape: tuple[int, ...], seed: list[int]) -> np.ndarray:
        """Return the index of the tag to drop in each of the first few windows of each batch."""
        step_count, batch_size = shape
        if self.dropout is None:
            return np.empty((step_count, 0), dtype=int)
        window_count = round(self.settings.dead_share * batch_size)
        return np.random.default_rng(seed).integers(self.dropout.tag_count, size=(step_count, window_count))

    def plan_epoch(self) -> BatchPlan:
        """Return all of the current epoch's random choices on the rows' device, so no step waits for one."""
        windows, settings = self.windows, self.settings
        epoch, rank, world_size = self.get_trainer_state()
        process_seed = [self.seed, epoch, rank + 1]  # Dropout appends 1 and shifting 2, for separate streams.
        indices = self._sample_windows(epoch, rank, world_size)
        partners, angles = self._sample_blends(indices, process_seed)
        cosines, sines = np.cos(angles), np.sin(angles)
        sources = [(windows.starts[indices], cosines), (windows.starts[partners], sines)]
        terms = [(windows.classes[indices], 1 - cosines - sines)]
        if settings.shift:
            rng = np.random.default_rng([*process_seed, 2])
            pairs = rng.integers(len(self.outputs), len(self.means), size=(*indices.shape, 2))
            fractions = rng.uniform(0, settings.shift, indices.shape).astype(np.float32)
            terms += [(pairs[..., 0], fractions), (pairs[..., 1], -fractions)]
        arrays = (
            *(np.stack(parts, axis=-1) for parts in zip(*sources[: 2 if settings.blend else 1])),
            *(np.stack(parts, axis=-1) for parts in zip(*terms)),
            self._sample_dropped_tags(indices.shape, [*process_seed, 1]),
            self.targets[indices],
        )
        plan = BatchPlan(*map(windows.to_tensor, arrays))
        return plan._replace(mean_indices=plan.mean_indices.long())

    def load_batch(self, plan: BatchPlan) -> Batch:
        """Return one step's batch. No shape depends on a value, so a CUDA graph can capture this."""
        batch = _sum_rows(self.windows.rows, plan.starts[:, None] + self._row_offsets, plan.weights[:, None])
        first = slice(len(plan.dropped_tags))
        if self.dropout is not None and first.stop:
            self.dropout.drop_tags(batch[first], plan.starts[first], plan.dropped_tags, plan.weights[first])
        if self.settings.blend or self.settings.shift:
            batch += _sum_rows(self.means, plan.mean_indices, plan.mean_weights)[:, None]
        return batch, plan.targets

    def iterate_batches(self) -> Iterator[Batch]:
        """Yield the current epoch's batches."""
        return (self.load_batch(BatchPlan(*parts)) for parts in zip(*self.plan_epoch()))

    def __iter__(self) -> Iterator[Batch | StepGroup]:
        if not self.group_size:
            yield from self.iterate_batches()
            return
        for parts in zip(*(tensor.split(self.group_size) for tensor in self.plan_epoch())):
            yield StepGroup(BatchPlan(*parts), self.load_batch)


class EvaluationBatches:
    """The windows of a stage's classes that have `is_scored`, partitioned among `world_size` processes.

    With `max_count`, about that many evenly spaced windows are selected, equally from each class.
    `outputs` and `settings` are as in `TrainingBatches`.
    """

    def __init__(
        self,
        windows: WindowDataset,
        outputs: Sequence[int],
        settings: StageConfig,
        rank: int,
        world_size: int,
        max_count: int | None = None,
    ) -> None:
        self.windows = windows
        self.targets = windows.get_targets(outputs)
        is_scored = windows.is_scored & (self.targets >= 0)
        indices = (
            np.flatnonzero(is_scored) if max_count is None else windows.select_balanced(max_count, is_scored)
        )
        # Every process must run the same number of batches.
        batch_size = max(settings.batch_size, 64) * (GPU_BATCH_FACTOR if windows.rows.is_cuda else 1)
        batch_count = max(1, math.ceil(len(indices) / world_size / batch_size))
        self.batches = np.array_split(indices[rank::world_size], batch_count) if len(indices) else []

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        for indices in self.batches:
            starts = self.windows.to_tensor(self.windows.starts[indices])
            yield self.windows.slice_windows(starts), self.windows.to_tensor(self.targets[indices])
