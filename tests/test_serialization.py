from dataclasses import dataclass, fields, is_dataclass

import numpy as np
import pytest

from wcnn.monitoring.inference.pipeline import Pipeline
from wcnn.serialization import pack_fields, restore_fields, stored, stored_if_set, unpack_fields


@dataclass
class Inner:
    values: np.ndarray = stored("the-values")
    rate: float = stored("the-rate", 0.5)


@dataclass
class Outer:
    first: Inner = stored("one")
    second: Inner | None = stored("two")
    added: int | None = stored_if_set("three")


def test_pack_uses_declared_names_and_unpack_ignores_defaults():
    values = pack_fields(Outer(Inner(np.ones(2), 0.1), None))
    assert list(values) == ["one/the-values", "one/the-rate", "two"]
    outer = unpack_fields(Outer, values)
    assert (outer.first.rate, outer.second) == (0.1, None)
    del values["one/the-rate"]
    with pytest.raises(KeyError):
        unpack_fields(Outer, values)


def test_stored_if_set_field_round_trips_set_and_unset():
    for added in (None, 7):
        values = pack_fields(Outer(Inner(np.ones(2)), None, added))
        assert ("three" in values) == (added is not None)
        assert unpack_fields(Outer, values).added == added


def test_restore_rejects_array_of_different_size():
    with pytest.raises(ValueError, match="reshape"):
        restore_fields(Inner(np.ones(2)), {"the-values": np.ones(3), "the-rate": 1})


def test_every_model_and_runtime_field_is_stored(model):
    def iterate_unstored_fields(instance):
        for field in fields(instance):
            value = getattr(instance, field.name)
            if "stored" not in field.metadata:
                yield field.name
            elif is_dataclass(value):
                yield from iterate_unstored_fields(value)

    metadata_fields = {"config", "tags", "classes", "hard", "period", "units", "format", "summary"}
    assert set(iterate_unstored_fields(model)) == metadata_fields | {"graph", "tensors"}
    assert set(iterate_unstored_fields(Pipeline(model))) == {"on_delay", "off_delay"}
