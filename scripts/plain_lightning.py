"""A stage's network trained as a Lightning tutorial would: the baseline of `throughput.py`.

It has a map-style Dataset, a DataLoader, the scaling and ptwt inside `forward`, and float32.
"""

import os

import lightning
import ptwt
import torch
from torch.utils.data import DataLoader, Dataset

from wcnn.networks import PooledCNN, build_network
from wcnn.networks.cascade import compute_stage_inputs


class PlainWindows(Dataset):
    def __init__(self, data):
        self.runs = data.corpus.segments["train"]
        self.outputs = data.outputs
        self.window = data.config.model.window
        self.ends = [
            (run, end)
            for run in self.runs
            for end in range(self.window - 1, len(run))
            if self.outputs[run.classes[end]] >= 0
        ]

    def __len__(self):
        return len(self.ends)

    def __getitem__(self, index):
        run, end = self.ends[index]
        return torch.tensor(run.values[end + 1 - self.window : end + 1]), self.outputs[run.classes[end]]


class PlainWavelet(torch.nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def forward(self, windows):
        name = self.settings.name
        bands = ptwt.wavedec(windows, name, mode="symmetric", level=self.settings.level, axis=1)
        if self.settings.coefficients:
            return torch.cat(bands, 1)
        approximation = [bands[0], *map(torch.zeros_like, bands[1:])]
        return ptwt.waverec(approximation, name, axis=1)[:, : windows.shape[1]]


class PlainModule(lightning.LightningModule):
    def __init__(self, data):
        super().__init__()
        self.front = data.front
        self.settings = data.config.model
        self.network = build_network(data.shape, len(data.output_names), data.settings)
        self.network.wavelet = PlainWavelet(data.settings.wavelet)
        if isinstance(self.network, PooledCNN):
            self.network.compute_bands = lambda x: self.network.wavelet(x - x.mean(1, keepdim=True))

    def training_step(self, batch, index):
        windows, targets = batch
        logits = self.network(compute_stage_inputs(self.front, self.settings, windows))
        return torch.nn.functional.cross_entropy(logits, targets)

    def configure_optimizers(self):
        # `foreach` is the default on a GPU, and named so that a CPU counts the same operations.
        return torch.optim.AdamW(self.parameters(), 1e-4, foreach=True)


def fit_plain(data, callback):
    """Train one epoch of the stage's `steps`, on a GPU if there is one."""
    has_gpu = torch.cuda.is_available()
    worker_count = min(4, (os.cpu_count() or 1) - 1) if has_gpu else 0
    loader = DataLoader(
        PlainWindows(data),
        data.settings.batch_size,
        shuffle=True,
        num_workers=worker_count,
        pin_memory=has_gpu,
    )
    trainer = lightning.Trainer(
        accelerator="cuda" if has_gpu else "cpu",
        devices=1,
        max_epochs=1,
        limit_train_batches=data.settings.steps,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(PlainModule(data), loader)
