"""The `search` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from wcnn.config.base import Settings, wrap_in_list
from wcnn.config.import_paths import replace_classes_with_paths

ObjectiveName = Literal["fdr", "macro_f1", "parameters", "flops", "latency"]


class Range(Settings):
    """An interval to sample from. The values are integers if both ends and any `step` are."""

    low: int | float
    high: int | float
    log: bool = False
    step: PositiveInt | PositiveFloat | None = None


class SearchConfig(Settings):
    """What `wcnn search` varies and how it scores a trial. See docs/search.md."""

    stage: Literal["preliminary", "secondary", "cascade"] = "cascade"
    objectives: Annotated[list[ObjectiveName], BeforeValidator(wrap_in_list), Field(min_length=1)] = ["fdr"]
    sampler: Literal["tpe", "random", "nsga2", "grid"] = "tpe"
    pruner: Literal["auto", "halving", "median", "hyperband", "none"] = "auto"
    trials: PositiveInt = 30
    timeout: PositiveFloat | None = None
    parallel_trials: PositiveInt | Literal["auto"] = "auto"
    cost_weight: NonNegativeFloat = 0.0
    space: Annotated[dict[str, Range | list[Any]], BeforeValidator(replace_classes_with_paths)] = {}
