"""Temporary signal handlers."""

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def set_signal_handlers(handlers: Mapping[int, Any]) -> dict[int, Any]:
    """Install a handler for each signal number, and return the previous handlers.

    Outside the main thread, where Python allows no handlers, it installs none.
    """
    if threading.current_thread() is not threading.main_thread():
        return {}
    # `signal.signal` returns None for a handler that was not installed from Python.
    return {number: signal.signal(number, handler) or signal.SIG_DFL for number, handler in handlers.items()}


@contextmanager
def handle_signals(handlers: Mapping[int, Any]) -> Iterator[None]:
    """Install a handler for each signal number within the block, and restore the previous ones after it."""
    previous = set_signal_handlers(handlers)
    try:
        yield
    finally:
        set_signal_handlers(previous)
