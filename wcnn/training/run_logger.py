"""A run's loggers: TensorBoard, and those of `trainer.logger`."""

from collections.abc import Mapping
from pathlib import Path

from lightning.pytorch.loggers import Logger, WandbLogger

from wcnn.config import Config
from wcnn.training.custom_classes import instantiate_classes
from wcnn.training.tensorboard.logger import StagesLogger

_LOGGED_SECTIONS = ("seed", "model.", "split.", "monitor.", "trainer.arguments.")


class RunLogger(StagesLogger):
    """The TensorBoard logger of `root/name/version`, which forwards a run's results to `trainer.logger`.

    Attributes:
        user_loggers: The instances of `trainer.logger`. Both stages share them.
    """

    def __init__(self, root: Path, name: str, version: str, config: Config) -> None:
        super().__init__(root, name, version, default_hp_metric=False)
        self.user_loggers: list[Logger] = instantiate_classes(config, "logger")
        settings = {key: value for key, value in config.flat().items() if key.startswith(_LOGGED_SECTIONS)}
        for logger in self.user_loggers:
            logger.log_hyperparams({"run": f"{name or root.name}/{version}", **settings})

    def _forward_metrics(self, metrics: Mapping[str, float | None], step: int | None) -> None:
        for logger in self.user_loggers:
            logger.log_metrics({name: value for name, value in metrics.items() if value is not None}, step)

    def log_metrics(self, metrics: Mapping[str, float | None], step: int | None = None) -> None:
        super().log_metrics(metrics, step)  # `log_hyperparams` also passes its metrics through this method.
        self._forward_metrics(metrics, step)

    def finalize(self, status: str) -> None:
        super().finalize(status)
        for logger in self.user_loggers:
            logger.finalize(status)
            if isinstance(logger, WandbLogger):  # Otherwise the next trial or seed would continue its run.
                logger.experiment.finish()
