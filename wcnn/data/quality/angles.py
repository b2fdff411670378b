"""Detection of tags that seem to be angles in degrees, for which `data.angles` should be set."""

import json
import re
from collections.abc import Sequence

import numpy as np

from wcnn.config import DataConfig
from wcnn.data.recording import find_tags

_ANGLE_NAME = re.compile(r"(?i)direction|azimuth|heading|(?<![a-z])(wind.?)?(dir|yaw)(?![a-z])")
_MIN_WRAP_DEGREES = 350  # the step between two rows at which an angle passes north


def _is_angle(tag: str, values: np.ndarray) -> bool:
    """Return whether `values` lie within one turn, and either wrap around or have a direction's name."""
    low, high = np.nanmin(values), np.nanmax(values)
    if not (low >= -180 and high <= 360 and 5 < high - low <= 360):
        return False
    steps = np.abs(np.diff(values))
    # A flow that switches off also jumps to 0, but then stays there.
    has_wraps = (steps > _MIN_WRAP_DEGREES).any() and (values == low).mean() < 0.02
    return bool(has_wraps or _ANGLE_NAME.search(tag))


def describe_angles(runs: Sequence[np.ndarray], tags: Sequence[str], settings: DataConfig) -> str | None:
    """Return a message that proposes `data.angles` with each new angle's circular mean, or None."""
    declared = find_tags(list(settings.angles), tags)
    centers = {}
    for index, tag in enumerate(tags):
        values = np.concatenate([run[:, index] for run in runs])
        if index not in declared and np.isfinite(values).any() and _is_angle(tag, values):
            mean_vector = np.nanmean(np.exp(1j * np.radians(values)))
            centers[tag] = round(np.angle(mean_vector, deg=True)) % 360
    if not centers:
        return None
    value = json.dumps(settings.angles | centers, ensure_ascii=False)
    return f"An angle that passes from 360 to 0 raises an alarm. For angles, set 'data.angles={value}'."
