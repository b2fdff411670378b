"""The base class and the field types that the config's sections share."""

from datetime import date
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

NORMAL = "normal"
NORMAL_INDEX = 0  # of `NORMAL` in every list of classes; all others are faults


def wrap_in_list(value: Any) -> Any:
    """Wrap a scalar in a list, so that a config may give one name without brackets."""
    return value if isinstance(value, list | tuple) else [value]


def _format_date(value: Any) -> Any:
    """Return a date or datetime as ISO 8601 text. YAML parses an unquoted date into a `date`."""
    return value.isoformat() if isinstance(value, date) else value


Fraction = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[str], BeforeValidator(wrap_in_list)]
TimeString = Annotated[str, BeforeValidator(_format_date)]


class Settings(BaseModel):
    """A config section. It rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
