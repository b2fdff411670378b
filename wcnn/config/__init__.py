"""Typed settings. The defaults are the `plant` preset; unknown keys are rejected."""

from wcnn.config.base import NORMAL, NORMAL_INDEX, Settings
from wcnn.config.data import DataConfig, SplitConfig, parse_comparison
from wcnn.config.model import ModelConfig, Shape, StageConfig, TrainerConfig, WaveletConfig
from wcnn.config.monitor import ComparatorConfig, MonitorConfig
from wcnn.config.root import STAGES, Config
from wcnn.config.search import Range, SearchConfig

__all__ = [
    "NORMAL",
    "NORMAL_INDEX",
    "STAGES",
    "ComparatorConfig",
    "Config",
    "DataConfig",
    "ModelConfig",
    "MonitorConfig",
    "Range",
    "SearchConfig",
    "Settings",
    "Shape",
    "SplitConfig",
    "StageConfig",
    "TrainerConfig",
    "WaveletConfig",
    "parse_comparison",
]
