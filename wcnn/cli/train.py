"""`wcnn train`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wcnn import filesystem
from wcnn.cli.options import CONFIG_HELP, DataOption, SetOption, resolve_config
from wcnn.errors import WcnnError

if TYPE_CHECKING:
    from wcnn.config import Config
    from wcnn.monitoring.model import Model


def _find_unused_directory(name: str) -> Path:
    """Return the first of models/NAME, models/NAME-2 and so on that is absent or empty."""
    directory = Path("models", name)
    number = 1
    while not filesystem.is_absent_or_empty(directory):
        number += 1
        directory = Path("models", f"{name}-{number}")
    return directory


def _check_output_directory(directory: Path, overwrite: bool) -> None:
    """Raise WcnnError before training if the model could not be saved to `directory` afterwards."""
    directory = directory.expanduser().absolute()
    try:
        filesystem.check_model_target(directory, overwrite)
        ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    except OSError as error:
        raise WcnnError(f"Cannot write {directory}: {error.strerror}. Choose another --out.") from error
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise WcnnError(f"Cannot write {directory}: {ancestor} is not a writable directory. Change --out.")


def _train_and_save(config: "Config", out: Path | None, overwrite: bool) -> tuple["Model", Path]:
    """Return the trained model and its directory.

    If saving fails, save it with the logs and raise WcnnError. If that fails too, the checkpoints are kept.
    """
    from wcnn.training.train import open_training_run

    with open_training_run(config) as model:
        try:
            return model, model.save(out or _find_unused_directory(config.name), overwrite=overwrite)
        except WcnnError as error:
            save_error = error
            fallback = model.save(Path(config.trainer.logs, model.summary["logs"], "model"), overwrite=True)
    raise WcnnError(f"{save_error} The trained model is in {fallback} instead: move it from there.")


def train(
    config: Annotated[str, typer.Argument(help=CONFIG_HELP)] = "plant",
    data: DataOption = None,
    out: Annotated[
        Path | None, typer.Option(help="The model's directory. Default: a new one in models/.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model at --out.")] = False,
    overrides: SetOption = None,
) -> None:
    """Train a model, test it and save it. After an interruption, the same command resumes."""
    resolved_config = resolve_config(config, overrides, data)
    _check_output_directory(out or _find_unused_directory(resolved_config.name), overwrite)
    from wcnn.cli import output

    model, directory = _train_and_save(resolved_config, out, overwrite)
    if "out_of_fold" in model.summary:
        print("Out of fold (these episodes also set the thresholds, and the final model trains on all):\n")
        output.print_metrics(model.summary["out_of_fold"])
        output.print_ensemble_metrics(model.summary["members"])
    if "test" in model.summary:
        simulated = " of simulated runs" if resolved_config.data.path is None else ""
        print(f"Test split{simulated} (not used for training or calibration):\n")
        output.print_metrics(model.summary["test"])
    if model.hard:
        print("Hard faults:", ", ".join(model.hard))
    print(*model.summary["findings"], sep="\n")
    output.print_excluded_periods(model.summary["set_aside"])
    stds = dict(zip(model.tags, model.whitening.scale.tolist()))
    output.print_smallest_steps(model.summary["smallest_steps"], model.units, stds)
    print(f"\nModel: {directory}\nLogs:  {Path(resolved_config.trainer.logs, model.summary['logs'])}")
