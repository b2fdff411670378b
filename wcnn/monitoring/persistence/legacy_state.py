"""Migrations of a monitor's state from formats 1 and 2 to the current one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wcnn.detectors.adaptive.baseline_tracking import Phase
from wcnn.detectors.adaptive.statistics import TagState
from wcnn.monitoring.inference.alarm_delay import AlarmState
from wcnn.monitoring.inference.model_components import ModelComponents

_CHARTS = "observation/detection/tag-statistics/"
_BASELINES = _CHARTS + "slow-state/"
_BUFFER = "observation/window-queue/"
# The prefixes of format 2 that have another name now.
_RENAMED_PREFIXES = {
    _BASELINES + "own-levels": _BASELINES + "holt/levels",
    _BASELINES + "creep-per-block": _BASELINES + "holt/trends",
    _BASELINES + "quiet-blocks-in-a-row": _BASELINES + "holt/in-control-blocks",
    _BASELINES + "blocks-at-new-load": _BASELINES + "holt/new-load-blocks",
    _BASELINES + "blocks-since-start": _BASELINES + "block-count",
    _BASELINES + "rows-left-in-block": _BASELINES + "open-block/rows-left",
    _BASELINES + "block-sum-of-values": _BASELINES + "open-block/value-sums",
    _BASELINES + "block-sum-of-errors": _BASELINES + "open-block/residual-sums",
    _BASELINES + "block-peak-score": _BASELINES + "open-block/peak-score",
    "diagnosis/class-evidence": "diagnosis/labels/class-evidence",
    "diagnosis/alarm-evidence": "diagnosis/labels/alarm-evidence",
    "diagnosis/profile-misfit": "diagnosis/labels/profile-misfit",
    "diagnosis/alarm-rule/samples-against": "diagnosis/alarm-rule/delay-count",
}
# Constants of every model of format 2.
_CUSUM_DRIFT = 0.5
_BLOCK_ROWS = 32
_FIRST_BLOCK_ROWS = 17


def convert_format_1(old: Mapping[str, Any], model: ModelComponents) -> dict[str, Any]:
    """Return a format 1 state under format 2's names. Its cascade and detector shared one row buffer."""
    clock = old["clock"]
    (active_class, class_sums), (is_flagged, flag_sums) = old["evidence"]
    is_active, delay_count = old["alarm"]
    return {
        "samples-so-far": old["count"],
        "observation/time-grid/period-seconds": clock["period"],
        "observation/time-grid/period-is-learned": clock["learning"],
        "observation/time-grid/last-accepted-time": clock["last"],
        "observation/time-grid/last-seen-time": clock["seen"],
        "observation/time-grid/time-before-long-gap": clock["before_gap"],
        "observation/time-grid/samples-since-long-gap": clock["since_gap"],
        "observation/time-grid/late-samples-in-order": clock["late"],
        "observation/time-grid/odd-steps-in-a-row": clock["odd"],
        "observation/tag-screen/last-values": old["last"],
        "observation/tag-screen/values-when-last-moving": old["last"],
        "observation/tag-screen/rows-lacking": old["age"],
        "observation/tag-screen/rows-flat": old["flat"],
        "observation/tag-screen/rows-far-out": old["far"],
        "observation/plant-is-stopped": False,
        "observation/stop-is-pending": False,
        _BUFFER + "recent-rows": old["queue"][1 - model.window :],
        _BUFFER + "dead-tags": old["dead"],
        _BUFFER + "rows-since-break": old["filled"],
        "observation/detection/recent-rows": old["queue"][-model.detector.warm_up_rows :],
        "diagnosis/class-evidence/settled-class": active_class,
        "diagnosis/class-evidence/sums-by-class": class_sums,
        "diagnosis/detector-evidence/settled-class": is_flagged,
        "diagnosis/detector-evidence/sums-by-class": flag_sums,
        "diagnosis/profile-misfit/running-means": old["running"],
        "diagnosis/alarm-rule/is-standing": is_active,
        "diagnosis/alarm-rule/samples-against": delay_count,
        "diagnosis/alarm-tags": old["blamed"],
    }


def convert_format_2(old: Mapping[str, Any], model: ModelComponents) -> dict[str, Any]:
    """Return a format 2 state under the current names. Entries that it lacks keep a new monitor's values."""
    values = {_rename_entry(name): value for name, value in old.items()}
    values |= _convert_feature_pipeline(old, model) | _convert_decision(values, model.tags)
    if _BASELINES + "blocks-alive" in old:
        values |= _convert_detector(old)
    return values


def _rename_entry(name: str) -> str:
    prefix = next((prefix for prefix in _RENAMED_PREFIXES if name.startswith(prefix)), None)
    return name if prefix is None else _RENAMED_PREFIXES[prefix] + name.removeprefix(prefix)


def _convert_feature_pipeline(old: Mapping[str, Any], model: ModelComponents) -> dict[str, Any]:
    window = len(old[_BUFFER + "recent-rows"]) + 1
    failed = np.asarray(old[_BUFFER + "dead-tags"], dtype=bool)
    warm_up_rows_left = max(model.warm_up_rows - old[_BUFFER + "rows-since-break"], 0)
    is_stopped, is_after_stop = old["observation/plant-is-stopped"], old["observation/stop-is-pending"]
    is_spike = np.asarray(old["observation/tag-screen/rows-far-out"]) > 0
    return {
        "observation/tag-screen/rows-since-spike": np.where(is_spike, 0, model.ranges.spike_interval),
        _BUFFER + "dead-rows": window * failed,
        _BUFFER + "real-rows": window * ~failed,
        "observation/stop-counter/match-count": (model.config.data.hold + 1) * is_stopped,
        "observation/stop-counter/missing-count": 0,
        "observation/stop-count": int(is_after_stop),
        "observation/start-up-rows-left": warm_up_rows_left * is_after_stop,
        "observation/warm-up-rows-left": warm_up_rows_left,
    }


def _convert_detector(old: Mapping[str, Any]) -> dict[str, Any]:
    block_count = old[_BASELINES + "blocks-since-start"]
    phase = Phase.RUNNING if block_count >= 2 else Phase.WARM_UP
    block_rows = _BLOCK_ROWS if block_count else _FIRST_BLOCK_ROWS
    residual_count = block_rows - old[_BASELINES + "rows-left-in-block"]
    residual_shape = old[_BASELINES + "block-sum-of-errors"].shape
    is_recovering = old[_BASELINES + "blocks-alive"] < min(block_count, 2)
    is_missing = old[_BASELINES + "tags-dead-in-block"] | is_recovering
    return {
        _BASELINES + "phase": Phase.START_UP if old[_BASELINES + "is-starting-up"] else phase,
        _BASELINES + "open-block/residual-counts": np.full(residual_shape, residual_count),
        _CHARTS + "tag-states": np.where(is_missing, TagState.MISSING, TagState.ACTIVE),
    }


def _convert_decision(values: Mapping[str, Any], tags: list[str]) -> dict[str, Any]:
    is_active = values["diagnosis/alarm-rule/is-standing"]
    state = AlarmState.ACTIVE if is_active else AlarmState.INACTIVE
    if values["diagnosis/alarm-rule/delay-count"] > 0:
        state = AlarmState.OFF_DELAY if is_active else AlarmState.ON_DELAY
    converted = {
        "diagnosis/alarm-rule/state": state,
        "diagnosis/alarm-is-diagnosed": is_active,
        "diagnosis/cause-tags": [i for i, tag in enumerate(tags) if tag in values["diagnosis/alarm-tags"]],
    }
    for name, label in values.items():
        if name.endswith("/settled-class"):  # The active class's own sum fell by the drift in each row.
            prefix = name.removesuffix("settled-class")
            own_sum = values[prefix + "sums-by-class"][label]
            converted[prefix + "rows-since-activation"] = round(-own_sum / _CUSUM_DRIFT)
    return converted
