"""The operating modes of the Tennessee Eastman plant: set points, and initial controller states."""

from typing import NamedTuple

import numpy as np


class Mode(NamedTuple):
    """One operating point of Ricker (1995). Numba code takes it, so every number is a float.

    Attributes:
        production: The nominal set point of the product's flow.
        g_in_product: The set point of G in the product, in mole percent.
        reactor_temperature: The set point of the reactor's temperature.
        a_percent: The set point of A over A and C in the reactor's feed, in percent.
        a_and_c: The set point of A and C in the reactor's feed, in mole percent.
        recycle_valve: xmv_5, unless the condenser's override closes it.
        steam_valve: xmv_9.
        outputs: The initial output of each loop, in the order of `te_control.LOOPS`.
        errors: The initial error of each loop.
        a_ratio: The initial ratio of the A feed to production (Ricker's r1).
        ac_ratio: The initial ratio of the A and C feed to production (r4).
        a_error: The initial error of the `a_percent` loop.
        ac_error: The initial error of the `a_and_c` loop.
    """

    production: float
    g_in_product: float
    reactor_temperature: float
    a_percent: float
    a_and_c: float
    recycle_valve: float
    steam_valve: float
    outputs: np.ndarray
    errors: np.ndarray
    a_ratio: float
    ac_ratio: float
    a_error: float
    ac_error: float


# Mode 1 starts from the base case of Downs and Vogel, and moves to its set points during the warm-up.
# Mode 3 starts from Ricker's saved state. There is a row for each loop of `te_control.LOOPS`.
_MODE_1_OUTPUTS, _MODE_3_OUTPUTS, _MODE_3_ERRORS = np.array(
    [
        (0.0, -0.156623, 0.110341),  # trim
        (0.2295, 0.2301, 1.450285),  # r7
        (0.2516, 0.223337, 0.868541),  # r6
        (80.1, 82.459452, -1.296915),  # separator temperature
        (0.00337, 0.000883, 1.886092),  # r5
        (0.0, 0.449303, -0.902931),  # Eadj
        (41.10581288, 35.551807, -0.002529),  # xmv10
        (18.11349055, 90.664992, -0.54942),  # xmv11
        (63.05263039, 88.953589, 1.715582),  # xmv1
        (53.97970677, 8.621313, 17.305402),  # xmv2
        (24.64355755, 19.331318, 0.003112),  # xmv3
        (61.30192144, 51.257455, 0.021429),  # xmv4
        (40.06374673, 8.756919, -0.006677),  # xmv6
        (38.1003437, 29.164747, -0.044397),  # xmv7
        (46.53415582, 39.45061, 0.081115),  # xmv8
    ]
).T.copy()  # The copy makes each array contiguous.

MODES = {
    1: Mode(
        production=22.89,
        g_in_product=53.8,
        reactor_temperature=122.9,
        a_percent=63.137,
        a_and_c=51.0,
        recycle_valve=0.0,
        steam_valve=0.0,
        outputs=_MODE_1_OUTPUTS,
        errors=np.zeros(len(_MODE_1_OUTPUTS)),
        a_ratio=0.00251,
        ac_ratio=0.0935,
        a_error=0.0,
        ac_error=0.0,
    ),
    3: Mode(
        production=18.04,
        g_in_product=90.09,
        reactor_temperature=121.9,
        a_percent=62.11,
        a_and_c=47.43,
        recycle_valve=77.62,
        steam_valve=1.0,
        outputs=_MODE_3_OUTPUTS,
        errors=_MODE_3_ERRORS,
        a_ratio=0.002559,
        ac_ratio=0.099818,
        a_error=0.235482,
        ac_error=-0.51445,
    ),
}
