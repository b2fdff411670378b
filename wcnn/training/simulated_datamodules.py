"""DataModules for the two simulated plants."""

from wcnn.training.datamodules import PlantDataModule


class R22DataModule(PlantDataModule):
    """The simulated fluorination reactor, generated on first use and cached.

    It takes the arguments of `PlantDataModule`, with the preset `r22` by default.

    Example:
        >>> windows, targets = next(iter(R22DataModule().train_dataloader()))
    """

    preset = "r22"


class TEDataModule(PlantDataModule):
    """Simulated Tennessee Eastman runs, generated on first use and cached; or `.dat` or Rieth's files.

    It takes the arguments of `PlantDataModule`, with the preset `te` by default.

    Example:
        >>> data = TEDataModule(settings={"model.hard": ["idv3", "idv9"]})
        >>> module = SecondaryModule.for_data(data.for_stage("secondary"))
    """

    preset = "te"
