"""Nested settings under dotted keys, such as `model.preliminary.epochs`."""

from collections.abc import Iterator, Mapping
from typing import Any

# The values of these keys are user-defined mappings, which are replaced as a whole and never merged.
ATOMIC_KEYS = ("space", "classes", "states", "angles")


def is_in_section(key: str, *sections: str) -> bool:
    """Return whether the dotted `key` equals one of `sections`, or is nested in one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def expand_dotted_key(dotted_key: str, value: Any) -> dict[str, Any]:
    """Expand `("a.b", 1)` to `{"a": {"b": 1}}`."""
    section, dot, rest = dotted_key.partition(".")
    return {section: expand_dotted_key(rest, value) if dot else value}


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting of a nested mapping as (dotted key, value)."""
    for key, value in tree.items():
        if isinstance(value, dict) and key not in ATOMIC_KEYS:
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merge_settings(base: Any, changes: Any) -> Any:
    """Return `base` with `changes` merged into it recursively."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    result = dict(base)
    for key, value in changes.items():
        result[key] = value if key in ATOMIC_KEYS else merge_settings(base.get(key), value)
    return result
