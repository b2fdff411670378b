"""The parser of quality flags: which columns contain them, and which flags are good."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.parsing.column_roles import (
    LONG_QUALITY_NAMES,
    LONG_VALUE_NAMES,
    find_column,
    list_unassigned_columns,
)
from wcnn.data.recording import format_names, normalize_name
from wcnn.errors import WcnnError

_DEFAULT_PATTERNS = ("{tag}.quality", "{tag}_quality", "{tag} quality")

_ALWAYS_GOOD = ("good", "ok")
_DEFAULT_GOOD = ("true", "192", "")  # 192 is OPC DA's code for good.
_GOOD_IF_CONSTANT = re.compile(r"|\W*(good|ok|true|\d+)(\W.*)?")
_FLAG_NAME = re.compile(rf"(?<![a-z])({'|'.join(LONG_QUALITY_NAMES)})(?![a-z])")
_FLAG = re.compile(r"\W*(ok|(good|bad|uncertain|questionable).*)")


def find_quality_columns(columns: Sequence[str], pattern: str | None) -> dict[str, str]:
    """Return the quality column of each of a wide table's `columns` that has one under `data.quality`."""
    by_key = {normalize_name(column): column for column in columns}
    patterns = [pattern] if pattern else _DEFAULT_PATTERNS
    keys = ((tag, normalize_name(template.replace("{tag}", tag))) for tag in columns for template in patterns)
    return {tag: by_key[key] for tag, key in keys if key in by_key}


def find_long_quality_column(columns: Sequence[str], settings: DataConfig) -> str | None:
    """Return a long table's quality column: the one in `data.quality`, or else one with a default name."""
    return find_column(columns, [*filter(None, [settings.quality]), *LONG_QUALITY_NAMES])


@lru_cache(maxsize=256)
def _normalize_flag(text: str) -> str:
    """Return the form in which flags are compared: without case, and with `192.0` as `192`."""
    key = re.sub(r"^(-?\d+)[.,]0*$", r"\1", normalize_name(text))
    return "" if key in ("nan", "<na>") else key


def find_undeclared_flags(frame: pd.DataFrame, settings: DataConfig) -> dict[str, str | None]:
    """Return the columns of a wide table that are not declared as quality, and that seem to hold flags.

    Such a column is named like `Status`, and has a word such as `Good`, or mostly OPC's code 192, or
    qualifies a table's only other column, `Value`.

    Returns:
        For each, a message with the settings that declare it, or None if all of its flags are good.
    """
    messages: dict[str, str | None] = {}
    state_words = set(map(normalize_name, settings.states))
    for name in list_unassigned_columns(frame.columns, settings):
        if not _FLAG_NAME.search(normalize_name(name)):
            continue
        flags = [_normalize_flag(str(cell)) for cell in frame[name].value_counts().index[:10]]
        is_beside_value = frame.shape[1] == 2 and find_column(frame.columns, LONG_VALUE_NAMES)
        has_flags = is_beside_value or flags[:1] == ["192"] or any(map(_FLAG.fullmatch, flags))
        if not has_flags or state_words.intersection(flags):
            continue
        tag = max((other for other in frame.columns if other != name and other in name), key=len, default="")
        pattern = name.replace(tag, "{tag}", 1) if tag and not _FLAG_NAME.fullmatch(name.lower()) else name
        message = (
            f"column {name} seems to hold quality flags ({format_names(flags)}). If so, set data.quality to "
            f"'{pattern}' and list the good flags in data.good_quality; if not, list it in data.ignore"
        )
        messages[name] = None if len(flags) <= 1 and all(map(_GOOD_IF_CONSTANT.fullmatch, flags)) else message
    return messages


class QualityParser:
    """Classifies flags. `Good` and `OK` are good, and so are `data.good_quality` or else the defaults."""

    def __init__(self, settings: DataConfig) -> None:
        self.is_configured = settings.good_quality is not None
        flags = _DEFAULT_GOOD if settings.good_quality is None else settings.good_quality
        self._good_flags = {*_ALWAYS_GOOD, *map(_normalize_flag, flags)}

    def is_good(self, flag: object) -> bool:
        """Return whether `flag` marks a good value. None is an empty cell."""
        return _normalize_flag("" if flag is None else str(flag)) in self._good_flags

    def find_bad_rows(self, column: pd.Series) -> np.ndarray:
        """Return a mask of the rows whose flag is not good.

        Raises:
            WcnnError: If `data.good_quality` is not set, unless all flags are one good word or one number.
        """
        codes, cells = pd.factorize(column, use_na_sentinel=False)
        if self.is_configured:
            return ~np.array([self.is_good(cell) for cell in cells], dtype=bool)[codes]
        flags = dict.fromkeys("" if pd.isna(cell) else _normalize_flag(str(cell)) for cell in cells)
        if len(flags) > 1 or not all(map(_GOOD_IF_CONSTANT.fullmatch, flags)):
            raise WcnnError(
                f"column {column.name} has the quality flags {format_names(flags)}. "
                "List the good ones in data.good_quality."
            )
        return np.zeros(len(column), dtype=bool)
