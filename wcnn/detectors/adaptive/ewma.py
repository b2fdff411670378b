"""Exponentially weighted moving averages (EWMAs) of a batch of rows, as one matrix product."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from wcnn.serialization import stored


@cache
def _build_ewma_kernel(spans: tuple[float, ...], row_count: int) -> np.ndarray:
    """Return spans x rows x (1 + rows): each EWMA's weights on its state before the rows, and on the rows."""
    decay = 1 - 1 / np.array(spans)[:, None, None]
    indices = np.arange(row_count)[:, None]
    lags = indices - indices.T
    on_rows = np.where(lags >= 0, (1 - decay) * decay ** np.abs(lags), 0)
    return np.concatenate([decay ** (indices + 1), on_rows], axis=2)


@cache
def _build_shared_kernel(spans: tuple[float, ...], row_count: int) -> np.ndarray:
    """Return (spans * (1 + rows)) x (spans + rows): the weights on all states and on rows that they share."""
    kernel = _build_ewma_kernel(spans, row_count)
    kernel = np.concatenate([np.broadcast_to(np.eye(1, 1 + row_count), kernel[:, :1].shape), kernel], axis=1)
    on_states = kernel[..., :1] * np.eye(len(spans))[:, None]
    return np.concatenate([on_states, kernel[..., 1:]], axis=2).reshape(-1, len(spans) + row_count)


@dataclass(init=False)
class EwmaBank:
    """Several exponentially weighted moving averages of each tag, updated by one matrix product."""

    latest: np.ndarray = stored("latest-averages")

    def __init__(self, spans: np.ndarray, tag_count: int) -> None:
        self.spans = tuple(spans.tolist())
        self.latest = np.zeros((len(spans), 1, tag_count))

    def update(self, inputs: np.ndarray, is_defined: np.ndarray | None) -> np.ndarray:
        """Return the EWMAs of inputs, both spans x rows x tags. One whose input is not defined is frozen."""
        kernel = _build_ewma_kernel(self.spans, inputs.shape[1])
        averages = kernel @ np.concatenate([self.latest, inputs], axis=1)
        if is_defined is not None:
            averages = np.where(is_defined, averages, self.latest)
        self.latest = averages[:, -1:]
        return averages

    def update_shared(self, rows: np.ndarray, is_defined: np.ndarray | None) -> np.ndarray:
        """Return spans x (1 + rows) x tags: the EWMAs before and after the same rows x tags for all spans."""
        latest = self.latest
        averages = _build_shared_kernel(self.spans, len(rows)).dot(np.concatenate([latest[:, 0], rows]))
        averages = averages.reshape(len(latest), 1 + len(rows), -1)
        if is_defined is not None:
            averages = np.where(is_defined, averages, latest)
        self.latest = averages[:, -1:]
        return averages
