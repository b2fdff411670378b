"""The macro F1 and AUROC of a stage, against scikit-learn."""

import lightning
import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

from wcnn.training import PreliminaryModule


@pytest.mark.parametrize("present", [[0, 1, 2, 3], [0, 3], [2]], ids=str)
def test_module_logs_means_over_present_classes(present):
    torch.manual_seed(0)
    module = PreliminaryModule([16, 3], list("abcd"), {"layers": "Mix(4)", "wavelet": None}).eval()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    for split, evaluate in {"val": trainer.validate, "test": trainer.test}.items():
        windows, targets = 3 * torch.randn(90, 16, 3), torch.tensor(present)[torch.arange(90) % len(present)]
        (logged,) = evaluate(module, DataLoader(TensorDataset(windows, targets), 32), verbose=False)
        probabilities = module.predict_step(windows).detach().numpy()
        f1 = f1_score(targets, probabilities.argmax(1), labels=present, average="macro")
        assert logged[f"preliminary/{split}_macro_f1"] == pytest.approx(100 * f1, abs=1e-3)
        auroc = None
        if len(present) > 1:
            auroc = 100 * np.mean(
                [roc_auc_score(targets == index, probabilities[:, index]) for index in present]
            )
        assert logged.get(f"preliminary/{split}_macro_auroc") == pytest.approx(auroc, abs=1e-3)
