"""Attribution of a prediction to tags, times and wavelet bands, by integrated gradients."""

from wcnn.networks.explanation.explainer import explain

__all__ = ["explain"]
