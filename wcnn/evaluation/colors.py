"""The colors of the HTML reports and the matplotlib figures."""

from collections.abc import Sequence

from wcnn.config import NORMAL

BLUE = "#27496d"
RED = "#c0392b"
BROWN = "#7f6000"
GREEN = "#cfe5cf"
NOT_SCORED = "not scored"  # A timeline's name for rows in a warm-up or without data.

_FAULT_COLORS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22"),
    *("#17becf", "#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5", "#c49c94", "#f7b6d2", "#393b79"),
    *("#dbdb8d", "#9edae5"),
)
_STATUS_COLORS = {
    NORMAL: GREEN,
    NOT_SCORED: "#d5d5d5",
    "drifted": "#f0dfa0",
    "stopped": "#8395a7",
    "unknown": "#6c3483",
    "alarm": RED,
}
_EXCLUSION_COLORS = {
    "labelled fault": "#6c3483",
    "declared stop": "#8395a7",
    "stop": RED,
    "stuck": BROWN,
    "dropout": "#000000",
}


def get_fault_color(fault_index: int) -> str:
    """Return the color of a model's fault. The first fault has index 0."""
    return _FAULT_COLORS[fault_index % len(_FAULT_COLORS)]


def get_lane_color(name: str, classes: Sequence[str]) -> str:
    """Return the color of a status or class in a timeline. `classes` are the model's class names."""
    faults = [fault for fault in classes if fault != NORMAL]
    return get_fault_color(faults.index(name)) if name in faults else _STATUS_COLORS.get(name, BROWN)


def get_exclusion_color(kind: str) -> str:
    """Return the color of a kind of period that is excluded from training."""
    return _EXCLUSION_COLORS.get(kind, "#e67e22")
