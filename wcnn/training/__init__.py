"""Training and search. The modules, DataModules and callback work with a stock `lightning.Trainer`."""

from wcnn.training.comparator_callback import ComparatorCallback
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.model_builder import assemble, to_model
from wcnn.training.modules import PreliminaryModule, SecondaryModule, StageModule
from wcnn.training.simulated_datamodules import R22DataModule, TEDataModule
from wcnn.training.stage_fitting import Fitter

__all__ = [
    "ComparatorCallback",
    "Fitter",
    "PlantDataModule",
    "PreliminaryModule",
    "R22DataModule",
    "SecondaryModule",
    "StageModule",
    "TEDataModule",
    "assemble",
    "to_model",
]
