"""The `comparator` and `monitor` sections: the detectors and the alarms."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from wcnn.config.base import Fraction, Settings


class ComparatorConfig(Settings):
    """The comparator: the multi-scale baseline detector. See docs/training.md."""

    window: Annotated[int, Field(ge=8, le=1000)] = 60
    step: PositiveInt = 1
    wavelet: str = "db4"
    level: Annotated[int, Field(ge=1, le=5)] = 2
    edge: NonNegativeInt = 1
    variance: Annotated[float, Field(gt=0, lt=1)] = 0.85
    fast_quantile: Annotated[float, Field(gt=0, le=1)] = 0.9
    nu: Annotated[float, Field(gt=0, lt=1)] = 0.05
    gamma: PositiveFloat = 0.005
    false_alarm_rate: Annotated[float, Field(gt=0, lt=0.5)] = 0.01
    tune: bool = False


class MonitorConfig(Settings):
    """How scores and probabilities become labels and alarms. See docs/training.md."""

    detector: Literal["default", "comparator"] = "default"
    evidence: bool = True
    unknown: bool = True
    false_alarms_per_week: PositiveFloat = 1.0
    normal_recall: Fraction = 0.995
    score_threshold: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    on_delay: PositiveInt = 2
    off_delay: PositiveInt = 10
