"""The import paths in a config. Importing runs code, so only the user may name one."""

from collections.abc import Iterator
from typing import Any

from wcnn.errors import WcnnError

BUILTIN_NETWORKS = frozenset({"wcnn.networks.GRU", "wcnn.networks.TCN", "wcnn.networks.Transformer"})
# The settings that can hold an import path, and the names under which one stands in them.
IMPORT_KEYS = frozenset(
    {f"model.{stage}.{name}" for stage in ("preliminary", "secondary") for name in ("network", "module")}
    | {"trainer.logger", "trainer.callbacks", "search.space"}
)
_PATH_NAMES = ("network", "module", "class_path")


def replace_classes_with_paths(value: Any) -> Any:
    """Replace each class within `value` by its import path, which JSON can store."""
    if isinstance(value, dict):
        return {key: replace_classes_with_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_classes_with_paths(item) for item in value]
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    return value


def _iterate_import_paths(tree: Any, key: str) -> Iterator[str]:
    if isinstance(tree, dict):
        for inner_key, value in tree.items():
            yield from _iterate_import_paths(value, str(inner_key))
    elif isinstance(tree, list):
        for value in tree:
            yield from _iterate_import_paths(value, key)
    elif isinstance(tree, str) and key.rpartition(".")[2] in _PATH_NAMES:
        yield tree


def _find_external_paths(settings: dict[str, Any]) -> set[str]:
    """Return the import paths from outside wcnn in a dumped config's stages, trainer and search space."""
    sections = [settings[name] for name in ("model", "trainer", "search")]
    return set(_iterate_import_paths(sections, "")) - BUILTIN_NETWORKS


def check_no_new_imports(trusted: dict[str, Any], updated: dict[str, Any]) -> None:
    """Raise `WcnnError` if the dumped config `updated` has an external import path that `trusted` lacks."""
    if new_paths := _find_external_paths(updated) - _find_external_paths(trusted):
        raise WcnnError(
            f"The stored settings name the class {min(new_paths)}, and wcnn imports only what you "
            "name. If you trust it, give the config that names it."
        )
