"""The `data` and `split` sections: where recordings are, how to read them and which are held out."""

import re
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, NonNegativeInt, field_validator

from wcnn.config.base import NORMAL, Names, Settings, TimeString

TimeUnit: TypeAlias = Literal["ms", "s", "min", "h", "d", "excel_days", "matlab_days"]
_RowNumber = Annotated[int, Field(ge=0, le=100_000)]
_StackedRowNumber = Annotated[int, Field(ge=1, le=100_000)]
_YAML_BOOLEANS = {True: ("true", "yes", "on"), False: ("false", "no", "off")}


def parse_comparison(text: str) -> tuple[str, str, float]:
    """Parse a comparison such as `FI-101 < 5` into (tag, operator, number)."""
    match = re.fullmatch(
        r"(.*\S)\s*(?<![<>=!])(<=?|>=?|==?|!=)\s*([-+]?\d*\.?\d+(?:[eE][-+]?\d+)?)", text.strip()
    )
    if match is None:
        raise ValueError("compare a tag with a number, as in FI-101 < 5")
    return match[1], match[2], float(match[3])


class DataConfig(Settings):
    """Where recordings come from and how to read them. See docs/data.md."""

    path: str | None = None
    simulate: Literal["te", "te-mode1", "r22"] | None = None
    time: str | Annotated[list[str], Field(min_length=2, max_length=2)] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    date_format: str | None = None
    time_unit: TimeUnit | None = None
    timezone: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | None = None
    separator: Annotated[str, Field(pattern=r'^[^\w"\r\n]$')] | None = None
    header_row: _RowNumber | Annotated[list[_StackedRowNumber], Field(min_length=1)] | None = None
    tag_column: str | None = None
    value_column: str | None = None
    run: str | None = None
    label: Annotated[Names, Field(min_length=1)] = ["label"]
    normal: Names = [NORMAL, "0", "false"]
    classes: dict[str, str] = {}
    events: str | None = None
    exclude: list[tuple[TimeString, TimeString]] = []
    tags: Names | None = None
    ignore: Names = []
    constant: Literal["keep", "drop"] = "keep"
    sentinels: list[float] = [-9999, -99999, -999999]
    states: dict[str, float] = {}
    angles: dict[str, float] = {}
    quality: str | None = None
    good_quality: Names | None = None
    resample: str | None = None
    max_age: str | None = None
    hold: Annotated[int, Field(ge=0, le=1000)] = 5
    join: bool = True
    merge: bool | None = None
    stopped: Names = []

    @field_validator("exclude", "stopped", mode="before")
    @classmethod
    def _replace_null_with_list(cls, items: Any) -> Any:
        return items or []

    @field_validator("states", mode="before")
    @classmethod
    def _expand_boolean_keys(cls, states: Any) -> Any:
        """Replace a boolean key by each word that YAML parses as that boolean, such as `yes`."""
        if not isinstance(states, dict):
            return states
        return {
            word: number
            for key, number in states.items()
            for word in (_YAML_BOOLEANS[key] if isinstance(key, bool) else [key])
        }

    @field_validator("stopped")
    @classmethod
    def _validate_comparisons(cls, comparisons: list[str]) -> list[str]:
        for comparison in comparisons:
            parse_comparison(comparison)
        return comparisons


class SplitConfig(Settings):
    """Which data is held out. See docs/training.md."""

    validation: Annotated[float, Field(gt=0, le=0.45)] = 0.2
    test: Annotated[float, Field(ge=0, le=0.45)] = 0.2
    validation_files: Names = []
    test_files: Names = []
    cross_validate: bool | Literal["auto"] = "auto"
    folds: Annotated[int, Field(ge=2, le=20)] = 3
    seed: NonNegativeInt = 0
