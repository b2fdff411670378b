"""Writing of simulated runs as Parquet files, and the cache of runs that the presets read."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock
from joblib import Parallel, delayed
from rich.console import Console
from rich.progress import track

from wcnn import filesystem
from wcnn.config import NORMAL
from wcnn.errors import WcnnError
from wcnn.plants import r22, te
from wcnn.plants.plant import Plant

log = logging.getLogger(__name__)

PLANTS = {"te": te.plant(), "te-mode1": te.plant(mode=1), "r22": r22.PLANT}
MAX_RUN_COUNT = 10_000
DEFAULT_RUN_COUNT = 10  # per class
NO_FAULT = 0  # the fault number of normal operation


def resolve_plant(
    plant: str | Plant, mode: int | None = None, valves: tuple[float, float] | None = None
) -> Plant:
    """Return the plant with that name. `mode` and `valves` are those of `te.plant`."""
    if mode is not None or valves is not None:
        if plant != "te":
            raise WcnnError("Only the plant te has a mode and valves to set. Choose te, or omit them.")
        return te.plant(te.DEFAULT_MODE if mode is None else mode, valves=valves)
    if isinstance(plant, Plant):
        return plant
    if plant not in PLANTS:
        raise WcnnError(f"There is no simulated plant {plant!r}. Choose te or r22.")
    return PLANTS[plant]


def _check_faults(plant: Plant, faults: Sequence[int]) -> None:
    if not all(NO_FAULT <= fault <= plant.fault_count for fault in faults):
        raise WcnnError(f"The {plant.name} plant has faults 1 to {plant.fault_count}. Choose among those.")


def simulate_run(
    plant: str | Plant, fault: int, load: float = 1.0, seed: int = 0, run: int = 0, *, mode: int | None = None
) -> pd.DataFrame:
    """Simulate one run of a plant.

    Args:
        plant: `te`, `r22`, or what `wcnn.plants.te.plant` returns.
        fault: The fault's number, or 0 for normal operation.
        load: The production set point, as a multiple of the nominal one.
        seed: With `fault` and `run`, it seeds the noise.
        run: The run's number.
        mode: The operating mode of `te`: 1, or 3 by default.

    Returns:
        A row for each sample, with `time`, the tags and `label`.
    """
    plant = resolve_plant(plant, mode)
    _check_faults(plant, [fault])
    rng = np.random.default_rng([seed, fault, run])
    values = plant.simulate(fault, load, rng)
    frame = pd.DataFrame(values, columns=plant.tags)
    frame.insert(0, "time", pd.date_range("2026-01-01", periods=len(frame), freq=f"{plant.period}s"))
    frame["label"] = np.where(frame.index < plant.onset, NORMAL, plant.get_class_name(fault))
    return frame


def _write_run(directory: Path, plant: Plant, fault: int, load: float, seed: int, run: int) -> None:
    name = f"{plant.get_class_name(fault)}_{run:02d}.parquet"
    simulate_run(plant, fault, load, seed, run).to_parquet(directory / name, index=False)


def simulate(
    plant: str | Plant,
    folder: str | Path,
    runs: int = DEFAULT_RUN_COUNT,
    seed: int = 0,
    faults: Sequence[int] | None = None,
    loads: tuple[float, float] = (0.96, 1.04),
    *,
    mode: int | None = None,
) -> Path:
    """Write runs of normal operation and of each fault, one Parquet file each, on every core.

    Args:
        plant: `te`, `r22`, or what `wcnn.plants.te.plant` returns.
        folder: A new or empty directory. It appears only when it is complete.
        runs: The number of runs per class.
        seed: Seeds the noise. The presets train on seed 0.
        faults: The faults' numbers. By default, 1 to 20 for `te` and 1 to 5 for `r22`.
        loads: The lowest and highest production set point, as multiples of the nominal one. The runs of
            a class are evenly spaced between them.
        mode: The operating mode of `te`: 1, or 3 by default.

    Returns:
        The directory.

    Example:
        >>> directory = wcnn.simulate("r22", "runs/", runs=5, faults=[4, 5])
        >>> model = wcnn.train("plant", directory)
    """
    plant = resolve_plant(plant, mode)
    directory = Path(folder).expanduser()
    fault_numbers = sorted({NO_FAULT, *(plant.default_faults if faults is None else faults)})
    _check_faults(plant, fault_numbers)
    if not 1 <= runs <= MAX_RUN_COUNT or seed < 0:
        raise WcnnError(f"runs must be 1 to {MAX_RUN_COUNT:,} and seed at least 0, not {runs} and {seed}.")
    if not all(0.8 <= load <= 1.1 for load in loads):
        raise WcnnError(f"loads must be within the controllers' range of 0.8 to 1.1, not {loads}.")
    if not filesystem.is_absent_or_empty(directory):
        raise WcnnError(f"{directory} is not empty. Name a new or empty directory.")

    run_loads = np.linspace(*loads, runs) if runs > 1 else [np.mean(loads)]
    with filesystem.stage_output(directory) as staging:
        staging.mkdir()
        jobs = [
            delayed(_write_run)(staging, plant, fault, float(load), seed, run)
            for fault in fault_numbers
            for run, load in enumerate(run_loads)
        ]
        finished = Parallel(n_jobs=-1, return_as="generator_unordered")(jobs)
        for _ in track(finished, f"Simulating {plant.name}", len(jobs), console=Console(stderr=True)):
            pass
    return directory


def get_or_simulate_runs(
    plant: str | Plant,
    runs: int = DEFAULT_RUN_COUNT,
    seed: int = 0,
    loads: tuple[float, float] = (0.96, 1.04),
    faults: Sequence[int] | None = None,
) -> Path:
    """Return the directory of these runs under `$WCNN_CACHE` or `~/.cache/wcnn`. Simulate them on first use.

    The arguments are those of `simulate`, and `plant` may also be `te-mode1`.
    """
    root = Path(os.environ.get("WCNN_CACHE") or Path.home() / ".cache" / "wcnn")
    plant = resolve_plant(plant)
    name = f"{plant.name}-v{plant.version}-{runs}x{loads[0]}-{loads[1]}-seed{seed}"
    if faults is not None:
        name += "-faults" + "_".join(map(str, sorted({NO_FAULT, *faults})))
    directory = root / name
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if filesystem.is_absent_or_empty(directory):
            log.info("Simulating the %s plant once, into %s", plant.name, directory)
            simulate(plant, directory, runs, seed, faults, loads)
    return directory
