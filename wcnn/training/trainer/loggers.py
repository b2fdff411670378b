"""The loggers of a stage's Trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger

# These metrics are logged during a fit, but belong to no stage.
_STAGELESS_PREFIXES = ("validation_comparator/",)


def _log_with_stage(
    log_metrics: Callable[..., None], stage: str, metrics: Mapping[str, Any], step: int | None = None
) -> None:
    prefixes = (f"{stage}/", f"{stage}_", *_STAGELESS_PREFIXES)
    renamed = {name if name.startswith(prefixes) else f"{stage}/{name}": metrics[name] for name in metrics}
    log_metrics(renamed, step)


@contextmanager
def open_stage_loggers(logger: Logger | None, stage: str) -> Iterator[Sequence[Logger]]:
    """Yield the loggers of a stage's Trainer. Within the block they prefix metric names with `stage`.

    Both stages count steps from 0, so a name such as `lr-AdamW` would otherwise get two curves. A proxy would
    hide the loggers' types from callbacks, so `log_metrics` is replaced on the instances.
    """
    user_loggers = getattr(logger, "user_loggers", [])  # of a `RunLogger`
    loggers = [] if logger is None else [logger, *user_loggers]
    if user_loggers:
        vars(logger)["user_loggers"] = []  # The Trainer calls them itself.
    for instance in loggers:
        vars(instance)["log_metrics"] = partial(_log_with_stage, instance.log_metrics, stage)
    try:
        yield loggers
    finally:
        for instance in loggers:
            del vars(instance)["log_metrics"]
        if user_loggers:
            vars(logger)["user_loggers"] = user_loggers
