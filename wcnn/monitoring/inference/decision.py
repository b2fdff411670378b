"""The pipeline's last stage: from detector flags and the diagnosis to each sample's status and alarm."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count, filterfalse, repeat
from typing import Any

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.monitoring.inference.alarm_delay import AlarmDelay
from wcnn.monitoring.inference.contributions import rank_alarm_tags, rank_drifted_tags
from wcnn.monitoring.inference.cusum import Cusum
from wcnn.monitoring.inference.diagnosis import Diagnosis
from wcnn.monitoring.inference.feature_pipeline import Batch
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.reading import Deviations, Result, Status
from wcnn.serialization import stored

# Looking up an enum's member or its value takes as long as several statements of `_decide_sample`.
_NORMAL, _DRIFTED, _FAULT, _UNKNOWN = map(str, (Status.NORMAL, Status.DRIFTED, Status.FAULT, Status.UNKNOWN))


class _TagContext:
    """The state of a batch's tags, by sample. Each attribute is computed on first use."""

    def __init__(self, model: ModelComponents, batch: Batch) -> None:
        self.model = model
        self.batch = batch

    @cached_property
    def ranked(self) -> list[Deviations]:
        """The tags that contribute most to an alarm."""
        return rank_alarm_tags(self.model, self.batch)

    @cached_property
    def drifted(self) -> list[Deviations]:
        return rank_drifted_tags(self.model, self.batch)

    @cached_property
    def is_stale(self) -> list[list[bool]]:
        """Whether each value is unscored or equals the previous one, as when a sensor begins to stick."""
        batch = self.batch
        rows = batch.rows[self.model.window - 2 :]
        is_flat = np.abs(rows[1:] - rows[:-1]) <= self.model.ranges.flat_tolerance
        return (is_flat.take(batch.starts, axis=0) | batch.unscored).tolist()


@dataclass(init=False)
class Decision:
    """Combines the detector's flags with the diagnosis, and maintains the alarm state.

    Attributes:
        flag_cusum: Filters the flags of a detector that does not meet the false-alarm budget itself.
        alarm_tags: The latest result's `tags` while the alarm is active. `deviations` is its `deviations`.
        cause_tags: The indices of the tags that show the alarm's cause. It cannot clear while one is missing.
        is_alarm_diagnosed: Whether the alarm was active at the latest sample that could be diagnosed.
        stop_count: The number of plant stops (`data.stopped`) before the latest batch.
    """

    diagnosis: Diagnosis = stored("labels")
    flag_cusum: Cusum | None = stored("detector-evidence")
    alarm: AlarmDelay = stored("alarm-rule")
    alarm_tags: list[str] = stored("alarm-tags")
    deviations: Deviations = stored("alarm-deviations")
    cause_tags: list[int] = stored("cause-tags")
    is_alarm_diagnosed: bool = stored("alarm-is-diagnosed")
    stop_count: int = stored("stop-count")

    def __init__(self, model: ModelComponents) -> None:
        self.model = model
        self._tag_indices = {tag: index for index, tag in enumerate(model.tags)}
        rule = model.missing_sensor_rule
        labels = range(len(model.classes))
        self._hiding_tags = [[] if rule is None else rule.list_hiding_tags(label) for label in labels]
        self._reset(stop_count=0)

    def _reset(self, stop_count: int) -> None:
        rule = self.model.calibration.flag_cusum
        self.diagnosis = Diagnosis(self.model)
        self.flag_cusum = None if rule is None else Cusum(rule)
        self.alarm = AlarmDelay(self.model.config.monitor.on_delay, self.model.config.monitor.off_delay)
        self._set_alarm_tags({})
        self.cause_tags = []
        self.is_alarm_diagnosed = False
        self.stop_count = stop_count

    def reset_after_stop(self, stop_count: int) -> None:
        """Reset the diagnosis and the alarm if `stop_count` shows a plant stop since the latest batch."""
        if stop_count != self.stop_count:
            self._reset(stop_count)

    def get_alarm_result(self, status: Status = Status.NO_DATA) -> Result:
        """Return an undiagnosed result with `status` and the current alarm. It changes no state."""
        return Result.create_undiagnosed(status, self.alarm.is_active, self.alarm_tags, self.deviations)

    def decide_batch(self, batch: Batch, probabilities: np.ndarray | None) -> list[Result]:
        """Return a result for each sample of a non-empty batch from `classify_batch`."""
        self.reset_after_stop(batch.stop_count)
        if batch.status is not None:
            return self._decide_undiagnosed(batch, batch.status)
        decide_sample = partial(self._decide_sample, _TagContext(self.model, batch))
        results = list(map(decide_sample, count(), *self._diagnose_samples(batch, probabilities)))
        self._set_alarm_tags(self.deviations)  # The state must not share the last result's dict.
        self.is_alarm_diagnosed = self.alarm.is_active
        if probabilities is not None and not batch.is_complete and np.count_nonzero(batch.imputed):
            for result, faults in zip(results, self.diagnosis.list_undetectable_faults(batch)):
                result.undetectable.extend(faults)
        return results

    def _compute_flags(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's `score`, and whether the detector or the guard flags it."""
        scores = batch.scores.score
        threshold = self.model.config.monitor.score_threshold
        flags = scores > threshold
        if self.model.classifier is not None and not self.model.config.monitor.unknown:
            flags = np.zeros_like(flags)
        elif self.flag_cusum is not None:
            flags = np.zeros_like(flags) if batch.status else self.flag_cusum.update_on_flags(flags)
        if batch.guard_ratios is None:
            return scores, flags
        guard_scores = np.maximum.reduce(batch.guard_ratios, axis=1)
        is_guard_flagged = guard_scores > threshold
        # A flagged sample's score exceeds the threshold, whichever of the two flags it.
        is_detector_score = scores > np.where(is_guard_flagged, max(threshold, 1), 1)
        return np.where(is_detector_score, scores, np.maximum(scores, guard_scores)), flags | is_guard_flagged

    def _diagnose_samples(self, batch: Batch, probabilities: np.ndarray | None) -> list[Iterable[Any]]:
        """Return a column for each argument of `_decide_sample`, from `score` on."""
        columns: list[Iterable[Any]] = [array.tolist() for array in self._compute_flags(batch)]
        if probabilities is None:  # Without a classifier, every flag is an unknown fault.
            return columns
        diagnosis = self.diagnosis
        output = diagnosis.update_labels(batch, probabilities)
        labels = output.labels.tolist()
        statistics = None
        is_rejected: Iterable[bool] = repeat(False)
        if any(labels) or not batch.is_complete:
            statistics = diagnosis.update_open_set(batch, output.labels)
            is_rejected = diagnosis.find_rejected(batch, output.labels, statistics).tolist()
        else:
            diagnosis.reset_open_set()
        confidences = diagnosis.compute_confidences(output, statistics).tolist()
        window_labels = map(self.model.classes.__getitem__, output.window_labels.tolist())
        return [*columns, labels, output.raises_alarm.tolist(), is_rejected, confidences, window_labels]

    def _decide_sample(
        self,
        tags: _TagContext,
        index: int,
        score: float,
        is_flagged: bool,
        label: int = NORMAL_INDEX,
        raises_alarm: bool = False,
        is_rejected: bool = False,
        confidence: float | None = None,
        window_label: str | None = None,
    ) -> Result:
        """Return the result of the sample at `index`. `is_flagged` is by the detector or the guard."""
        batch = tags.batch
        is_abnormal = is_flagged or raises_alarm
        extra_off_delay = 0
        if not (is_abnormal or batch.is_complete) and self.alarm.is_active:
            cells = (index, self.cause_tags)
            if batch.unscored[cells].any():
                self._set_alarm_tags(self.deviations)
                return self.get_alarm_result()._replace(window_label=window_label, score=score)
            # The charts and windows of a tag that has just recovered cannot yet show its fault ending.
            if (batch.imputed[cells] & ~batch.failed[cells]).any():
                extra_off_delay = self.model.warm_up_rows
        alarm = self.alarm.update(is_abnormal, extra_off_delay)
        shown = self.deviations = tags.ranked[index] if alarm else {}
        if is_abnormal:
            self.cause_tags = self._find_causes(tags, index, label, is_flagged)
        elif not alarm:
            self.cause_tags = []

        name: str | None = self.model.classes[label]
        if is_rejected or (is_flagged and label == NORMAL_INDEX):
            status, name, confidence = _UNKNOWN, None, None
        elif label != NORMAL_INDEX:
            status = _FAULT
        elif not alarm and batch.scores.drifted is not None and tags.drifted[index]:
            status, shown = _DRIFTED, tags.drifted[index]
        else:
            status = _NORMAL
        return Result(status, name, window_label, confidence, score, alarm, [*shown], shown, [], [])

    def _set_alarm_tags(self, deviations: Deviations) -> None:
        self.deviations = dict(deviations)
        self.alarm_tags = list(deviations)

    def _find_causes(self, tags: _TagContext, index: int, label: int, is_flagged: bool) -> list[int]:
        """Return the new `cause_tags` after an abnormal sample. A stale tag is neither added nor removed."""
        is_stale = tags.is_stale[index].__getitem__
        flagged_tags = map(self._tag_indices.__getitem__, tags.ranked[index]) if is_flagged else ()
        causes = chain(flagged_tags, self._hiding_tags[label])
        return [*filter(is_stale, self.cause_tags), *filterfalse(is_stale, causes)]

    def _decide_undiagnosed(self, batch: Batch, status: Status) -> list[Result]:
        """Return results in a warm-up or a gap: flags can raise an alarm, but not clear one.

        A diagnosed alarm keeps its tags, unless a flag is led by a tag that is not among them.
        """
        scores, flags = self._compute_flags(batch)
        ranked_tags = rank_alarm_tags(self.model, batch) if np.count_nonzero(flags) else [{}] * len(flags)
        results = []
        for score, is_flagged, tags in zip(scores.tolist(), flags.tolist(), ranked_tags):
            if is_flagged and tags and next(iter(tags)) not in self.alarm_tags:
                self.is_alarm_diagnosed = False
            is_flagged &= not self.is_alarm_diagnosed
            if is_flagged or not self.alarm.is_active:
                self._set_alarm_tags(tags if self.alarm.update(is_flagged) else {})
                self.cause_tags = [self._tag_indices[tag] for tag in self.alarm_tags]
            result = self.get_alarm_result(Status.UNKNOWN if is_flagged else status)
            results.append(result._replace(score=score) if is_flagged else result)
        return results
