"""The detector interface: an estimator fits a detector, and a tracker scores rows with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np


class Explanation(NamedTuple):
    """The attribution of scores to tags. Both arrays are rows x tags.

    Attributes:
        contributions: Each tag's contribution to the score, not negative.
        expected: Each tag's expected value, in plant units.
    """

    contributions: np.ndarray
    expected: np.ndarray


class Scores(NamedTuple):
    """A detector's output for a batch of rows.

    Attributes:
        score: Each row's statistic over its threshold. Above 1 is abnormal.
        explain: Computes the explanation on demand, since only alarms and drift need one.
        drifted: Rows x tags, true outside the trained range. None if all are false.
        starting_up: Whether each row is in the transient after a declared stop, or None if none is.
    """

    score: np.ndarray
    explain: Callable[[], Explanation]
    drifted: np.ndarray | None = None
    starting_up: np.ndarray | None = None

    def select(self, index: np.ndarray | slice) -> "Scores":
        """Return the scores of a subset of the rows."""

        def explain() -> Explanation:
            return Explanation(*(column[index] for column in self.explain()))

        drifted = None if self.drifted is None else self.drifted[index]
        starting_up = None if self.starting_up is None else self.starting_up[index]
        return Scores(self.score[index], explain, drifted, starting_up)


@dataclass(init=False)
class Tracker(ABC):
    """Scores one recording or feed in order. Its `stored` fields are its entire state."""

    @abstractmethod
    def update(self, rows: np.ndarray, missing: np.ndarray) -> Scores:
        """Score the next rows. Any chunking gives the same scores.

        Args:
            rows: Rows x tags in plant units, all finite.
            missing: Rows x tags, true where the value is imputed or seems stuck. In a gap that may be all.
        """

    @abstractmethod
    def correct_recent_rows(self, corrections: np.ndarray) -> None:
        """Add `corrections` (rows x tags) to the latest rows, whose imputed values have been interpolated."""

    @abstractmethod
    def begin_start_up(self) -> None:
        """Prepare for a next row that follows a declared stop of the plant."""


@dataclass(frozen=True)
class Detector(ABC):
    """A fitted detector. Its `stored` fields are saved in the model's directory, under `kind`.

    Attributes:
        meets_budget: Whether its threshold is already set for the false-alarm budget. If not, it flags some
            normal rows, and calibration finds how many consecutive flags raise an alarm.
    """

    kind: ClassVar[str]
    meets_budget: ClassVar[bool]

    @property
    @abstractmethod
    def warm_up_rows(self) -> int:
        """The number of earlier rows that a valid score needs."""

    @property
    @abstractmethod
    def nominal_values(self) -> np.ndarray:
        """Each tag's median or mean in training, in plant units."""

    @property
    def is_stationary(self) -> bool:
        """Whether it expects the plant to keep the levels of training."""
        return True

    @abstractmethod
    def create_tracker(self) -> Tracker:
        """Return a tracker in its initial state."""


class DetectorEstimator(Protocol):
    """A scikit-learn style estimator that fits a detector."""

    def fit(self, X: list[np.ndarray]) -> Self:
        """Fit to contiguous runs of normal operation, each rows x tags."""

    @property
    def detector_(self) -> Detector:
        """The fitted detector."""
