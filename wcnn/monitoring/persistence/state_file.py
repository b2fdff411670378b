"""A monitor's state file: one safetensors file, with the scalar values as JSON in its header."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors import numpy as safetensors

from wcnn import filesystem
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.pipeline import Pipeline
from wcnn.monitoring.persistence.duplicate_detection import DuplicateDetector
from wcnn.monitoring.persistence.legacy_state import convert_format_1, convert_format_2
from wcnn.monitoring.persistence.locked_file import WriterLock
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint
from wcnn.monitoring.persistence.state_transfer import compute_checksum, describe_model, transfer_state
from wcnn.serialization import pack_fields, restore_fields, split_arrays

log = logging.getLogger(__name__)

FORMAT = 3
_DUPLICATES_PREFIX = "landmarks/"

AdapterState = Mapping[str, Any] | None  # the input adapter's pending values, as JSON values


class StateFile(WriterLock):
    """A locked state file, which need not exist yet. It is replaced atomically: staged, then committed."""

    def __init__(self, path: Path, model: ModelComponents) -> None:
        super().__init__(path)
        self._staging_path = filesystem.make_staging_path(self.path)
        self._is_staged = False
        self.duplicates = DuplicateDetector(model)  # It is saved and loaded with the pipeline.
        self.set_model(model)

    def set_model(self, model: ModelComponents) -> None:
        """Set the model to which the state belongs."""
        self.model = model
        self._identity = {"model": compute_model_fingerprint(model), **describe_model(model)}

    def stage_state(self, pipeline: Pipeline, pending: AdapterState) -> None:
        """Write the state to a temporary file. This is the slow step, and leaves the state file unchanged."""
        values = pack_fields(pipeline) | pack_fields(self.duplicates, _DUPLICATES_PREFIX)
        arrays, scalars = split_arrays(values)
        metadata = json.dumps({"format": FORMAT, **self._identity, "values": scalars, "held-values": pending})
        header = {"wcnn": metadata, "sha256": compute_checksum(metadata, arrays)}
        self.check_owner()
        self._is_staged = False
        with self._translate_errors():
            self._staging_path.write_bytes(safetensors.save(arrays, header))
            filesystem.sync_path(self._staging_path)
        self._is_staged = True

    def commit_state(self) -> None:
        """Replace the state file with the staged one, if there is one."""
        if self._is_staged and self.is_open:
            self._is_staged = False
            with self._translate_errors():
                filesystem.commit_staging_path(self._staging_path, self.path)

    def close(self) -> None:
        """Delete the staged file, and release the lock."""
        self._staging_path.unlink(missing_ok=True)
        super().close()

    def load_state(self, move: bool) -> tuple[Pipeline, AdapterState]:
        """Return the arguments of the last committed `stage_state`.

        It accepts the state of this model or an ancestor, and with `move` any with the same tags and period.
        """
        try:
            metadata, arrays = self._read_file()
            values = metadata.get("values", {}) | arrays
            pipeline = self._restore_pipeline(metadata, values, move)
            if _DUPLICATES_PREFIX + "count" in values:
                restore_fields(self.duplicates, values, _DUPLICATES_PREFIX)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            message = f"{self.path} is not a monitor's state file, or is damaged. Name a new one."
            raise WcnnError(message) from error
        pipeline.features.grid.is_resumed = True
        return pipeline, metadata.get("held-values")

    def _read_file(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        with safe_open(self.path, "numpy") as file:
            header = file.metadata()
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        metadata = json.loads(header["wcnn"])
        has_checksum = len(header) > 1 or "tags" in metadata  # Earlier versions wrote none.
        if has_checksum and header["sha256"] != compute_checksum(header["wcnn"], arrays):
            raise ValueError("the content does not match its checksum")
        if not has_checksum and any(np.isnan(array).any() for array in arrays.values()):
            raise ValueError("an array contains NaN")
        return metadata, arrays

    def _restore_pipeline(self, metadata: dict[str, Any], values: dict[str, Any], move: bool) -> Pipeline:
        model = self.model
        is_same_model = metadata["model"] in (self._identity["model"], *model.former_fingerprints)
        if metadata["format"] not in range(1, FORMAT + 1):
            raise WcnnError(f"{self.path} was written by another version of wcnn. Name a new state file.")
        is_ancestor = metadata["format"] > 1 and metadata["model"] in model.summary.get("updated_from", [])
        if not (is_same_model or is_ancestor or move):
            raise WcnnError(f"{self.path} is the state of another model. Name a new file, or pass --move.")
        if metadata["format"] == 1:
            values = convert_format_1(metadata | values, model)
        if metadata["format"] <= 2:
            values = pack_fields(Pipeline(model)) | convert_format_2(values, model)
        if is_same_model:
            pipeline = Pipeline(model)
            restore_fields(pipeline, values)
            return pipeline
        period = values["observation/time-grid/period-seconds"]
        pipeline = transfer_state(values, metadata, period, model)
        log.info("Monitor: moved to a new model, with the buffered rows and the alarm of %s.", self.path)
        return pipeline
