"""The WCNN paper's network, built from a layer list in the paper's notation."""

from math import ceil, prod

import torch
from torch import Tensor, nn

from wcnn.config import StageConfig
from wcnn.errors import WcnnError
from wcnn.networks.base import Network, build_dense_layers
from wcnn.networks.wavelet import WaveletLayer


class RectangularCNN(Network):
    """Convolutions and max pooling over the window as a one-channel image of time x variables.

    `settings.padding` gives SAME or VALID for each convolution; SAME pads at the end, as TensorFlow
    does. Pooling rounds up. The output layer is added here, with one unit per class.

    Args:
        rows: Rows in a window.
        columns: Columns in a window.
        classes: The number of output classes.
        settings: The layer list, kernel, pool, padding, wavelet and dropout.
    """

    def __init__(self, rows: int, columns: int, classes: int, settings: StageConfig) -> None:
        super().__init__()
        self.wavelet = WaveletLayer(rows, settings.wavelet) if settings.wavelet else None
        if self.wavelet:
            rows = sum(self.wavelet.sizes)
        self.convolutions, self.map_shape = _build_convolutions(rows, columns, settings)
        feature_count = prod(self.map_shape)
        widths = [width for kind, width in settings.parsed() if kind == "FC"]
        first_dense_width = widths[0] if widths else 1
        if feature_count * first_dense_width > 10**9:
            raise WcnnError(f"{settings.layers} has over a billion parameters. Choose fewer tags.")
        self.dense, feature_count = build_dense_layers(feature_count, widths, nn.ReLU, settings.dropout)
        self.head = nn.Linear(feature_count, classes)

    def features(self, windows: Tensor) -> Tensor:
        if self.wavelet:
            windows = self.wavelet(windows)
        image = windows.unsqueeze(1)
        if not torch.compiler.is_exporting():
            # Channels last is the fast layout for these thin kernels, and makes the flattening free.
            image = image.to(memory_format=torch.channels_last)
        feature_maps = self.convolutions(image)
        return self.dense(feature_maps.permute(0, 2, 3, 1).flatten(1))


def _build_convolutions(
    rows: int, columns: int, settings: StageConfig
) -> tuple[nn.Sequential, tuple[int, int, int]]:
    """Return the convolution and pooling layers, and the (rows, columns, channels) of their output."""
    height, width = settings.kernel
    paddings = iter(settings.padding)
    channels = 1
    layers = nn.Sequential()
    for kind, filters in settings.parsed():
        if kind == "Pool":
            layers.append(nn.MaxPool2d(settings.pool, ceil_mode=True))
            rows = ceil(rows / settings.pool[0])
            columns = ceil(columns / settings.pool[1])
        elif kind == "Conv":
            if next(paddings, "same") == "same":
                layers.append(nn.ZeroPad2d(((width - 1) // 2, width // 2, (height - 1) // 2, height // 2)))
            else:
                rows -= height - 1
                columns -= width - 1
            layers.extend([nn.Conv2d(channels, filters, settings.kernel), nn.ReLU(inplace=True)])
            channels = filters
        if min(rows, columns) < 1:
            raise WcnnError(f"{settings.layers} shrinks the window to nothing. Use SAME padding.")
    return layers, (rows, columns, channels)
