"""Ricker's multiloop control of the Tennessee Eastman plant, compiled with Numba around its C kernel.

The gains and limits are those of Ricker (1996), and serve both modes. Time is in hours. The names xmeas
(measurements), xmv (valves) and idv (disturbances) are those of Downs and Vogel.
"""

import ctypes
from typing import Any

import numba
import numpy as np
from tep_studio.simulation import native
from tep_studio.simulation.modes import mode_initial_state

from wcnn.plants.te_modes import MODES, Mode

STEP_HOURS = 0.0005
STEPS_PER_ANALYSIS = 200
MAX_RAMP = 0.3 * 22.95 / 24 * STEP_HOURS  # of the production set point, in one step
MEASUREMENT_COUNT = 41
VALVE_COUNT = 12
FAULT_COUNT = 28
STATE_COUNT = 50  # The last `VALVE_COUNT` of them are the valves' positions.

# One PI loop per row: the measurement's number, Kc, Ti, and the output's lowest and highest value.
LOOPS = np.array(
    [
        (17, 3.2, 2, -30, 30),  # production -> trim
        (15, -2e-4, 200 / 60, 0, 100),  # stripper level -> r7
        (12, -1e-3, 200 / 60, 0, 100),  # separator level -> r6
        (8, 0.8, 1, 0, 120),  # reactor level -> separator temperature
        (7, -1e-4, 20 / 60, 0, 100),  # reactor pressure -> r5
        (40, -0.4, 100 / 60, -np.inf, np.inf),  # G in product -> Eadj
        (9, -8, 7.5 / 60, 0, 100),  # reactor temperature -> xmv10
        (11, -4, 15 / 60, 0, 100),  # separator temperature -> xmv11
        (2, 1.6e-6, 0.001 / 60, 0, 100),  # D feed -> xmv1
        (3, 1.8e-6, 0.001 / 60, 0, 100),  # E feed -> xmv2
        (1, 0.01, 0.001 / 60, 0, 100),  # A feed -> xmv3
        (4, 0.003, 0.001 / 60, 0, 100),  # A and C feed -> xmv4
        (10, 0.01, 0.001 / 60, 0, 100),  # purge -> xmv6
        (14, 4e-4, 0.001 / 60, 0, 100),  # separator flow -> xmv7
        (17, 4e-4, 0.001 / 60, 0, 100),  # stripper flow -> xmv8
    ]
)
# The columns of LOOPS.
MEASUREMENT, GAIN, RESET_TIME, MIN_OUTPUT, MAX_OUTPUT = range(5)
# The rows of LOOPS, by controlled variable.
PRODUCTION, STRIPPER_LEVEL, SEPARATOR_LEVEL, REACTOR_LEVEL, PRESSURE, COMPOSITION = range(6)
REACTOR_TEMPERATURE, SEPARATOR_TEMPERATURE = range(6, 8)
D_FEED, E_FEED, A_FEED, AC_FEED, PURGE, SEPARATOR_FLOW, STRIPPER_FLOW = range(8, 15)


@numba.njit(cache=True)
def _compute_set_points(
    mode: Mode, outputs: np.ndarray, production: float, a_ratio: float, ac_ratio: float
) -> tuple[float, ...]:
    """Return each loop's set point. A flow's is a ratio (Ricker's r1 to r7) times the production index."""
    production_index = 100 * production / 22.89 + outputs[PRODUCTION]
    g = mode.g_in_product
    d_ratio = 1.5192e-3 * g * g + 0.59446 * g + 0.2769 - 32 * outputs[COMPOSITION] / production_index
    e_ratio = -1.1377e-3 * g * g - 0.80893 * g + 91.06 + 46 * outputs[COMPOSITION] / production_index
    return (
        production,
        50.0,  # stripper level
        50.0,  # separator level
        65.0,  # reactor level
        2800.0,  # reactor pressure
        mode.g_in_product,
        mode.reactor_temperature,
        outputs[REACTOR_LEVEL],  # separator temperature
        d_ratio * production_index,
        e_ratio * production_index,
        a_ratio * production_index,
        ac_ratio * production_index,
        outputs[PRESSURE] * production_index,  # purge
        outputs[SEPARATOR_LEVEL] * production_index,  # separator flow
        outputs[STRIPPER_LEVEL] * production_index,  # stripper flow
    )


@numba.njit(cache=True)
def _compute_valve_positions(valves: tuple[float, float], outputs: np.ndarray) -> tuple[float, ...]:
    """Return xmv_1 to xmv_12. The recycle valve closes as the condenser's coolant valve nears saturation."""
    steam, recycle = valves
    override = 2 * max(0.0, outputs[SEPARATOR_TEMPERATURE] - 90)
    recycle = min(max(recycle - override, 0.0), 100.0)
    return (
        outputs[D_FEED],
        outputs[E_FEED],
        outputs[A_FEED],
        outputs[AC_FEED],
        recycle,
        outputs[PURGE],
        outputs[SEPARATOR_FLOW],
        outputs[STRIPPER_FLOW],
        steam,
        outputs[REACTOR_TEMPERATURE],
        outputs[SEPARATOR_TEMPERATURE],
        100.0,  # agitator
    )


@numba.njit(cache=True)
def _compute_pi_output(loop: int, output: float, error: float, last_error: float) -> float:
    """Return a PI loop's output after one step, in velocity form."""
    increment = LOOPS[loop, GAIN] * (error - last_error + STEP_HOURS / LOOPS[loop, RESET_TIME] * error)
    return min(max(output + increment, LOOPS[loop, MIN_OUTPUT]), LOOPS[loop, MAX_OUTPUT])


@numba.njit(cache=True)
def _run_closed_loop(
    kernel: Any,
    handle: int,
    state: np.ndarray,
    mode: Mode,
    valves: tuple[float, float],
    load: float,
    fault: int,
    onset: int,
    sample_count: int,
    steps_per_sample: int,
) -> np.ndarray:
    """Return one row per sample, up to a shutdown. The kernel accesses arrays through their addresses."""
    set_inputs, derivatives, measure, shutdown_code = kernel
    rows = np.empty((sample_count, MEASUREMENT_COUNT + VALVE_COUNT))
    xmeas = np.zeros(MEASUREMENT_COUNT)
    xmv = state[STATE_COUNT - VALVE_COUNT :].copy()
    idv = np.zeros(FAULT_COUNT)
    derivative = np.zeros(STATE_COUNT)
    midpoint = np.zeros(STATE_COUNT)
    unused = np.zeros(96)  # receives the kernel's other outputs

    outputs = mode.outputs.copy()
    errors = mode.errors.copy()
    production = mode.production
    target = load * mode.production
    a_ratio = mode.a_ratio
    ac_ratio = mode.ac_ratio
    last_a_error = mode.a_error
    last_ac_error = mode.ac_error
    set_inputs(handle, xmv.ctypes.data, idv.ctypes.data)

    for step in range(sample_count * steps_per_sample):
        time = step * STEP_HOURS
        row = step // steps_per_sample
        scratch = unused.ctypes.data
        measure(handle, time, state.ctypes.data, xmeas.ctypes.data, scratch, scratch, scratch, scratch)
        if shutdown_code(handle) != 0:
            row_count = (step + steps_per_sample - 1) // steps_per_sample
            return rows[:row_count]

        # Two slow loops control A and C in the reactor's feed, once per analyzer sample.
        if step % STEPS_PER_ANALYSIS == 0:
            a_in_feed = xmeas[22]  # xmeas_23, in mole percent. xmeas_25 is C.
            a_and_c = a_in_feed + xmeas[24]
            a_error = mode.a_percent - 100 * a_in_feed / a_and_c
            ac_error = mode.a_and_c - a_and_c
            a_increment = 2e-4 * (a_error - last_a_error + 0.1 * a_error)
            ac_increment = 3e-4 * (ac_error - last_ac_error + 0.05 * ac_error)
            a_ratio = a_ratio + a_increment
            ac_ratio = ac_ratio + ac_increment - a_increment
            last_a_error = a_error
            last_ac_error = ac_error

        # Valves and inner set points take each loop's output of the previous step. Without this
        # delay a recorded valve would cancel its sensor's noise exactly, as no real one does.
        production += min(max(target - production, -MAX_RAMP), MAX_RAMP)
        set_points = _compute_set_points(mode, outputs, production, a_ratio, ac_ratio)
        positions = _compute_valve_positions(valves, outputs)
        for valve in range(VALVE_COUNT):
            xmv[valve] = positions[valve]
        for loop in range(len(LOOPS)):
            error = set_points[loop] - xmeas[int(LOOPS[loop, MEASUREMENT]) - 1]
            outputs[loop] = _compute_pi_output(loop, outputs[loop], error, errors[loop])
            errors[loop] = error

        if step % steps_per_sample == 0:
            rows[row, :MEASUREMENT_COUNT] = xmeas
            rows[row, MEASUREMENT_COUNT:] = xmv
        # The fault starts just after the last normal sample, so the first row that is labeled
        # with it is the first that can show it.
        if fault and row == onset - 1:
            idv[fault - 1] = 1.0
        set_inputs(handle, xmv.ctypes.data, idv.ctypes.data)

        # One step of the midpoint method.
        derivatives(handle, time, state.ctypes.data, derivative.ctypes.data)
        for i in range(STATE_COUNT):
            midpoint[i] = state[i] + STEP_HOURS / 2 * derivative[i]
        derivatives(handle, time + STEP_HOURS / 2, midpoint.ctypes.data, derivative.ctypes.data)
        for i in range(STATE_COUNT):
            state[i] += STEP_HOURS * derivative[i]
    return rows


def _get_address(pointer: Any) -> int:
    return int(native.ffi.cast("uintptr_t", pointer))


def _get_kernel_function(name: str, return_type: Any, *argument_types: Any) -> Any:
    """Return a kernel function as a ctypes pointer that Numba can call. Its first argument is the handle."""
    signature = ctypes.CFUNCTYPE(return_type, ctypes.c_size_t, *argument_types)
    return signature(_get_address(native.ffi.addressof(native.lib, name)))


def simulate_closed_loop(
    mode: int,
    valves: tuple[float, float],
    fault: int,
    load: float,
    seed: int,
    period: int,
    sample_count: int,
    onset: int,
) -> np.ndarray:
    """Return `sample_count` rows of 41 measurements and 12 valves, or fewer if the plant shuts down.

    `fault` (0 for none) starts at row `onset`. `load` is relative to nominal production. `seed` must be a
    large odd number, and `period` (in seconds) a whole number of solver steps. `valves` is xmv_9 and xmv_5.
    """
    array = ctypes.c_size_t
    double = ctypes.c_double
    functions = (
        _get_kernel_function("tep_set_inputs", None, array, array),
        _get_kernel_function("tep_derivatives", ctypes.c_int, double, array, array),
        _get_kernel_function("tep_outputs", ctypes.c_int, double, *[array] * 6),
        _get_kernel_function("tep_shutdown_code", double),
    )
    kernel = native.NativeTEPKernel()
    # Without a state, the kernel starts from the base case, which lies near mode 1.
    saved_state = None if mode == 1 else mode_initial_state(f"mode{mode}")
    state = kernel.reset(initial_state=saved_state, seed=seed)
    # The compiled loop needs the address of a C model, so it gets its own copy of the kernel's.
    handle = native.ffi.gc(native.lib.tep_create(), native.lib.tep_destroy)
    native.lib.tep_set_model_bytes(handle, native.ffi.from_buffer(kernel.snapshot().model_bytes))
    address = _get_address(handle)
    steps_per_sample = round(period / 3600 / STEP_HOURS)
    return _run_closed_loop(
        functions, address, state, MODES[mode], valves, load, fault, onset, sample_count, steps_per_sample
    )
