"""The command line. Each subcommand has a module, and validates its arguments before any slow import."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from wcnn.cli import compare, evaluate, export, inspect, monitor, replay, search, simulate, train, update
from wcnn.errors import WcnnError

# The libraries read these variables once, when torch is imported.
ENVIRONMENT_DEFAULTS = {
    # GNU OpenMP's default of 300,000 makes idle threads spin on cores that another job needs.
    "GOMP_SPINCOUNT": "1000",
    # Huge pages for large tensors, whose page faults take a third of a CPU step of the paper's networks.
    "THP_MEM_ALLOC_ENABLE": "1",
}

app = typer.Typer(
    help="Detect and diagnose faults in a chemical plant from its sensor data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib import metadata

        print("wcnn", metadata.version("wcnn"))
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Define the options that precede a subcommand. Typer reads them from this signature."""


app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(monitor.monitor)
app.command()(update.update)
app.command()(replay.replay)
app.command()(search.search)
app.command()(compare.compare)
app.command()(simulate.simulate)
app.command()(inspect.inspect)
app.command()(export.export)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand. On a user error, print one line to standard error and exit with code 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A redirected output on Windows has a code page, which may lack a character of a tag's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    log = logging.getLogger("wcnn")
    handler = logging.StreamHandler(sys.stderr)
    log.addHandler(handler)
    log.setLevel(logging.INFO if os.environ.get("LOCAL_RANK", "0") == "0" else logging.ERROR)
    log.propagate = False
    try:
        app(arguments, prog_name="wcnn")
    except WcnnError as error:
        print("Error:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:  # as in a monitoring-only installation
        print(f"Error: The module {error.name} is not installed. Install wcnn in full.", file=sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(handler)
        log.propagate = True
