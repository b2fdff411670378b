"""An augmentation that replaces one tag of a window by the values that a monitor would impute for it."""

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

from wcnn.monitoring.inference.whitening import Whitening


def _compute_imputation_errors(rows: np.ndarray, whitening: Whitening, boundaries: np.ndarray) -> np.ndarray:
    """Return rows x tags: each tag's imputed minus its actual value, had only that sensor failed throughout.

    `Imputer` is linear in the other tags and in its own earlier estimates, so this is a recursive filter.
    """
    tag_count = len(whitening.mean)
    kernels = whitening.kernel.reshape(-1, tag_count, tag_count)[::-1]  # newest lag first
    solutions = kernels[0] / (np.square(kernels[0]).sum(axis=1, keepdims=True) + whitening.ridge)
    feedback = np.einsum("lte,te->lt", kernels, solutions)
    values, residuals = rows[:, :tag_count], rows[:, tag_count:]
    errors = (feedback[0] - 1).astype(np.float32) * values - residuals @ solutions.T.astype(np.float32)
    for tag, column in enumerate(values.T):
        denominator = np.r_[1, feedback[1:, tag]]
        filtered = [lfilter([1], denominator, segment) for segment in np.split(errors[:, tag], boundaries)]
        imputed = np.clip(column + np.nan_to_num(np.concatenate(filtered)), column.min(), column.max())
        errors[:, tag] = imputed - column
    return errors


class SensorDropout:
    """Replaces a tag in windows by its imputed values, and updates all whitened residuals to match.

    `rows` and `boundaries` are those of a `WindowDataset` of the features of `whitening`.
    """

    def __init__(self, rows: Tensor, boundaries: np.ndarray, whitening: Whitening) -> None:
        self.tag_count = len(whitening.mean)
        self.lags = whitening.lags
        self.errors = torch.from_numpy(_compute_imputation_errors(rows.cpu().numpy(), whitening, boundaries))
        kernels = whitening.kernel.reshape(-1, self.tag_count, self.tag_count).transpose(1, 0, 2)
        self.kernels = torch.tensor(kernels, dtype=torch.float32)  # tags x lags x residuals

    def drop_tags(self, windows: Tensor, starts: Tensor, tags: Tensor, weights: Tensor | None = None) -> None:
        """Replace tag `tags[i]` in `windows[i]` (rows x features), which begins at `starts[i]`, in place.

        For a weighted sum of several windows, `starts[i]` and `weights[i]` have an entry for each.
        """
        self.errors = self.errors.to(windows.device)
        self.kernels = self.kernels.to(windows.device)
        offsets = torch.arange(-self.lags, windows.shape[1], device=windows.device)
        row_indices = (starts.view(len(tags), -1, 1) + offsets).clamp_min(0)
        errors = self.errors[row_indices, tags[:, None, None]]
        errors = (errors if weights is None else errors * weights[..., None]).sum(1)
        tag_indices = tags[:, None, None].expand(-1, windows.shape[1], 1)
        windows.scatter_add_(2, tag_indices, errors[:, self.lags :, None])
        windows[:, :, self.tag_count :].add_(errors.unfold(1, self.lags + 1, 1) @ self.kernels[tags])
