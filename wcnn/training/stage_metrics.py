"""The macro F1 and AUROC that a stage's module logs."""

import warnings

from torch import Tensor
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score


class MacroScores(MetricCollection):
    """Each class's F1 and one-vs-rest AUROC. `update` takes probabilities, windows x classes, and targets."""

    def __init__(self, class_count: int) -> None:
        f1 = MulticlassF1Score(class_count, average=None, validate_args=False)
        with warnings.catch_warnings(action="ignore"):  # that the exact AUROC stores every probability
            auroc = MulticlassAUROC(class_count, average=None, validate_args=False)
        super().__init__({"macro_f1": f1, "macro_auroc": auroc}, compute_groups=False)

    def compute_means(self, is_present: Tensor) -> dict[str, Tensor]:
        """Return the means in percent over the classes of the mask `is_present`, and reset the state.

        torchmetrics' own macro average would count an absent class as 0. The AUROC needs two classes.
        """
        with warnings.catch_warnings(action="ignore"):  # about each absent class
            means = {name: 100 * values[is_present].mean() for name, values in self.compute().items()}
        self.reset()
        if is_present.sum() < 2:
            del means["macro_auroc"]
        return means
