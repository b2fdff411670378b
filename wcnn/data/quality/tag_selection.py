"""Selection of the training recordings' columns that a model can use."""

import logging
from collections.abc import Sequence
from itertools import compress

import numpy as np

from wcnn.config import DataConfig
from wcnn.data.array_operations import count_consecutive_true
from wcnn.data.precision import is_constant
from wcnn.data.preprocessing.shutdown_rule import StopRule
from wcnn.data.quality.inspection import is_label_leak
from wcnn.data.recording import Recording, format_names, list_unique_tags
from wcnn.errors import WcnnError

log = logging.getLogger(__name__)

MAX_FAILED_FRACTION = 0.25  # Training drops each row with a failed tag, so one that fails more is excluded.


def select_usable_tags(recordings: Sequence[Recording], settings: DataConfig) -> list[str]:
    """Return the tags of the training split to use, and log the excluded ones with the reason.

    A tag has failed once it is missing for over `data.hold` rows. The tags in `data.stopped` are always kept.
    """
    tags = list_unique_tags(recordings)
    stop_rule = StopRule(settings.stopped, tags)
    row_count = 0
    failed_counts = np.zeros(len(tags))
    low = np.full(len(tags), np.inf)
    high = np.full(len(tags), -np.inf)
    for recording in recordings:
        values = recording.select(tags)
        values = values[~stop_rule.find_stopped_rows(values)] if stop_rule else values
        row_count += len(values)
        is_finite = np.isfinite(values)
        low = np.minimum(low, values.min(axis=0, where=is_finite, initial=np.inf))
        high = np.maximum(high, values.max(axis=0, where=is_finite, initial=-np.inf))
        for index in np.flatnonzero(~is_finite.all(axis=0)):
            is_failed = count_consecutive_true(~is_finite[:, index]) > settings.hold
            failed_counts[index] += np.count_nonzero(is_failed)

    is_often_failed = (failed_counts > MAX_FAILED_FRACTION * row_count) | (low > high)
    masks = {f"are missing from over {MAX_FAILED_FRACTION:.0%} of the rows": is_often_failed}
    if settings.constant == "drop":
        masks["are constant"] = is_constant(low, high)
    if settings.tags is None:
        is_leak = np.array([is_label_leak(recordings, tag) for tag in tags])
        masks["leak the label (list tags in data.tags to keep them)"] = is_leak
    for reason, mask in masks.items():
        mask[stop_rule.columns] = False
        if mask.any():
            log.warning("Excluded tags that %s: %s", reason, format_names(np.array(tags)[mask], 20))
    is_excluded = np.any(list(masks.values()), axis=0)
    if is_excluded.all():
        raise WcnnError("No tag is usable across the recordings. Run `wcnn inspect` on the data to see why.")
    return list(compress(tags, ~is_excluded))
