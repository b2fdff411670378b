"""`wcnn update`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from wcnn import filesystem
from wcnn.cli.options import ModelArgument, SetOption, parse_overrides
from wcnn.errors import WcnnError

# The rows that read "N of M": the caption, the key of N, and the key of M.
_COUNT_ROWS = [
    ("Faults caught", "caught", "faults"),
    ("Faults named", "named", "faults"),
    ("Faults caught, of those learned from", "learned_caught", "learned_faults"),
    ("Faults named, of those learned from", "learned_named", "learned_faults"),
    ("Alarms annotated as normal, raised again", "harmless_raised", "harmless"),
    ("Alarms without a verdict, raised again", "unjudged_raised", "unjudged"),
]


def _build_alarm_table(metrics: Mapping[str, Any], has_classifier: bool) -> list[list[object]]:
    models = [metrics["old"], metrics["new"]]
    rows: list[list[object]] = [
        ["", "Old", "New"],
        ["False alarms", *(model["false_alarms"] for model in models)],
        ["Time in alarm, %", *(f"{model['in_alarm']:.1f}" for model in models)],
        ["Time drifted, %", *(f"{model['drifted']:.1f}" for model in models)],
    ]
    for caption, key, total_key in _COUNT_ROWS:
        is_applicable = metrics[total_key] and (has_classifier or key != "named")
        if is_applicable or key == "caught":  # Only that row is printed for a total of 0.
            rows.append([caption, *(f"{model[key]} of {metrics[total_key]}" for model in models)])
    return rows


def _build_step_table(metrics: Mapping[str, Any], units: Mapping[str, str]) -> list[list[object]]:
    rows: list[list[object]] = [["Smallest step caught", "Old", "New"]]
    for tag in metrics["new"]["smallest_steps"]:
        steps = [metrics[key]["smallest_steps"][tag] for key in ("old", "new")]
        name = f"{tag}, {units[tag]}" if tag in units else tag
        rows.append([name, *(None if step is None else f"{step:g}" for step in steps)])
    return rows


def update(
    model: ModelArgument,
    data: Annotated[Path, typer.Argument(help="The new data: a file, or a directory of files.")],
    out: Annotated[Path, typer.Option(help="The new model's directory.")],
    alarms: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="The alarm log with its verdicts, or an event list."),
    ] = None,
    history: Annotated[
        Path | None, typer.Option(help="The model's training data. Keeping trained faults may need it.")
    ] = None,
    assume_normal: Annotated[
        bool,
        typer.Option(
            "--assume-normal", help="DATA is normal wherever it has no other label, although MODEL alarms."
        ),
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another model at --out.")] = False,
    overrides: SetOption = None,
) -> None:
    """Update a model with new data and operators' annotations, and compare the new model with the old."""
    settings = parse_overrides(overrides)
    if out.expanduser().resolve().is_relative_to(filesystem.require_model_directory(model).resolve()):
        raise WcnnError(f"The old model in {model} is never changed. Name another directory with --out.")
    filesystem.check_model_target(out, overwrite)
    for path in filter(None, (data, history, alarms)):
        filesystem.require_existing_path(path)
    if alarms:
        settings["data.events"] = str(alarms)
    from wcnn.cli import output
    from wcnn.loading import load
    from wcnn.updating import update

    new_model = update(load(model), data, history, settings, assume_normal=assume_normal)
    directory = new_model.save(out, overwrite=overwrite)
    metrics = new_model.summary["update"]
    print(
        f"On the {metrics['held_out_rows']:,} normal rows from {metrics['held_out_from']} on, "
        "which the update held out:\n"
    )
    output.print_table(_build_alarm_table(metrics, has_classifier=len(new_model.classes) > 1))
    print()
    output.print_table(_build_step_table(metrics, new_model.units))
    if metrics["annotations"]:
        rows = [["Annotation", "Verdict", "Used", "Reason"]]
        for entry in metrics["annotations"]:
            rows.append([entry["start"], entry["verdict"], "yes" if entry["used"] else "no", entry["reason"]])
        print()
        output.print_table(rows)
    print("", *new_model.summary["findings"], sep="\n")
    print(f"\nModel: {directory}")
