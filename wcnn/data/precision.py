"""Tolerances for floating-point rounding error.

Values are float64. A source may still have rounded them to float32, or have computed them, so that a constant
differs in its last bits.
"""

import math
import sys

import numpy as np

SIGNIFICANT_DIGITS = 13  # Later digits are the rounding error of float64 arithmetic, such as an average.
FLOAT32_DIGITS = 7
DISPLAY_DIGITS = 4
MAX_FLOAT32_ERROR = 0.5  # A larger difference is a real change, even if float32 rounding would explain it.


def round_significant(
    values: np.ndarray, digits: int = SIGNIFICANT_DIGITS, min_scale: np.ndarray | float = 0.0
) -> np.ndarray:
    """Round values to `digits` significant digits, but to no coarser unit than `1 / min_scale`."""
    magnitudes = np.fmin(np.abs(values), sys.float_info.max) + 1e-30
    scale = np.maximum(10.0 ** (digits - 1) / 10 ** np.floor(np.log10(magnitudes)), min_scale)
    return np.rint(values * scale) / scale


def is_constant(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return whether the ends of each finite range differ by float64 rounding error at most."""
    return np.isclose(low, high, rtol=10.0**-SIGNIFICANT_DIGITS, atol=0)


def compute_float32_tolerance(values: np.ndarray) -> np.ndarray:
    """Return how far a float32 source's version of each value may be from it."""
    return np.minimum(10.0**-FLOAT32_DIGITS * np.abs(values), MAX_FLOAT32_ERROR)


def to_shortest_decimal(value: float) -> float:
    """Return a value that came from float32 by its shortest digits (87.2), and any other unchanged."""
    narrowed = np.float32(value)
    shortest = float(str(narrowed))
    is_float32 = float(narrowed) == value and abs(shortest - value) < MAX_FLOAT32_ERROR
    return shortest if is_float32 else float(value)


def round_for_display(value: float, reference: float) -> float:
    """Round `value` to four significant digits, but keep its integer part and two of `value - reference`."""
    if not math.isfinite(value) or not value:
        return value
    offset = abs(value - reference)
    decimals = max(DISPLAY_DIGITS - 1 - math.floor(math.log10(abs(value))), 0)
    if 0 < offset < math.inf:
        decimals = max(decimals, 1 - math.floor(math.log10(offset)))
    return round(value, decimals)
