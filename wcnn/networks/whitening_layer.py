"""The fixed first layer: standardized tags (sensor channels), and whitened autoregression residuals."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from wcnn.monitoring.inference.whitening import MAX_Z_SCORE, Whitening

_BUFFER_NAMES = ("mean", "scale", "kernel", "bias")


class Front(nn.Module):
    """`Whitening` as a differentiable layer, from rows x n raw values to (rows - lags) x 2n features.

    It computes in float64, which autocast does not cast.

    Args:
        tags: The number of columns, n.
        lags: The number of previous rows that each prediction uses.
    """

    mean: Tensor
    scale: Tensor
    kernel: Tensor
    bias: Tensor

    def __init__(self, tags: int, lags: int) -> None:
        super().__init__()
        self.tags = tags
        self.lags = lags
        self.register_buffer("mean", torch.zeros(tags, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(tags, dtype=torch.float64))
        self.register_buffer("kernel", torch.zeros((lags + 1) * tags, tags, dtype=torch.float64))
        self.register_buffer("bias", torch.zeros(tags, dtype=torch.float64))

    @classmethod
    def fit(cls, normal: Sequence[np.ndarray], lags: int, ignored: np.ndarray | None = None) -> "Front":
        """Fit to runs of normal operation. See `Whitening.fit`."""
        return cls.from_whitening(Whitening.fit(normal, lags, ignored))

    @classmethod
    def from_whitening(cls, whitening: Whitening) -> "Front":
        """Return a layer with the parameters of the NumPy implementation `whitening`."""
        front = cls(len(whitening.mean), whitening.lags)
        front.load_state_dict({name: torch.tensor(getattr(whitening, name)) for name in _BUFFER_NAMES})
        return front

    def whitening(self) -> Whitening:
        """Return the NumPy implementation of this layer, which the monitor runs."""
        mean, scale, kernel, bias = (self.get_buffer(name).cpu().numpy().copy() for name in _BUFFER_NAMES)
        return Whitening(mean, scale, kernel, bias)

    def _standardize(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) / self.scale).clip(-MAX_Z_SCORE, MAX_Z_SCORE)

    def scaled(self, rows: Tensor) -> Tensor:
        """Return the standardized values without the residuals, in float32."""
        return self._standardize(rows).float()

    def forward(self, rows: Tensor) -> Tensor:
        """Return standardized values and whitened residuals in float32. Leading dimensions are kept."""
        standardized = self._standardize(rows)
        row_count = standardized.shape[-2] - self.lags
        lagged = [standardized[..., lag : lag + row_count, :] for lag in range(self.lags + 1)]
        residuals = torch.cat(lagged, -1) @ self.kernel + self.bias
        return torch.cat([lagged[-1], residuals], -1).float()
