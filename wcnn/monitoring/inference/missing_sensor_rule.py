"""Which diagnoses remain reliable while a sensor has failed."""

from dataclasses import dataclass

import numpy as np

from wcnn.serialization import stored, stored_if_set


@dataclass(frozen=True)
class MissingSensorRule:
    """Misclassifications of held-out windows with one tag imputed at a time, as tags x classes masks.

    Attributes:
        imitated: Without the tag, normal operation is classified as the fault. The detector must confirm it.
        ambiguous: Without the tag, other faults are classified as this one. Its status is `unknown`.
        hidden: Without the tag, the fault is classified as normal. Readings list it as `undetectable`.
    """

    imitated: np.ndarray = stored("imitated-by-normal")
    ambiguous: np.ndarray = stored("ambiguous-names")
    hidden: np.ndarray | None = stored_if_set("hidden-faults")

    def find_imitated_faults(self, imputed: np.ndarray) -> np.ndarray:
        """Return rows x classes: the faults that each row's imputed tags (rows x tags) can imitate."""
        return imputed @ self.imitated

    def is_ambiguous(self, failed: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return whether each row's failed sensors (rows x tags) make its label ambiguous."""
        return (failed & self.ambiguous.T[labels]).any(axis=1)

    def find_hidden_faults(self, failed: np.ndarray) -> np.ndarray:
        """Return rows x classes: the faults that each row's failed sensors (rows x tags) hide."""
        return failed @ (np.zeros_like(self.imitated) if self.hidden is None else self.hidden)

    def list_hiding_tags(self, label: int) -> list[int]:
        """Return the indices of the tags without which a class is classified as normal."""
        return [] if self.hidden is None else self.hidden[:, label].nonzero()[0].tolist()
