"""Detect and name faults in a chemical plant from its sensor data.

Names are imported on first use, so that `import wcnn` and `wcnn --help` load neither torch nor Lightning.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this variable once, when it initializes. It is set here because every entry point
# imports this package before onnxruntime, which torch's ONNX exporter may also import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from wcnn.config import Config as Config
    from wcnn.config.presets import load_config as load_config
    from wcnn.data.dataset import load_corpus as load_corpus
    from wcnn.data.quality.inspection import inspect as inspect
    from wcnn.data.readers.reader import read as read
    from wcnn.errors import WcnnError as WcnnError
    from wcnn.evaluation.report import Report as Report
    from wcnn.evaluation.report import evaluate as evaluate
    from wcnn.evaluation.scoring import score as score
    from wcnn.loading import load as load
    from wcnn.monitoring.model import Model as Model
    from wcnn.monitoring.monitor import Monitor as Monitor
    from wcnn.networks.onnx.export import export as export
    from wcnn.plants.simulation import simulate as simulate
    from wcnn.plants.simulation import simulate_run as simulate_run
    from wcnn.training.compare import compare as compare
    from wcnn.training.train import train as train
    from wcnn.training.tuning.search import search as search
    from wcnn.updating import update as update

_MODULE_BY_NAME = {
    "Config": "config",
    "load_config": "config.presets",
    "load_corpus": "data.dataset",
    "inspect": "data.quality.inspection",
    "read": "data.readers.reader",
    "WcnnError": "errors",
    "Report": "evaluation.report",
    "evaluate": "evaluation.report",
    "score": "evaluation.scoring",
    "export": "networks.onnx.export",
    "Model": "monitoring.model",
    "Monitor": "monitoring.monitor",
    "load": "loading",
    "simulate": "plants.simulation",
    "simulate_run": "plants.simulation",
    "train": "training.train",
    "search": "training.tuning.search",
    "compare": "training.compare",
    "update": "updating",
}
if not TYPE_CHECKING:  # Type checkers need a literal `__all__`, and read the `as` imports instead.
    __all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'wcnn' has no attribute {name!r}")
    return getattr(import_module(f"wcnn.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_BY_NAME)
