"""`wcnn.evaluate` and the `Report` that it returns."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wcnn import filesystem
from wcnn.config import NORMAL
from wcnn.data.parsing.labels import unify_class_names
from wcnn.data.preprocessing.cleaning import drop_repeated_exports
from wcnn.data.preprocessing.concatenation import join_contiguous
from wcnn.data.readers.reader import Data, list_input_files, log_notes, read
from wcnn.data.recording import Recording, WarningNote, format_names
from wcnn.errors import WcnnError
from wcnn.evaluation import tables
from wcnn.evaluation.metrics.accumulator import MetricsAccumulator
from wcnn.evaluation.recording_result import RecordingResult, build_alarm_frame, build_alarm_rows
from wcnn.monitoring.alarm_log.csv_file import write_alarms
from wcnn.monitoring.inference.batch_prediction import check_compatibility, get_data_config, predict_recording
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.model import Model, require_model
from wcnn.parallel import map_in_parallel
from wcnn.summary import Metrics

log = logging.getLogger(__name__)

Replay = tuple[ModelComponents, Recording]

MIN_PARALLEL_ROW_COUNT = 20_000  # Fewer rows take under a second.
_MAX_PRINTED_ALARMS = 20
_COPIES_NOTE = WarningNote("rows dropped as copies of another recording's rows")


@dataclass(repr=False)
class Report:
    """The result of `evaluate`.

    Attributes:
        model: The evaluated model, with the `settings` applied.
        recordings: The data as it was read.
        readings: For each recording, a DataFrame of the monitor's output for each sample.
        measures: The metrics that `wcnn evaluate --json` prints. Each key is also an attribute of the report.
        name: The name of the data's file or directory, if it has one.
        input_files: The files that were read, which no output may replace.
    """

    model: Model
    recordings: list[Recording]
    readings: list[pd.DataFrame]
    measures: Metrics
    name: str = ""
    input_files: Sequence[Path] = ()

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["measures"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __repr__(self) -> str:
        table, lines = self.overview()
        if table:
            lines = [*lines, pd.DataFrame(table[1:], columns=table[0]).to_string(index=False)]
        return "\n".join(lines)

    @cached_property
    def _results(self) -> list[RecordingResult]:
        return list(map(RecordingResult, self.recordings, self.readings))

    def overview(self) -> tuple[list[list[str]], list[str]]:
        """Return the table and the summary lines that `wcnn evaluate` prints.

        Returns:
            The table, header first, and the lines. The table lists the classes or, for unlabeled data, the
            last alarms. It is empty if there are none.
        """
        alarms = [alarm for result in self._results for alarm in result.alarms]
        lines = tables.format_report_summary(self.measures, self.recordings, len(alarms))
        if any(recording.labelled for recording in self.recordings):
            return tables.build_class_table(self.measures), lines
        count = _MAX_PRINTED_ALARMS
        if len(alarms) > count:
            lines.append(f"The last {count} alarms follow. --alarms FILE.csv lists them all.")
        rows = build_alarm_rows(self._results)
        return tables.build_alarm_table(rows[-count:], alarms[-count:]) if rows else [], lines

    @property
    def alarms(self) -> pd.DataFrame:
        """The alarm log as a DataFrame, with typed times and confidences. An active alarm has no `end`."""
        return build_alarm_frame(self._results)

    def save_alarms(self, file: str | Path) -> Path:
        """Write the alarm log to a CSV `file`, and return its path. Existing annotated rows are kept."""
        filesystem.check_outputs([file], self.input_files)
        return write_alarms(file, build_alarm_rows(self._results))

    def to_frame(self) -> pd.DataFrame:
        """Return the per-class metrics, with a row for each class."""
        class_metrics = self.measures["classes"]
        return pd.json_normalize(list(class_metrics.values())).set_axis(list(class_metrics))

    def to_json(self) -> str:
        """Return the metrics as JSON."""
        return json.dumps(self.measures, indent=1)

    def to_html(self, file: str | Path) -> Path:
        """Write the report to `file` as one HTML page that works offline, and return its path."""
        from wcnn.evaluation.html.report import render_report

        path = Path(file).expanduser()
        filesystem.check_outputs([path], self.input_files)
        filesystem.write_atomically(path, render_report(self.model, self._results, self.measures, self.name))
        return path


def _replay_recording(replay: Replay) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    """Return a recording's readings, its class probabilities and the monitor's warnings."""
    model, recording = replay
    probabilities = np.full((len(recording), len(model.classes)), np.nan)
    warnings: list[str] = []
    return predict_recording(model, recording, probabilities, warnings), probabilities, warnings


def replay_recordings(replays: Sequence[Replay]) -> tuple[list[pd.DataFrame], Metrics]:
    """Return the readings of each recording, and their metrics. All models have the same classes.

    Long data is spread over the CPU cores, unless a classifier uses a GPU or its own threads.
    """
    is_long = sum(len(recording) for _, recording in replays) >= MIN_PARALLEL_ROW_COUNT
    can_fork = all(model.classifier is None or model.classifier.is_fork_safe for model, _ in replays)
    results = list((map_in_parallel if is_long and can_fork else map)(_replay_recording, replays))
    model, _ = replays[0]
    threshold = model.config.monitor.score_threshold
    accumulator = MetricsAccumulator(model.classes, model.window, model.period, threshold)
    names_by_warning = defaultdict(list)
    for (_, recording), (readings, probabilities, warnings) in zip(replays, results):
        accumulator.add_recording(recording, readings, probabilities)
        for warning in warnings:
            names_by_warning[warning].append(recording.name)
    for warning, names in names_by_warning.items():
        log.warning("Monitor, in %s: %s.", format_names(dict.fromkeys(names), 3), warning)
    return [readings for readings, *_ in results], accumulator.compute_metrics()


def evaluate_recordings(model: Model, recordings: Sequence[Recording]) -> Report:
    """Evaluate `model` on recordings that are already read and labeled."""
    recordings = unify_class_names(recordings, model.classes)
    for recording in recordings:
        check_compatibility(model, recording)
    return Report(model, recordings, *replay_recordings([(model, recording) for recording in recordings]))


def evaluate(model: Model, data: Data, settings: Mapping[str, Any] | None = None) -> Report:
    """Replay each recording through the monitor, and score the readings against the recording's labels.

    Args:
        model: From `wcnn.train` or `wcnn.load`.
        data: A file, a directory, a DataFrame or a list of those. It is read as in training, and not changed.
        settings: Overrides of `data.*`, the alarm delays or `monitor.score_threshold`, under dotted keys.

    Example:
        >>> wcnn.evaluate(model, "history/").false_alarms_per_week
    """
    model = require_model(model).with_settings(settings)
    event_file = model.config.data.events
    if event_file and "data.events" not in (settings or {}) and not Path(event_file).expanduser().exists():
        raise WcnnError(
            f"The event list used in training, {event_file}, does not exist, so faults would be "
            "labeled normal. Set data.events to its path, or to null if this data has its own labels."
        )
    # Dropping an alarm's tail would create a gap, after which the same alarm would be a false alarm.
    recordings = read(data, get_data_config(model, with_labels=True), model.format, tail_label=NORMAL)
    distinct = drop_repeated_exports(recordings)
    note: dict[str, int] = {_COPIES_NOTE: sum(map(len, recordings)) - sum(map(len, distinct))}
    log_notes([recordings[0].with_notes(note), *recordings[1:]])
    distinct[0] = distinct[0].with_notes(note)
    report = evaluate_recordings(model, join_contiguous(distinct, model.config.data))
    name = Path(data).expanduser().resolve().name if isinstance(data, str | Path) else ""
    return replace(report, name=name, input_files=list_input_files(data, model.config.data))
