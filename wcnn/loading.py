"""`wcnn.load`: loading of a model directory, in any format that a released wcnn wrote."""

import logging
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from wcnn import filesystem
from wcnn.errors import WcnnError
from wcnn.legacy_formats import convert_format_2, load_format_1, restore_format_1_components
from wcnn.monitoring.model import Model
from wcnn.monitoring.persistence import model_directory

log = logging.getLogger(__name__)


def _read_model(directory: Path) -> Model:
    metadata = model_directory.read_metadata(directory)
    if metadata["format"] == 1:
        return load_format_1(directory, metadata)
    values = model_directory.read_values(directory, metadata)
    if metadata["format"] == 2:
        values = convert_format_2(values, metadata)
    model = model_directory.build_model(Model, directory, metadata, values)
    return restore_format_1_components(model, values)


def load(folder: str | Path) -> Model:
    """Load a saved model. No code in its directory is run, and the directory is not changed.

    Args:
        folder: The directory that `Model.save` or `wcnn train` wrote.

    Raises:
        WcnnError: It is not a model, is damaged, or comes from a later wcnn.
    """
    directory = filesystem.require_model_directory(Path(folder))
    try:
        model = _read_model(directory)
        tensor_sizes = (len(model.whitening.mean), len(model.calibration.adjustment))
        if (len(model.tags), len(model.classes)) != tensor_sizes:
            raise ValueError("its tags or classes do not match its tensors")
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise WcnnError(
            f"The model in {directory} is damaged: {cause}. Restore a copy, or train again."
        ) from error
    if reason := model.summary.get("blindness"):
        log.warning("Warning: the model in %s is insensitive: %s. Train it again.", directory, reason)
    return replace(model, config=model.config.as_stored())
