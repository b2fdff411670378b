"""`wcnn export`."""

from pathlib import Path
from typing import Annotated

import typer

from wcnn import filesystem
from wcnn.cli.options import ModelArgument, check_suffix


def export(model: ModelArgument, file: Annotated[Path, typer.Argument(metavar="FILE.onnx")]) -> None:
    """Write the classifier as one ONNX file, from raw windows to class probabilities."""
    filesystem.require_model_directory(model)
    check_suffix(file, ".onnx")
    filesystem.check_outputs([file])
    from wcnn.loading import load
    from wcnn.networks.onnx.export import export

    print(export(load(model), file))
