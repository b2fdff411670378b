"""`wcnn inspect`."""

import json
import logging
from typing import Annotated

import typer

from wcnn import filesystem
from wcnn.cli import options


def inspect(
    data: options.DataArgument,
    config: Annotated[str, typer.Option(help="A config whose data settings apply.")] = "plant",
    as_json: options.JsonOption = False,
    report: options.ReportOption = None,
    overrides: options.SetOption = None,
) -> None:
    """Show what was read, tag by tag and file by file, and what training would exclude."""
    resolved_config = options.resolve_config(config, overrides, data)
    options.check_suffix(report, ".html", ".htm")
    filesystem.check_outputs([report], options.list_inputs(config, resolved_config))
    from wcnn.cli import output
    from wcnn.data.quality.inspection import Inspection

    inspection = Inspection.read(data, resolved_config.data)
    summary = inspection.to_dict()
    if report:
        from wcnn.evaluation.html.inspection import render_inspection

        filesystem.write_atomically(report, render_inspection(inspection))
        logging.getLogger("wcnn").info("Report: %s", report)
    if as_json:
        print(json.dumps(summary, indent=1))
    else:
        output.print_inspection(summary)
