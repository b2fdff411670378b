"""The `model` and `trainer` sections: the networks, and how they are trained."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from wcnn.config.base import Fraction, Names, Settings
from wcnn.config.import_paths import replace_classes_with_paths

KernelSize = Annotated[int, Field(ge=1, le=50)]
Shape = tuple[KernelSize, KernelSize]

_WIDTH = r"\([1-9]\d{0,3}\)"
_LAYER_LIST_PATTERNS = (
    rf"Conv{_WIDTH}(-Conv{_WIDTH}|-Pool)*(-FC{_WIDTH})*",
    rf"Mix{_WIDTH}(-Conv{_WIDTH})*(-FC{_WIDTH})*",
    rf"RBM{_WIDTH}(-RBM{_WIDTH})*",
    "SVM",
)
_IMPORT_PATH = r"[^\W\d]\w*(\.[^\W\d]\w*)+"
_EXPONENT_FORM = r"[-+]?\d+(\.\d*)?[eE][-+]?\d+"
# The settings of a network that is built from `layers`. One that `network` names reads only `arguments`.
LAYER_SETTINGS: tuple[str, ...] = ("layers", "kernel", "pool", "padding", "dropout", "wavelet")


def _format_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _normalize_argument(value: Any) -> Any:
    """Convert tuples and paths to JSON types, and text such as `1e-3` to floats, as PyYAML does not."""
    if isinstance(value, dict):
        return {name: _normalize_argument(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normalize_argument(item) for item in value]
    if isinstance(value, str) and re.fullmatch(_EXPONENT_FORM, value):
        return float(value)
    return _format_path(value)


def _normalize_arguments(arguments: Any) -> Any:
    return {} if arguments is None else _normalize_argument(arguments)


def _validate_import_path(value: Any) -> str:
    path = str(replace_classes_with_paths(value)).replace(":", ".", 1)
    if not re.fullmatch(_IMPORT_PATH, path):
        raise ValueError("write the import path of a class, such as wcnn.networks.GRU or mine.Net")
    return path


def _normalize_class_specs(value: Any) -> list[Any]:
    """Return a list of `ClassSpec` mappings. Brackets may be omitted, and a class may stand for its spec."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    specs = [{"class_path": item} if isinstance(item, str | type) else item for item in items]
    if not all(isinstance(spec, dict | ClassSpec) for spec in specs):
        raise ValueError("write a list of {class_path, init_args}, from which each run builds its instances")
    return specs


Arguments = Annotated[dict[str, JsonValue], BeforeValidator(_normalize_arguments)]
ImportPath = Annotated[str, BeforeValidator(_validate_import_path)]


class ClassSpec(Settings):
    """A class and its constructor's keyword arguments, as LightningCLI writes them."""

    class_path: ImportPath
    init_args: Arguments = {}


ClassSpecs = Annotated[list[ClassSpec], BeforeValidator(_normalize_class_specs)]


class WaveletConfig(Settings):
    """The wavelet transform in front of a stage's network."""

    name: str = "db2"
    level: Annotated[int, Field(ge=1, le=6)] = 3
    bands: Literal["approximation", "details", "all"] = "all"
    coefficients: bool = True
    learnable: bool = False


class StageConfig(Settings):
    """One network and how it is trained. See docs/training.md."""

    module: ImportPath | None = None
    module_arguments: Arguments = {}
    network: ImportPath | None = None
    arguments: Arguments = {}
    layers: str = "Mix(64)-Conv(48)-Conv(48)-FC(192)"
    kernel: Shape = (3, 1)
    pool: Shape = (2, 1)
    padding: list[Literal["same", "valid"]] = []
    dropout: Fraction = 0.3
    wavelet: WaveletConfig | None = WaveletConfig()
    learning_rate: PositiveFloat = 8e-3
    weight_decay: NonNegativeFloat = 0.05
    gradient_clip: PositiveFloat | None = None
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    batch_size: Annotated[int, Field(ge=2)] = 128
    steps: PositiveInt = 250
    epochs: PositiveInt = 6
    cpu_epochs: PositiveInt | None = None
    patience: PositiveInt = 8
    validation_windows: PositiveInt = 6000
    normal_weight: PositiveFloat = 2.0
    onset_share: Fraction = 0.25
    blend: Annotated[float, Field(ge=0, le=1)] = 0.15
    dead_share: Fraction = 0.125
    shift: NonNegativeFloat = 0.0

    @field_validator("layers")
    @classmethod
    def _validate_layer_list(cls, layers: str) -> str:
        layers = layers.replace(" ", "")
        if not any(re.fullmatch(pattern, layers) for pattern in _LAYER_LIST_PATTERNS):
            raise ValueError("write a list such as Conv(32)-Conv(64)-Pool-FC(1024) or Mix(64)-Conv(48)")
        return layers

    def parsed(self) -> list[tuple[str, int]]:
        """Return the layer list as (layer type, width) pairs. A layer without a width has 0."""
        layers = re.findall(r"(\w+)(?:\((\d+)\))?", self.layers)
        return [(kind, int(width or 0)) for kind, width in layers]


_BASELINE_DEFAULTS: dict[str, dict[str, Any]] = {
    "svm": {"layers": "SVM"},
    "dbn": {"layers": "RBM(512)-RBM(256)", "learning_rate": 1e-3},
    "cnn": {"layers": "Conv(64)-Conv(64)-Pool-Conv(128)-Pool-FC(300)", "kernel": (3, 3), "pool": (2, 2)},
}


def get_baseline_defaults(name: Any) -> dict[str, Any]:
    """Return the preliminary stage's defaults for the baseline model `name` (`model.rival`), if it is one."""
    if not isinstance(name, str) or name not in _BASELINE_DEFAULTS:
        return {}
    return {**_BASELINE_DEFAULTS[name], "wavelet": None, "padding": []}


class ModelConfig(Settings):
    """The window, the two stages and the routing between them. See docs/training.md."""

    cnn: bool = True
    window: Annotated[int, Field(ge=16, le=1000)] = 50
    whiten: bool = True
    lags: Annotated[int, Field(ge=0, le=12)] = 6
    hard: Literal["auto", "kmeans"] | list[str] = "auto"
    routing: Literal["soft", "paper"] = "soft"
    rival: Literal["svm", "dbn", "cnn"] | None = None
    members: bool = True
    init_from: Annotated[str, BeforeValidator(_format_path)] | None = None
    rescale: bool = False
    freeze: Names = []
    preliminary: StageConfig = StageConfig()
    secondary: StageConfig = StageConfig(
        layers="Mix(12)-Conv(24)-Conv(24)-FC(64)",
        dropout=0.1,
        learning_rate=1e-2,
        epochs=12,
        patience=10,
        onset_share=0.2,
        blend=1.0,
    )

    @model_validator(mode="after")
    def _apply_baseline_defaults(self) -> Self:
        """Configure the baseline model `rival`: only a preliminary stage, by default without whitening."""
        if not self.rival:
            return self
        defaults = get_baseline_defaults(self.rival)
        unset_fields = defaults.keys() - self.preliminary.model_fields_set
        stage = self.preliminary.model_copy(update={key: defaults[key] for key in unset_fields})
        kind, _ = stage.parsed()[0]
        if stage.network or not defaults["layers"].startswith(kind):
            raise ValueError(
                f"model.rival={self.rival} has layers such as {defaults['layers']}, and model.preliminary "
                f"asks for {stage.network or stage.layers}. Remove one of the two"
            )
        self.preliminary = stage
        self.hard = []
        if "whiten" not in self.model_fields_set:
            self.whiten = False
        return self


# The arguments of `lightning.Trainer` that `trainer.arguments` cannot replace, and the setting behind each.
_RESERVED_TRAINER_ARGUMENTS = {
    "accelerator": "accelerator",
    "devices": "devices",
    "num_nodes": "nodes",
    "strategy": "devices",
    "plugins": "devices",
    "logger": "logger",
    "callbacks": "callbacks",
    "enable_checkpointing": "checkpoint_seconds",
    "enable_progress_bar": "progress",
}


class TrainerConfig(Settings):
    """Devices, precision and logs. See docs/training.md and docs/gpu.md."""

    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    devices: PositiveInt = 1
    nodes: PositiveInt = 1
    scale_batch: bool = True
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    compile: bool = False
    cuda_graph: bool = True
    checkpoint_seconds: NonNegativeFloat | None = None
    logs: str = "lightning_logs"
    figures: bool = True
    progress: bool = True
    logger: ClassSpecs = []
    callbacks: ClassSpecs = []
    arguments: Arguments = {}

    @field_validator("arguments")
    @classmethod
    def _reject_reserved_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for name, setting in _RESERVED_TRAINER_ARGUMENTS.items():
            if name in arguments:
                raise ValueError(f"wcnn sets the Trainer's `{name}` from trainer.{setting}. Set that instead")
        return arguments

    @field_validator("logs")
    @classmethod
    def _expand_home_directory(cls, logs: str) -> str:
        return os.path.expanduser(logs)  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)

    @property
    def processes(self) -> int:
        """The total number of training processes."""
        return self.devices * self.nodes
