"""The rules for one tag's values, which files and feeds share: state words, sentinels and angles."""

import math
from typing import Any

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.parsing.numbers import mark_out_of_range, parse_number_column
from wcnn.data.recording import normalize_name

_SWITCH_STATES = {"on": 1.0, "off": 0.0}


def get_state_numbers(settings: DataConfig, is_analog: bool) -> dict[str, float]:
    """Return the number of each normalized state word.

    In a tag that `is_analog`, which means that it has numbers other than 0 and 1, `Off` is a missing value.
    """
    configured = {normalize_name(word): number for word, number in settings.states.items()}
    return configured if is_analog else _SWITCH_STATES | configured


def has_states(column: pd.Series, settings: DataConfig) -> bool:
    """Return whether the first cells of `column` are all state words."""
    words = set(map(normalize_name, column.head(100).dropna()))
    return bool(words) and words <= get_state_numbers(settings, is_analog=False).keys()


def parse_tag_column(column: pd.Series, decimal: str, settings: DataConfig) -> tuple[np.ndarray, int]:
    """Return one tag's values, with infinity for sentinels, and the count of text cells read as NaN."""
    numbers, text_cell_count = parse_number_column(column, decimal)
    values = mark_out_of_range(numbers, settings.sentinels)
    if text_cell_count:
        states = get_state_numbers(settings, not np.isin(values[np.isfinite(values)], (0, 1)).all())
        rows = np.flatnonzero(np.isnan(values) & column.notna().to_numpy())
        codes, words = pd.factorize(column.iloc[rows])
        values[rows] = np.array([states.get(normalize_name(word), math.nan) for word in words])[codes]
        text_cell_count = int(np.isnan(values[rows]).sum())
    return values, text_cell_count


def wrap_angles(degrees: Any, center: float) -> Any:
    """Add whole turns to one or more angles, so that they are within 180 degrees of `center`."""
    return degrees - 360 * np.floor((np.nan_to_num(degrees, posinf=0) - center + 180) / 360)
