"""The moving-window wavelet packet decomposition, as one fixed filter per band.

On a window of fixed length the decomposition is linear, so decomposing the identity matrix once gives
the weights that any coefficient puts on the window's samples.
"""

import numpy as np
import pywt

from wcnn.errors import WcnnError


def check_wavelet(name: str) -> pywt.Wavelet:
    """Return the discrete wavelet called `name`, or raise if there is none."""
    if name not in pywt.wavelist(kind="discrete"):
        raise WcnnError(f"There is no discrete wavelet {name!r}. Use a PyWavelets name such as db4 or haar.")
    return pywt.Wavelet(name)


def build_band_filters(window_size: int, wavelet: str, level: int, edge: int) -> np.ndarray:
    """Return bands x taps, lowest band first: each band's newest coefficient once `edge` are dropped.

    The window is padded symmetrically. Leading taps that are zero in every band are removed.
    """
    packet = pywt.WaveletPacket(np.eye(window_size), check_wavelet(wavelet), "symmetric", level, axis=0)
    nodes = packet.get_level(level, order="freq")
    if edge >= len(nodes[0].data):
        raise WcnnError(f"comparator.edge is {edge}. Set it below a band's length, {len(nodes[0].data)}.")
    filters = np.stack([node.data[-1 - edge] for node in nodes])
    return np.ascontiguousarray(filters[:, filters.any(axis=0).argmax() :])
