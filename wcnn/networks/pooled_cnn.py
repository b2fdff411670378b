"""The default network: rectangular kernels, pooled over time instead of flattened."""

from typing import Any

import torch
from torch import Tensor, nn

from wcnn.config import StageConfig
from wcnn.errors import WcnnError
from wcnn.networks.base import Dropout, Network, ToWindows, build_dense_layers, disable_autocast, keep_windows
from wcnn.networks.wavelet import WaveletLayer

# Time constants of the exponentially weighted moving averages (EWMAs).
EWMA_SPANS = (float("inf"), 8.0, 1.5)  # in rows; the short spans respond at once to a large fault
_LEVEL_GAIN = 3  # applied to the EWMAs before the signed log
_ENERGY_FLOOR = 0.05  # bounds the log energy of a constant band


class _SignedLog(torch.autograd.Function):
    """sign(x) * log(1 + |x|). Its derivative, 1 / (1 + |x|), takes fewer passes than autograd's chain."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.abs().add_(1).log_().mul_(x.sign())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / ctx.saved_tensors[0].abs().add_(1)


def _apply_signed_log(x: Tensor) -> Tensor:
    """Return sign(x) * log(1 + |x|), which compresses faults of hundreds of standard deviations."""
    return _SignedLog.apply(x)


class PooledCNN(Network):
    """`Mix(c)` is a 1 x n kernel across all variables. Each `Conv(c)` is a k x 1 kernel with stride k.

    The dense layers' inputs are each mixed channel's EWMA over three spans, its log energy in each wavelet
    band, and the mean, maximum and newest value of each convolution. Kernels that do not overlap are
    implemented as matrix products, which is faster than a convolution at this size.

    Args:
        rows: Rows in a window.
        columns: Columns in a window.
        classes: The number of output classes.
        settings: The layer list, kernel, wavelet and dropout.
    """

    memories: Tensor  # spans x rows: the EWMAs' normalized weights, exp(-lag / span)
    band_means: Tensor  # bands x coefficients: averages each wavelet band
    centering: Tensor  # rows x rows: subtracts a window's mean

    def __init__(self, rows: int, columns: int, classes: int, settings: StageConfig) -> None:
        super().__init__()
        (_, channels), *layers = settings.parsed()
        self.stride = settings.kernel[0]
        if settings.kernel[1] != 1:
            raise WcnnError(f"kernel is {list(settings.kernel)}, but after Mix it must be [k, 1], as [3, 1].")
        self.mix = nn.Linear(columns, channels)
        self.wavelet = WaveletLayer(rows, settings.wavelet) if settings.wavelet else None
        band_sizes = self.wavelet.sizes if self.wavelet else [rows]
        lags = torch.arange(rows - 1, -1, -1)
        weights = torch.exp(-lags / torch.tensor(EWMA_SPANS)[:, None])
        band_means = torch.block_diag(*(torch.ones(size) / size for size in band_sizes))
        self.register_buffer("memories", weights / weights.sum(1, keepdim=True), persistent=False)
        self.register_buffer("band_means", band_means, persistent=False)
        self.register_buffer("centering", torch.eye(rows) - 1 / rows, persistent=False)

        feature_count = channels * (len(EWMA_SPANS) + len(band_sizes))
        self.convolutions = nn.ModuleList()
        self._patch_offsets: list[range] = []  # Each patch's first row. The oldest remainder is dropped.
        for width in [width for kind, width in layers if kind == "Conv"]:
            self._patch_offsets.append(range(rows % self.stride, rows, self.stride))
            rows //= self.stride
            if rows < 1:
                raise WcnnError(f"{settings.layers} shrinks the window to nothing. Use a shorter kernel.")
            self.convolutions.append(nn.Linear(self.stride * channels, width))
            channels = width
            feature_count += 3 * width  # the mean, maximum and newest value
        self.activation = nn.GELU()
        self.norm = nn.BatchNorm1d(feature_count)
        self.dropout = Dropout(settings.dropout)
        widths = [width for kind, width in layers if kind == "FC"]
        self.dense, feature_count = build_dense_layers(feature_count, widths, nn.GELU, settings.dropout)
        self.head = nn.Linear(feature_count, classes)

    def compute_bands(self, windows: Tensor) -> Tensor:
        """Return the wavelet bands of the centered windows. Both linear maps share one matrix product."""
        return (self.wavelet(self.centering) if self.wavelet else self.centering) @ windows

    def _pool_levels_and_energies(self, windows: Tensor) -> list[Tensor]:
        levels = self.memories @ windows
        bands = self.compute_bands(windows)
        log_energies = (self.band_means @ (bands * bands) + _ENERGY_FLOOR).log()
        return [_apply_signed_log(_LEVEL_GAIN * levels).flatten(1), log_energies.flatten(1)]

    def features(self, windows: Tensor, to_windows: ToWindows = keep_windows) -> Tensor:
        mixed = self.mix(windows)
        # Half precision would lose a small variance beside a large level, and overflow in the squares.
        with disable_autocast(mixed.device):
            pooled = self._pool_levels_and_energies(to_windows(mixed.float()))
        feature_maps = _apply_signed_log(mixed)
        for convolution, offsets in zip(self.convolutions, self._patch_offsets):
            if feature_maps.ndim == 2:  # Overlapping windows share the patch that starts at each row.
                shifts = [slice(shift, shift + 1 - self.stride or None) for shift in range(self.stride)]
                patches = torch.cat([feature_maps[shift] for shift in shifts], 1)
                selection = slice(offsets.start, offsets.stop, self.stride)
                feature_maps = to_windows(self.activation(convolution(patches)), selection)
            else:
                patch_size = self.stride * int(feature_maps.shape[2])
                patches = feature_maps[:, offsets.start :].reshape(-1, len(offsets), patch_size)
                feature_maps = self.activation(convolution(patches))
            pooled += [feature_maps.sum(1) / len(offsets), feature_maps.amax(1), feature_maps[:, -1]]
        return self.dense(self.dropout(self.norm(torch.cat(pooled, 1))))

    def forward_rows(self, rows: Tensor, to_windows: ToWindows) -> Tensor:
        return self.head(self.features(rows, to_windows))
