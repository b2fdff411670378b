"""Class labels: parsing of a label column, and one spelling of each class name across recordings."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatch

import numpy as np
import pandas as pd

from wcnn.config import NORMAL, DataConfig
from wcnn.data import size_limits
from wcnn.data.recording import Recording, make_natural_sort_key, normalize_name
from wcnn.errors import WcnnError

EMPTY_LABEL_COLUMN = "rows under an empty label column, read as normal"  # a key of `Recording.notes`
_BLANKS = {"", "nan", "<na>"}  # as programs write an empty cell
NUMERIC_BLANKS = _BLANKS | {"na", "n/a", "#n/a", "null", "none"}


def normalize_cells(column: pd.Series) -> np.ndarray:
    """Return each cell as stripped text. `1.0` becomes `1`, and an empty cell the empty string."""
    codes, cells = pd.factorize(column)
    texts = [re.sub(r"^(-?\d+)[.,]0*$", r"\1", str(cell).strip("\0").strip()) for cell in cells]
    return np.array([*texts, ""], dtype=object)[codes]  # An empty cell has the code -1.


def find_blank_labels(texts: np.ndarray) -> np.ndarray:
    """Return a mask of the `texts` that mean an empty cell. `None` and `NA` do so only among numbers."""
    keys = [normalize_name(text) for text in texts]
    non_blank_keys = set(keys) - NUMERIC_BLANKS
    are_numbers = non_blank_keys and all(re.fullmatch(r"-?\d+([.,]\d+)?", key) for key in non_blank_keys)
    blank_keys = NUMERIC_BLANKS if are_numbers else _BLANKS
    return np.array([key in blank_keys for key in keys], dtype=bool)


def find_file_class(name: str, settings: DataConfig) -> str | None:
    """Return the class of the first `data.classes` pattern that matches a recording or its file, or None."""
    names = (name, name.partition("#")[0])
    classes = settings.classes.items()
    return next((label for pattern, label in classes if any(fnmatch(text, pattern) for text in names)), None)


def to_labels(column: pd.Series, name: str, settings: DataConfig) -> np.ndarray:
    """Return each row's class name. A blank cell is normal.

    If the file's `name` matches a pattern in `data.classes`, that pattern's class replaces every fault label.
    """
    normal_keys = {NORMAL, *map(normalize_name, settings.normal)}
    file_class = find_file_class(name, settings)
    codes, texts = pd.factorize(normalize_cells(column))
    names = [
        NORMAL if is_blank or normalize_name(text) in normal_keys else file_class or text
        for text, is_blank in zip(texts, find_blank_labels(texts))
    ]
    return np.array(names, dtype=object)[codes]


def unify_class_names(recordings: Sequence[Recording], known: Iterable[str] = ()) -> list[Recording]:
    """Return `recordings` with one spelling of each class name. Those that change are copied.

    The spelling in `known`, such as a model's classes, takes precedence, and otherwise the first one seen.
    More than `size_limits.MAX_CLASSES` classes raise WcnnError.
    """
    spellings = {normalize_name(name): name for name in (NORMAL, *known)}
    unified = []
    for recording in recordings:
        codes, names = pd.factorize(recording.labels)
        canonical_names = [spellings.setdefault(normalize_name(name), name) for name in names]
        if canonical_names != list(names):
            recording = replace(recording, labels=np.array(canonical_names, dtype=object)[codes])
        unified.append(recording)
    if len(spellings) > size_limits.MAX_CLASSES:
        raise WcnnError(
            f"The labels name {len(spellings):,} classes and the limit is {size_limits.MAX_CLASSES}. "
            "Check that data.label names the right column."
        )
    return unified


def list_class_names(recordings: Sequence[Recording]) -> list[str]:
    """Return normal, then the faults in natural order, for the result of `read` or `unify_class_names`."""
    names = {name for recording in recordings for name in pd.unique(recording.labels)}
    return [NORMAL, *sorted(names - {NORMAL}, key=make_natural_sort_key)]
