"""Classification of the signal type (kind) of a tag, or sensor channel, from the changes of its values."""

import numpy as np

from wcnn.data.quality.episodes import MAX_SAMPLE_SIZE

ANALOG = "analog"
COMPRESSED = "compressed"  # interpolated or forward-filled between the points that a historian kept
ON_OFF = "on/off"  # a measurement that is near zero while some equipment is off
CONSTANT = "constant"
STEPWISE = "stepwise"  # a set point, a mode or a running bit
STANDBY = "standby"  # at its lowest value most of the time
COUNTER = "counter"  # a totalizer or an hour counter

MEASURED = (ANALOG, COMPRESSED, ON_OFF)  # the kinds whose noise defines their normal variation


def infer_kind(values: np.ndarray) -> str:
    """Return the kind of one tag's values. `ON_OFF` needs the stops, so such a tag is `ANALOG` here."""
    steps = np.diff(values)
    is_change = steps != 0
    change_count = np.count_nonzero(is_change)
    if not change_count:
        return CONSTANT
    if change_count >= 20 and np.count_nonzero(steps < 0) <= 0.01 * change_count:
        return COUNTER
    is_min = values == values.min()
    is_binary = (is_min | (values == values.max())).all()
    gaps = np.diff(np.unique(values[:: 1 + len(values) // MAX_SAMPLE_SIZE]))
    resolution = float(gaps.min()) if len(gaps) else 0.0
    is_linear = np.abs(np.diff(steps)) <= np.maximum(0.02 * np.abs(steps[1:]), 2.1 * resolution)
    linear_count = np.count_nonzero(is_change[1:] & is_linear)
    # Coarsely rounded noise also seems piecewise linear, but its steps are negatively autocorrelated.
    is_autocorrelated = steps[1:] @ steps[:-1] > 0.4 * (steps @ steps)
    is_interpolated = is_autocorrelated and linear_count > 0.55 * change_count
    is_sparse = change_count < 0.4 * len(steps)
    # A historian may interpolate each step of a set point as a ramp.
    event_count = change_count - linear_count if is_interpolated and is_sparse else change_count
    if event_count < (0.1 if is_binary else 0.02) * len(steps):
        return STEPWISE
    if is_min.mean() > 0.6:
        return STANDBY
    has_large_steps = np.median(np.abs(steps[is_change])) > 3 * resolution
    is_forward_filled = change_count < 0.15 * len(steps) or (is_sparse and has_large_steps)
    return COMPRESSED if is_interpolated or is_forward_filled else ANALOG
