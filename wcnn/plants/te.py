"""The Tennessee Eastman (TE) benchmark in modes 1 and 3: normal operation, and then the fault."""

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from wcnn.errors import WcnnError
from wcnn.plants.plant import Plant
from wcnn.plants.te_modes import MODES

VERSION = 1  # Part of the cache key. Increment it whenever the runs change.
TAGS = [f"xmeas_{i}" for i in range(1, 42)] + [f"xmv_{i}" for i in range(1, 13)]
DEFAULT_MODE = 3
# A change of set point takes 15 h to settle; a model would learn the transient as a feature of normal.
WARM_UP_HOURS = 30


class Schedule(NamedTuple):
    """How a run is recorded. The defaults are the WCNN paper's.

    Attributes:
        period: Seconds between samples. It divides an hour, and is a multiple of 9.
        normal_hours: The time before the fault.
        fault_hours: The time with the fault active.
    """

    period: int = 72
    normal_hours: int = 10
    fault_hours: int = 40

    def count_samples(self, hours: int) -> int:
        """Return the number of samples in `hours`."""
        return hours * 3600 // self.period


class Valves(NamedTuple):
    """The positions, in percent, of the two valves that no control loop moves.

    Attributes:
        steam: The stripper's steam valve, xmv_9. IDV16 acts through it, and has no effect when it is 0.
        recycle: The compressor's recycle valve, xmv_5.
    """

    steam: float
    recycle: float


PAPER_SCHEDULE = Schedule()
# Ricker's optimum of mode 1 shuts both valves, which would make IDV16 equal to normal operation. So that mode
# has positions near the base case of Downs and Vogel.
DEFAULT_VALVES = {1: Valves(47.0, 22.21), 3: Valves(MODES[3].steam_valve, MODES[3].recycle_valve)}


def _simulate_samples(
    mode: int, schedule: Schedule, valves: Valves, fault: int, load: float, rng: np.random.Generator
) -> np.ndarray:
    """Return one run as samples x tags. It ends early if the plant shuts down."""
    if not (find_spec("tep_studio") and find_spec("numba")):
        raise WcnnError("Simulating TE needs the extra `te`. In a checkout of wcnn, run: pip install '.[te]'")
    from wcnn.plants import te_control

    # Noise shared between modes would leak into a test of one mode's model on the other mode.
    if mode != DEFAULT_MODE:
        rng = rng.spawn(mode)[-1]
    # The kernel's generator is multiplicative: it needs a large odd seed.
    seed = int(rng.integers(2**30, 2**31)) * 2 + 1
    warm_up_samples = schedule.count_samples(WARM_UP_HOURS)
    onset = warm_up_samples + schedule.count_samples(schedule.normal_hours)
    sample_count = onset + schedule.count_samples(schedule.fault_hours)
    rows = te_control.simulate_closed_loop(
        mode, valves, fault, load, seed, schedule.period, sample_count, onset
    )
    return rows[warm_up_samples:]


def plant(
    mode: int = DEFAULT_MODE, schedule: Schedule = PAPER_SCHEDULE, valves: tuple[float, float] | None = None
) -> Plant:
    """Return the plant description that `wcnn.simulate` and `wcnn.simulate_run` take.

    Args:
        mode: The operating mode: 1 makes equal masses of G and H, and 3 makes 90% G.
        schedule: The sample period and the length of a run.
        valves: The positions of the steam valve and the recycle valve. By default, the mode's.

    Returns:
        The plant in that mode.

    Example:
        >>> from wcnn.plants import te
        >>> wcnn.simulate(te.plant(1, te.Schedule(period=180, normal_hours=8, fault_hours=20)), "runs/")
    """
    if mode not in MODES:
        raise WcnnError(f"TE is not simulated in mode {mode}. Choose mode 1 or 3.")
    # A sample falls on a step of the solver, which is 1.8 s.
    if schedule.period <= 0 or 3600 % schedule.period or schedule.period % 9:
        raise WcnnError(
            f"TE cannot be sampled every {schedule.period} s. Choose a multiple of 9 that divides 3,600."
        )
    if schedule.normal_hours < 1 or schedule.fault_hours < 0:
        raise WcnnError(f"normal_hours must be at least 1 and fault_hours at least 0 in {schedule}.")
    valves = Valves(*map(float, valves or DEFAULT_VALVES[mode]))
    if not all(0 <= position <= 100 for position in valves):
        raise WcnnError(f"valves must be two positions from 0 to 100, not {tuple(valves)}.")
    name = "te" if mode == DEFAULT_MODE else f"te-mode{mode}"
    if valves != (MODES[mode].steam_valve, MODES[mode].recycle_valve):
        name += f"-steam{valves.steam}-recycle{valves.recycle}"
    if schedule != PAPER_SCHEDULE:
        name += f"-{schedule.period}s-{schedule.normal_hours}h-{schedule.fault_hours}h"
    return Plant(
        name=name,
        version=VERSION,
        tags=TAGS,
        period=schedule.period,
        onset=schedule.count_samples(schedule.normal_hours),
        fault_prefix="idv",
        fault_count=28,
        default_faults=range(1, 21),
        simulate=partial(_simulate_samples, mode, schedule, valves),
    )
