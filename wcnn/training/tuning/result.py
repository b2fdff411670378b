"""The result of a search: its ranked trials, their configs and the plots."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import optuna
import pandas as pd
import yaml
from optuna.study import StudyDirection
from optuna.trial import TrialState

from wcnn import filesystem
from wcnn.config import STAGES, Config
from wcnn.errors import WcnnError
from wcnn.training.cross_validation import ADAPTED_STAGE_SETTINGS
from wcnn.training.run_directory import redact_secrets
from wcnn.training.tuning.metrics import METRIC_NAMES
from wcnn.training.tuning.samplers import decode_parameters
from wcnn.training.tuning.study import get_counted_trials

log = logging.getLogger(__name__)

MAX_PLOTTED_OBJECTIVE_COUNT = 3


@dataclass
class SearchResult:
    """The result of a search.

    Attributes:
        study: The Optuna study.
        table: The finished trials, the best first. Its `value` is that of the first objective.
        config: The best trial's config. With several objectives, the trial that is best in the first.
        folder: The directory of the plots and the trials' logs.
        input_files: The config, data and journal files, which `save` does not replace.
    """

    study: optuna.Study
    table: pd.DataFrame
    config: Config
    folder: Path
    input_files: list[Path] = field(default_factory=list)
    _base_config: Config = field(kw_only=True, repr=False)

    @property
    def pareto_front(self) -> pd.DataFrame:
        """The rows of `table` that no other trial equals in all objectives and exceeds in one."""
        numbers = [trial.number for trial in self.study.best_trials]
        return self.table[self.table["trial"].isin(numbers)].reset_index(drop=True)

    def get_config(self, trial: int) -> Config:
        """Return the config of a trial, for use with `wcnn.train`.

        Args:
            trial: A number from the `trial` column of `table` or `pareto_front`.

        Raises:
            WcnnError: If `table` has no such trial.
        """
        if trial not in self.table["trial"].tolist():
            raise WcnnError(f"The study has no finished trial {trial}. Choose one from result.table.")
        return build_trial_config(self._base_config, self.study, int(trial))

    def save(self, file: str | Path, trial: int | None = None) -> Path:
        """Write a trial's config, for use with `wcnn train`.

        Args:
            file: The YAML file to write.
            trial: The trial's number. By default, the best trial's.

        Returns:
            Its path.
        """
        filesystem.check_outputs([file], self.input_files)
        config = self.config if trial is None else self.get_config(trial)
        tree = config.model_dump(mode="json")
        chosen = config.chosen()
        values = config.flat()
        defaults = Config().flat()
        # `apply_cross_validation_defaults` skips the keys in `chosen()`, which include every key of a file.
        for stage, name in product(STAGES, ADAPTED_STAGE_SETTINGS):
            key = f"model.{stage}.{name}"
            if key not in chosen and values[key] == defaults[key]:
                del tree["model"][stage][name]
        is_in_logs = Path(file).resolve().is_relative_to(Path(config.trainer.logs).resolve())
        if is_in_logs and (redacted := redact_secrets(tree["trainer"])) != tree["trainer"]:
            log.warning("%s is among the logs, so it has *** for each secret. Save it elsewhere.", file)
            tree["trainer"] = redacted
        filesystem.write_atomically(Path(file), yaml.safe_dump(tree, sort_keys=False))
        return Path(file)


def build_trial_config(config: Config, study: optuna.Study, trial_number: int) -> Config:
    """Return `config` with the settings of a trial."""
    return config.updated(decode_parameters(config.search, study.get_trials(deepcopy=False)[trial_number]))


def rank_trials(study: optuna.Study) -> pd.DataFrame:
    """Return a table of the finished trials with their metrics and parameters, sorted by the objectives."""
    trials = [trial for trial in get_counted_trials(study) if trial.state.is_finished()]
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    if not complete:
        errors = [trial.user_attrs["error"] for trial in trials if "error" in trial.user_attrs]
        cause = errors[0] if errors else "Their workers are still running, or were killed."
        raise WcnnError(f"No trial has completed. {cause}")
    signs = [-1 if direction == StudyDirection.MAXIMIZE else 1 for direction in study.directions]
    complete.sort(key=lambda trial: [sign * value for sign, value in zip(signs, trial.values)])
    rows = []
    for trial in complete + [trial for trial in trials if trial.state != TrialState.COMPLETE]:
        value = trial.values[0] if trial.state == TrialState.COMPLETE else math.nan
        attributes = trial.user_attrs.get("metrics", trial.user_attrs)  # nested in formats 1 and 2
        metrics = {name: attributes[name] for name in METRIC_NAMES.values() if name in attributes}
        outcome = {"trial": trial.number, "state": trial.state.name.lower(), "value": value}
        rows.append(outcome | metrics | trial.params)
    return pd.DataFrame(rows)


def save_plots(study: optuna.Study, output_directory: Path) -> None:
    """Plot the first objective's history and parameter importances, and the front of several objectives."""
    from matplotlib import pyplot, style
    from optuna.visualization import matplotlib as optuna_plots

    labels = study.metric_names or []
    target: dict[str, Any] = {"target": lambda trial: trial.values[0]} if len(labels) > 1 else {}
    target["target_name"] = labels[0]
    plots: dict[str, Callable[..., Any]] = {}
    plots["history"] = partial(optuna_plots.plot_optimization_history, **target)
    if len({trial.values[0] for trial in study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])}) > 1:
        # Given a `target`, Optuna explains its low values.
        sign = -1 if study.directions[0] == StudyDirection.MAXIMIZE else 1
        loss = (lambda trial: sign * trial.values[0]) if len(labels) > 1 else None
        plots["importance"] = partial(optuna_plots.plot_param_importances, target=loss, target_name=labels[0])
    if len(labels) > 1:
        plots["pareto"] = partial(
            optuna_plots.plot_pareto_front,
            targets=lambda trial: trial.values[:MAX_PLOTTED_OBJECTIVE_COUNT],
            target_names=labels[:MAX_PLOTTED_OBJECTIVE_COUNT],
        )
    for name, plot in plots.items():
        # Optuna changes the global style, and other workers may be writing the same file.
        with style.context({}), filesystem.stage_output(output_directory / f"{name}.png") as staging_path:
            figure = plot(study).figure
            figure.savefig(staging_path, format="png", bbox_inches="tight")
        pyplot.close(figure)
