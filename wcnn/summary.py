"""The types of `Model.summary` and of a report's `measures`. Both are plain dicts of JSON values."""

from typing import Any, NotRequired, TypedDict


class FalseAlarmMetrics(TypedDict):
    """The alarms in normal operation. `normal_in_alarm` is in percent of `normal_hours`."""

    false_alarms: int
    normal_hours: float
    normal_in_alarm: float | None


class BenchmarkMetrics(TypedDict):
    """FDDBenchmark's metrics. `cdr` is the correct diagnosis rate, and `add` the average detection delay."""

    detection_tpr: float | None
    detection_fpr: float | None
    cdr: float | None
    add: float | None
    add_missed: int


class MacroMetrics(TypedDict, total=False):
    """The means of the classes' `f1` and `auroc`, in percent. An older model's summary lacks them."""

    macro_f1: float | None
    macro_auroc: float | None


class Metrics(FalseAlarmMetrics, BenchmarkMetrics, MacroMetrics):
    """The metrics of an evaluation, which docs/methods.md defines. An undefined metric is None."""

    mean_window_fdr: float | None
    mean_online_fdr: float | None
    normal_recall: float | None
    false_alarms_per_week: float | None
    normal_flagged: float | None
    calibration_error: float | None
    comparator: dict[str, Any]
    statuses: dict[str, int]
    drifted_tags: NotRequired[dict[str, int]]  # each tag's drifted samples. An older summary lacks it.
    classes: dict[str, dict[str, Any]]
    confusion: dict[str, dict[str, int]]


class ClassifierMetrics(TypedDict):
    """One classifier's fraction of the ensemble's weight, and its own mean fault diagnosis rate (FDR)."""

    share: float
    fdr: float


class ExcludedPeriod(TypedDict):
    """Rows excluded from training. `tag` is None for all tags; without times, `start` is a row."""

    kind: str
    tag: str | None
    file: str
    start: str | int
    end: str | int
    rows: int


class AnnotationOutcome(TypedDict):
    """Whether an update used an operator's annotation, and how or why not."""

    start: str
    verdict: str
    used: bool
    reason: str


class UpdateMetrics(TypedDict):
    """The row and episode counts of an update's data, and the metrics of the `old` and the `new` model."""

    learned_rows: int
    held_out_rows: int
    held_out_from: str
    faults: int
    learned_faults: int
    harmless: int  # alarms that an annotation calls normal
    unjudged: int  # alarms without an annotation
    annotations: list[AnnotationOutcome]
    old: dict[str, Any]
    new: dict[str, Any]


class Summary(TypedDict, total=False):
    """The results of training or of an update. A key is absent where it does not apply, or in an older model.

    Attributes:
        findings: Diagnostic messages for the user.
        class_findings: Those of them that concern the classes.
        smallest_steps: By tag, the smallest step that raises an alarm, in plant units. None if none does.
        blindness: Why the detector is insensitive on most tags, or None.
        set_aside: The longest periods that were excluded from the detector's training.
        trial: The false alarms on the newest history, of a detector that was fitted on the rest.
        validation_fdr: The mean window FDR in calibration, or None without networks.
        test: The metrics on the test split.
        out_of_fold: After cross-validation, the metrics of each fold's model on its held-out episodes.
        episodes: After cross-validation, the number of episodes of each fault.
        members: After cross-validation, the cascade and each ensemble classifier by name.
        logs: The run's directory, relative to `trainer.logs`.
        costs: By stage, the `seconds`, `epochs` and `windows` of its training.
        row_digests: Checksums of a sample of the training rows, or None if those are unknown.
        update: The comparison with the model that this one was updated from.
        updated_from: The fingerprints of its ancestors, oldest first.
        recalibrations: From each earlier calibration to the current one, the `gain` and `offset` by tag.
        event_lists: The paths of the event lists and alarm logs that label its history.
    """

    findings: list[str]
    class_findings: list[str]
    smallest_steps: dict[str, float | None]
    blindness: str | None
    set_aside: list[ExcludedPeriod]
    trial: FalseAlarmMetrics
    validation_fdr: float | None
    test: Metrics
    out_of_fold: Metrics
    episodes: dict[str, int]
    members: dict[str, ClassifierMetrics]
    logs: str
    costs: dict[str, dict[str, float]]
    row_digests: str | None
    update: UpdateMetrics
    updated_from: list[str]
    recalibrations: list[dict[str, dict[str, float]]]
    event_lists: list[str]
