"""The feed config: each tag's topic or node, and the login. It is not stored with a model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import yaml
from pydantic import AfterValidator, Field, ValidationError, ValidationInfo

from wcnn.config.base import Settings
from wcnn.config.presets import MAX_CONFIG_BYTES
from wcnn.data.parsing.timestamps import parse_duration
from wcnn.data.recording import find_tags, format_names
from wcnn.errors import WcnnError
from wcnn.feeds.address import Address
from wcnn.filesystem import require_existing_path


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or ".") / path.expanduser()


FilePath = Annotated[Path, AfterValidator(_resolve_path)]


class Login(Settings):
    """Credentials and TLS settings for one server. It stores the password's location, never its value."""

    username: str | None = None
    password_env: str | None = None
    password_file: FilePath | None = None
    trusted: FilePath | None = None
    certificate: FilePath | None = None
    private_key: FilePath | None = None
    insecure: bool = False
    client_id: str | None = None

    def get_username(self, address: Address) -> str | None:
        """Return the URL's username, or else the config's."""
        username = address.username or self.username
        if username is None and (self.password_env or self.password_file):
            raise WcnnError("The feed config names a password but no username. Set username.")
        return username

    def read_password(self, default_variable: str) -> str | None:
        """Return the password from `password_file`, `password_env` or else `default_variable`, if any."""
        if self.password_file is not None:
            try:
                return self.password_file.read_text(encoding="utf-8").rstrip("\r\n")
            except (OSError, UnicodeDecodeError):
                raise WcnnError("The feed setting `password_file` must name a readable UTF-8 file.") from None
        if self.password_env is not None and self.password_env not in os.environ:
            # Omit the variable's name: the user may have typed the password there.
            raise WcnnError("The variable named in the feed setting `password_env` is not set. Set it.")
        return os.environ.get(self.password_env or default_variable)


class FeedConfig(Login):
    """All settings of a feed. See docs/feeds.md."""

    tags: dict[str, str] = Field(default_factory=dict)
    time: Literal["source", "arrival"] = "source"
    wait: str | None = None
    value_key: str | None = None
    time_key: str | None = None
    quality_key: str | None = None
    root: str | None = None
    publish: Login | None = None

    @property
    def wait_seconds(self) -> float | None:
        """`wait` in seconds."""
        return None if self.wait is None else parse_duration(self.wait, "The feed setting `wait`")

    def get_tag_mapping(self, tags: list[str]) -> dict[str, str]:
        """Return the configured topic or node of each of `tags` that has one. Ignore other entries."""
        locations = list(self.tags.values())
        indices = find_tags(tags, list(self.tags))
        mapping = {tag: locations[index] for tag, index in zip(tags, indices) if index >= 0}
        if self.tags and not mapping:
            raise WcnnError(
                f"The feed config's tags ({format_names(self.tags)}) are not the model's "
                f"({format_names(tags)}). Write each as TAG: topic or node."
            )
        if len(set(mapping.values())) < len(mapping):
            raise WcnnError("The feed config maps two tags to the same topic or node. Correct its tags.")
        return mapping


FeedSource: TypeAlias = str | Path | Mapping[str, Any] | FeedConfig | None


def load_feed_config(source: FeedSource) -> FeedConfig:
    """Load a feed config from a YAML file or a mapping. None gives the defaults.

    Paths are relative to the file's directory. Errors never quote the content, since it may contain a
    password.
    """
    if isinstance(source, FeedConfig):
        return source
    directory = None
    content: Any = source
    if isinstance(source, str | Path):
        path = require_existing_path(Path(source))
        directory = path.absolute().parent
        content = _read_yaml(path)
    try:
        return FeedConfig.model_validate(content or {}, context=directory)
    except ValidationError as error:
        first_error = error.errors()[0]
    key = ".".join(map(str, first_error["loc"]))
    if key.endswith("password"):
        raise WcnnError("A feed config must not contain a password. Use password_env or password_file.")
    if first_error["type"] == "extra_forbidden":
        raise WcnnError(f"The feed config has an unknown key. Valid: {', '.join(FeedConfig.model_fields)}.")
    raise WcnnError(f"The feed config's {key or 'content'} is invalid: {first_error['msg']}.")


def _read_yaml(path: Path) -> Any:
    if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
        raise WcnnError(f"{path} is not a feed config. Name a YAML file under 1 MiB.")
    try:
        return yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise WcnnError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f" at line {mark.line + 1}" if mark else ""
        raise WcnnError(f"{path} is not valid YAML{location}. Correct it.") from None
