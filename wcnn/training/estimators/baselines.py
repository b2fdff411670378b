"""Baseline models: fitting the SVM, and pretraining the deep belief network's Boltzmann machines (RBMs)."""

from itertools import combinations, product

import numpy as np
import torch
from sklearn.metrics import recall_score
from sklearn.svm import SVC
from torch import Tensor, nn

from wcnn.networks.baselines import DeepBeliefNetwork, KernelSVM
from wcnn.training.datamodules import PlantDataModule

SVM_WINDOW_COUNT = 6000  # The solver's memory is quadratic in this.
SVM_GAMMAS = (0.1, 0.5, 2.5)  # divided by the median squared distance between training windows
SVM_PENALTIES = (1, 10, 100, 1000)
RBM_EPOCH_COUNT = 3


def _compute_rbf_kernel(distances: Tensor, gamma: float) -> np.ndarray:
    return (-gamma * distances).exp().numpy()


def _to_state_dict(svc: SVC, vectors: Tensor, targets: np.ndarray, gamma: float) -> dict[str, Tensor]:
    """Return a fitted SVC as a `KernelSVM` state dict, with a weight column for each pair of classes."""
    support_classes = targets[svc.support_]
    # libsvm stores the weights of the pair (i, j) in row j - 1 for class i's vectors and in row i for j's.
    columns = [
        svc.dual_coef_[j - 1] * (support_classes == i) + svc.dual_coef_[i] * (support_classes == j)
        for i, j in combinations(range(len(svc.classes_)), 2)
    ]
    sign = -1 if len(svc.classes_) == 2 else 1  # scikit-learn flips the signs of a binary SVC.
    state = {
        "vectors": vectors[svc.support_],
        "weights": sign * np.stack(columns, axis=1),
        "intercepts": sign * svc.intercept_,
        "gamma": gamma,
    }
    return {name: torch.as_tensor(value, dtype=torch.float32) for name, value in state.items()}


def fit_svm(network: KernelSVM, data: PlantDataModule) -> None:
    """Fit an SVM and load it into `network`. A grid search on macro validation recall selects C and gamma."""
    train = data.windows("train")
    # A class without a single-class window is learned from the windows that contain its onset.
    is_eligible = train.is_single_class | ~np.isin(train.classes, train.classes[train.is_single_class])
    train_indices = train.select_balanced(SVM_WINDOW_COUNT, (train.classes >= 0) & is_eligible)
    train_targets = train.classes[train_indices]
    vectors, train_distances = network.compute_squared_distances(train.get_batch(train_indices))

    validation = data.windows("validation")
    is_eligible = validation.is_single_class & (validation.classes >= 0)
    indices = validation.select_balanced(SVM_WINDOW_COUNT // 3, is_eligible)
    targets = validation.classes[indices]
    _, distances = network.compute_squared_distances(validation.get_batch(indices), vectors)

    def fit_svc(gamma: float, penalty: float) -> SVC:
        svc = SVC(C=penalty, kernel="precomputed", class_weight="balanced")
        return svc.fit(_compute_rbf_kernel(train_distances, gamma), train_targets)

    def compute_recall(gamma: float, penalty: float) -> float:
        predictions = fit_svc(gamma, penalty).predict(_compute_rbf_kernel(distances, gamma))
        return recall_score(targets, predictions, labels=np.unique(targets), average="macro")

    gammas = np.array(SVM_GAMMAS) / float(train_distances.median())
    gamma, penalty = max(product(gammas, SVM_PENALTIES), key=lambda pair: compute_recall(*pair))
    network.load_state_dict(_to_state_dict(fit_svc(gamma, penalty), vectors, train_targets, gamma))


def _pretrain_rbm(
    network: DeepBeliefNetwork, rbm: nn.Module, depth: int, data: PlantDataModule
) -> list[float]:
    """Train the RBM at `depth` on the features of those below it, and return each epoch's MSE."""
    weight = rbm.get_parameter("weight")
    hidden_bias = rbm.get_parameter("bias")
    visible_bias = torch.zeros(weight.shape[1])
    optimizer = torch.optim.Adam([weight, hidden_bias, visible_bias], lr=1e-3)
    batches = data.train_dataloader()
    errors = []
    for epoch in range(RBM_EPOCH_COUNT):
        batches.seed = data.config.seed + 1 + epoch
        total_error = 0.0
        for windows, _ in batches.iterate_batches():
            visible = network.features(windows.cpu(), depth)
            hidden = rbm(visible).sigmoid()
            reconstruction = hidden.bernoulli() @ weight + visible_bias
            if depth > 0:  # Only the first RBM's visible units are Gaussian.
                reconstruction = reconstruction.sigmoid()
            negative_hidden = rbm(reconstruction).sigmoid()

            weight.grad = (negative_hidden.T @ reconstruction - hidden.T @ visible) / len(visible)
            hidden_bias.grad = (negative_hidden - hidden).mean(0)
            visible_bias.grad = (reconstruction - visible).mean(0)
            optimizer.step()
            total_error += float((reconstruction - visible).square().mean())
        errors.append(total_error / len(batches))
    optimizer.zero_grad()
    return errors


@torch.no_grad()
def pretrain_rbms(network: DeepBeliefNetwork, data: PlantDataModule) -> list[list[float]]:
    """Train each RBM by one-step contrastive divergence, and return its reconstruction error by epoch."""
    return [_pretrain_rbm(network, rbm, depth, data) for depth, rbm in enumerate(network.machines)]
