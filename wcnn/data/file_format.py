"""The format of a data file: its text encoding, decimal mark and timestamp notation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, TypeAlias, get_args

from wcnn.config.data import TimeUnit
from wcnn.errors import WcnnError

DateOrder: TypeAlias = Literal["dmy", "mdy", "ymd"]
DecimalMark: TypeAlias = Literal[".", ","]
NumericTime: TypeAlias = Literal[
    "elapsed",  # in the unit that the column's name gives, or else in seconds
    TimeUnit,
    "epoch_s",
    "epoch_ms",
    "epoch_us",
    "epoch_ns",
    "yyyymmdd",
    "yyyymmddhh",
    "yyyymmddhhmm",
    "yyyymmddhhmmss",
]

# Each field's key in a saved model, and its valid values. The keys must not change.
_STORED_FIELDS = {
    "date_order": ("date-order", get_args(DateOrder)),
    "decimal": ("decimal-mark", get_args(DecimalMark)),
    "encoding": ("text-encoding", ()),  # any string
    "numeric_time": ("numeric-time", get_args(NumericTime)),
}


@dataclass(frozen=True)
class Format:
    """Notation that a few cells may leave ambiguous. It is detected in training and stored with the model.

    A field is None if it is unknown. The order of precedence is: the user's settings, then what the input
    shows unambiguously, then the known format.

    Attributes:
        date_order: Whether the day or the month comes first in a date such as 03/04/2026.
        decimal: The decimal mark.
        encoding: A Python codec name. It is None for plain ASCII.
        numeric_time: The unit or layout of numeric timestamps.
    """

    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    encoding: str | None = None
    numeric_time: NumericTime | None = None

    @classmethod
    def find_common(cls, formats: Iterable["Format"]) -> Self:
        """Return a format with each field that has one value in `formats`, ignoring None."""
        formats = list(formats)
        common_fields = {}
        for field in fields(cls):
            values = {getattr(format_, field.name) for format_ in formats} - {None}
            if len(values) == 1:
                common_fields[field.name] = values.pop()
        return cls(**common_fields)

    def to_dict(self) -> dict[str, str | None]:
        """Return the format as JSON values."""
        return {key: getattr(self, name) for name, (key, _) in _STORED_FIELDS.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Return the format that `to_dict` stored. An absent key is None; an invalid one raises WcnnError."""
        for key, choices in _STORED_FIELDS.values():
            value = stored.get(key)
            if not isinstance(value, str | None) or (choices and value not in (None, *choices)):
                raise WcnnError(f"The stored format has the invalid {key} {value!r}. Save the model again.")
        return cls(**{name: stored.get(key) for name, (key, _) in _STORED_FIELDS.items()})
