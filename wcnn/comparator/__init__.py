"""The comparator: the multi-scale paper's baseline detector, and its single-scale components.

It combines wavelet packets, PCA, slow feature analysis (SFA) and support vector data description (SVDD).
"""

from wcnn.comparator.linear import PCAMonitor, SFAMonitor
from wcnn.comparator.multiscale import MultiScaleMonitor
from wcnn.comparator.svdd import SVDD

__all__ = ["SVDD", "MultiScaleMonitor", "PCAMonitor", "SFAMonitor"]
