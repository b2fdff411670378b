"""The TensorBoard logger of a run with two stages."""

from collections.abc import Mapping

from lightning.pytorch.loggers import TensorBoardLogger


class StagesLogger(TensorBoardLogger):
    """Omits metrics that are None, and Lightning's `epoch`, which would take a chart for each stage."""

    def log_metrics(self, metrics: Mapping[str, float | None], step: int | None = None) -> None:
        epoch_tags = ("epoch", "preliminary/epoch", "secondary/epoch")
        scalars = {
            tag: value for tag, value in metrics.items() if tag not in epoch_tags and value is not None
        }
        super().log_metrics(scalars, step)
