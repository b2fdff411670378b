"""`wcnn evaluate`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from wcnn import filesystem
from wcnn.cli import options


def evaluate(
    model: options.ModelArgument,
    data: options.DataArgument,
    as_json: options.JsonOption = False,
    report: options.ReportOption = None,
    alarms: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Also list the alarms.")] = None,
    overrides: options.SetOption = None,
) -> None:
    """Replay recordings through a model and score it against their labels."""
    settings = options.parse_overrides(overrides)
    filesystem.require_model_directory(model)
    filesystem.require_existing_path(data)
    options.check_suffix(report, ".html", ".htm")
    options.check_suffix(alarms, ".csv")
    from wcnn.cli import output
    from wcnn.data.readers.reader import list_input_files
    from wcnn.evaluation.report import evaluate
    from wcnn.loading import load
    from wcnn.monitoring.alarm_log.csv_file import check_alarm_file

    trained_model = load(model)
    input_files = list_input_files(data, trained_model.with_settings(settings).config.data)
    filesystem.check_outputs([alarms, report], input_files)
    if alarms:
        check_alarm_file(alarms)
    result = evaluate(trained_model, data, settings)
    if alarms:
        logging.getLogger("wcnn").info("Alarms: %s", result.save_alarms(alarms))
    if report:
        logging.getLogger("wcnn").info("Report: %s", result.to_html(report))
    if as_json:
        print(result.to_json())
        return
    table, lines = result.overview()
    print(*lines, sep="\n")
    if table:
        print()
        output.print_table(table)
