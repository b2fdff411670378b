"""The networks, as plain `nn.Module`s. Windows are batch x rows x columns, oldest row first."""

from wcnn.networks.cascade import Cascade, build_network
from wcnn.networks.pooled_cnn import PooledCNN
from wcnn.networks.rectangular_cnn import RectangularCNN
from wcnn.networks.sequence import GRU, TCN, Transformer
from wcnn.networks.wavelet import WaveletLayer
from wcnn.networks.whitening_layer import Front

__all__ = [
    "GRU",
    "TCN",
    "Cascade",
    "Front",
    "PooledCNN",
    "RectangularCNN",
    "Transformer",
    "WaveletLayer",
    "build_network",
]
