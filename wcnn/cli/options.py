"""The arguments and options that several subcommands share, and their validation."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wcnn import filesystem
from wcnn.errors import WcnnError

if TYPE_CHECKING:
    from wcnn.config import Config

CONFIG_HELP = (
    "A YAML file, or a preset: plant, r22, te, te-mode1, r22-paper, te-paper, detector or detector-paper."
)
ModelArgument = Annotated[Path, typer.Argument(help="A model's directory.")]
DataArgument = Annotated[Path, typer.Argument(help="A file, or a directory of files.")]
DataOption = Annotated[Path | None, typer.Option(help="A file, or a directory of files.")]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
ReportOption = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a report.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
FeedOption = Annotated[
    Path | None, typer.Option(metavar="FILE.yaml", help="A feed config: topics or nodes, and the login.")
]


def resolve_config(source: str, overrides: list[str] | None, data: Path | None) -> "Config":
    """Load the config `source` with `--set` and `--data` applied, and check that it has a data source."""
    from wcnn.config.presets import load_config, parse_settings

    settings = parse_settings(overrides or [])
    if data:
        settings["data.path"] = str(data)
    config = load_config(source, settings)
    filesystem.resolve_data_path(config.data.path, config.data.simulate)
    return config


def list_inputs(source: str, config: "Config") -> list[Path]:
    """Return the files that a command reads for `config`, which was loaded from `source`."""
    from wcnn.config.presets import list_config_files
    from wcnn.data.readers.reader import list_input_files

    return list_config_files([source]) + list_input_files(config.data.path, config.data)


def parse_overrides(overrides: list[str] | None) -> dict[str, Any]:
    """Parse and validate the `--set` options for a trained model, without loading the model."""
    if not overrides:
        return {}
    from wcnn.config.presets import load_config, parse_settings

    settings = parse_settings(overrides)
    load_config(settings=settings)
    return settings


def check_suffix(path: Path | None, *suffixes: str) -> None:
    """Reject an output `path` that has a workbook's suffix, or exists as anything but a `suffixes` file."""
    if path and path.exists() and (path.is_dir() or path.suffix.lower() not in suffixes):
        raise WcnnError(f"{path} exists and is not a {suffixes[0]} file. Choose another path.")
    if path and path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise WcnnError(f"{path} has a workbook's suffix, but wcnn writes no workbooks. Use {suffixes[0]}.")
