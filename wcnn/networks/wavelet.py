"""A differentiable discrete wavelet transform along time, applied to each window."""

from typing import Any, Self

import ptwt
import torch
from ptwt.constants import WaveletTensorTuple
from torch import Tensor, nn

from wcnn.comparator.packets import check_wavelet
from wcnn.config import WaveletConfig
from wcnn.errors import WcnnError
from wcnn.networks.base import disable_autocast


class WaveletLayer(nn.Module):
    """y = M x, where M is the identity matrix passed through ptwt with symmetric padding.

    On a fixed window the transform is linear, so M is exact. Unlike a call to ptwt on the batch, a
    matrix product works in half precision, under `torch.compile` and in ONNX with a free batch size.
    The selected bands are stacked along time, coarsest first: as coefficients, or each reconstructed at the
    window's length. `sizes` has their row counts. Learnable filters rebuild M at each training step.

    Args:
        length: Rows in a window.
        settings: The wavelet, its level, and which bands to output in what form.
    """

    matrix: Tensor
    filters: Tensor

    def __init__(self, length: int, settings: WaveletConfig) -> None:
        super().__init__()
        self.length = length
        self.settings = settings
        filters = torch.tensor(check_wavelet(settings.name).filter_bank, dtype=torch.float32)
        if filters.shape[1] > length:
            raise WcnnError(f"Wavelet {settings.name} is longer than {length} rows. Choose a shorter one.")
        if settings.learnable:
            self.filters = nn.Parameter(filters)
        else:
            self.register_buffer("filters", filters, persistent=False)
        bands = self._compute_band_matrices()
        self.sizes = [len(band) for band in bands]
        self.register_buffer("matrix", torch.cat(bands).detach(), persistent=False)

    def _compute_band_matrices(self) -> list[Tensor]:
        """Return the block of M for each selected band, coarsest first."""
        with disable_autocast(self.filters.device):
            wavelet: Any = WaveletTensorTuple(*self.filters)
            identity = torch.eye(self.length, dtype=self.filters.dtype, device=self.filters.device)
            bands = list(ptwt.wavedec(identity, wavelet, mode="symmetric", level=self.settings.level))
            if not self.settings.coefficients:  # Reconstruct the signal from each band, with the others zero.
                masked_bands = [[band * (band is kept) for band in bands] for kept in bands]
                bands = [ptwt.waverec(masked, wavelet)[:, : self.length] for masked in masked_bands]
        selected = {"approximation": bands[:1], "details": bands[1:], "all": bands}[self.settings.bands]
        return [band.T for band in selected]

    def train(self, mode: bool = True) -> Self:
        if self.settings.learnable and not mode:
            self.matrix = torch.cat(self._compute_band_matrices()).detach()
        return super().train(mode)

    def forward(self, windows: Tensor) -> Tensor:
        if self.training and self.settings.learnable:
            return torch.cat(torch.compiler.disable(self._compute_band_matrices)()) @ windows
        return self.matrix @ windows
