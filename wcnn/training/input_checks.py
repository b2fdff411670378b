"""The part of a stage's LightningModule that stores its `InputSpec`, and rejects data with another."""

from typing import Any

import lightning

from wcnn.data.recording import format_names
from wcnn.errors import WcnnError
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.input_spec import InputSpec

# Keys in a checkpoint.
INPUT_SPEC_KEY = "wcnn_input_spec"
STAGE_KEY = "wcnn_stage"
_OTHER_DATA_REMEDY = "To test on other data, use PlantDataModule.from_module(module, data)."


class InputCheckedModule(lightning.LightningModule):
    """Checks each `PlantDataModule` against `shape`, `classes` and `input_spec`, which checkpoints store."""

    stage: str
    shape: tuple[int, int]
    classes: list[str]
    input_spec: InputSpec | None = None

    def get_input_spec(self) -> InputSpec:
        """Return `input_spec`, or raise a `WcnnError` if the module has none."""
        if self.input_spec is None:
            raise WcnnError(
                "module.input_spec is None, as after loading a checkpoint of wcnn 0.2. "
                "Set module.input_spec = data.get_input_spec(), with the DataModule that trained it."
            )
        return self.input_spec

    def _check_layout(self, data: PlantDataModule) -> None:
        if self.input_spec is not None and not self.input_spec.has_same_tags(data.get_input_spec()):
            raise WcnnError(
                f"The module takes the tags {format_names(self.input_spec.tags, 25)} in this order, and the "
                f"data has {format_names(data.corpus.tags, 25)}. {_OTHER_DATA_REMEDY}"
            )
        if (data.shape, data.output_names) != (self.shape, self.classes):
            raise WcnnError(
                f"The module takes windows of {self.shape} to {self.classes}, and the data's {data.stage} "
                f"stage has {data.shape} and {data.output_names}. Use the view that the module was made for. "
                f"{_OTHER_DATA_REMEDY}"
            )

    def check_data(self, data: PlantDataModule) -> None:
        """Raise a `WcnnError` unless a view has the tags, scaling and targets of the module's training."""
        self._check_layout(data)
        if not self.get_input_spec().has_same_scaling(data.get_input_spec()):
            raise WcnnError(
                "The DataModule is scaled by other normal rows than the module's training data, so the "
                f"results would be wrong. {_OTHER_DATA_REMEDY}"
            )

    def _check_trainer_data(self) -> None:
        """Check the Trainer's DataModule. Unlike `setup`, this runs after `ckpt_path` has been loaded."""
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, PlantDataModule):
            self.check_data(data)

    on_validation_start = on_test_start = on_predict_start = _check_trainer_data

    def on_fit_start(self) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, PlantDataModule):
            self._check_layout(data)
            self.input_spec = data.get_input_spec()  # Training adapts the weights to this scaling.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[STAGE_KEY] = self.stage
        if self.input_spec is not None:
            checkpoint[INPUT_SPEC_KEY] = self.input_spec.to_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.stage = checkpoint.get(STAGE_KEY, self.stage)
        if INPUT_SPEC_KEY in checkpoint:
            self.input_spec = InputSpec.from_dict(checkpoint[INPUT_SPEC_KEY])
