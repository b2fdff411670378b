"""The top-level `Config`, and updates to it by dotted key."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import Field, PrivateAttr, ValidationError

from wcnn.config.base import Settings
from wcnn.config.data import DataConfig, SplitConfig
from wcnn.config.dotted_keys import expand_dotted_key, flatten_settings, is_in_section, merge_settings
from wcnn.config.import_paths import IMPORT_KEYS, check_no_new_imports
from wcnn.config.model import LAYER_SETTINGS, ModelConfig, TrainerConfig, get_baseline_defaults
from wcnn.config.monitor import ComparatorConfig, MonitorConfig
from wcnn.config.search import SearchConfig
from wcnn.errors import WcnnError

STAGES = ("preliminary", "secondary")


class Config(Settings):
    """Every setting, by section. It also tracks which of them the user chose: see `chosen`."""

    name: Annotated[str, Field(pattern=r"^\w[\w. -]*$")] = "plant"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: DataConfig = DataConfig()
    split: SplitConfig = SplitConfig()
    model: ModelConfig = ModelConfig()
    comparator: ComparatorConfig = ComparatorConfig()
    monitor: MonitorConfig = MonitorConfig()
    trainer: TrainerConfig = TrainerConfig()
    search: SearchConfig = SearchConfig()

    # The values that came from a default or a preset, by dotted key. `chosen` compares with them, so it also
    # detects an assignment to an attribute. None in a config that was constructed directly.
    _inherited: dict[str, Any] | None = PrivateAttr(default=None)

    def __eq__(self, other: object) -> bool:
        """Compare the values only, and not which of them the user chose."""
        if not isinstance(other, Config):
            return NotImplemented
        return self.__dict__ == other.__dict__

    def flat(self) -> dict[str, Any]:
        """Return every setting by its dotted key."""
        return dict(flatten_settings(self.model_dump(mode="json")))

    def chosen(self) -> set[str]:
        """Return the dotted keys that the user set, even to the default value. A preset's are excluded."""
        inherited = self._inherited
        if inherited is None:
            arguments = dict(flatten_settings(self.model_dump(exclude_unset=True)))
            inherited = {key: value for key, value in Config().flat().items() if key not in arguments}
        return {key for key, value in self.flat().items() if key not in inherited or inherited[key] != value}

    def updated(self, settings: Mapping[str, Any] | None) -> "Config":
        """Return a copy with `settings` applied and marked as chosen by the user.

        Args:
            settings: New values under dotted keys, such as `{"model.preliminary.epochs": 3}`.

        Returns:
            A copy with the changes.

        Raises:
            WcnnError: If a key is unknown or a value is not allowed.
        """
        return self._apply_changes(settings or {}, is_user_choice=True)

    def with_defaults(self, settings: Mapping[str, Any]) -> "Config":
        """Return a copy with `settings` applied but not marked as chosen, as for a preset.

        Raises:
            WcnnError: As `updated`, or if they name a class from outside wcnn, which only the user may do.
        """
        config = self._apply_changes(settings, is_user_choice=False)
        check_no_new_imports(self.model_dump(), config.model_dump())
        return config

    def as_stored(self) -> "Config":
        """Return a copy whose `chosen()` has no import path, so that a loaded model imports no module."""
        return self.model_copy()._set_chosen_keys(self.chosen() - IMPORT_KEYS)

    def may_import(self, key: str) -> bool:
        """Return whether the user set the dotted `key`, so that the import paths in it may be imported."""
        assert key in IMPORT_KEYS, f"{key} holds no import path."
        return key in self.chosen()

    def without_effect(self) -> list[str]:
        """Return the dotted keys of the network settings that the user changed, and that no network reads."""
        unused_sections = []
        for stage in STAGES:
            names = LAYER_SETTINGS if getattr(self.model, stage).network else ("arguments",)
            if self.model.rival and stage == "secondary":
                names = ("network", "arguments", *LAYER_SETTINGS)
            if not getattr(self.model, stage).module:
                names += ("module_arguments",)
            unused_sections += [f"model.{stage}.{name}" for name in names]
        values = self.flat()
        defaults = Config().flat()
        changed = [key for key in sorted(self.chosen()) if values[key] not in (None, defaults.get(key))]
        return [key for key in changed if is_in_section(key, *unused_sections)]

    def _set_chosen_keys(self, chosen: set[str]) -> "Config":
        self._inherited = {key: value for key, value in self.flat().items() if key not in chosen}
        return self

    def _apply_changes(self, settings: Mapping[str, Any], is_user_choice: bool) -> "Config":
        changes = [expand_dotted_key(key, value) for key, value in settings.items()]
        tree = self.model_dump()
        for change in changes:
            tree = merge_settings(tree, change)
        chosen = self.chosen()
        changed = {key for change in changes for key, _ in flatten_settings(change)}
        model = tree["model"]
        if isinstance(model, dict) and model["rival"] != self.model.rival:
            _remove_inherited_values(model, chosen | changed)
        try:
            config = Config.model_validate(tree)
        except ValidationError as error:
            raise WcnnError(_format_validation_error(error)) from None
        return config._set_chosen_keys(chosen | changed if is_user_choice else chosen)


def _remove_inherited_values(model: dict[str, Any], chosen: set[str]) -> None:
    """Delete from the dumped `model` the keys outside `chosen` that `model.rival` has defaults for."""
    defaults = get_baseline_defaults(model["rival"])
    if not defaults or not isinstance(model["preliminary"], dict):
        return
    for name in defaults:
        if not any(is_in_section(key, f"model.preliminary.{name}") for key in chosen):
            del model["preliminary"][name]
    if "model.whiten" not in chosen:
        del model["whiten"]


def _format_validation_error(error: ValidationError) -> str:
    """Return a one-line message about the first invalid setting."""
    details = error.errors()[0]
    key = ".".join(part for part in details["loc"] if isinstance(part, str) and "[" not in part)
    if details["type"] != "extra_forbidden":
        reason = details["msg"].removeprefix("Value error, ")
        if key == "model" and details["type"] == "value_error":  # Two of its settings disagree.
            return f"{reason}."
        if is_in_section(key, "trainer.logger", "trainer.callbacks"):  # The input may hold a secret.
            return f"Setting {key} is invalid: {reason}."
        return f"Setting {key} cannot be {details['input']!r}: {reason}."

    known_keys = list(Config().flat())
    suggestions = [known for known in known_keys if known.endswith(f".{key}")]
    suggestions = suggestions or get_close_matches(key, known_keys, n=1, cutoff=0.4)
    advice = f"Did you mean {suggestions[0]}?" if suggestions else "Remove it."
    return f"There is no setting {key}. {advice}"
