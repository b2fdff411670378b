"""Integrated gradients (Sundararajan et al. 2017), split by wavelet band, row and tag."""

from collections.abc import Callable

import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from wcnn.config import WaveletConfig
from wcnn.networks.cascade import Cascade, compute_stage_inputs
from wcnn.networks.wavelet import WaveletLayer

ScalarFunction = Callable[[Tensor], Tensor]  # from a batch of inputs to one scalar each

INITIAL_SEGMENT_COUNT = 4
MAX_BISECTION_COUNT = 20
QUADRATURE_POINT_COUNT = 4  # Gauss-Legendre points per segment
SEGMENT_BATCH_SIZE = 16
TOLERANCE = 2e-4  # max error in the function's change over a segment


def _integrate_segments(function: ScalarFunction, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean gradient on the line from each start to its end, and the exact change in `function`."""
    method = IntegratedGradients(function, multiply_by_inputs=False)
    gradients = method.attribute(ends, starts, n_steps=QUADRATURE_POINT_COUNT)
    with torch.no_grad():
        return gradients, function(ends) - function(starts)


def compute_mean_gradients(function: ScalarFunction, starts: Tensor, ends: Tensor) -> Tensor:
    """Return the mean gradient of `function` on the line from each start to its end, by adaptive quadrature.

    Its dot product with `end - start` is the function's change. A fault of a hundred standard deviations
    saturates the output within a thousandth of the path, which uniform steps would miss. So a segment is
    bisected until its gradient accounts for its change. One that never converges contains a discontinuity,
    as from the paper's routing or an SVM's votes, and its gradient is scaled to match the change.
    The segments of all lines share the batches.
    """
    differences = ends - starts
    totals = torch.zeros_like(differences)
    width = 1 / INITIAL_SEGMENT_COUNT
    # Each segment is a line's index and an integer position: it starts at the fraction position * width.
    segments = torch.cartesian_prod(torch.arange(len(starts)), torch.arange(INITIAL_SEGMENT_COUNT))
    broadcast_shape = (-1, *[1] * (starts.ndim - 1))
    for bisection_count in range(MAX_BISECTION_COUNT + 1):
        unconverged = []
        for batch in segments.split(SEGMENT_BATCH_SIZE):
            lines, positions = batch.T
            steps = width * differences[lines]
            origins = starts[lines] + positions.view(broadcast_shape) * steps
            gradients, changes = _integrate_segments(function, origins, origins + steps)
            estimates = (gradients * steps).flatten(1).sum(1)
            is_unconverged = (estimates - changes).abs() > TOLERANCE
            weights = (~is_unconverged).to(totals.dtype)
            if bisection_count == MAX_BISECTION_COUNT:
                weights = torch.where(is_unconverged, changes / estimates, 1).nan_to_num(posinf=0, neginf=0)
            totals.index_add_(0, lines, width * weights.view(broadcast_shape) * gradients)
            unconverged.append(batch[is_unconverged])
        width /= 2
        first_halves = torch.cat(unconverged) * torch.tensor([1, 2])
        segments = torch.cat([first_halves, first_halves + torch.tensor([0, 1])])
        if not len(segments):
            break
    return totals


def split_into_bands(rows: Tensor, wavelet: WaveletConfig) -> Tensor:
    """Decompose ... x rows x tags into bands x ... x rows x tags, coarsest first. The bands sum to `rows`."""
    settings = WaveletConfig(name=wavelet.name, level=wavelet.level, bands="all", coefficients=False)
    row_count = rows.shape[-2]
    layer = WaveletLayer(row_count, settings).to(rows.dtype)
    details = layer(rows).unflatten(-2, (-1, row_count)).movedim(-3, 0)[1:]
    # Computed as the remainder, the approximation leaves no rounding error for the whitening to amplify.
    return torch.cat([(rows - details.sum(0))[None], details])


def compute_attributions(
    cascade: Cascade, function: ScalarFunction, windows: Tensor, baselines: Tensor, wavelet: WaveletConfig
) -> Tensor:
    """Attribute the change in `function` from each baseline to its window, as pairs x bands x rows x tags.

    `function` maps the probabilities of `cascade` (in evaluation mode) to the scalar to explain.
    `windows` and `baselines` are pairs x rows x tags in plant units, in float64.

    The result covers the newest rows, which the stages receive. A row's residual depends on a few previous
    rows, whose attributions are assigned to the residual's row. Otherwise a constant offset would get large
    attributions of opposite sign at the two ends of the window.
    """
    lag_count = windows.shape[1] - cascade.shape[0]

    def stack_lags(rows: Tensor) -> Tensor:
        return rows.unfold(-2, size=lag_count + 1, step=1).transpose(-1, -2)

    def evaluate_lagged_rows(lagged_rows: Tensor) -> Tensor:
        inputs = compute_stage_inputs(cascade.front, cascade.settings, lagged_rows).squeeze(-2)
        return function(cascade.classify(inputs))

    gradients = compute_mean_gradients(evaluate_lagged_rows, stack_lags(baselines), stack_lags(windows))
    bands = split_into_bands(windows - baselines, wavelet)
    return (stack_lags(bands) * gradients).sum(-2).transpose(0, 1)
