"""The choice of a comparison's columns, and the marks on their best values."""

import io
import re

import numpy as np
import pandas as pd
import pytest

from wcnn import WcnnError
from wcnn.evaluation.comparison import Comparison


def make_comparison(**values_by_key):
    """Return a comparison of one seed each of the models `m0`, `m1` and so on."""
    rows = pd.DataFrame(values_by_key).assign(seed=0).to_dict("records")
    return Comparison({f"m{index}": [row] for index, row in enumerate(rows)})


def find_marked_models(text, pattern):
    return [re.search(r"m\d", line)[0] for line in text.splitlines() if re.search(pattern, line)]


@pytest.mark.parametrize(
    "key, values, expected",
    [
        ("macro_f1", [90, 95, 80], ["m1"]),
        ("false_alarms_per_week", [0.5, 2, 1], ["m0"]),
        ("macro_auroc", [99.991, 99.994, 99.9], ["m0", "m1"]),
        ("weights", [1200.4, 1200.1, 1201], ["m0", "m1"]),
        ("add", [None, 7, 3], ["m2"]),
        ("add", [None, None, 3], []),
        ("custom", [1, 2, 3], []),
    ],
)
def test_best_values_are_marked_in_each_format(key, values, expected):
    comparison = make_comparison(**{key: values})
    assert find_marked_models(repr(comparison), r"\* \d") == expected
    assert find_marked_models(comparison.to_markdown(), r"\| \*\*[\d,.]+\*\* \|") == expected
    assert find_marked_models(comparison.to_latex(), r"& \\textbf\{[\d,.]+\} \\\\") == expected
    means = pd.read_csv(io.StringIO(comparison.to_csv()))[f"{key} (mean)"]
    np.testing.assert_allclose(means, np.array(values, dtype=float))


def test_direction_can_be_set_or_removed():
    comparison = make_comparison(macro_f1=[1, 2], custom=[3, 4])
    columns = {
        "a": ("custom", "max"),
        "b": (lambda run: run["custom"], "min"),
        "c": ("macro_f1", None),
        "d": "macro_f1",
    }
    assert comparison.table(columns, 0, "[{}]").to_numpy().tolist() == [
        ["3", "[3]", "1", "1"],
        ["[4]", "4", "2", "[2]"],
    ]


def test_keys_select_nested_and_derived_metrics():
    classes = {
        "valve 1.2": {"f1": 80.0, "detection_delay": 4.0, "missed_detection": 1, "missed_diagnosis": 4},
        "leak": {"f1": 90.0, "detection_delay": 2.0, "missed_detection": 2},
        "normal": {"f1": 99.0, "detection_delay": None, "missed_detection": 0},
    }
    comparison = make_comparison(classes=[classes], comparator=[{"far": 0.5}])
    keys = [
        "classes.valve 1.2.f1",
        "comparator.far",
        "mean_detection_delay",
        "missed_episodes",
        "missed_diagnoses",
    ]
    assert comparison.to_frame(keys).iloc[0].to_dict() == {
        "valve 1.2: F1, %": 80,
        "FAR, %": 0.5,
        "Detection delay, min": 3,
        "Episodes missed": 3,
        "Diagnoses missed": 4,
    }


def test_metric_that_an_older_run_lacks_is_blank():
    comparison = Comparison({"old": [{"seed": 0}], "new": [{"seed": 0, "macro_f1": 90.0}]})
    assert comparison.table(["macro_f1", "macro_auroc"]).to_numpy().tolist() == [["-", "-"], ["90.00", "-"]]


@pytest.mark.parametrize(
    "columns, message",
    [
        (["hard"], "hard is not a numeric metric"),
        (["classes.leek.f1"], "Did you mean classes.leak.f1"),
        ({"F1": ("macro_f1", "high")}, "The column F1 must be"),
    ],
)
def test_invalid_column_is_rejected(columns, message):
    with pytest.raises(WcnnError, match=message):
        make_comparison(hard=[["leak"]], classes=[{"leak": {"f1": 1.0}}]).table(columns)
