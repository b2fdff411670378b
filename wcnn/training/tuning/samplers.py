"""Sampling a trial's settings from the search space."""

import json
from itertools import product
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler, NSGAIISampler, PartialFixedSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from wcnn.config import Config, Range, SearchConfig
from wcnn.errors import WcnnError

# Optuna's default of 50 exceeds `search.trials`, so that no generation would follow the random one.
POPULATION_SIZE = 10


def _encode_choices(options: list[Any]) -> dict[str, Any]:
    """Return the options keyed by their text, since Optuna stores only scalar choices."""
    return {option if isinstance(option, str) else json.dumps(option): option for option in options}


def _decode_value(options: Range | list[Any], parameter: Any) -> Any:
    if isinstance(options, list):
        return _encode_choices(options)[parameter]
    return round(parameter, 12) if options.step else parameter  # Optuna's 3 steps of 0.1 exceed 0.3.


def suggest_value(trial: optuna.Trial, key: str, options: Range | list[Any]) -> Any:
    """Return the trial's value for one key of the space."""
    if isinstance(options, list):
        return _decode_value(options, trial.suggest_categorical(key, list(_encode_choices(options))))
    low, high, step = options.low, options.high, options.step
    if isinstance(low, int) and isinstance(high, int) and not isinstance(step, float):
        return trial.suggest_int(key, low, high, step=step or 1, log=options.log)
    return _decode_value(options, trial.suggest_float(key, low, high, step=step, log=options.log))


def decode_parameters(search: SearchConfig, trial: FrozenTrial) -> dict[str, Any]:
    """Return a trial's settings. Keys and choices come from `search.space`, so a study can add no import."""
    try:
        return {key: _decode_value(options, trial.params[key]) for key, options in search.space.items()}
    except KeyError as error:
        raise WcnnError(f"Trial {trial.number} does not match search.space in {error}.") from None


def list_grid_points(search: SearchConfig) -> list[dict[str, str]]:
    """Return every combination of the choices, or an empty list if the sampler is not `grid`."""
    if search.sampler != "grid":
        return []
    space: dict[str, Any] = search.space
    axes = [_encode_choices(options) for options in space.values()]
    return [dict(zip(space, point)) for point in product(*axes)]


def create_sampler(config: Config, trial_number: int, counted_trials: list[FrozenTrial]) -> BaseSampler:
    """Return the sampler of one trial. Under `grid` it is fixed to the next unassigned grid point.

    The seed depends on `trial_number`. With one seed, workers and resumed studies would repeat trials.

    Optuna's exhaustive samplers cannot resume a stored grid. `GridSampler` repeats the points of trials
    that it did not create. `BruteForceSampler` skips an interrupted trial's point, and raises if a failed
    trial has no parameters.
    """
    seed = int(np.random.SeedSequence([config.seed, trial_number]).generate_state(1)[0])
    sampler: BaseSampler = RandomSampler(seed)
    if config.search.sampler == "tpe":
        sampler = TPESampler(seed=seed, constant_liar=True)
    elif config.search.sampler == "nsga2":
        sampler = NSGAIISampler(population_size=POPULATION_SIZE, seed=seed)
    grid = list_grid_points(config.search)
    other_trials = [trial for trial in counted_trials if trial.number != trial_number]
    assigned_points = [trial.params for trial in other_trials]
    # Earlier trials that have not yet stored their point will take the first unassigned ones.
    pending_count = sum(trial.number < trial_number and trial.params not in grid for trial in other_trials)
    free_points = [point for point in grid if point not in assigned_points][pending_count:]
    return PartialFixedSampler(free_points[0], sampler) if free_points else sampler
