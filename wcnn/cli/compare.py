"""`wcnn compare`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from wcnn import filesystem
from wcnn.cli.options import DataOption, SetOption, check_suffix, list_inputs, resolve_config
from wcnn.errors import WcnnError


def compare(
    configs: Annotated[list[str], typer.Argument(metavar="CONFIG...", help="YAML files or presets.")],
    data: DataOption = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many times to train each config.")] = 3,
    test: Annotated[Path | None, typer.Option(help="Data to test on, instead of the test split.")] = None,
    out: Annotated[
        list[Path] | None,
        typer.Option(metavar="TABLE.csv|.md|.tex", help="Also write the table. May be repeated."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="KEY", help="A metric to show, such as macro_f1. May be repeated."),
    ] = None,
    overrides: SetOption = None,
) -> None:
    """Train configs over seeds on one split, and print mean and std. Repeat the command to resume."""
    resolved_configs = [resolve_config(source, overrides, data) for source in configs]
    if test:
        filesystem.require_existing_path(test)
    from wcnn.evaluation.comparison import MODEL_DIRECTORY_KEY, TABLE_SUFFIXES, TEXT_MARK, check_table_suffix
    from wcnn.evaluation.comparison_columns import check_metric_key

    for key in columns or []:
        check_metric_key(key)
    output_paths = out or []
    for path in output_paths:
        check_table_suffix(path)
        check_suffix(path, *TABLE_SUFFIXES)
        if any(source and path.resolve().is_relative_to(source.resolve()) for source in (data, test)):
            raise WcnnError(f"--out {path} would be written among the data. Choose another directory.")
    for source, config in zip(configs, resolved_configs):
        filesystem.check_outputs(output_paths, list_inputs(source, config))
    from wcnn.cli import output
    from wcnn.training.compare import compare

    comparison = compare(resolved_configs, seeds=seeds, test=test)
    table = comparison.table(columns, mark=TEXT_MARK).reset_index()
    prefix = "simulated " if resolved_configs[0].data.path is None and test is None else ""
    print(f"Mean ± standard deviation over {seeds} seed(s), on {prefix}test data (* marks the best):\n")
    output.print_table([list(table.columns), *table.to_numpy().tolist()])
    log = logging.getLogger("wcnn")
    for name, runs in comparison.runs.items():
        for run in runs:
            if MODEL_DIRECTORY_KEY in run:
                log.info("Model of %s, seed %d: %s", name, run["seed"], run[MODEL_DIRECTORY_KEY])
    for path in output_paths:
        log.info("Table: %s", comparison.save(path, columns))
