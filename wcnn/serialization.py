"""Serialization of dataclass fields under explicit names.

The stored names belong to the file format, so an attribute can be renamed without changing any file.
"""

from collections.abc import Mapping
from dataclasses import MISSING, Field, field, fields, is_dataclass
from typing import Any, TypeVar, get_args

import numpy as np

DataclassT = TypeVar("DataclassT")


def stored(name: str, default: Any = MISSING) -> Any:
    """Declare a dataclass field that is stored as `name`, or as `name/...` if it is itself a dataclass.

    `default` applies only to new objects: loading never falls back on it.
    """
    return field(default=default, metadata={"stored": name})


def stored_if_set(name: str) -> Any:
    """Declare a stored field that is None by default, and is then omitted from the file.

    Adding such a field to a format changes neither the older files nor their fingerprints.
    """
    return field(default=None, metadata={"stored": name, "optional": True})


def _get_stored_fields(instance: Any, prefix: str) -> dict[str, Field[Any]]:
    return {prefix + spec.metadata["stored"]: spec for spec in fields(instance) if "stored" in spec.metadata}


def pack_fields(instance: Any, prefix: str = "") -> dict[str, Any]:
    """Return the stored fields of a dataclass and its nested ones, as arrays and JSON values by name."""
    values = {}
    for name, spec in _get_stored_fields(instance, prefix).items():
        value = getattr(instance, spec.name)
        if value is None and "optional" in spec.metadata:
            continue
        if is_dataclass(value):
            values.update(pack_fields(value, f"{name}/"))
        else:
            values[name] = value
    return values


def unpack_fields(
    cls: type[DataclassT], values: Mapping[str, Any], prefix: str = "", **overrides: Any
) -> DataclassT:
    """Build the dataclass `cls` from the output of `pack_fields`, in which its names start with `prefix`.

    `overrides` are fields that the caller has already built. Any other missing field raises `KeyError`.
    """
    arguments = dict(overrides)
    for name, spec in _get_stored_fields(cls, prefix).items():
        if spec.name in overrides:
            continue
        if "optional" in spec.metadata and not any(key.startswith(name) for key in values):
            continue
        field_type = (get_args(spec.type) or (spec.type,))[0]  # X, for an annotation `X | None`
        if is_dataclass(field_type) and name not in values:
            arguments[spec.name] = unpack_fields(field_type, values, f"{name}/")  # type: ignore[arg-type]
        else:
            arguments[spec.name] = values[name]
    return cls(**arguments)


def restore_fields(instance: Any, values: Mapping[str, Any], prefix: str = "") -> None:
    """Assign the output of `pack_fields` to the fields of an existing `instance`.

    A missing field raises `KeyError`, and an array whose size differs from the current one `ValueError`.
    """
    for name, spec in _get_stored_fields(instance, prefix).items():
        current = getattr(instance, spec.name)
        if is_dataclass(current):
            restore_fields(current, values, f"{name}/")
            continue
        value = values[name]
        if isinstance(current, np.ndarray):
            value = np.array(value, dtype=current.dtype).reshape(current.shape)
        setattr(instance, spec.name, value)


def split_arrays(values: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Split `values` into C-contiguous arrays, for safetensors, and the remaining values, for JSON."""
    json_values = {name: value for name, value in values.items() if not isinstance(value, np.ndarray)}
    arrays = {name: np.asarray(value, order="C") for name, value in values.items() if name not in json_values}
    return arrays, json_values
