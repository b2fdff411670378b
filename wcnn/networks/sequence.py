"""A GRU, a TCN and a small transformer. A config selects one by its import path, in `network`.

Each applies asinh to its input, since faults reach hundreds of standard deviations. Each classifies from its
mean hidden state, which responds to a weak persistent fault, and its last, which responds to a recent one.
"""

import torch
from torch import Tensor, nn

from wcnn.networks.base import Network


def _pool_mean_and_last(states: Tensor) -> Tensor:
    """Return the mean and the last of `states` over time: batch x rows x width to batch x (2 * width)."""
    return torch.cat([states.mean(1), states[:, -1]], 1)


class GRU(Network):
    """Gated recurrent units (Cho et al. 2014) over the rows.

    Args:
        rows: Rows in a window.
        columns: Columns in a window.
        classes: The number of output classes.
        hidden: The size of the state.
        layers: The number of stacked layers.
        dropout: Between the layers and before the output.
    """

    def __init__(
        self, rows: int, columns: int, classes: int, hidden: int = 128, layers: int = 1, dropout: float = 0.1
    ) -> None:
        super().__init__()
        inner_dropout = dropout if layers > 1 else 0.0
        self.recurrent = nn.GRU(columns, hidden, layers, batch_first=True, dropout=inner_dropout)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(2 * hidden, classes)

    def features(self, windows: Tensor) -> Tensor:
        states, _ = self.recurrent(windows.asinh())
        return self.dropout(_pool_mean_and_last(states))


def _build_causal_convolution(channels: int, kernel: int, dilation: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.ZeroPad1d(((kernel - 1) * dilation, 0)),
        nn.Conv1d(channels, channels, kernel, dilation=dilation),
        nn.BatchNorm1d(channels),
        nn.ReLU(),
        nn.Dropout(dropout),
    )


class TCN(Network):
    """A temporal convolutional network (Bai et al. 2018): residual blocks of two dilated causal convolutions.

    Args:
        rows: Rows in a window.
        columns: Columns in a window.
        classes: The number of output classes.
        hidden: Channels.
        layers: Blocks. The dilation doubles from each to the next.
        kernel: The length of each kernel.
        dropout: After each convolution.
    """

    def __init__(
        self,
        rows: int,
        columns: int,
        classes: int,
        hidden: int = 48,
        layers: int = 3,
        kernel: int = 3,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.mix = nn.Linear(columns, hidden)
        self.blocks = nn.ModuleList()
        for depth in range(layers):
            pair = [_build_causal_convolution(hidden, kernel, 2**depth, dropout) for _ in range(2)]
            self.blocks.append(nn.Sequential(*pair))
        self.head = nn.Linear(2 * hidden, classes)

    def features(self, windows: Tensor) -> Tensor:
        feature_maps = self.mix(windows.asinh()).transpose(1, 2)
        for block in self.blocks:
            feature_maps = feature_maps + block(feature_maps)
        return _pool_mean_and_last(feature_maps.transpose(1, 2))


class Transformer(Network):
    """A pre-norm transformer encoder with a token for each row, and learned positions.

    Args:
        rows: Rows in a window.
        columns: Columns in a window.
        classes: The number of output classes.
        hidden: The size of a token. It is a multiple of `heads`.
        layers: Encoder layers.
        heads: Attention heads.
        dropout: Before the output.
    """

    def __init__(
        self,
        rows: int,
        columns: int,
        classes: int,
        hidden: int = 64,
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.embedding = nn.Linear(columns, hidden)
        self.positions = nn.Parameter(0.02 * torch.randn(rows, hidden))
        self.encoder = nn.Sequential()
        for _ in range(layers):
            # Dropout of the attention weights would rule out the fused kernel on a CPU.
            layer = nn.TransformerEncoderLayer(
                hidden, heads, 2 * hidden, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
            )
            self.encoder.append(layer)
        self.norm = nn.LayerNorm(hidden)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(2 * hidden, classes)

    def features(self, windows: Tensor) -> Tensor:
        tokens = self.embedding(windows.asinh()) + self.positions
        states = self.norm(self.encoder(tokens))
        return self.dropout(_pool_mean_and_last(states))
