"""Loading of configs from presets, YAML files and `--set` arguments."""

import re
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from wcnn.config import Config
from wcnn.errors import WcnnError

MAX_CONFIG_BYTES = 2**20  # A larger file is assumed to be data that was passed by mistake.


def list_presets() -> list[str]:
    """Return the sorted names of the built-in presets."""
    names = (file.name for file in resources.files("wcnn.configs").iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise WcnnError(f"{source} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None


def parse_settings(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse the `KEY=VALUE` arguments of `--set` into values by dotted key. Each value is read as YAML."""
    settings = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise WcnnError(f"--set {pair} has no value. Write --set KEY=VALUE.")
        # A lone comma is a decimal mark, and is not valid YAML.
        settings[key.strip()] = value if value == "," else _parse_yaml(value, f"--set {pair}")
    return settings


def _read_yaml(source: str | Path) -> dict[str, Any]:
    """Return the top-level mapping of a preset or a YAML file."""
    path = Path(source)
    if source in list_presets():
        text = (resources.files("wcnn.configs") / f"{source}.yaml").read_bytes()
    elif path.is_file() and path.stat().st_size < MAX_CONFIG_BYTES:
        text = path.read_bytes()
    else:
        raise WcnnError(
            f"{source} is neither a YAML config nor a preset ({', '.join(list_presets())}). "
            "Name one of those, and give data with --data."
        )
    tree = _parse_yaml(text, str(source)) or {}
    if not isinstance(tree, dict):
        raise WcnnError(f"{source} is not a config of `key: value` lines. Give data with --data.")
    return {str(key): value for key, value in tree.items()}


def list_config_files(sources: Iterable[object]) -> list[Path]:
    """Return the absolute paths of those config `sources` that are files, and not presets or objects."""
    paths = [source for source in sources if isinstance(source, str | Path)]
    return [Path(path).absolute() for path in paths if path not in list_presets()]


def load_config(source: str | Path | Config = "plant", settings: Mapping[str, Any] | None = None) -> Config:
    """Load a config and change some of its settings.

    Args:
        source: A preset's name, a YAML file or a `Config`. A file's `base` key names a preset to extend.
        settings: Values under dotted keys, which override those of `source`.

    Returns:
        A new, validated config.

    Raises:
        WcnnError: If `source` cannot be read, a key is unknown or a value is not allowed.

    Example:
        >>> config = wcnn.load_config("te", {"model.preliminary.epochs": 3})
        >>> config.model.preliminary.epochs
        3
    """
    if isinstance(source, Config):
        return source.updated(settings)

    if not isinstance(source, str | Path):
        raise WcnnError(f"A config cannot be a {type(source).__name__}. Pass a preset first, then the data.")
    tree = _read_yaml(source)
    base = tree.pop("base", None)
    if base is not None and base not in list_presets():
        raise WcnnError(f"{source}: base {base!r} is not a preset. Choose from {', '.join(list_presets())}.")
    config = load_config(base) if base else Config()

    default_name = re.sub(r"^\W|[^\w. -]", "_", Path(source).stem)
    config = config.with_defaults({"name": default_name})
    config = config.with_defaults(tree) if source in list_presets() else config.updated(tree)
    return config.updated(settings)
