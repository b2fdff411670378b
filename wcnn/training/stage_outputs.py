"""Conversions between class names, class indices and a stage's outputs."""

from collections.abc import Sequence

from wcnn.data.recording import format_names, normalize_name
from wcnn.errors import WcnnError


def find_hard_indices(classes: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the sorted indices in `classes` of the faults `names`, which `model.hard` lists."""
    class_keys = [normalize_name(name) for name in classes]
    fault_keys = class_keys[1:]  # Class 0 is normal.
    if unknown_names := [name for name in names if normalize_name(name) not in fault_keys]:
        raise WcnnError(
            f"model.hard lists {format_names(unknown_names)}, but the faults in the training data are "
            f"{format_names(classes[1:], max_count=25)}. Correct it, or set it to auto."
        )
    return sorted({class_keys.index(normalize_name(name)) for name in names})


def get_output_names(classes: Sequence[str], outputs: Sequence[int]) -> list[str]:
    """Return each output's class name or `hard faults`. `outputs` has each class's output index, or -1."""
    return [
        classes[outputs.index(output)] if outputs.count(output) == 1 else "hard faults"
        for output in range(max(outputs) + 1)
    ]
