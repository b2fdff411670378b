"""Import and validation of the classes that a config names by import path."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from wcnn.errors import WcnnError

T = TypeVar("T")

_PROBE_BATCH_SIZE = 2


def format_error(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    first_line, _, _ = str(error).partition("\n")
    return f"{type(error).__name__}: {first_line.rstrip('.')}"


@contextmanager
def _search_working_directory() -> Iterator[None]:
    """Append the working directory to `sys.path` within the block: last, so that it shadows no package."""
    with ExitStack() as stack:
        if "" not in sys.path:  # A console script does not have it.
            sys.path.append("")
            stack.callback(sys.path.remove, "")
        importlib.invalidate_caches()
        yield


def find_class(path: str, base: type[T], setting: str, may_import: bool = True) -> type[T]:
    """Return the subclass of `base` at `path`, such as `mine.Net` for ./mine.py, or raise `WcnnError`.

    Importing runs code, so pass `may_import=False` for a stored path: only `sys.modules` is then searched.
    `setting` names the path's source in error messages.
    """
    module_name, _, class_name = path.rpartition(".")
    if may_import:
        try:
            with _search_working_directory():
                module = importlib.import_module(module_name)
        except Exception as error:  # The user's module can raise anything.
            raise WcnnError(
                f"Cannot import {module_name} ({format_error(error)}). The Python module in {setting} must "
                "be installed, or be in the working directory."
            ) from error
        candidate = getattr(module, class_name, None)
    elif sys.modules.get(module_name) is not None:
        candidate = vars(sys.modules[module_name]).get(class_name)  # `getattr` could import on demand.
    else:
        raise WcnnError(
            f"The class {path} is not imported, and a stored model imports nothing by itself. If you trust "
            f"it, import {module_name} first, or name the path in {setting}."
        )
    if not (isinstance(candidate, type) and issubclass(candidate, base)):
        base_name = "nn.Module" if base is nn.Module else base.__name__
        raise WcnnError(f"{module_name} has no {base_name} class {class_name}. Correct {setting}.")
    return candidate


def find_network(path: str, may_import: bool = True) -> type[nn.Module]:
    """Return the `nn.Module` class at `path`. See `find_class`."""
    return find_class(path, nn.Module, "the stage's `network` setting", may_import)


def build_imported_network(
    path: str, shape: tuple[int, int], class_count: int, arguments: Mapping[str, Any]
) -> nn.Module:
    """Return `path(*shape, class_count, **arguments)` in training mode, after checking its output shape."""
    network_class = find_network(path)
    rows, columns = shape
    try:
        with _search_working_directory():  # Its methods may import sibling modules.
            network = network_class(rows, columns, class_count, **deepcopy(arguments))
            with torch.no_grad():  # This forward pass also initializes lazy layers.
                logits = network.eval()(torch.zeros(_PROBE_BATCH_SIZE, *shape))
            network.train()
    except Exception as error:
        raise WcnnError(
            f"{path}({rows}, {columns}, {class_count}, **{dict(arguments)}) fails to build, or to run on "
            f"{rows} x {columns} windows ({format_error(error)}). Correct the class or its `arguments`."
        ) from error
    expected = (_PROBE_BATCH_SIZE, class_count)
    actual = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if actual != expected:
        raise WcnnError(f"{path} outputs {actual} for {expected[0]} windows, not logits of shape {expected}.")
    return network
