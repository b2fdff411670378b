"""`wcnn monitor`."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wcnn import filesystem
from wcnn.cli.options import FeedOption, ModelArgument, SetOption, check_suffix, parse_overrides
from wcnn.errors import WcnnError
from wcnn.signals import handle_signals

if TYPE_CHECKING:
    from wcnn.monitoring.model import Model
    from wcnn.monitoring.reading import Reading

_SOURCE_HELP = (
    "A recording, - for CSV or JSON lines on standard input, or an mqtt://, mqtts:// or opc.tcp:// URL."
)


def monitor(
    model: ModelArgument,
    source: Annotated[str, typer.Argument(help=_SOURCE_HELP)],
    state: Annotated[Path | None, typer.Option(help="A state file, to resume after a restart.")] = None,
    alarms: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Keep an alarm log.")] = None,
    feed: FeedOption = None,
    publish: Annotated[str | None, typer.Option(metavar="URL", help="Also send readings to MQTT.")] = None,
    move: Annotated[bool, typer.Option("--move", help="Take over the state of an unrelated model.")] = False,
    overrides: SetOption = None,
) -> None:
    """Print one JSON line for each sample."""
    settings = parse_overrides(overrides)
    filesystem.require_model_directory(model)
    check_suffix(alarms, ".csv")
    is_url = "://" in source
    is_file = source != "-" and not is_url
    if is_file:
        filesystem.require_existing_path(Path(source))
    filesystem.check_outputs([state, alarms], [source if is_file else None, feed])
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own pool retains freed memory.
    from wcnn.feeds import Watch
    from wcnn.feeds.text.reader import read_samples
    from wcnn.loading import load
    from wcnn.monitoring.monitor import Monitor

    def load_model() -> "Model":
        return load(model).with_settings(settings)

    def stop_watch(signal_number: int, _frame: object) -> None:
        stop_signals.append(signal_number)
        watch.stop()
        signal.signal(signal_number, signal.SIG_DFL)  # A second signal kills a monitor with blocked output.

    stop_signals: list[int] = []
    trained_model = load_model()
    sample_source: Any = source
    if source == "-":
        # A thread that waits on the buffered reader would hold its lock while Python exits.
        raw_stdin = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        sample_source = read_samples(raw_stdin, trained_model.tags, trained_model.config.data)
    with Monitor(trained_model, state, alarms=alarms, move=move) as live_monitor:
        watch = Watch(live_monitor, sample_source, feed, publish=publish)
        handlers: dict[int, Any] = {signal.SIGTERM: stop_watch, signal.SIGINT: stop_watch}
        if not is_file and hasattr(signal, "SIGHUP"):
            handlers[signal.SIGHUP] = lambda _number, _frame: watch.move_to(load_model)
        with handle_signals(handlers), watch:
            for readings in watch.batches():
                _print_readings(readings)
    if stop_signals and not is_url:  # A signal truncates a file or stdin, but is a service's normal end.
        raise typer.Exit(128 + stop_signals[0])  # the shell's exit code for a signal


def _print_readings(readings: Sequence["Reading"]) -> None:
    try:
        sys.stdout.write("".join([f"{reading.to_json()}\n" for reading in readings]))
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # Typer exits silently, as a command that is piped into `head` should.
    except OSError as error:
        # Redirect stdout, or Python would try to flush the same bytes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise WcnnError(
            f"Cannot write to standard output: {error.strerror}. Free space and restart."
        ) from None
