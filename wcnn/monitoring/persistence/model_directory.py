"""The model's directory: `model.json`, one safetensors file and an ONNX graph. Loading runs no code.

`model.json` lists the other files and is replaced last, so an interrupted save keeps the previous model.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import numpy as safetensors

from wcnn import filesystem
from wcnn.config import Config
from wcnn.data.file_format import Format
from wcnn.detectors.adaptive.detector import AdaptiveDetector
from wcnn.detectors.multiscale import MultiScaleDetector
from wcnn.errors import WcnnError
from wcnn.filesystem import METADATA_FILE_NAME
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.onnx_classifier import OnnxClassifier
from wcnn.serialization import split_arrays, unpack_fields

FORMAT = 3
MAX_FILE_BYTES = 8 * 2**30
MAX_METADATA_BYTES = 2**26
DETECTORS = {detector.kind: detector for detector in (AdaptiveDetector, MultiScaleDetector)}

ModelT = TypeVar("ModelT", bound=ModelComponents)


def compute_model_fingerprint(model: ModelComponents) -> str:
    """Return a short hash of the tags, the classes and all learned values, which identifies the model."""
    return compute_fingerprint(model.tags, model.classes, model.learned())


def compute_fingerprint(tags: list[str], classes: list[str], values: Mapping[str, Any]) -> str:
    """Return a model's fingerprint, given its stored values by name."""
    arrays, constants = split_arrays(values)
    digest = hashlib.sha256(json.dumps([tags, classes, constants], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].data)
    return digest.hexdigest()[:16]


def _serialize_model(model: ModelComponents) -> dict[str, bytes]:
    """Return the content of the model's files by name, `model.json` last."""
    arrays, constants = split_arrays(model.learned())
    contents_by_role = {"tensors": safetensors.save(arrays)}
    if model.classifier is not None:
        contents_by_role["graph"] = model.classifier.graph
    contents = {}
    manifest = {}
    for role, content in contents_by_role.items():
        checksum = hashlib.sha256(content).hexdigest()
        name = filesystem.MODEL_FILE_TEMPLATES[role].format(checksum[:16])
        contents[name] = content
        manifest[role] = {"name": name, "sha256": checksum}
    settings = model.config.updated({"data.path": None})
    metadata = {
        "format": FORMAT,
        "files": manifest,
        "tags": model.tags,
        "classes": model.classes,
        "hard": model.hard,
        "period_seconds": model.period,
        "units": model.units,
        "data_format": model.format.to_dict(),
        "config": settings.model_dump(mode="json", exclude={"search", "trainer"}),
        "constants": constants,
        "summary": model.summary,
    }
    contents[METADATA_FILE_NAME] = json.dumps(metadata, indent=1, allow_nan=False).encode()
    return contents


def save_model(model: ModelComponents, directory: Path, overwrite: bool) -> Path:
    """Write the model's directory, and return its path. See `Model.save`."""
    contents = _serialize_model(model)
    if filesystem.is_absent_or_empty(directory):
        with filesystem.stage_output(directory) as staging_path:
            for name, content in contents.items():
                filesystem.write_atomically(staging_path / name, content)
        return directory
    metadata_path = directory / METADATA_FILE_NAME
    is_unchanged = metadata_path.is_file() and metadata_path.read_bytes() == contents[METADATA_FILE_NAME]
    filesystem.check_model_target(directory, overwrite or is_unchanged)
    for name, content in contents.items():
        filesystem.write_atomically(directory / name, content)
    for pattern in filesystem.MODEL_FILE_TEMPLATES.values():
        for file in directory.glob(pattern.format("[0-9a-f]" * 16)):
            if file.name not in contents:
                file.unlink()
    return directory


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    if path.stat().st_size > max_bytes:
        raise WcnnError(f"{path} exceeds the limit of {max_bytes / 2**20:,.0f} MiB. It is not a wcnn model.")
    return path.read_bytes()


def read_metadata(directory: Path) -> dict[str, Any]:
    """Return the content of `model.json`. Raise WcnnError if its format is newer than `FORMAT`."""
    metadata = json.loads(_read_bytes(directory / METADATA_FILE_NAME, MAX_METADATA_BYTES))
    if (version := metadata["format"]) > FORMAT:
        raise WcnnError(f"{directory} has format {version} and this wcnn reads {FORMAT}. Upgrade wcnn.")
    return metadata


def read_verified_file(directory: Path, name: str, sha256: str) -> bytes:
    """Return the content of the file `name`. Raise ValueError if its checksum is not `sha256`."""
    content = _read_bytes(directory / Path(name).name, MAX_FILE_BYTES)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError(f"{name} does not match its checksum")
    return content


def select_by_prefix(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Return the arrays whose names begin with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def read_values(directory: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored constants and arrays by name, given the directory's `read_metadata`."""
    tensors = read_verified_file(directory, **metadata["files"]["tensors"])
    return metadata["constants"] | safetensors.load(tensors)


def build_model(
    model_type: type[ModelT], directory: Path, metadata: Mapping[str, Any], values: Mapping[str, Any]
) -> ModelT:
    """Build a model from its directory, its `read_metadata` and its `read_values` in the current format."""
    classifier = None
    if "graph" in metadata["files"]:
        graph = read_verified_file(directory, **metadata["files"]["graph"])
        tensors = select_by_prefix(values, "network/")
        classifier = unpack_fields(OnnxClassifier, values, "cascade/", graph=graph, tensors=tensors)
    return unpack_fields(
        model_type,
        values,
        config=Config.model_validate(metadata["config"]),
        tags=metadata["tags"],
        classes=metadata["classes"],
        hard=metadata["hard"],
        period=metadata["period_seconds"],
        units=metadata["units"],
        format=Format.from_dict(metadata["data_format"]),
        summary=metadata["summary"],
        detector=unpack_fields(DETECTORS[values["detection/kind"]], values, "detection/"),
        classifier=classifier,
    )
