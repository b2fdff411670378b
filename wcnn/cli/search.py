"""`wcnn search`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from wcnn import filesystem
from wcnn.cli.options import CONFIG_HELP, DataOption, SetOption, check_suffix, list_inputs, resolve_config


def search(
    config: Annotated[str, typer.Argument(help=CONFIG_HELP)],
    data: DataOption = None,
    trials: Annotated[int | None, typer.Option(min=1, help="The study's total number of trials.")] = None,
    storage: Annotated[
        str | None, typer.Option(metavar="PATH|URL", help="A journal file or a database.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="CONFIG.yaml", help="The best trial's config.")] = None,
    overrides: SetOption = None,
) -> None:
    """Search architectures with Optuna. The same command resumes the study, or joins it as another worker."""
    resolved_config = resolve_config(config, overrides, data)
    check_suffix(out, ".yaml", ".yml")
    input_files = list_inputs(config, resolved_config)
    filesystem.check_outputs([out, None if "://" in (storage or "") else storage], input_files)
    from wcnn.cli import output
    from wcnn.training.tuning.search import search

    result = search(resolved_config, trials=trials, storage=storage)
    result.input_files += input_files
    best_path = result.save(out or result.folder / "best.yaml")
    prefix = "simulated " if resolved_config.data.path is None else ""
    print(f"Trials, scored on {prefix}validation data:\n")
    output.print_trials(result.table.to_dict("records"))
    if len(objectives := result.config.search.objectives) > 1:
        front = result.pareto_front.drop(columns=["state", "value"])
        print(f"\nPareto front of {', '.join(objectives)}:\n")
        output.print_trials(front.to_dict("records"))
        print("\nTo train one of these trials:")
        for number in front["trial"]:
            path = result.save(result.folder / f"trial_{number}.yaml", number)
            print(f"  wcnn train {shlex.quote(str(path))}")
    print(f"\nBest config: {best_path}\nPlots and logs: {result.folder}")
