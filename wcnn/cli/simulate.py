"""`wcnn simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from wcnn.errors import WcnnError

_MAX_FAULT_NUMBER = 99  # No plant has this many faults. It bounds the list that a huge range would build.


def _parse_fault_numbers(text: str) -> list[int]:
    """Parse numbers and ranges: `1-3,7` gives 1, 2, 3 and 7."""
    numbers: list[int] = []
    for part in text.split(","):
        try:
            bounds = [min(int(bound), _MAX_FAULT_NUMBER) for bound in part.split("-")]
        except ValueError:
            raise WcnnError(f"--faults cannot be {text}. Write numbers and ranges, such as 1-7,21.") from None
        numbers += range(min(bounds), max(bounds) + 1)
    return numbers


def simulate(
    plant: Annotated[str, typer.Argument(metavar="te|r22")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    runs: Annotated[int, typer.Option(help="Runs per class.")] = 10,
    seed: Annotated[int, typer.Option(help="The presets train on seed 0; any other gives new runs.")] = 1,
    faults: Annotated[
        str | None, typer.Option(help="Such as 1-7,21. Default: 1-20 for te, 1-5 for r22.")
    ] = None,
    loads: Annotated[tuple[float, float], typer.Option(help="The min and max production.")] = (0.96, 1.04),
    mode: Annotated[
        int | None, typer.Option(metavar="1|3", help="The operating mode of te. Default: 3.")
    ] = None,
    valves: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="STEAM RECYCLE", help="The fixed valves of te, in percent. Default: by mode."),
    ] = None,
) -> None:
    """Simulate labeled runs of a plant, one Parquet file each."""
    from wcnn.plants.simulation import resolve_plant, simulate

    fault_numbers = _parse_fault_numbers(faults) if faults else None
    directory = simulate(resolve_plant(plant, mode, valves), directory, runs, seed, fault_numbers, loads)
    print(f"{len(list(directory.iterdir()))} simulated runs in {directory}")
